"""Each back end generates a graph's source, compiles it and launches it."""
