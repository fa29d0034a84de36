"""Kernels and macros for other programs to use."""
