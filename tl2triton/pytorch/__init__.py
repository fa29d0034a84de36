"""Kernels inside PyTorch's graphs."""
