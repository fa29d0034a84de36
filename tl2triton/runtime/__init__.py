"""Kernel objects, launches, the cache on disk and the interpreter."""
