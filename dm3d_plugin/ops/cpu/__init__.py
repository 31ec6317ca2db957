"""Loops that Numba compiles to vector instructions on first use, and then caches."""
