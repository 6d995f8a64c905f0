"""Compiles kernels with Numba and LLVM, keeps them on disk, and defines their SIMD types."""
