"""Holds the types that Triton lacks as bytes."""
