"""Runs `@triton.jit` functions on CPU memory, in Triton's interpreter, corrected to compute what a GPU does.

This file and `compiler.py` are the only ones that use Triton's private API.
"""

from __future__ import annotations

import ast
import builtins
import dataclasses
import functools
import importlib
import inspect
import itertools
import sys
import textwrap
import threading
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import triton.language as tl
from triton.language.extra import libdevice
from triton.language.extra.cuda import libdevice as cuda_libdevice
from triton.runtime import interpreter as stock
from triton.runtime.jit import JITFunction, mangle_type

from tl2triton import syntax
from tl2triton.errors import UnsupportedError
from tl2triton.interpreter import numerics
from tl2triton.interpreter.cooperative import Turns

LANGUAGE_LOCK = threading.RLock()
"""The interpreter patches `triton.language` while it runs, so whatever reads Triton source holds this lock."""

_ABSENT = object()
_Handle = stock.TensorHandle
_JIT_TYPES = (JITFunction, stock.InterpretedFunction)
_builder = stock.interpreter_builder
_semantic = stock.interpreter_semantic
_READ_MULTIPROCESSOR = "mov.u32 $0, %smid;"
"""The one line of assembly that generated code has. The CPU counts as multiprocessor 0."""


class DeviceAssertionError(AssertionError, RuntimeError):
    """A device assertion failed on the CPU. On a GPU, torch reports a RuntimeError."""


def _numbers(handle: Any) -> np.ndarray:
    return numerics.decode(handle.data, handle.dtype.scalar.name)


def _handle(numbers: Any, dtype: Any, toward_zero: bool = False) -> Any:
    scalar = dtype.scalar
    return _Handle(numerics.encode(np.asarray(numbers), scalar.name, _held(scalar), toward_zero), scalar)


_HELD: dict[str, np.dtype] = {}


def _held(scalar: Any) -> np.dtype:
    if scalar.name not in _HELD:
        _HELD[scalar.name] = stock._get_np_dtype(scalar)
    return _HELD[scalar.name]


def _contiguous(handle: Any) -> Any:
    """The native atomics ignore strides."""
    return _Handle(np.ascontiguousarray(handle.data), handle.dtype)


def _tensor(handle: Any, shape: Sequence[int]) -> Any:
    if not shape:
        return tl.tensor(_Handle(handle.data.reshape(1), handle.dtype), handle.dtype)
    return tl.tensor(handle, tl.block_type(handle.dtype, list(shape)))


class _Builder(stock.InterpreterBuilder):
    """The stock builder treats bf16 and fp8 as integers, and differs from a GPU on NaN and on rounding."""

    turns: Turns | None = None

    def get_bf16(self, value: float) -> Any:
        return _handle([value], tl.bfloat16)

    def get_all_ones_value(self, dtype: Any) -> Any:
        return _handle([-1], dtype)

    def cast_impl(self, source: Any, dtype: Any) -> Any:
        return _handle(_numbers(source), dtype)

    def create_fp_to_fp(self, source: Any, dtype: Any, rounding: Any) -> Any:
        return _handle(_numbers(source), dtype, rounding is not None and rounding.name == "RTZ")

    def binary_op(self, left: Any, right: Any, op: Any) -> Any:
        a, b = _numbers(left), _numbers(right)
        if a.dtype == np.bool_:
            return _handle(op(a.astype(np.int8), b.astype(np.int8)) & 1, tl.int1)
        result = op(a, b)
        return _handle(result, tl.int1 if result.dtype == np.bool_ else left.dtype)

    def unary_op(self, operand: Any, op: Any) -> Any:
        numbers = _numbers(operand)
        return _handle(op(numbers.astype(np.float64) if numbers.dtype.kind == "f" else numbers), operand.dtype)

    def create_rsqrt(self, operand: Any) -> Any:
        return self.unary_op(operand, lambda x: 1 / np.sqrt(x))

    def create_minnumf(self, left: Any, right: Any) -> Any:
        return self.binary_op(left, right, np.fmin)

    def create_maxnumf(self, left: Any, right: Any) -> Any:
        return self.binary_op(left, right, np.fmax)

    def create_clampf(self, x: Any, low: Any, high: Any, propagate_nan: Any) -> Any:
        larger, smaller = (np.fmax, np.fmin) if propagate_nan.name == "NONE" else (np.maximum, np.minimum)
        return self.binary_op(self.binary_op(x, low, larger), high, smaller)

    def create_fma(self, a: Any, b: Any, c: Any) -> Any:
        return _handle(_numbers(a).astype(np.float64) * _numbers(b) + _numbers(c), c.dtype)

    def create_dot(self, a: Any, b: Any, accumulator: Any, *_: Any) -> Any:
        return _handle(numerics.product(_numbers(a), _numbers(b), _numbers(accumulator)), accumulator.dtype)

    def create_atomic_rmw(self, op: Any, pointers: Any, value: Any, mask: Any, order: Any, scope: Any) -> Any:
        pointers, value, mask = map(_contiguous, (pointers, value, mask))
        if value.dtype.scalar in (tl.float16, tl.bfloat16):
            return self._add_in_rounds(pointers.data, value, mask.data)
        return super().create_atomic_rmw(op, pointers, value, mask, order, scope)

    def create_atomic_cas(self, pointers: Any, expected: Any, value: Any, order: Any, scope: Any) -> Any:
        return super().create_atomic_cas(*map(_contiguous, (pointers, expected, value)), order, scope)

    def _add_in_rounds(self, addresses: np.ndarray, value: Any, mask: np.ndarray) -> Any:
        """An atomic add of 16-bit floats. Each round updates any one address once."""
        previous = np.zeros(addresses.shape, value.data.dtype)
        pending = np.flatnonzero(mask)
        while pending.size:
            where, first = np.unique(addresses.flat[pending], return_index=True)
            lanes, everywhere = pending[first], np.ones(where.shape, bool)
            old = stock._interpreter.load(where, everywhere, previous.flat[lanes], previous.dtype)
            new = self.create_fadd(_Handle(old, value.dtype), _Handle(value.data.flat[lanes], value.dtype))
            stock._interpreter.store(where, new.data, everywhere)
            previous.flat[lanes] = old
            pending = np.delete(pending, first)
        return _Handle(previous, value.dtype)

    def create_descriptor_reduce(self, kind: Any, descriptor: Any, value: Any, offsets: Any) -> None:
        pointers, inside = descriptor.materialize_pointers(offsets)
        dtype = value.dtype.scalar
        prefix = "F" if dtype.is_floating() else "U" if dtype.is_int_unsigned() and kind.name in ("MIN", "MAX") else ""
        op, mask = getattr(stock._ir.ATOMIC_OP, prefix + kind.name), _Handle(np.asarray(inside.data), tl.int1)
        self.create_atomic_rmw(op, pointers, value, mask, stock._ir.MEM_SEMANTIC.RELAXED, None)

    def create_assert(self, condition: Any, message: str) -> None:
        if not condition:
            raise DeviceAssertionError(f"device assertion failed in program {self.grid_idx}: {message}")

    def create_print(self, prefix: str, as_hex: bool, values: Any, signed: Any) -> None:
        prefix = prefix.replace("%%", "%")  # On a GPU it is part of printf's format.
        shown = [
            _handle(_numbers(v), tl.float32) if v.dtype.scalar.name in numerics.HELD_AS_BITS else v for v in values
        ]
        if not values:
            print(f"{self.grid_idx}{prefix}")
        super().create_print(prefix, as_hex, shown, signed)

    def create_inline_asm(self, text: str, *_: Any) -> Any:
        if text == _READ_MULTIPROCESSOR:
            return SimpleNamespace(get_result=lambda position: _handle([0], tl.int32))
        raise UnsupportedError("inline assembly runs only on a GPU", hint="pass CUDA tensors")

    def hand_over(self) -> None:
        """Lets the other programs of a cooperative launch run."""
        if self.turns:
            program = self.grid_idx  # type: ignore[has-type]
            self.turns.hand_over()
            self.grid_idx = program


def _combine(function: Any, dtypes: Sequence[Any], *sides: Sequence[np.ndarray]) -> list[np.ndarray]:
    operands = (_tensor(_Handle(x, t), x.shape) for side in sides for x, t in zip(side, dtypes, strict=True))
    results = function(*operands)
    return [result.handle.data for result in (results if len(dtypes) > 1 else (results,))]


def _reduce(input: Any, axis: Any, combine_fn: Any, keep_dims: Any = False, **_: Any) -> Any:
    """A tree of whole-tile combinations; the stock reduction calls a custom function once for each element."""
    tiles = [input] if isinstance(input, tl.tensor) else list(input)
    axis, dtypes, shape = getattr(axis, "value", axis), [tile.dtype for tile in tiles], tiles[0].handle.data.shape
    rows = [t.handle.data.reshape(-1) if axis is None else np.moveaxis(t.handle.data, axis, 0) for t in tiles]
    while len(rows[0]) > 1:
        rows = _combine(combine_fn, dtypes, [x[0::2] for x in rows], [x[1::2] for x in rows])
    kept = [1 if axis is None or dim == axis % len(shape) else extent for dim, extent in enumerate(shape)]
    final = kept if keep_dims else rows[0].shape[1:]
    results = [_tensor(_Handle(np.array(x).reshape(final), t), final) for x, t in zip(rows, dtypes, strict=True)]
    return results[0] if isinstance(input, tl.tensor) else tuple(results)


def _scan(input: Any, axis: Any, combine_fn: Any, reverse: Any = False, **_: Any) -> Any:
    tiles = [input] if isinstance(input, tl.tensor) else list(input)
    axis, dtypes, step = getattr(axis, "value", axis), [tile.dtype for tile in tiles], -1 if reverse else 1
    results = [tile.handle.data.copy() for tile in tiles]
    rows = [np.moveaxis(result, axis, 0)[::step] for result in results]
    for distance in (1 << level for level in range(len(rows[0]).bit_length() - 1)):
        # Tiles keep a power-of-two shape, so the first `distance` rows are combined too, and thrown away.
        combined = _combine(combine_fn, dtypes, [np.roll(x, distance, 0) for x in rows], rows)
        for row, new in zip(rows, combined, strict=True):
            row[distance:] = new[distance:]
    scanned = [_tensor(_Handle(x, t), x.shape) for x, t in zip(results, dtypes, strict=True)]
    return scanned[0] if isinstance(input, tl.tensor) else tuple(scanned)


def _range(arg1: Any, arg2: Any = None, step: Any = None, **_: Any) -> Iterator[Any]:
    """A loop's index is a tensor, as in compiled code, so its division truncates."""
    bounds = (0, arg1) if arg2 is None else (arg1, arg2)
    tensors = [_semantic.to_tensor(bound) for bound in (*bounds, 1 if step is None else step)]
    dtype = functools.reduce(_semantic.integer_promote_impl, (tensor.dtype for tensor in tensors))
    return (_semantic.scalar_constant(index, dtype) for index in range(*tensors))


def _libdevice_function(name: str) -> Callable[..., Any]:
    def function(*args: Any, **_: Any) -> Any:
        if name not in numerics.LIBDEVICE:
            raise UnsupportedError(f"libdevice.{name} runs only on a GPU", hint="pass CUDA tensors")
        compute, result_type = numerics.LIBDEVICE[name]
        tensors = [_semantic.to_tensor(arg) for arg in args]
        result = compute(*np.broadcast_arrays(*(_numbers(tensor.handle) for tensor in tensors)))
        dtype = tl.str_to_ty(result_type, None) if result_type else tensors[0].dtype
        return _tensor(_handle(result, dtype), result.shape if any(t.type.is_block() for t in tensors) else ())

    return function


_LIBDEVICE = {name: _libdevice_function(name) for name in vars(libdevice) if not name.startswith("_")}


def _on_tensors(python: Callable[..., Any], name: str) -> Callable[..., Any]:
    """Python's `min` or `max` as compiled code has it."""

    def function(*args: Any) -> Any:
        return (
            functools.reduce(getattr(tl, name), args) if any(isinstance(a, tl.tensor) for a in args) else python(*args)
        )

    return function


def _logical(name: str, first: Any, rest: Callable[[], Any]) -> Any:
    """`and` or `or`, which compiled code applies to each element of a tensor."""
    if isinstance(first, tl.tensor):
        return getattr(first, f"logical_{name}")(_semantic.to_tensor(rest()))
    return rest() if bool(first) == (name == "and") else first


class _Rewriter(stock.ASTTransformer):
    def visit_Assign(self, node: ast.Assign) -> Any:
        return super().visit_Assign(self.generic_visit(node))

    def visit_While(self, node: ast.While) -> ast.AST:
        """A loop that waits for another program lets it run."""
        self.generic_visit(node)
        node.body.append(ast.Expr(ast.Call(ast.Name("__hand_over", ast.Load()), [], [])))
        return node

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        name = ast.Constant(type(node.op).__name__.lower())
        result, *others = map(self.visit, node.values)
        for other in others:
            later = ast.Lambda(ast.arguments([], [], None, [], [], None, []), other)
            result = ast.Call(ast.Name("__logical", ast.Load()), [name, result, later], [])
        return result


_NAMES = {
    "range": _range,
    "min": _on_tensors(builtins.min, "minimum"),
    "max": _on_tensors(builtins.max, "maximum"),
    "interpreter_semantic": _semantic,
    "_InterpreterComparison": getattr(stock, "_InterpreterComparison", None),
    "__logical": _logical,
    "__hand_over": lambda: _builder.hand_over(),
}


def _imported(value: Any) -> Any:
    """What a function that was imported by name, and so escapes the patches, is in the interpreter."""
    if inspect.isfunction(value) and (value.__module__ or "").endswith(".libdevice"):
        return _LIBDEVICE.get(value.__name__, value)
    if inspect.isfunction(value) and tl.core.is_builtin(value):
        return functools.partial(value, _semantic=_semantic)
    return value


def _as_python(jit: Any) -> Callable[..., Any]:
    """A jit function's body as a Python function over the interpreter's tensors."""
    if "_interpreted" not in vars(jit):
        function = jit.fn
        lines, first = (
            (jit.raw_src, jit.starting_line_number) if hasattr(jit, "src") else inspect.getsourcelines(function)
        )
        tree: Any = syntax.parse(textwrap.dedent("".join(lines)))
        definition = tree.body[0]
        definition.decorator_list, definition.returns, definition.args.defaults = [], None, []
        for argument in definition.args.args:
            argument.annotation = None
        tree = ast.increment_lineno(ast.fix_missing_locations(_Rewriter().visit(tree)), first - 1)
        seen = {**function.__globals__, **inspect.getclosurevars(function).nonlocals}
        names, made = {**_NAMES, **{name: _imported(value) for name, value in seen.items()}}, dict[str, Any]()
        exec(compile(tree, function.__code__.co_filename, "exec"), names, made)
        jit._interpreted = made[definition.name]
        jit._interpreted.__defaults__ = function.__defaults__
    return jit._interpreted


def _call(jit: Any, *args: Any, **keywords: Any) -> Any:
    is_printer = len(args) == len(_PRINTER_PARAMS) and jit.arg_names == _PRINTER_PARAMS
    return (_print_lines if is_printer else _as_python(jit))(*args, **keywords)


def _print_lines(line: str, label: str, has_value: bool, ptx: str, turn: Any, fields: Any) -> None:
    """Stands for the generated helper with these parameters, and writes what its PTX does."""
    tiles = (_semantic.to_tensor(tile).handle.data for tile in (turn, *fields))
    turns, *columns = (tile.ravel() for tile in np.broadcast_arrays(*tiles))
    rows = zip(*(column[turns != np.iinfo(np.int32).min].tolist() for column in columns), strict=True)
    sys.stdout.writelines(f"{line % row}\n" for row in rows)


_PRINTER_PARAMS = list(inspect.signature(_print_lines).parameters)


_OPERATORS = ("add", "sub", "mul", "truediv", "floordiv", "mod", "lshift", "rshift", "and", "or", "xor", "lt", "gt")


def _deferring(operator: Callable[..., Any]) -> Callable[..., Any]:
    """A constexpr's operator that leaves it to a tensor on its right, as the compiler does."""
    return lambda left, right: NotImplemented if isinstance(right, tl.tensor) else operator(left, right)


@functools.cache
def _patches() -> list[tuple[Any, str, Any]]:
    """Every attribute that is replaced while the interpreter runs."""
    # These bind names of `triton.language` as they load, and Triton would first load them while it is patched.
    for module_name in ("triton.compiler.code_generator", "triton.experimental.gluon.language"):
        importlib.import_module(module_name)
    patches: list[tuple[Any, str, Any]] = []

    class Recorder:
        def set_attr(self, *patch: Any) -> None:
            patches.append(patch)

    for holder in (tl, tl.core, tl.math, tl.tensor, tl.core.tensor_descriptor_base):
        stock._patch_builtin(holder, _builder, Recorder())
    stock._patch_lang_tensor(tl.tensor, Recorder())
    for module in (tl, tl.core):
        stock._patch_lang_core(module, Recorder())
        patches.append((module, "range", _range))
    for holder in (tl, tl.core, tl.tensor):
        patches += [(holder, "reduce", _reduce), (holder, "associative_scan", _scan)]
    for name, member in vars(tl.tensor).items():
        if isinstance(member, _JIT_TYPES):
            patches.append((tl.tensor, name, functools.partialmethod(functools.partial(_call, member))))
    return [
        *patches,
        *((module, name, function) for module in (libdevice, cuda_libdevice) for name, function in _LIBDEVICE.items()),
        *((jit_type, "__call__", _call) for jit_type in _JIT_TYPES),
        *((tl.constexpr, f"__{op}__", _deferring(getattr(tl.constexpr, f"__{op}__"))) for op in _OPERATORS),
        (tl.tensor, "__index__", lambda tensor: int(tensor.handle.data.item())),
        (tl.dtype, "to_ir", lambda dtype, builder: dtype),
        (_builder, "options", dataclasses.replace(_builder.options, debug=True, sanitize_overflow=False)),
        (_builder, "__class__", _Builder),
    ]


def _while_patched(work: Callable[[], None]) -> None:
    """Triton is left as it was, even by an interrupt that comes while the patches are being made or undone."""
    with LANGUAGE_LOCK:
        originals = [(owner, name, getattr(owner, name, _ABSENT)) for owner, name, _ in _patches()]
        try:
            _set_all(_patches())
            work()
        finally:
            try:
                _set_all(originals)
            except BaseException:
                _set_all(originals)
                raise


def _set_all(attributes: Sequence[tuple[Any, str, Any]]) -> None:
    for owner, name, value in attributes:
        if value is not _ABSENT:
            setattr(owner, name, value)
        elif name in vars(owner):
            delattr(owner, name)


def _argument(value: Any, type_name: str) -> Any:
    if type_name.startswith("tensordesc"):
        return stock._implicit_cvt(value)
    dtype = tl.str_to_ty(type_name, None)
    if dtype.is_ptr():
        address = value if isinstance(value, int) else value.data_ptr()
        return _tensor(_Handle(np.array([address], np.uint64), dtype), ())
    return _tensor(_handle([value], dtype), ())


def interpret(
    jit: Any, grid: Sequence[int], *args: Any, types: Sequence[str] = (), cooperative: bool = False, **constants: Any
) -> None:
    """Launches a jit function. Given `types`, which are Triton's names, a pointer may be an int."""
    types = types or [
        "constexpr" if param.is_constexpr else param.annotation_type or mangle_type(arg)
        for param, arg in zip(jit.params, args, strict=False)
    ]
    x, y, z = (*grid, 1, 1)[:3]

    @np.errstate(all="ignore")
    def launch() -> None:
        function = _as_python(jit)
        values = [arg if kind == "constexpr" else _argument(arg, kind) for arg, kind in zip(args, types, strict=True)]

        def program(*index: int) -> None:
            _builder.set_grid_idx(*reversed(index))
            with np.errstate(all="ignore"):
                function(*values, **constants)

        _builder.set_grid_dim(x, y, z)
        _builder.turns = Turns() if cooperative else None
        indices = itertools.product(range(z), range(y), range(x))
        if cooperative:
            _builder.turns.run([functools.partial(program, *index) for index in indices])
        else:
            for index in indices:
                program(*index)

    _while_patched(launch)
