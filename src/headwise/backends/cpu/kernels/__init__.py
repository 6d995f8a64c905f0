"""The CPU kernels: Python that Numba compiles. Imported only when the disk cache has no copy."""
