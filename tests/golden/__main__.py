"""Renews the golden files."""

import tl2triton
from tests.golden import NAMES, modules

tl2triton.install()
for name in NAMES:
    for path, text in modules(name).items():
        if not path.exists() or path.read_text() != text:
            path.write_text(text)
            print(f"renewed {path.name}")
