"""Compiles TileLang programs to Triton."""
