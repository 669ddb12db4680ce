"""NumPy's calling convention: operator objects, promotion, layout, fault reports, options."""
