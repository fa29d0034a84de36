"""Kernels in exported graphs. A graph holds each as text, which an operator that every process has can run.

The operators' names and schemas, and the text, are a stored format.
"""

from __future__ import annotations

import base64
import hashlib
import io
import pickle
import pkgutil
import zlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from tl2triton.codegen.embed import is_jit
from tl2triton.codegen.launcher.call import Call
from tl2triton.codegen.module import HELPERS
from tl2triton.ir.expr import Buffer, Var
from tl2triton.pytorch.shapes import allocator, as_returned, call_of, schema_result, schema_type

MAX_OUTPUTS = 16
_FORMAT = "v1"
_ARGUMENTS = "str name, str kernel, str kinds, Tensor[] read, {written} written, SymInt[] integers, str floats"
_KINDS = "rwif"
"""A letter for each of those four lists. `kinds` has one for each argument of the kernel, or `-` for None.

The floats are text, because AOTInductor cannot load a package with an infinite one.
"""

_LIBRARY = torch.library.Library("tl2triton", "FRAGMENT")
_LOADED: dict[str, Any] = {}


def install() -> None:
    """Defines the operators. A schema fixes the number of results, and whether any argument is written."""
    for writes in (False, True):
        for count in range(MAX_OUTPUTS + 1):
            name = _operator_name(writes, count)
            arguments = _ARGUMENTS.format(written="Tensor(a!)[]" if writes else "Tensor[]")
            _LIBRARY.define(f"{name}({arguments}) -> {schema_result(count)}")
            _LIBRARY.impl(name, partial(_apply, lambda kernel: kernel.run), "CompositeExplicitAutograd")
            _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
            torch.library.register_fake(f"tl2triton::{name}", partial(_apply, _allocator), lib=_LIBRARY)


def call(kernel: Any, args: Sequence[Any]) -> Any:
    """Calls a kernel through the operator that a saved graph can hold."""
    made = call_of(kernel.program, kernel.out_idx)
    if len(args) != len(made.inputs):
        raise TypeError(f"{kernel.program.name} takes {len(made.inputs)} arguments, got {len(args)}")
    if len(made.outputs) > MAX_OUTPUTS:
        raise ValueError(f"{kernel.program.name} has over {MAX_OUTPUTS} outputs; to export it, use register_op")
    placed = [_placed(made, param, arg) for param, arg in zip(made.inputs, args, strict=True)]
    kinds = "".join(kind for kind, _ in placed)
    *lists, floats = [[arg for kind, arg in placed if kind == wanted] for wanted in _KINDS]
    text = _text(kernel)
    name = f"{kernel.program.name}_{hashlib.sha256(text.encode()).hexdigest()[:16]}"
    operator = getattr(torch.ops.tl2triton, _operator_name("w" in kinds, len(made.outputs)))
    return operator.default(name, text, kinds, *lists, " ".join(map(repr, floats)))


def _placed(call: Call, param: Buffer | Var, arg: Any) -> tuple[str, Any]:
    """An argument's letter, and the argument as that list takes it."""
    kind, dtype = schema_type(call, param), param.dtype
    if kind.startswith("Tensor"):
        return "-" if arg is None else "w" if param in call.written else "r", arg
    if kind == "float":
        return "f", HELPERS["as_float"](param.name, arg)
    if isinstance(arg, torch.SymInt):
        return "i", arg
    return "i", HELPERS["as_int"](param.name, arg, dtype.lowest, dtype.highest)


def _operator_name(writes: bool, outputs: int) -> str:
    return f"saved_{'writer' if writes else 'kernel'}_{outputs}"


def _allocator(kernel: Any) -> Callable[..., Any]:
    return allocator(call_of(kernel.program, kernel.out_idx))


def _apply(how: Callable[[Any], Callable[..., Any]], name: str, text: str, kinds: str, *lists: Any) -> Any:
    if name not in _LOADED:
        _LOADED.setdefault(name, _kernel(name, text))
    # AOTInductor gives None for an empty list.
    items = [*(iter(items or ()) for items in lists[:-1]), map(float, lists[-1].split())]
    sources = dict(zip(_KINDS, items, strict=True))
    return as_returned(how(_LOADED[name])(*(None if kind == "-" else next(sources[kind]) for kind in kinds)))


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """A `@triton.jit` function goes by its name, as a plain one does."""
        if not is_jit(value):
            return NotImplemented
        if "<locals>" in value.fn.__qualname__:
            raise pickle.PicklingError(f"{value.fn.__qualname__} is not at the top level of its module")
        return pkgutil.resolve_name, (f"{value.fn.__module__}:{value.fn.__qualname__}",)


def _text(kernel: Any) -> str:
    held = io.BytesIO()
    try:
        _Pickler(held, protocol=4).dump(kernel)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        advice = "give the kernel a name with register_op, and call that operator"
        raise TypeError(f"a graph cannot hold {kernel.program.name}: {error}; {advice}") from error
    return f"{_FORMAT}:{base64.b64encode(zlib.compress(held.getvalue())).decode()}"


def _kernel(name: str, text: str) -> Any:
    version, _, data = text.partition(":")
    if version != _FORMAT:
        raise RuntimeError(f"{name} was exported by a later tl2triton; upgrade, or export the model again")
    try:
        return pickle.loads(zlib.decompress(base64.b64decode(data)))
    except (ImportError, AttributeError) as error:
        advice = "the Triton functions that it calls must be importable by the names that they had at export"
        raise RuntimeError(f"cannot load the exported kernel {name}: {error}; {advice}") from error
