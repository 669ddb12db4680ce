"""Where kernels run: each target compiles a graph and launches it."""
