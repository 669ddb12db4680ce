"""`opskit.vectorize`: translates a user's scalar function into the kernels of a record."""
