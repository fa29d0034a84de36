"""The passes from tile IR to lowered IR. `pipeline.py` lists them in order."""
