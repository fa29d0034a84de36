"""The flags of `build` and `cache`, apart from the commands so that `--help` is quick."""

from __future__ import annotations

import math
import re
from argparse import ArgumentParser, ArgumentTypeError


def of_build(parser: ArgumentParser) -> None:
    summary = "how many the GPU has; may repeat (default: as on a common GPU of each architecture)"
    parser.add_argument("--multiprocessors", action="append", type=_count, metavar="N", help=summary)


def of_cache(parser: ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")

    def action(name: str, summary: str) -> ArgumentParser:
        return actions.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")

    action("info", "show the folder, and the number and size of each kind of entry")
    prune = action("prune", "remove damaged entries and other releases' code, but no tuning result")
    prune.add_argument("--days", type=_days, metavar="N", help="also remove code that has not been used for N days")
    summary = "then remove the least recently used code, down to a size such as 500M or 2G"
    prune.add_argument("--max-size", type=_bytes, metavar="SIZE", help=summary)
    action("clear", "remove every entry, tuning results included")
    export = action("export", "write every entry into one file")
    export.add_argument("output", metavar="OUT", help="the pack to write; - for standard output")
    action("import", "add the entries of a pack").add_argument("file", metavar="FILE", help="a pack that you trust")


def _count(text: str) -> int:
    if not re.fullmatch(r"[1-9][0-9]{0,3}", text):
        raise ArgumentTypeError(f"expected a number from 1 to 9999, got {text!r}")
    return int(text)


def _days(text: str) -> float:
    if not re.fullmatch(r"[0-9]+(\.[0-9]*)?", text) or not math.isfinite(float(text)):
        raise ArgumentTypeError(f"expected a number of days, got {text!r}")
    return float(text)


def _bytes(text: str) -> int:
    if not (found := re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]*)?) ?(?:([KMGT])I?)?B?", text.upper())):
        raise ArgumentTypeError(f"expected a size such as 500M or 2G, got {text!r}")
    return int(float(found[1]) * 1024 ** " KMGT".index(found[2] or " "))
