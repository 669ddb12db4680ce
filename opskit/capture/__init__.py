"""Rewrites a function so that its NumPy calls reach a recorder. It knows CPython, not the rules."""
