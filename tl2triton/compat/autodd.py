"""`tilelang.autodd`: shortens a Python file for as long as its output still has a given message."""

from __future__ import annotations

import argparse
import ast
import itertools
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

__all__ = ["__freeze__", "cli_main"]

_FREEZE = "__freeze__"
_MARK = re.compile(r"#\s*autodd:\s*(freeze-start|end-freeze|freeze)\s*$")
Edit = tuple[ast.AST, str, Any]
"""A node, one of its fields, and a smaller value for that."""


class _Freeze:
    """Marks code that must stay, as `with __freeze__:` or as `__freeze__(value)`."""

    def __call__(self, value: Any) -> Any:
        return value

    def __enter__(self) -> None:
        return None

    def __exit__(self, *error: object) -> None:
        return None


__freeze__ = _Freeze()


def _marked_lines(source: str) -> set[int]:
    lines, inside = set(), False
    for number, line in enumerate(source.split("\n"), 1):
        mark = found[1] if (found := _MARK.search(line)) else None
        inside = mark == "freeze-start" or (inside and mark != "end-freeze")
        if inside or mark == "freeze":
            lines.add(number)
    return lines


def _frozen(tree: ast.AST, lines: set[int]) -> set[ast.AST]:
    def is_frozen(node: ast.AST) -> bool:
        match node:
            case ast.Call(func=ast.Name(id=name)) | ast.alias(name=name):
                return name == _FREEZE
            case ast.With(items=items) if any(ast.unparse(item) == _FREEZE for item in items):
                return True
        return isinstance(node, ast.stmt) and node.lineno in lines

    return {inner for node in ast.walk(tree) if is_frozen(node) for inner in ast.walk(node)}


def _fewer(items: list[Any]) -> Iterator[list[Any]]:
    """Without a run of the items, the longest runs first."""
    length = len(items)
    while length:
        yield from (items[:start] + items[start + length :] for start in range(0, len(items), length))
        length //= 2


def _smaller(node: Any) -> Iterator[list[Any]]:
    """What may stand in place of one statement or expression."""
    match node:
        case ast.If() | ast.For() | ast.While() | ast.With() | ast.Try():
            yield from filter(None, (node.body, getattr(node, "orelse", None)))
        case ast.Assign(value=value):
            yield [ast.Expr(value)]
        case ast.BinOp(left=a, right=b) | ast.IfExp(body=a, orelse=b):
            yield from ([a], [b])
        case ast.Call(args=[first, *_]):
            yield [first]
        case ast.Constant(value=int(value)) if value > 1:
            yield from ([ast.Constant(less)] for less in sorted({1, value // 2}))


def _edits(tree: ast.AST) -> Iterator[Edit]:
    """Outer nodes first, and removals before replacements."""
    fields = [(node, name, value) for node in ast.walk(tree) for name, value in ast.iter_fields(node)]
    for node, name, value in fields:
        if isinstance(value, list) and name in ("body", "orelse", "decorator_list", "args", "keywords"):
            for rest in _fewer(value):
                if rest or name != "body":
                    yield node, name, rest
                elif not isinstance(value[0], ast.Pass):
                    yield node, name, [ast.Pass()]
    for node, name, value in fields:
        if isinstance(value, list):
            for n, item in enumerate(value):
                yield from ((node, name, [*value[:n], *new, *value[n + 1 :]]) for new in _smaller(item))
        else:
            yield from ((node, name, new) for (new,) in _smaller(value))


def reduce(source: str, fails: Callable[[str], bool], jobs: int = 1) -> Iterator[str]:
    """Ever smaller programs that still fail."""
    tree, tried = ast.parse(source), set[str]()
    frozen = _frozen(tree, _marked_lines(source))

    def candidates(skipped: int) -> Iterator[tuple[int, Edit, str]]:
        for place, (node, name, new) in itertools.islice(enumerate(list(_edits(tree))), skipped, None):
            old = getattr(node, name)
            setattr(node, name, new)
            text = ast.unparse(tree) + "\n" if node not in frozen and frozen <= set(ast.walk(tree)) else None
            setattr(node, name, old)
            if text and text not in tried:
                tried.add(text)
                yield place, (node, name, new), text

    def first_failing(skipped: int) -> tuple[int, Edit, str] | None:
        rest = candidates(skipped)
        while batch := list(itertools.islice(rest, jobs)):
            if found := list(itertools.compress(batch, list(pool.map(fails, [text for *_, text in batch])))):
                return found[0]
        return None

    place = 0
    with ThreadPoolExecutor(jobs) as pool:
        while best := first_failing(place) or first_failing(0):
            place, edit, text = best
            setattr(*edit)
            yield text


def _prints(text: str, message: str, seconds: float) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "candidate.py")
        file.write_text(text, "utf-8")
        try:
            done = subprocess.run([sys.executable, file], capture_output=True, timeout=seconds, input=b"")
        except subprocess.TimeoutExpired:
            return False
    return message.encode() in done.stdout + done.stderr


def cli_main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("tilelang.autodd", description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("--err-msg", required=True, help="the text that the output must keep")
    parser.add_argument("-o", "--output", type=Path, required=True, help="where the smallest program so far is kept")
    parser.add_argument("--backend", choices=("runner", "subproc"), help="either starts a process for each candidate")
    parser.add_argument("--timeout", type=float, default=60, help="seconds for each candidate")
    parser.add_argument("-j", "--jobs", type=int, default=1)
    args = parser.parse_args(argv)
    source = args.source.read_text("utf-8")
    if not _prints(source, args.err_msg, args.timeout):
        print(f"{args.source} does not print {args.err_msg!r}", file=sys.stderr)
        return 1
    smaller = reduce(source, lambda text: _prints(text, args.err_msg, args.timeout), max(1, args.jobs))
    for text in itertools.chain([source], smaller):
        args.output.write_text(text, "utf-8")
    return 0


if __name__ == "__main__":
    sys.exit(cli_main())
