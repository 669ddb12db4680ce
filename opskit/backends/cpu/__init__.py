"""The CPU back end: tiles of SIMD loops, on Numba's thread pool."""
