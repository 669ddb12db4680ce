"""NumPy's calling convention: arguments, promotion, overrides, warnings and falling back."""
