"""Removes what Triton has no form for, and decides which loops are axes and which thread runs what."""
