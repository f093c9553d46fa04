"""Triton kernels for the shapes that cuDNN and cuBLAS run slowly. `kernel_rewrite` puts them into compiled graphs."""
