"""Runs tl2triton's kernels in the executor, with the plan, the launcher and the arguments that a GPU would get."""

import contextlib
import weakref
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import torch

import tl2triton
from tests.ptx.compiler import Compiled
from tests.ptx.grid import extent
from tl2triton.codegen.launcher.helpers import Address
from tl2triton.hardware.target import TARGETS
from tl2triton.runtime import dispatch, launchers
from tl2triton.runtime.kernel import Kernel
from tl2triton.toolchain import compiler

_LOAD, _DATA_PTR = Kernel._load, torch.Tensor.data_ptr
_HANDED_OUT = weakref.WeakKeyDictionary()
"""For each storage, the extents of its tensors whose addresses have been taken. A kernel may touch only these."""


def _data_ptr(tensor):
    address = _DATA_PTR(tensor)
    if address and tensor.device.type == "cpu":
        _HANDED_OUT.setdefault(tensor.untyped_storage(), set()).add(extent(tensor))
    return address


def _ranges():
    for storage, extents in list(_HANDED_OUT.items()):
        start = storage.data_ptr()
        yield from (span for span in extents if start <= span[0] and span[1] <= start + storage.nbytes())


class Session(list):
    """The `Compiled` of each kernel that has been loaded, and the warp that launches let run `ahead`."""

    ahead = None


class _Launcher:
    def __init__(self, compiled, session):
        self._compiled, self._session = compiled, session

    def describer(self, arg):
        """The box and the type are in the kernel's metadata."""

        def describe(address, shape, strides):
            fields = {"shape": shape, "strides": strides, "padding": "zero", "round_f32_to_tf32": False}
            return (SimpleNamespace(base=Address(address, torch.uint8), **fields),)

        return describe

    def launch(self, x, y, z, /, *args):
        self._compiled.launch((x, y, z), args, ranges=list(_ranges()), ahead=self._session.ahead)


@contextlib.contextmanager
def executing(arch="sm_90", ahead=None):
    """Kernels first called on CPU tensors inside this run as PTX. It gives a `Session`.

    A kernel that names an NVIDIA target keeps it; the others are planned for `arch`.
    """
    target, session = TARGETS[arch], Session()
    session.ahead = ahead

    def compile_to_ptx(request, *_, **__):
        compiled = Compiled(request.ast_source, dict(request.options), request.target.capability)
        metadata = SimpleNamespace(**{"tmem_size": 0, **compiled.metadata}, compiled=compiled)
        return compiler.Binary(request, compiled.asm, metadata)

    def launcher(kernel, binary, device):
        session.append(binary.metadata.compiled)
        return _Launcher(session[-1], session)

    def load(kernel, device, facts, options):
        if device.type != "cpu":
            return _LOAD(kernel, device, facts, options)
        facts = facts if facts.target.backend == "cuda" else replace(facts, target=target)
        helpers = dispatch.HELPERS | {"multiprocessors": lambda device: facts.target.multiprocessors}
        with (
            mock.patch.object(kernel, "_builds", {}),
            mock.patch.object(compiler, "compile_binary", compile_to_ptx),
            mock.patch.object(launchers, "on_gpu", launcher),
            mock.patch.object(dispatch, "HELPERS", helpers),
        ):
            return _LOAD(kernel, torch.device("cuda", 0), facts, options)

    with (
        mock.patch.object(Kernel, "_load", load),
        mock.patch.object(torch.Tensor, "data_ptr", _data_ptr),
        mock.patch.dict(dispatch._HELPERS, few_blocks=lambda device: 4 * target.multiprocessors),
    ):
        yield session


def run(prim_func, *args, arch="sm_90", ahead=None, **options):
    """`tl2triton.compile(prim_func, **options)(*args)`, on CPU tensors, as PTX."""
    with executing(arch, ahead=ahead):
        return tl2triton.compile(prim_func, **options)(*args)
