"""The state of one build: the blocks that are open, and the statements emitted so far."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from types import FrameType
from typing import Any, Literal, TypeVar, cast

from tl2triton import limits
from tl2triton.errors import CompileError, Location, UnsupportedError
from tl2triton.frontend import locations, subexpressions
from tl2triton.frontend.promotion import promote_integers, promoter
from tl2triton.frontend.replicas import replicate_fragments
from tl2triton.ir import build, visit
from tl2triton.ir.algebra import Scope
from tl2triton.ir.dtypes import DType
from tl2triton.ir.expr import Buffer, Expr, Load, Space, Var
from tl2triton.ir.intrinsics import CSource
from tl2triton.ir.program import Kernel, Note
from tl2triton.ir.stmt import Assert, Block, For, If, Jump, Let, Stmt

F = TypeVar("F", bound=Callable[..., Any])
Kind = Literal["function", "kernel", "loop", "parallel", "branch"]


class NoBuildError(CompileError):
    """A name that builds part of a program was called where no program is being built."""


@dataclass(eq=False)
class Frame:
    """An open block. `finish` turns its body into statements of the block around it."""

    kind: Kind
    scope: Scope
    finish: Callable[[Block], Iterable[Stmt]] = tuple
    condition: Expr = build.TRUE
    items: list[Stmt | list[Stmt]] = field(default_factory=list)
    """A list among the items is a place reserved for statements that may be needed later."""
    head: Stmt | None = None
    bound: list[Var] = field(default_factory=list)
    closed: bool = False


@dataclass(eq=False)
class Launch:
    """The `T.Kernel` being built. `kernel` has everything but the body."""

    kernel: Kernel
    thread_extents: tuple[int, ...]
    cluster: tuple[int, ...]
    buffers: set[Buffer] = field(default_factory=set)
    rewrites: list[Callable[[Block], Block]] = field(default_factory=list)
    """What annotations do to the whole body, once it is known."""
    reducing: dict[Buffer, Location | None] = field(default_factory=dict)
    """The reducers that take only updates for now, and the `T.reducer_init` of each."""
    random_stream: Any = None
    numbered_barriers: Any = None
    """The row of mbarriers that a plain number refers to."""

    def annotate(self, name: str, buffer: Buffer, value: Any) -> None:
        changed: dict[str, Any] = {name: {**getattr(self.kernel, name), buffer: value}}
        self.kernel = replace(self.kernel, **changed)

    def join_blocks(self) -> None:
        """Until a kernel does, the blocks of its clusters run apart."""
        size = math.prod(self.cluster)
        if size > limits.MAX_CLUSTER or size & size - 1:
            message = f"a cluster whose blocks meet needs a power of two of them up to {limits.MAX_CLUSTER}, got {size}"
            raise UnsupportedError(message)
        self.kernel = replace(self.kernel, cluster=self.cluster)

    def finished(self, body: Block) -> Kernel:
        """The kernel, with its annotations applied. A tensor's safe value holds for its views too."""
        for reducer, start in self.reducing.items():
            raise CompileError(f"the reducer {reducer.name} is never finalized", start, "call T.finalize_reducer")
        layouts = (*self.kernel.owners.values(), *(getattr(stmt, "layout", None) for stmt in visit.walk(body)))
        places = (layout.thread for layout in layouts if layout)
        for node in (*self.kernel.grid, self.kernel.condition, *self.kernel.safe_values.values(), *places):
            check_size(node)
        for rewrite in (promote_integers, *self.rewrites):
            body = rewrite(body)
        for tensor, value in self.kernel.safe_values.items():
            for view in visit.buffers(body):
                if view.root is tensor.root and view not in self.kernel.safe_values:
                    self.annotate("safe_values", view, build.cast(value, view.dtype))
        return replicate_fragments(replace(self.kernel, body=body))


class Builder:
    """Collects one program. `consts` are the values of `T.const` names; while `probing`, kernels are skipped."""

    def __init__(self, name: str, root: FrameType | None, consts: Mapping[str, int] | None, probing: bool) -> None:
        self.name, self.root, self.consts, self.probing = name, root, consts, probing
        self.unknown_consts: dict[str, Var] = {}
        self.params: dict[str, Buffer | Var] = {}
        self.addresses: dict[Var, str] = {}
        """The variable of each pointer parameter, and the parameter's name."""
        self.host_mapped: set[Buffer] = set()
        self.undeclared: set[str] = set()
        self.empties: list[Buffer] = []
        self.workspaces: list[Buffer] = []
        self.kernels: list[Kernel] = []
        self.checks: list[Assert] = []
        self.assumptions: list[Expr] = []
        self.c_sources: dict[str, CSource] = {}
        """The CUDA C that has been imported, by its text."""
        self.notes: list[Note] = []
        self.pass_configs: dict[str, Any] = {}
        self.attrs: dict[str, Any] = {}
        self.attributes: dict[str, Any] = {}
        """The subject of each open `T.attr`, by its key."""
        self.frames = [Frame("function", Scope())]
        self.calls = [1]
        """For the function and each macro being run, how many frames were open when it began."""
        self.launch: Launch | None = None
        self.returned_early = False
        self.unfinished_loops: list[Location | None] = []
        self.free: dict[Var, Location | None] = {}
        """Variables that no statement binds, and where each was first used."""
        self.unnamed: set[Var | Buffer] = set()
        self.effects: dict[Var, list[Stmt]] = {}
        """The statements behind each result of the expression being evaluated; see `frontend.lazy`."""
        self.bindings: dict[int, Any] = {}
        """What each Python variable was last bound to, by the identity of its cell; see `frontend.rebinding`."""
        self.stepped: dict[Any, None] = {}
        self.warnings: dict[Location | None, str] = {}
        self._from_thread: dict[Var, Expr] = {}
        """The value of each name that is computed from the thread index."""
        self._bound: set[Var] = set()
        self._expired: set[Var] = set()
        self._count = 0

    @property
    def scope(self) -> Scope:
        return self.frames[-1].scope

    @property
    def in_parallel(self) -> bool:
        return any(frame.kind == "parallel" for frame in self.frames)

    def here(self) -> Location | None:
        return locations.running(self.root)

    def launched(self, what: str = "this") -> Launch:
        if self.launch is None:
            raise UnsupportedError(f"{what} must be inside `with T.Kernel(...)`", hint="only kernels run on the device")
        return self.launch

    def note(self, subject: str, decision: str, reason: str = "") -> None:
        note = Note("annotation", subject, decision, reason, self.here())
        if note not in self.notes:
            self.notes.append(note)

    def import_c(self, text: str) -> None:
        self.c_sources.setdefault(text, CSource(text, self.here()))

    # Names

    def variable(self, default_name: str, dtype: Any) -> Var:
        """A new variable, which takes the first Python name that it is bound to."""
        var = Var(default_name, dtype)
        self.unnamed.add(var)
        return var

    def christen(self, item: Var | Buffer | Expr, name: str) -> None:
        if item in self.unnamed and name != "_":
            self.unnamed.remove(item)  # type: ignore[arg-type]
            object.__setattr__(item, "name", name)

    # Statements

    def check(self, node: Expr, own: Iterable[Var] = ()) -> None:
        """Checks that everything in an expression exists here."""
        for var in node.variables & self._expired:
            raise outside_its_block(var.name)
        for var in node.variables.difference(self._bound, self.free, own):
            self.free[var] = self.here()
        for load in node.loads:
            if not load.buffer.on_chip:
                continue
            if load.buffer.root not in self.launched().buffers:
                raise CompileError(f"{load.buffer.name} belongs to another T.Kernel", hint="pass data in a tensor")
            if load.buffer.root in self.launched().reducing:
                message = f"the reducer {load.buffer.name} is read or written before T.finalize_reducer"
                raise CompileError(message, hint="until then it takes only T.reducer_update")

    def emit(self, stmt: Stmt, into: list[Stmt] | None = None) -> None:
        """Appends a statement to the open block, or to a place reserved before."""
        self.launched()
        self.effects.clear()
        stmt = self._admitted(stmt, into)
        self.bind(visit.bound_by(stmt))
        if isinstance(stmt, Let):
            self.scope.bind(stmt)
            if self._reads_thread(stmt.value):
                self._from_thread[stmt.var] = stmt.value
        (self.frames[-1].items if into is None else into).append(stmt)

    def _admitted(self, stmt: Stmt, into: list[Stmt] | None = None) -> Any:
        self.count()
        if any(node.is_bulky for node in visit.expressions(stmt)):
            stmt = visit.map_expressions(stmt, functools.partial(self.in_pieces, within=stmt, into=into))
        for node in visit.expressions(stmt):
            check_size(node)
            self.check(node, visit.bound_by(stmt))
        object.__setattr__(stmt, "loc", stmt.loc or self.here())
        return stmt

    def in_pieces(self, node: Expr, within: Stmt | None = None, into: list[Stmt] | None = None) -> Expr:
        """`node`, with parts of it bound to variables first if it is bulky. `within` is the statement that holds it."""
        if not node.is_bulky or self.launch is None:
            return node
        pinned: set[Expr] = set(visit.bound_by(within)) if within else set()
        if isinstance(within, For) and node is within.stop:
            # A loop reads such a bound again in each iteration.
            pinned.update(load for load in node.loads if load.buffer.space is Space.LOCAL)
        bindings, node = subexpressions.split(promoter()(node), pinned.__contains__, self._is_inside)
        for var, value in bindings:
            self.emit(Let(var, value), into)
        return node

    def _is_inside(self, load: Load) -> bool:
        """Whether a load is checked by its buffer, or known to be in range."""
        if not load.buffer.on_chip:
            return load.buffer.space is Space.GLOBAL
        ranges = zip(map(self.scope.bounds, load.indices), load.buffer.dims, strict=True)
        return all(low >= 0 and high < size for (low, high), size in ranges)

    def count(self) -> None:
        self._count += 1
        if self._count > limits.MAX_STATEMENTS:
            hint = "Python loops and macros are unrolled; use T.serial or range for a long loop"
            raise CompileError(f"the program has more than {limits.MAX_STATEMENTS:,} statements", hint=hint)

    def bind(self, variables: Iterable[Var]) -> None:
        for var in variables:
            self._bound.add(var)
            self.frames[-1].bound.append(var)

    def snapshot(self, node: Expr, into: list[Stmt] | None = None) -> Expr:
        """A variable that keeps the value which `node` has now."""
        var = self.variable("value", node.dtype)
        self.emit(Let(var, node), into)
        return var

    def local(self, name: str, element: DType, shape: tuple[Expr, ...] = ()) -> Buffer:
        buffer = Buffer(name, element, shape, Space.LOCAL, loc=self.here())
        self.launched().buffers.add(buffer)
        return buffer

    def settled(self, node: Expr) -> Expr:
        """`node`, or a snapshot of it if a later write could change it."""
        if node.loads and self.launch is None:
            raise UnsupportedError("a tensor's elements can be read only inside `with T.Kernel(...)`")
        return self.snapshot(node) if node.loads else node

    def expanded(self, node: Expr) -> Expr:
        """`node` with the names of pure expressions replaced by those expressions."""
        definitions = self.scope.definitions
        return visit.substitute(node, {v: self.expanded(definitions[v]) for v in node.variables if v in definitions})

    def on_this_path(self, condition: Expr) -> Expr:
        """`condition` where the open branches are taken, and true elsewhere."""
        taken = build.all_of(frame.condition for frame in self.frames if frame.kind != "kernel")
        return build.binary("or", build.unary("not", taken), condition)

    def require(self, condition: Expr, message: str, formatted: str = "") -> None:
        """Adds a check that each call makes before it launches anything."""
        check_size(condition)
        self.check(self.settled(condition))
        self.checks.append(Assert(self.on_this_path(condition), message, formatted, loc=self.here()))

    def is_known_at_launch(self, node: Expr) -> bool:
        return not node.loads and node.variables.isdisjoint(self._bound)

    def is_always_reached(self) -> bool:
        """Whether every thread of the open kernel comes here."""
        frame = self.frames[-1]
        earlier = visit.walk(item for item in frame.items if isinstance(item, Stmt))
        return frame.kind == "kernel" and not any(isinstance(s, Jump) and s.kind == "return" for s in earlier)

    def _reads_thread(self, node: Expr) -> bool:
        return any(var is self.launched().kernel.thread or var in self._from_thread for var in node.variables)

    def differs_by_thread(self, node: Expr) -> bool:
        """Whether the thread index gives `node` several values among the threads that the open branches let through."""
        if not self._reads_thread(node):
            return False

        kernel, guard = self.launched().kernel, build.all_of(frame.condition for frame in self.frames)
        needed = {*node.variables, *guard.variables}
        for var, value in reversed(self._from_thread.items()):
            needed.update(value.variables if var in needed else ())
        names = [var for var in self._from_thread if var in needed]

        def in_thread(thread: int) -> Iterator[Expr]:
            known: dict[Var, Expr] = {kernel.thread: build.const(thread)}
            for var in names:
                known[var] = visit.substitute(self._from_thread[var], known)
            if visit.substitute(guard, known) is not build.FALSE:
                yield visit.substitute(node, known)

        found = (value for thread in range(kernel.threads) for value in in_thread(thread))
        first = next(found, None)
        return any(other is not first for other in found)

    # Blocks

    def open(self, kind: Kind, finish: Callable[[Block], Iterable[Stmt]] = tuple, when: Expr = build.TRUE) -> Frame:
        self.effects.clear()
        self.frames.append(Frame(kind, self.scope.assuming(when), finish, when))
        return self.frames[-1]

    def open_statement(self, kind: Kind, head: Stmt, finish: Callable[[Any], Iterable[Stmt]] | None = None) -> None:
        """Opens the body of `head`. `finish` may replace the completed statement."""
        self.launched()
        head = self._admitted(head)
        self.scope.bind(head)

        def completed(body: Block) -> Iterable[Stmt]:
            stmt = replace(head, body=body)  # type: ignore[call-arg]
            return () if not body else finish(stmt) if finish else (stmt,)

        self.open(kind, completed, head.condition if isinstance(head, If) else build.TRUE).head = head
        self.bind(visit.bound_by(head))

    def take(self, frame: Frame) -> Block:
        """Closes a block and those still open inside it, and gives its body."""
        self.close(self.frames.index(frame) + 1)
        self.frames.pop()
        frame.closed = True
        self.effects.clear()
        self._expired.update(frame.bound)
        body = [stmt for item in frame.items for stmt in (item if isinstance(item, list) else (item,))]
        end = next((n + 1 for n, stmt in enumerate(body) if isinstance(stmt, Jump)), len(body))
        return tuple(body[:end])

    def close(self, depth: int) -> None:
        """Closes blocks until `depth` are open."""
        while len(self.frames) > depth:
            frame = self.frames[-1]
            done = frame.finish(self.take(frame))
            self.frames[-1].items.extend(done)

    @contextmanager
    def nested(self) -> Iterator[None]:
        """Closes the blocks that are opened inside."""
        depth = len(self.frames)
        yield
        self.close(depth)

    def guard(self, condition: Expr) -> None:
        """Opens an `If`, unless the condition is known to hold."""
        if not self.scope.proves(condition):
            self.open_statement("branch", If(condition, ()))


def check_size(node: Expr) -> None:
    if node.size > limits.MAX_EXPRESSION_NODES:
        message = f"this expression has more than {limits.MAX_EXPRESSION_NODES:,} operations when written out"
        raise UnsupportedError(message, hint="compute it in Python and pass it as a scalar, or inside the kernel")


def outside_its_block(name: str) -> CompileError:
    hint = "a plain name does not outlive its block; allocate `T.alloc_var(dtype)` before the block and assign to that"
    return CompileError(f"`{name}` is used outside the loop, branch or kernel that binds it", hint=hint)


_ACTIVE: ContextVar[Builder | None] = ContextVar("tl2triton_builder", default=None)


def active() -> Builder | None:
    return _ACTIVE.get()


def current() -> Builder:
    builder = _ACTIVE.get()
    if builder is None:
        hint = "decorate the function with @T.prim_func or @tl2triton.kernel, or call it from one that is"
        raise NoBuildError("no program is being built here", hint=hint)
    return builder


def locating(function: F) -> F:
    """For what may run outside a build, as annotations do: gives its errors the line of the user's call."""

    @functools.wraps(function)
    def located(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except CompileError as error:
            if error.loc is None and active() is None:
                error.loc = locations.innermost()
            raise

    return cast(F, located)


@contextmanager
def activated(builder: Builder | None) -> Iterator[None]:
    token = _ACTIVE.set(builder)
    try:
        yield
    finally:
        _ACTIVE.reset(token)
