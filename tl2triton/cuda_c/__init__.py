"""Compiles a kernel's calls into CUDA C, by NVRTC, to PTX that can stand inline."""
