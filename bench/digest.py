"""Writes the generated code of many programs, and compares what two checkouts wrote. Nothing is compiled or run.

    python -m bench.digest fuzz 200 build/fuzzed     once, so that both checkouts get the same programs
    python -m bench.digest write build/before --fuzzed build/fuzzed --recorded build/recorded
    python -m bench.digest compare build/before build/after

A digest always has the benchmark's configurations. `--recorded` adds the kernels of outside suites, from the folder
that `python -m bench.conformance --stage build --keep-all --out build/recorded` fills.
"""

from __future__ import annotations

import argparse
import difflib
import itertools
import pickle
import random
import re
import runpy
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path

import tl2triton

TARGETS = ("portable", "sm_90")
SHOWN_LINES = 12

Named = tuple[str, Callable[[], "tl2triton.Kernel"]]
"""A program's path in the digest, and what makes its kernel."""


def benchmark() -> Iterator[Named]:
    from bench import cases  # Comparing does without PyTorch, which these import.
    from bench.rows import ROWS

    configurations = (cases.Case(cases.OURS, row, tiles) for row in ROWS for tiles in row.tiles)
    for case in dict.fromkeys(configurations):
        yield f"benchmark/{case.row.name}-{case.row.tiles.index(case.tiles)}", partial(cases.build, case)


def fuzzed(folder: Path) -> Iterator[Named]:
    def make(path: Path) -> tl2triton.Kernel:
        names = runpy.run_path(str(path))
        return tl2triton.compile(names["fuzzed"], **names["OPTIONS"])

    for path in sorted(folder.glob("*.py")):
        yield f"fuzzed/{path.stem}", partial(make, path)


def recorded(folder: Path) -> Iterator[Named]:
    def make(path: Path) -> tl2triton.Kernel:
        saved = pickle.loads(path.read_bytes())
        return tl2triton.Kernel(saved["program"], saved["out_idx"], pass_configs=saved["pass_configs"])

    for path in sorted(folder.glob("*/*.pickle")):
        yield f"recorded/{path.parent.name}-{path.stem}", partial(make, path)


def modules(make: Callable[[], tl2triton.Kernel]) -> Iterator[tuple[str, str]]:
    """The module for each target. An error stands in for it, since a refusal must stay the same too."""
    kernel = cache(make)
    for target in TARGETS:
        try:
            yield target, kernel().get_kernel_source(target=target)
        except Exception as error:
            yield target, f"# {type(error).__name__}: {getattr(error, 'message', error)}\n"


def write(options: argparse.Namespace) -> int:
    tl2triton.install()
    options.out.mkdir(parents=True)
    programs = itertools.chain(benchmark(), *map(fuzzed, options.fuzzed), *map(recorded, options.recorded))
    count = errors = 0
    for name, make in programs:
        if options.only.search(name):
            (options.out / name).parent.mkdir(exist_ok=True)
            for target, text in modules(make):
                (options.out / f"{name}.{target}.py").write_text(text)
                count, errors = count + 1, errors + (text.count("\n") == 1)
    print(f"{count} modules, of which {errors} are errors")
    return 0


def save_fuzzed(options: argparse.Namespace) -> int:
    from tests.fuzz.campaign import GENERATORS, MIX

    options.out.mkdir(parents=True)
    for seed in range(options.count):
        generator = GENERATORS[MIX[seed % len(MIX)]]
        (options.out / f"seed_{seed}.py").write_text(generator(random.Random(seed)))
    return 0


def first_differences(before: str, after: str) -> str:
    lines = difflib.unified_diff(before.splitlines(), after.splitlines(), lineterm="", n=1)
    return "\n".join(itertools.islice(lines, 2, 2 + SHOWN_LINES))


def compare(options: argparse.Namespace) -> int:
    before, after = (
        {str(path.relative_to(folder)): path.read_text() for path in folder.glob("*/*.py")}
        for folder in (options.before, options.after)
    )
    names = sorted(before.keys() | after.keys())
    differing = [name for name in names if before.get(name) != after.get(name)]
    for position, name in enumerate(differing):
        if name not in before or name not in after:
            print(f"{name}: only in {options.before if name in before else options.after}")
        else:
            print(f"{name}: differs")
            if position < options.show:
                print(first_differences(before[name], after[name]))
    compared, changed = (Counter(name.partition("/")[0] for name in group) for group in (names, differing))
    for kind, count in compared.items():
        print(f"{kind}: {changed[kind]} of {count} modules differ")
    return int(bool(differing))


def _holding(pattern: str) -> Callable[[str], Path]:
    def folder(text: str) -> Path:
        if not any(Path(text).glob(pattern)):
            raise argparse.ArgumentTypeError(f"{text} holds no {pattern}")
        return Path(text)

    return folder


def _new(text: str) -> Path:
    if Path(text).exists():
        raise argparse.ArgumentTypeError(f"{text} exists; name a new folder")
    return Path(text)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        "python -m bench.digest", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(required=True)

    def command(name: str, run: Callable[[argparse.Namespace], int], summary: str) -> Callable[..., object]:
        found = commands.add_parser(name, help=summary)
        found.set_defaults(run=run)
        return found.add_argument

    add = command("write", write, "write each program's modules, portable and for sm_90")
    add("out", type=_new)
    add("--fuzzed", type=_holding("*.py"), action="append", default=[], metavar="DIR")
    add("--recorded", type=_holding("*/*.pickle"), action="append", default=[], metavar="DIR")
    add("-k", "--only", type=re.compile, default="", metavar="REGEX", help="only the programs whose names match")
    add = command("compare", compare, "list the modules that differ; the exit status is 1 if any does")
    add("before", type=_holding("*/*.py"))
    add("after", type=_holding("*/*.py"))
    add("--show", type=int, default=5, metavar="N", help="show the first differing lines of this many modules")
    add = command("fuzz", save_fuzzed, "save the fuzzer's first programs")
    add("count", type=int)
    add("out", type=_new)
    options = parser.parse_args(argv)
    return options.run(options)


if __name__ == "__main__":
    sys.exit(main())
