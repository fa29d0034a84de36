"""Lowered IR to Triton source."""
