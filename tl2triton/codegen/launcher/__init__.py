"""The host side of a module: Python that checks a call and launches its kernels."""
