"""Runs generated code on the CPU."""
