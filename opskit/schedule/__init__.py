"""Turns recorded nodes into stages: what is inlined, what is stored, and what shares a pass."""
