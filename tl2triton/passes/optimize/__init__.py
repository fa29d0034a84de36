"""Passes that only make a program faster."""
