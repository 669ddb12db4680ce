"""Records a NumPy function as it runs, and computes its steps in as few kernels as possible."""
