"""Lays a graph over the operands of a call, wherever they lie, and has a target run it."""
