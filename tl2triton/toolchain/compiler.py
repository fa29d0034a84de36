"""Compiles a `@triton.jit` function for a GPU, which need not be present.

This package and `interpreter` are the only ones that use Triton's private API.
"""

from __future__ import annotations

import base64
import functools
import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.experimental.gluon._runtime import GluonASTSource
from triton.runtime.errors import OutOfResources, PTXASError

from tl2triton import syntax
from tl2triton.cache import store
from tl2triton.hardware import triton_version
from tl2triton.hardware.target import Target
from tl2triton.interpreter.triton import LANGUAGE_LOCK
from tl2triton.toolchain import ptxas, sass
from tl2triton.toolchain.resources import MachineCode, inspect_code

_KEPT = ("name", "shared", "num_warps", "tmem_size", "global_scratch_size", "profile_scratch_size", "tensordesc_meta")
_BINARIES = ("cubin", "hsaco")
_PTXAS_LACKS = re.compile(r"(?:Insufficient registers|Register allocation failed|uses too much \w+ data).*")


@dataclass(frozen=True, eq=False)
class Request:
    """A function, and all that decides its machine code."""

    function: Any
    source: str
    """The module that defines it, and everything that it calls."""
    types: tuple[str, ...]
    aligned: tuple[int, ...]
    """The positions of the arguments that are multiples of 16."""
    options: Mapping[str, Any]
    target: Target

    @property
    def ast_source(self) -> Any:
        signature = dict(zip(self.function.arg_names, self.types, strict=True))
        kind = GluonASTSource if self.function.is_gluon() else ASTSource
        return kind(self.function, signature, {}, {(n,): [["tt.divisibility", 16]] for n in self.aligned})

    @property
    def gpu(self) -> Any:
        return GPUTarget(self.target.backend, self.target.capability or self.target.name, self.target.warp_size)


@dataclass(frozen=True, eq=False)
class Binary:
    """One compiled function. `asm` and `metadata` are as on Triton's own compiled kernels."""

    request: Request
    asm: Mapping[str, Any]
    metadata: SimpleNamespace

    @property
    def name(self) -> str:
        return self.metadata.name

    @property
    def assembly(self) -> str:
        """PTX, or AMD's assembly."""
        return self.asm.get("ptx") or self.asm["amdgcn"]

    @functools.cached_property
    def code(self) -> MachineCode:
        return inspect_code(self)

    @functools.cached_property
    def sass(self) -> str:
        if "cubin" not in self.asm:
            raise ValueError(f"there is no SASS for {self.request.target.name}")
        return sass.disassemble(self.asm["cubin"])


def is_direct(target: Target) -> bool:
    """Whether we run the compiler's stages and launch the result ourselves, rather than through `triton.compile`."""
    wanted = os.environ.get("TL2TRITON_PLAIN_TRITON", "0") in ("", "0")
    return wanted and target.backend == "cuda" and triton_version.is_known()


def is_observed() -> bool:
    """Whether a tool such as Proton has asked Triton to tell it of each launch."""
    hooks = (triton.knobs.runtime.launch_enter_hook, triton.knobs.runtime.launch_exit_hook)
    return any(getattr(hook, "calls", hook) for hook in hooks)


def can_compile() -> bool:
    """False where TRITON_INTERPRET has made Triton's own functions interpreted ones."""
    return isinstance(triton.language.sum, triton.JITFunction) and not triton.knobs.runtime.interpret


def unregister(module: Mapping[str, Any]) -> None:
    """Takes a module's functions out of the table in which later Tritons keep every jit function alive, by name."""
    registry = getattr(sys.modules[triton.JITFunction.__module__], "_triton_jit_function_registry", {})
    for name in module:
        registry.pop(f"{module['__name__']}:{name}", None)


def lacking_resource(error: Exception) -> str | None:
    """What an error of Triton's says that the device has too little of, if that is what it says."""
    if isinstance(error, OutOfResources):
        return f"it needs {error.required} of {error.name}, and the limit is {error.limit}"
    found = _PTXAS_LACKS.search(str(error)) if isinstance(error, PTXASError) else None
    return found[0] if found else None


def compile_plainly(request: Request) -> Any:
    """Triton's own compiled kernel. Raises `Miscompiled` if its machine code has a known fault."""
    with LANGUAGE_LOCK:
        compiled = syntax.retried(lambda: triton.compile(request.ast_source, request.gpu, dict(request.options)))
    if ptx := compiled.asm.get("ptx"):
        ptxas.check_unmended(compiled.asm["cubin"], ptx)
    return compiled


def compile_binary(request: Request, plainly: bool = False) -> Binary:
    """With `plainly`, gives the machine code that Triton makes when left to itself."""
    if is_direct(request.target) and not plainly:
        asm, metadata = _compile_or_recall(request)
    else:
        compiled = compile_plainly(request)
        asm, metadata = compiled.asm, compiled.metadata._asdict()
    return Binary(request, asm, SimpleNamespace(**{name: metadata.get(name) for name in _KEPT}))


def _compile_or_recall(request: Request) -> tuple[dict[str, Any], dict[str, Any]]:
    """Keeps results in our store. Triton's cache first hashes its 400 MB library, and fails on a damaged entry."""
    from triton._C import libtriton
    from triton.compiler import make_backend

    backend = make_backend(request.gpu)
    options = backend.parse_options({"debug": triton.knobs.runtime.debug, **request.options})
    library, settings = os.stat(libtriton.__file__), libtriton.get_cache_invalidating_env_vars()
    given = (request.function.__name__, request.types, request.aligned, library.st_size, library.st_mtime_ns)
    tools = (backend.hash(), ptxas.versions(request.target), repr(sorted(settings.items())))
    key = store.key(request.source, repr(given), options.hash(), *tools)
    if entry := store.load("binaries", key):
        asm = {kind: base64.b64decode(text) if kind in _BINARIES else text for kind, text in entry["asm"].items()}
        return asm, entry["metadata"]

    source, context, stages = request.ast_source, libtriton.ir.context(), dict[str, Any]()
    libtriton.ir.load_dialects(context)
    backend.load_dialects(context)
    backend.add_stages(stages, options, source.language)
    with LANGUAGE_LOCK:
        parts = (backend.get_codegen_implementation(options), backend.get_module_map())
        code = syntax.retried(lambda: source.make_ir(request.gpu, options, *parts, context))
    asm, metadata = {}, {"hash": key, "target": request.gpu, **vars(options), **settings}
    for kind, stage in stages.items():
        step = functools.partial(stage, code, metadata)
        code = ptxas.assemble(code, options, step) if kind == "cubin" else step()
        code = ptxas.mended(str(code)) if kind == "ptx" else code
        if kind != "llir":
            asm[kind] = code if kind in _BINARIES else str(code)
    texts = {kind: base64.b64encode(code).decode() if kind in _BINARIES else code for kind, code in asm.items()}
    store.save("binaries", key, {"asm": texts, "metadata": {name: metadata.get(name) for name in _KEPT}})
    return asm, metadata
