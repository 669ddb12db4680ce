"""`accelerate`: opskit's kernels behind NumPy's own ufuncs."""
