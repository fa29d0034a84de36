"""Gives buffers shapes that are cheap to hold as tiles, or no storage at all."""
