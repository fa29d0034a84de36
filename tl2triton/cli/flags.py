"""The flags of `translate`, apart from the command so that `--help` loads neither torch nor Triton."""

from __future__ import annotations

from argparse import ArgumentParser


def of_translate(parser: ArgumentParser) -> None:
    parser.add_argument("-o", dest="output", metavar="OUT", help="the file to write (default: standard output)")
    parser.add_argument(
        "--dynamic", action="append", default=[], metavar="NAME", help="a size to read from the tensors of each call"
    )
    parser.add_argument(
        "--config",
        dest="configs",
        action="append",
        default=[],
        metavar="a=1,b=2",
        help="values that become keywords of the launcher; several sets of tile sizes are autotuned",
    )
    parser.add_argument("--echo", action="store_true", help="put each source line, as a comment, above its Triton")
