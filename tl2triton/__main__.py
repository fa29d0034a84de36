"""`python -m tl2triton`."""

import sys

from tl2triton.cli import main

if __name__ == "__main__":
    sys.exit(main())
