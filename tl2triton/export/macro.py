"""A `T.macro` as a `@triton.jit` device function."""

from __future__ import annotations

import inspect
from dataclasses import replace
from typing import Any

import tl2triton.language as T
from tl2triton.backends.tile.pipeline import lower_device_function
from tl2triton.codegen.function import DeviceCode
from tl2triton.codegen.names import Names
from tl2triton.codegen.printer import to_source
from tl2triton.errors import CompileError, UnsupportedError, located
from tl2triton.frontend import functions, values
from tl2triton.frontend.arrays import Array
from tl2triton.frontend.builder import current
from tl2triton.frontend.parameters import TensorType
from tl2triton.frontend.source import Source
from tl2triton.ir import build, visit
from tl2triton.ir.expr import Buffer, Space, Var
from tl2triton.ir.program import Kernel, Program
from tl2triton.ir.stmt import Jump, Parallel, Store
from tl2triton.passes.canonicalize.views import resolve_views
from tl2triton.passes.context import Context
from tl2triton.passes.subbyte.unpack import unpack_subbyte
from tl2triton.runtime.variant import load_module


def export_macro(macro: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A `@triton.jit` function that a hand-written Triton kernel can call.

    The arguments describe a call of the macro: `T.Tensor(shape, dtype)` for a tile, a dtype such as `T.float32` for
    a scalar, and anything else for a value that is fixed now. The function takes the tiles and scalars in the
    macro's order. It returns what the macro returns, then each tile that the macro changed. See
    [TileLang inside Triton](interop.md#tilelang-inside-triton).
    """
    source = Source(macro)
    bound = source.signature.bind(*args, **kwargs)
    traced = _Traced(macro if isinstance(macro, functions.Macro) else functions.Macro(macro), bound)
    program = traced.run(source)
    with located(program.loc):
        kernel, inputs, outputs = _enclosed(program, traced.inputs, traced.returned)
        lowered = lower_device_function(kernel, program, inputs, outputs)
        code = DeviceCode(Names())
        function = code.function(program.name, dict.fromkeys(lowered.params), lowered.body)
    return load_module(to_source([*code.imports(), *code.definitions, function]))[function.name]


class _Traced:
    """One call of a macro, as the body of a kernel with one block."""

    def __init__(self, macro: functions.Macro, bound: inspect.BoundArguments) -> None:
        self._macro, self._bound = macro, bound
        self.inputs: list[Buffer | Var] = []
        self.returned: list[Any] = []

    def run(self, source: Source) -> Program:
        scalars = {name: kind for name, kind in self._bound.arguments.items() if isinstance(kind, values.dtype)}
        builder, _ = functions.trace(source, scalars, self._call)
        return functions.collect(source, builder, None).program

    def _call(self, scalars: dict[str, Any]) -> None:
        arguments = self._bound.arguments
        with T.Kernel(1):
            for name, kind in arguments.items():
                if isinstance(kind, TensorType):
                    arguments[name] = _tile(name, kind.shape, kind.dtype)
                    self.inputs.append(arguments[name].buffer)
                elif name in scalars:
                    arguments[name] = scalars[name]
                    self.inputs.append(values.expr(scalars[name]))  # type: ignore[arg-type]
            result = self._macro(*self._bound.args, **self._bound.kwargs)
            results = () if result is None else result if isinstance(result, tuple | list) else (result,)
            self.returned = [_held(item) for item in results]


def _tile(name: str, shape: Any, dtype: Any) -> Array:
    tile = T.alloc_fragment(shape, dtype)
    current().christen(tile.buffer, name)
    return tile


def _held(result: Any) -> Buffer:
    """The tile that holds one of the macro's results."""
    if isinstance(result, Array) and result.buffer.space in (Space.FRAGMENT, Space.SHARED) and not result.buffer.base:
        return result.buffer
    if not isinstance(result, values.Value):
        message = f"an exported macro returns {values.describe(result)}"
        raise UnsupportedError(message, hint="return whole tiles and run-time scalars")
    tile = _tile("result", (), result.dtype)
    tile[()] = result
    return tile.buffer


def _enclosed(
    program: Program, given: list[Any], returned: list[Buffer]
) -> tuple[Kernel, list[Buffer | Var], list[Buffer]]:
    """The kernel between copies from and to the caller's tiles, so that passes may reshape or replace its own."""
    kernel = program.kernels[0]
    changed = visit.written(kernel.body)
    results = [*returned, *(tile for tile in given if tile in changed and tile not in returned)]
    if not results:
        raise CompileError(f"{program.name} returns nothing and changes no tile")
    for stmt in visit.walk(kernel.body):
        if isinstance(stmt, Jump) and stmt.kind == "return":
            raise UnsupportedError("an exported macro cannot end its caller's threads", stmt.loc)
    sources = {tile: replace(tile, loc=None) for tile in given if isinstance(tile, Buffer)}
    targets = [replace(tile, loc=None) for tile in results]
    copies_in, copies_out = map(_copy, sources.values(), sources), map(_copy, results, targets)
    kernel = replace(kernel, body=(*copies_in, *kernel.body, *copies_out))
    native = visit.buffers(unpack_subbyte(resolve_views(kernel, Context(program)), Context(program)).body)
    for tile in (*sources.values(), *targets):
        if tile not in native:
            raise UnsupportedError(f"{tile.name} is {tile.dtype}, which Triton lacks", hint="use uint8, and T.view")
    return kernel, [sources.get(item, item) for item in given], targets


def _copy(source: Buffer, target: Buffer) -> Parallel:
    axes = tuple(Var("i") for _ in source.shape)
    return Parallel(axes, source.shape, (Store(build.load(target, axes), build.load(source, axes)),))
