"""The `tilelang` import tree, as re-exports of tl2triton. Nothing resolves to it until `install()` is called."""

from tl2triton.compat.finder import install, uninstall

__all__ = ["install", "uninstall"]
