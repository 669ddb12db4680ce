"""Emits a kernel's LLVM IR in one walk over its syntax tree.

Numba's passes take some 20 ms for the smallest function, and a kernel has dozens of helpers. But
kernels hold only numbers and tuples, so each type is known as soon as its operands' are. Numba
still types and emits every operator and cast, so the source means what it means on the GPU, where
Numba's passes compile all of it.
"""
