"""Runs lists of passes.

With `TL2TRITON_VERIFY=1`, as in the tests, the IR is verified after each pass. With `TL2TRITON_DUMP=DIR` it is written
after each, to `DIR/<kernel>.<target>.<n>/<step>-<pass>.<tir or lir>`; n counts the lowerings under that name.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from tl2triton.ir.printer import show
from tl2triton.ir.program import Kernel
from tl2triton.ir.stmt import Stmt
from tl2triton.ir.verify import InvalidIR, verify
from tl2triton.passes.canonicalize.simplify import simplify
from tl2triton.passes.context import Context, Pass
from tl2triton.passes.optimize.overlap import LAUNCHED
from tl2triton.passes.postconditions import REMOVED_BY

IR = TypeVar("IR")

_LONGEST_NAME = 64


class Runner:
    """Takes one kernel through its passes, from tile IR to lowered IR."""

    def __init__(self, kernel: Kernel, context: Context) -> None:
        self.context = context
        self._verifies = os.environ.get("TL2TRITON_VERIFY", "0") not in ("", "0")
        self._dump = _Dump(root, kernel.name, context) if (root := os.environ.get("TL2TRITON_DUMP")) else None
        self._absent: dict[str, Callable[[Stmt], bool]] = {}
        self._verified: Any = None
        self.record("input", kernel)

    def run(self, kernel: Kernel, passes: Iterable[Pass]) -> Kernel:
        """Runs passes on tile IR. `simplify` is skipped where nothing has changed since it last ran."""
        simplified = None
        for step in passes:
            if step is not simplify or kernel.body != simplified:
                kernel = step(kernel, self.context)
            if step is simplify:
                simplified = kernel.body
            self._absent |= REMOVED_BY.get(step, {})
            self.record(step.__name__, kernel)
        return kernel

    def allow(self, step: Pass) -> None:
        """Lets later passes bring back what `step` removed."""
        self._absent = {name: test for name, test in self._absent.items() if name not in REMOVED_BY[step]}

    def run_lowered(
        self,
        ir: IR,
        passes: Iterable[Callable[[IR], IR]],
        show: Callable[[IR], str],
        verify: Callable[[IR], None],
        after: str = "emit",
    ) -> IR:
        """Runs passes on lowered IR as the step `after` left it, given that IR's printer and verifier."""
        self._inspect(after, "lir", ir, show, verify)
        for step in passes:
            ir = step(ir)
            self._inspect(step.__name__, "lir", ir, show, verify)
        return ir

    def record(self, name: str, kernel: Kernel) -> None:
        """Dumps and verifies tile IR, as the step `name` left it."""
        self._inspect(name, "tir", kernel, show, self._verify)

    def _verify(self, kernel: Kernel) -> None:
        state = vars(kernel), len(self._absent)
        if state != self._verified:
            verify(kernel, self.context.program, self._absent, builtins=[LAUNCHED])
            self._verified = state

    def _inspect(self, name: str, suffix: str, ir: IR, show: Callable[[IR], str], verify: Callable[[IR], None]) -> None:
        # The dump comes first, so that it holds the IR that fails.
        if self._dump:
            self._dump.write(f"{name}.{suffix}", show(ir))
        if self._verifies:
            try:
                verify(ir)
            except InvalidIR as error:
                raise InvalidIR(f"after {name}: {error}") from error


class _Dump:
    """A new folder for one lowering of a kernel. Threads and processes may share `root`."""

    def __init__(self, root: str, name: str, context: Context) -> None:
        self.root, self.steps = Path(root), itertools.count()
        stem = re.sub(r"\W", "_", name[:_LONGEST_NAME], flags=re.ASCII) or "kernel"
        with self._writing():
            self.root.mkdir(parents=True, exist_ok=True)
            for number in itertools.count(1):
                self.folder = self.root / f"{stem}.{context.facts.target.name}.{number}"
                with contextlib.suppress(FileExistsError):
                    self.folder.mkdir()
                    break
        self.write("variant.txt", f"{context.facts}\n{context.options}")

    def write(self, name: str, text: str) -> None:
        with self._writing():
            (self.folder / f"{next(self.steps):02}-{name}").write_text(f"{text}\n", "utf-8", "backslashreplace")

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            message = f"TL2TRITON_DUMP must name a folder that can be written, got {str(self.root)!r}: {error.strerror}"
            raise OSError(message) from error
