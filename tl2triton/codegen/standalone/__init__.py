"""The module that `translate` writes. Its steps work on Python syntax trees; `module.py` has them in order."""
