"""Lets a factory's Python test a size that is left to run time. Each answer becomes a condition of the program."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import FrameType
from typing import TypeVar

from tl2triton.errors import CompileError
from tl2triton.frontend import locations
from tl2triton.ir import build, visit
from tl2triton.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT32
from tl2triton.ir.expr import Const, Expr, Op, Var
from tl2triton.ir.printer import show
from tl2triton.ir.program import Program
from tl2triton.ir.stmt import Assert, Let

_Built = TypeVar("_Built")
_MOST_TESTS = 32


@dataclass
class _Run:
    examples: Mapping[Var, int | None]
    answers: Sequence[bool]
    """For the first tests that no example decides. Later ones hold."""
    guesses: list[tuple[bool, Assert]] = field(default_factory=list)
    checks: dict[Expr, tuple[bool, Assert]] = field(default_factory=dict)
    refusal: CompileError | None = None
    """It stands even if the user's code catches it."""


_CURRENT: ContextVar[_Run | None] = ContextVar("assumptions", default=None)


def is_size(node: Expr) -> bool:
    """Whether a value stands where the user's code would have had a Python number."""
    run = _CURRENT.get()
    return bool(run and node.variables and node.variables <= run.examples.keys() and not node.loads)


def refuse_as_number(node: Expr, caller: FrameType) -> None:
    """Where `caller` converts a value, or makes a key of it: what it did with a number would not show."""
    if (run := _CURRENT.get()) and is_size(node) and locations.is_users(caller.f_code.co_filename):
        run.refusal = CompileError(
            f"Python needs `{show(node)}`, which is known only at run time", locations.innermost()
        )
        raise run.refusal


def answer(node: Expr, caller: FrameType) -> bool | None:
    """The truth of a value that `caller` tests. None unless that is the user's code, and it is made of such sizes."""
    run = _CURRENT.get()
    if not (run and is_size(node) and locations.is_users(caller.f_code.co_filename)):
        return None
    test = build.cast(node, BOOL)
    if test not in run.checks:
        known = visit.substitute(test, {var: build.const(x) for var, x in run.examples.items() if x is not None})
        at = len(run.guesses)
        holds = bool(known.value) if isinstance(known, Const) else at >= len(run.answers) or run.answers[at]
        check = Assert(test if holds else build.unary("not", test), loc=locations.innermost())
        run.checks[test] = holds, check
        run.guesses += [(holds, check)] * (not isinstance(known, Const))
    return run.checks[test][0]


def assuming(
    sizes: Callable[[], Mapping[Var, int | None]], make: Callable[[Sequence[Var]], _Built]
) -> tuple[_Built, list[Assert]]:
    """What `make` builds from the sizes, and the conditions under which it is what it would build from numbers.

    A test follows the sizes' examples. With none, it must be a requirement: its other answer makes the build raise.
    `sizes` gives new variables each time, so that no cache of the user's can skip a test.
    """

    def attempt(answers: Sequence[bool]) -> tuple[_Run, _Built | Exception]:
        token = _CURRENT.set(run := _Run(sizes(), answers))
        try:
            built = make(list(run.examples))
            return run, run.refusal or built
        except Exception as error:
            return run, error
        finally:
            _CURRENT.reset(token)

    run, built = attempt(())
    first = built
    while isinstance(built, Exception):
        answers = [holds for holds, _ in run.guesses]
        if not answers or not answers[-1] or len(answers) > _MOST_TESTS:
            raise built if isinstance(built, CompileError) else first  # type: ignore[misc]
        run, built = attempt([*answers[:-1], False])
    answers = [holds for holds, _ in run.guesses]
    for at, (holds, check) in enumerate(run.guesses):
        other, result = attempt([*answers[:at], not holds])
        if not isinstance(result, Exception) or len(other.guesses) > at + 1:
            names = " ".join(f"-D {var.name}=..." for var in sorted(check.condition.variables, key=lambda x: x.name))
            hint = f"give an example with {names}; the module then refuses the sizes that would build other code"
            raise CompileError(f"what is built depends on whether `{show(check.condition)}`", check.loc, hint)
    return built, [check for _, check in run.checks.values()]


def ranges(program: Program, names: Collection[str]) -> list[Assert]:
    """Conditions under which the kernels' products of these sizes fit 32 bits, as Python's would not have to."""
    shapes = (extent for param in program.params for extent in getattr(param, "shape", ()))
    sizes = {var for extent in shapes for var in extent.variables if var.name in names}
    stmts = [stmt for kernel in program.kernels for stmt in visit.walk(kernel.body)]
    has_doubles = any(buffer.dtype is FLOAT64 for buffer in visit.buffers(stmts))
    bound: dict[Var, Expr] = {}
    found: dict[Expr, Assert] = {}
    for stmt in stmts:
        pending = [visit.substitute(node, bound) for node in visit.expressions(stmt)]
        if (
            isinstance(stmt, Let)
            and (value := visit.substitute(stmt.value, bound)).variables <= sizes
            and not value.loads
        ):
            bound[stmt.var] = value
        for node in pending:
            is_of_sizes = isinstance(node, Op) and node.variables and node.variables <= sizes and not node.loads
            if is_of_sizes and has_doubles and node.dtype is FLOAT32:
                raise CompileError(f"at run time `{show(node)}` would have 32 bits, where Python gave it 64", stmt.loc)
            if is_of_sizes and node.dtype is INT32 and getattr(node, "name", "") in ("mul", "shl"):
                found.setdefault(node, Assert(build.binary("lt", node, INT32.highest), loc=stmt.loc))
            else:
                pending += node.operands
    return list(found.values())
