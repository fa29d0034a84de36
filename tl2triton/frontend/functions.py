"""`T.prim_func` and `T.macro`: running a rewritten function, and collecting the program that it builds."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from types import MethodType
from typing import Any

from tl2triton import limits
from tl2triton.errors import CompileError, Location, UnsupportedError
from tl2triton.frontend import hooks, parameters, rebinding, transformer
from tl2triton.frontend.arrays import Array
from tl2triton.frontend.builder import Builder, activated, active, current
from tl2triton.frontend.locations import blamed
from tl2triton.frontend.source import Source
from tl2triton.frontend.values import Ref, Symbolic, Value, describe, dtype
from tl2triton.ir import build, visit
from tl2triton.ir.dtypes import INT64
from tl2triton.ir.expr import Buffer, Expr, Op, Var
from tl2triton.ir.printer import show
from tl2triton.ir.program import Kernel, Program


@dataclass(frozen=True, eq=False)
class PrimFunc:
    """A built TileLang function."""

    program: Program
    attrs: Mapping[str, Any] = field(default_factory=dict)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(program=state["program"], attrs=state["attrs"])

    @property
    def __name__(self) -> str:
        return self.program.name

    @functools.cached_property
    def params(self) -> list[Value | Array]:
        params = self.program.params
        return [Value(param) if isinstance(param, Var) else Array(param, dtype(param.dtype.name)) for param in params]

    @property
    def buffer_map(self) -> dict[Array, Array]:
        """TileLang's table from a parameter to its buffer; here they are one object."""
        return {param: param for param in self.params if isinstance(param, Array)}

    def with_attr(self, key: str, value: Any) -> PrimFunc:
        program = replace(self.program, name=value) if key == "global_symbol" else self.program
        return PrimFunc(program, {**self.attrs, key: value})

    def script(self, **_: Any) -> str:
        """The tile IR as text."""
        return show(self.program)

    __str__ = script

    def show(self, **_: Any) -> None:
        print(self.script())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError(f"{self.__name__} is a program, not a kernel; call tl2triton.compile({self.__name__}) first")


class Macro:
    """A function that is inlined where it is called. Scalars are passed by value, unless annotated `T.Ref`."""

    def __init__(self, function: Callable[..., Any], anywhere: bool = False) -> None:
        """With `anywhere`, a call outside a build runs the plain function."""
        self._source, self._anywhere = Source(function, active() is not None), anywhere
        functools.update_wrapper(self, function)

    @functools.cached_property
    def _prepared(self) -> tuple[Callable[..., Any], inspect.Signature, set[str]]:
        references = set()
        for name, param in self._source.signature.parameters.items():
            # Other annotations mean nothing on a macro, and need not be valid.
            with contextlib.suppress(Exception):
                if self._source.evaluate(param.annotation) in (Ref, Variable):
                    references.add(name)
        return rewritten(self._source), self._source.signature, references

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._anywhere and active() is None:
            return self._source.function(*args, **kwargs)
        builder = current()
        function, signature, references = self._prepared
        if len(builder.calls) > limits.MAX_MACRO_DEPTH:
            hint = "a macro is inlined, so its recursion must end on a build-time condition"
            raise CompileError(f"macros are nested more than {limits.MAX_MACRO_DEPTH} deep", hint=hint)
        builder.count()
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError as error:
            raise CompileError(f"{function.__name__}{signature}: {error}") from None
        for name, value in bound.arguments.items():
            if name in references:
                bound.arguments[name] = hooks.by_reference(name, value)
            elif isinstance(value, Symbolic):
                bound.arguments[name] = hooks.bind(name, hooks.read(value))
        builder.calls.append(len(builder.frames))
        try:
            return function(*bound.args, **bound.kwargs)
        finally:
            builder.calls.pop()


class _AnyVariable(type):
    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, Value) and isinstance(value.parts[0], Var)


class Variable(Value, metaclass=_AnyVariable):
    """`T.Var(name, dtype)`: a symbolic scalar. As a macro's annotation, it is the old spelling of `T.Ref`."""

    def __init__(self, name: str = "value", element_type: Any = "int32") -> None:
        super().__init__(Var(name, dtype(element_type).element))


def _nested(function: Callable[..., Any]) -> Callable[..., Any]:
    return function if inspect.isgeneratorfunction(function) else Macro(function, anywhere=True)


def rewritten(source: Source) -> Callable[..., Any]:
    return source.rewritten({transformer.HOOKS: hooks, transformer.MACRO: _nested})


def trace(
    source: Source,
    run_time: Mapping[str, Any],
    call: Callable[[dict[str, Any]], Any],
    consts: Mapping[str, int] | None = None,
    probing: bool = False,
) -> tuple[Builder, Any]:
    """Runs `call` on a parameter for each annotation in `run_time`, and gives what was built and returned."""
    builder = Builder(source.function.__name__, sys._getframe(), consts, probing)
    builder.undeclared = source.declarations.keys() & run_time.keys()
    arguments, result = {}, None
    with activated(builder):
        for name, annotation in run_time.items():
            with blamed(source.parameter_location(name)):
                arguments[name] = parameters.parameter(name, source.evaluate(annotation))
        with blamed(source.location()), contextlib.suppress(parameters.ProbeDone):
            # A body that reads its tensors' shapes needs numbers, and has nothing left to declare.
            if not (probing and builder.unknown_consts and not builder.addresses):
                result = call(arguments)
                builder.close(1)  # Ends a kernel that T.launch_thread began.
    builder.root = None
    return builder, result


def collect(source: Source, builder: Builder, result: Any) -> PrimFunc:
    """The function that a finished builder holds."""
    loc = source.location()
    rebinding.warn(builder)
    for start in builder.unfinished_loops:
        raise UnsupportedError(
            "a plain function leaves this run-time loop early", start, "make the function a @T.macro"
        )
    params = [*builder.params.values(), *builder.empties]
    outputs = [params.index(buffer) for buffer in _returned(builder, result, loc)]
    tensors = [param for param in params if isinstance(param, Buffer)]
    nodes = (node for tensor in tensors for node in (*tensor.shape, *(tensor.strides or ())))
    sizes = list(dict.fromkeys(var for node in nodes for var in sorted(node.variables, key=lambda var: var.name)))
    shaped = {
        var: param for var, name in builder.addresses.items() if isinstance(param := builder.params[name], Buffer)
    }
    for var, use in builder.free.items():
        if var not in sizes and var not in params and var not in shaped:
            hint = "a T.dynamic size must appear in the shape or strides of a parameter"
            raise CompileError(f"nothing gives `{var.name}` a value", use, hint)
    _make_distinct([*params, *(size for size in sizes if size not in params), *builder.workspaces])
    program = Program(
        builder.name,
        tuple(params),
        tuple(_with_addresses(kernel, shaped, builder) for kernel in builder.kernels),
        tuple(outputs),
        tuple(builder.workspaces),
        frozenset(builder.params[name] for name in builder.addresses.values()),
        tuple(builder.checks),
        builder.pass_configs,
        tuple(builder.notes),
        loc,
        tuple(builder.c_sources.values()) if any(visit.c_calls(kernel.body) for kernel in builder.kernels) else (),
        host_mapped=tuple(param.name for param in params if param in builder.host_mapped),
    )
    from_end = [position - len(params) for position in outputs]
    implied = {
        "global_symbol": builder.name,
        "tilelang_out_idx": from_end,
        "tilelang_pass_configs": builder.pass_configs,
    }
    return PrimFunc(program, {key: value for key, value in implied.items() if value} | builder.attrs)


def _returned(builder: Builder, result: Any, loc: Location) -> list[Buffer]:
    results = [] if result is None else list(result) if isinstance(result, tuple | list) else [result]
    for item in results:
        if not isinstance(item, Array) or item.buffer not in builder.empties:
            raise CompileError(f"{builder.name} returns {describe(item)}, which is not a tensor from T.empty", loc)
    buffers = [item.buffer for item in results]
    for buffer in builder.empties:
        if buffers.count(buffer) != 1:
            hint = "T.alloc_global gives memory that is not an output"
            raise CompileError(f"{buffer.name} comes from T.empty, so it must be returned, once", buffer.loc, hint)
    return buffers


def _make_distinct(items: list[Buffer | Var]) -> None:
    taken = set()
    for item in items:
        name, count = item.name, 0
        while name in taken:
            count += 1
            name = f"{item.name}_{count}"
        taken.add(name)
        object.__setattr__(item, "name", name)


def _with_addresses(kernel: Kernel, shaped: Mapping[Var, Buffer], builder: Builder) -> Kernel:
    """Where a pointer parameter became a tensor, its uses as a number become that tensor's address."""
    if shaped.keys().isdisjoint(builder.free):
        return kernel
    starts: dict[Expr, Expr] = {
        var: Op("address", (build.load(tensor, [0] * len(tensor.shape)),), INT64) for var, tensor in shaped.items()
    }
    return replace(kernel, body=visit.rewrite_block(kernel.body, lambda node: starts.get(node, node)))


def prim_func(function: Callable[..., Any] | None = None, *, func: Any = None, **_: Any) -> Any:
    """Builds a function now. Each parameter is annotated as a tensor, a pointer or a scalar."""
    if (function := function or func) is None:
        return prim_func
    source = Source(function)
    run_time, fixed = {}, {}
    for name, param in source.signature.parameters.items():
        if name in source.declarations and param.annotation is param.empty:
            run_time[name] = parameters.TensorType
        elif param.annotation is not param.empty:
            run_time[name] = param.annotation
        elif param.default is not param.empty:
            fixed[name] = param.default
        else:
            hint = "annotate it as T.Tensor(shape, dtype), as T.ptr, or with a dtype such as T.int32"
            raise CompileError(f"the parameter {name} has no annotation", source.parameter_location(name), hint)
    body = rewritten(source)
    return collect(source, *trace(source, run_time, lambda arguments: body(**arguments, **fixed)))


def macro(function: Callable[..., Any] | None = None, *, func: Any = None, **_: Any) -> Any:
    """Makes a function that is inlined into the kernels that call it, with its control flow traced."""
    return macro if function is None and func is None else Macro(function or func)
