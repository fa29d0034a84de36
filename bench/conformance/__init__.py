"""Runs an outside TileLang test suite, unmodified, on tl2triton. docs/compatibility.md has the method."""
