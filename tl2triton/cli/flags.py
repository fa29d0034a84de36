"""The flags of `translate`, apart from the command so that `--help` loads neither torch nor Triton."""

from __future__ import annotations

from argparse import ArgumentParser


def of_translate(parser: ArgumentParser) -> None:
    parser.add_argument("-o", dest="output", metavar="OUT", help="the file to write (default: standard output)")
