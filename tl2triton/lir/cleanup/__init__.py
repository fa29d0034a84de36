"""Removes dead and repeated code from lowered IR, and names its values."""
