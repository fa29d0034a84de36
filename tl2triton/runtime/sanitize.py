"""A checked call: the reference evaluator looks for faults in the program, then judges the generated code's result."""

from __future__ import annotations

import io
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import ml_dtypes
import numpy as np
import torch
import triton
import triton.language as tl

from tl2triton import reference
from tl2triton.codegen.launcher.call import written_params
from tl2triton.codegen.launcher.helpers import device_of, off_host
from tl2triton.errors import SanitizerError, UnsupportedError
from tl2triton.interpreter import numerics
from tl2triton.interpreter import triton as interpreter
from tl2triton.ir import dtypes, visit
from tl2triton.ir.dtypes import DType
from tl2triton.ir.expr import Buffer, Expr, Op, Space
from tl2triton.ir.program import Program
from tl2triton.ir.schedule import without_schedule
from tl2triton.ir.stmt import Atomic, Gemm, Stmt
from tl2triton.reference import memory, scalars
from tl2triton.reference.monitor import cite

LEAST_TOLERANCE = 1e-3
MOST_TOLERANCE = 0.25
ROUNDINGS = 16
"""A float may be off by this many roundings of the program's narrowest type, relative to its tensor's typical value."""

FLIPPED_SHARE = 0.01
"""The share of an integer or 8-bit result that may differ where floats decide it, since a rounding can flip a tie."""


def sanitize(program: Program, out_idx: Sequence[int], arguments: list[Any], launch: Callable[[], Any]) -> Any:
    """Raises SanitizerError at the first fault; otherwise gives what `launch`, the plain call, gives.

    `arguments` are the call's, with one for each output too.
    """
    for call in (call for kernel in program.kernels for call in visit.c_calls(kernel.body)):
        raise UnsupportedError(f"the sanitizer cannot follow {call.op.name}, which is CUDA C", call.loc)
    _await_host_memory(program, arguments)
    if _uses_addresses(without_schedule(program), arguments):
        return _evaluate_in_place(program, out_idx, arguments)
    expected, screen = placed(arguments, "cpu"), io.StringIO()
    try:
        reference.sanitize(program, expected, outputs=out_idx, triton_caller=call_triton, screen=screen)
    except BaseException:
        print(screen.getvalue(), end="")  # Otherwise the launch shows the same.
        raise
    result = launch()
    _await_host_memory(program, arguments)
    for position, output in zip(out_idx, [result] if len(out_idx) == 1 else result or (), strict=True):
        arguments[position] = output
    if not any(map(_depends_on_order, _statements(program))):
        written = written_params(program)
        for param, actual, wanted in zip(program.params, arguments, expected, strict=True):
            if param in written and actual is not None:
                _compare(program, param, actual, wanted)
    return result


def _await_host_memory(program: Program, arguments: Sequence[Any]) -> None:
    """A read of a pinned tensor does not wait for the kernels that write it."""
    if program.host_mapped and torch.cuda.is_initialized():
        torch.cuda.synchronize(device_of(*map(off_host, arguments)))


def placed(args: Sequence[Any], device: Any) -> list[Any]:
    """Copies of the tensors on a device, with the same strides and offsets, sharing memory where those did."""
    storages: dict[int, Any] = {}

    def place(tensor: Any) -> Any:
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in storages:
            storages[storage.data_ptr()] = torch.UntypedStorage(storage.nbytes(), device=device).copy_(storage)
        copied = torch.empty(0, dtype=tensor.dtype, device=device)
        return copied.set_(storages[storage.data_ptr()], tensor.storage_offset(), tensor.shape, tensor.stride())

    return [place(arg) if isinstance(arg, torch.Tensor) else arg for arg in args]


def _statements(program: Program) -> Iterator[Stmt]:
    return (stmt for kernel in program.kernels for stmt in visit.walk(kernel.body))


def _nodes(program: Program) -> set[Expr]:
    found: set[Expr] = set()
    pending = [node for stmt in _statements(program) for node in visit.expressions(stmt)]
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += node.operands
    return found


def _uses_addresses(program: Program, arguments: Sequence[Any]) -> bool:
    pairs = zip(program.params, arguments, strict=True)
    return (
        any(isinstance(param, Buffer) and isinstance(arg, int) for param, arg in pairs)
        or any(buffer.space is Space.POINTER for kernel in program.kernels for buffer in visit.buffers(kernel.body))
        or any(isinstance(node, Op) and node.name == "address" for node in _nodes(program))
    )


def _evaluate_in_place(program: Program, out_idx: Sequence[int], arguments: list[Any]) -> Any:
    """Memory behind an address cannot be copied, so the program runs once only: in the evaluator."""
    devices = {arg.device.type for arg in arguments if isinstance(arg, torch.Tensor)}
    if devices != {"cpu"} and (devices or torch.cuda.is_available()):
        raise UnsupportedError("the sanitizer cannot follow raw addresses on a GPU", program.loc, "pass CPU tensors")
    reference.sanitize(program, arguments, outputs=out_idx, triton_caller=call_triton)
    outputs = [arguments[position] for position in out_idx]
    return outputs[0] if len(outputs) == 1 else outputs or None


def _depends_on_order(stmt: Stmt) -> bool:
    """Whether a program that holds this statement may have more than one right result."""
    return isinstance(stmt, Atomic) and stmt.op != "load" and (stmt.result is not None or stmt.op == "exchange")


def _rounding(program: Program) -> float:
    """The relative error of one rounding to the narrowest float that the program computes; 0 if it has none."""
    types = {
        node.dtype for node in _nodes(program) if isinstance(node, Op) and node.name not in ("reinterpret", "select")
    }
    types |= {buffer.dtype for kernel in program.kernels for buffer in visit.written(kernel.body)}
    if any(isinstance(stmt, Gemm) and stmt.a.element.dtype is dtypes.FLOAT32 for stmt in _statements(program)):
        types.add(dtypes.FLOAT16)  # tf32 has its precision
    return max((float(ml_dtypes.finfo(dtype.numpy).eps) / 2 for dtype in types if dtype.is_float), default=0.0)


def _numbers(tensor: Any, dtype: DType) -> np.ndarray:
    data = tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
    count = len(data) * 8 // dtype.bits
    values = memory.Elements(Buffer("", dtype, (), Space.GLOBAL), (), data, np.arange(count)).read()
    return scalars.exact(values).reshape((*tensor.shape[:-1], -1) if dtype.bits == 4 else tensor.shape)


def _compare(program: Program, param: Any, actual: Any, expected: Any) -> None:
    if not isinstance(param, Buffer) or not actual.numel():
        return
    got, want = _numbers(actual, param.dtype), _numbers(expected, param.dtype)
    rounding = _rounding(program)
    wrong, allowed = got != want, 0
    if param.dtype.is_float:
        wrong &= ~(np.isnan(got) & np.isnan(want))
    if param.dtype.is_float and param.dtype.bits > 8:
        sizes = np.abs(want[np.isfinite(want) & (want != 0)])
        typical = float(np.median(sizes)) if sizes.size else 0.0
        tolerance = min(max(ROUNDINGS * rounding, LEAST_TOLERANCE), MOST_TOLERANCE)
        with np.errstate(invalid="ignore"):
            wrong &= ~np.isclose(got, want, tolerance, 4 * tolerance * typical)
    elif rounding:
        allowed = int(FLIPPED_SHARE * wrong.size)
    if wrong.sum() > allowed:
        first = np.unravel_index(wrong.argmax(), wrong.shape)
        writers = (s for s in _statements(program) if (target := visit.target_of(s)) and target.buffer.root is param)
        lines = [
            f"{param.loc or program.loc}: the generated code disagrees with the reference evaluator on {wrong.sum()} "
            f"of {wrong.size} elements of {param.name}",
            f"{param.name}[{', '.join(map(str, first))}] is {got[first]}, but should be {want[first]}",
            *dict.fromkeys(f"it is written at {cite(stmt.loc)}" for stmt in writers),
        ]
        raise SanitizerError("\n  ".join(lines))


@triton.jit
def _run(work: tl.constexpr):  # type: ignore[no-untyped-def]
    work()


def call_triton(function: Any, args: Sequence[np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    """Runs a user's `@triton.jit` function for the evaluator. Tiles are padded with zeros to powers of two."""
    padded = [np.pad(x, [(0, triton.next_power_of_2(n) - n) for n in x.shape]) if x.ndim else x.copy() for x in args]
    tiles, results = [np.ascontiguousarray(x).reshape(x.shape) for x in padded], []

    def work() -> None:
        value = function(*(tl.load(_pointers(x)) for x in tiles))
        value = value if isinstance(value, tl.tensor) else tl.full((), value, _SCALAR_TYPES[type(value)])
        held = np.float64 if value.dtype.is_floating() else np.uint64 if value.dtype is tl.uint64 else np.int64
        results.append(np.zeros([int(extent) for extent in value.shape], held))
        tl.store(_pointers(results[0]), value)

    interpreter.interpret(_run, (1,), work)
    whole = tuple(map(triton.next_power_of_2, shape))
    result = results[0].reshape(whole) if results[0].size == math.prod(whole) else np.broadcast_to(results[0], whole)
    return result[tuple(map(slice, shape))]


_SCALAR_TYPES = {bool: tl.int1, int: tl.int64, float: tl.float32}
_TRITON_NAMES = {dtype.name: name for name, dtype in numerics.HELD_AS_BITS.items()} | {"bool": "int1"}


def _pointers(array: np.ndarray) -> Any:
    name = _TRITON_NAMES.get(array.dtype.name) or array.dtype.name.replace("float", "fp")
    first = tl.full((), array.ctypes.data, tl.int64).to(tl.pointer_type(tl.dtype(name)))
    return first + tl.reshape(tl.arange(0, array.size), array.shape) if array.ndim else first
