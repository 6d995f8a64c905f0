"""Whole models: running them on the fused kernels, and looking into their heads."""
