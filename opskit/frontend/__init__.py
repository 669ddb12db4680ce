"""NumPy's calling convention: operator objects, promotion, who serves a call, fault reports."""
