"""Compiles a `@triton.jit` function for a GPU, which need not be present.

This package and `interpreter` are the only ones that use Triton's private API.
"""

from __future__ import annotations

import base64
import functools
import os
import re
import sys
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel, make_backend
from triton.experimental.gluon._runtime import GluonASTSource
from triton.runtime.errors import OutOfResources, PTXASError

from tl2triton import syntax
from tl2triton.cache import compiles, store
from tl2triton.cache.code import python_digest
from tl2triton.errors import CompileError
from tl2triton.hardware import triton_version
from tl2triton.hardware.target import Target
from tl2triton.interpreter.triton import LANGUAGE_LOCK
from tl2triton.toolchain import ptxas, sass
from tl2triton.toolchain.resources import MachineCode, inspect_code, usage_of

_KEPT = ("name", "shared", "num_warps", "tmem_size", "global_scratch_size", "profile_scratch_size", "tensordesc_meta")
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
    about: Callable[[], Mapping[str, str]] = dict
    """What led to it, for the account of a cache miss."""

    @property
    def subject(self) -> str:
        return self.function.__name__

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
    usage: str | None = None
    """What cuobjdump says of its resources, if that has been asked."""

    @property
    def name(self) -> str:
        return self.metadata.name

    @property
    def assembly(self) -> str:
        """PTX, or AMD's assembly."""
        return self.asm.get("ptx") or self.asm["amdgcn"]

    @functools.cached_property
    def code(self) -> MachineCode:
        return inspect_code(self, self.usage)

    @functools.cached_property
    def sass(self) -> str:
        if "cubin" not in self.asm:
            raise ValueError(f"there is no SASS for {self.request.target.name}")
        return sass.disassemble(self.asm["cubin"])


class Failed(RuntimeError):
    """What the store remembers of an error of Triton's."""

    def __init__(self, message: str, lack: str | None = None) -> None:
        super().__init__(message)
        self.lack = lack


def is_direct(target: Target) -> bool:
    """Whether we run the compiler's stages and launch the result ourselves, rather than through `triton.compile`."""
    return not _is_plain_asked() and target.backend == "cuda" and triton_version.is_known()


def _is_plain_asked() -> bool:
    return os.environ.get("TL2TRITON_PLAIN_TRITON", "0") not in ("", "0")


def why_plain() -> str | None:
    """Why every kernel goes through Triton's own entry points, if it does."""
    if _is_plain_asked():
        return "TL2TRITON_PLAIN_TRITON is set"
    if not triton_version.is_known():
        return f"Triton {triton_version.full_version()} is not a known release"
    return "a profiler has set launch hooks" if is_observed() else None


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
    if isinstance(error, Failed):
        return error.lack
    if isinstance(error, OutOfResources):
        return f"it needs {error.required} of {error.name}, and the limit is {error.limit}"
    found = _PTXAS_LACKS.search(str(error)) if isinstance(error, PTXASError) else None
    return found[0] if found else None


def cause(error: BaseException) -> str:
    """A crash, in one line."""
    if isinstance(error, Failed):
        return str(error)
    while error.__cause__:
        error = error.__cause__
    lines = str(getattr(error, "error_message", None) or error).strip().splitlines()
    return ": ".join([type(error).__name__, *lines[:1]])


def compile_plainly(request: Request) -> Any:
    """Triton's own compiled kernel. Raises `Miscompiled` if its machine code has a known fault."""
    if reason := why_plain():
        compiles.announce_miss(request.subject, f"only Triton's own cache is asked, since {reason}")
        return compiles.timed(request.subject, lambda: _by_triton(request))
    kept = _recalled(request, "Triton", _files_by_triton)
    with tempfile.TemporaryDirectory() as folder:
        group = {name: Path(folder, Path(name).name) for name in kept["files"]}
        for name, path in group.items():
            path.write_bytes(base64.b64decode(kept["files"][name]))
        return CompiledKernel(request.ast_source, group, kept["hash"])


def compile_binary(request: Request, plainly: bool = False) -> Binary:
    """With `plainly`, gives the machine code that Triton makes when left to itself."""
    if is_direct(request.target) and not plainly:
        kept = _recalled(request, "tl2triton", _by_stages)
        asm = {kind: base64.b64decode(text) if kind == "cubin" else text for kind, text in kept["asm"].items()}
        metadata, usage = kept["metadata"], kept["usage"]
    else:
        compiled = compile_plainly(request)
        asm, metadata, usage = compiled.asm, compiled.metadata._asdict(), None
    return Binary(request, asm, SimpleNamespace(**{name: metadata.get(name) for name in _KEPT}), usage)


def _recalled(request: Request, runner: str, make: Callable[[Request], Any]) -> Any:
    """Keeps results and failures in our store, under keys that hold on another machine.

    Triton's cache first hashes its 400 MB library, fails on a damaged entry, and cannot be moved or be read-only.
    """
    raised: list[Exception] = []

    def attempt() -> compiles.Result:
        try:
            value, ptx = make(request)
        except (CompileError, OSError, MemoryError):
            raise
        except Exception as error:
            raised.append(error)
            lack, hint = lacking_resource(error), error.hint if isinstance(error, ptxas.Miscompiled) else None
            told = {"message": str(error) if hint else cause(error), "lack": lack, "hint": hint}
            return compiles.Result(told, failed=True, lasts=bool(lack or hint))
        return compiles.Result(value, driver=ptxas.oldest_driver(request.target, ptx))

    result = compiles.recalled(_job(request, runner), attempt)
    if not result.failed:
        return result.value
    if raised:
        raise raised.pop()
    message, lack, hint = (result.value[part] for part in ("message", "lack", "hint"))
    raise ptxas.Miscompiled(message, hint) if hint else Failed(message, lack)


def _job(request: Request, runner: str) -> compiles.Job:
    from triton._C import libtriton

    backend, options = _backend(request)
    settled = {name: value for name, value in vars(options).items() if name != "extern_libs"}
    aligned = (f"{kind}:16" if n in request.aligned else kind for n, kind in enumerate(request.types))
    needs = {
        "the architecture": request.target.name,
        compiles.CODE: store.digest(python_digest(request.source, request.subject) + repr(sorted(settled.items()))),
        "the signature": f"({', '.join(aligned)})",
        "the assembler's caller": runner,
        **{name: repr(value) for name, value in sorted({**request.options, "debug": options.debug}.items())},
        **dict(sorted(libtriton.get_cache_invalidating_env_vars().items())),
    }

    def tools() -> dict[str, str]:
        assemblers = " ".join([*backend.hash().split()[-2:], ptxas.versions(request.target)]).strip()
        library = f"{os.path.getsize(libtriton.__file__)} bytes"
        return {"ptxas": assemblers, "Triton's library": library, "the device libraries' digest": options.hash()[:16]}

    return compiles.Job("binaries", request.subject, needs, tools, request.about, request.source)


def _backend(request: Request) -> tuple[Any, Any]:
    """Triton's back end, and its options."""
    backend = make_backend(request.gpu)
    return backend, backend.parse_options({"debug": triton.knobs.runtime.debug, **request.options})


def _by_triton(request: Request) -> Any:
    with LANGUAGE_LOCK:
        compiled = syntax.retried(lambda: triton.compile(request.ast_source, request.gpu, dict(request.options)))
    if ptx := compiled.asm.get("ptx"):
        ptxas.check_unmended(compiled.asm["cubin"], ptx)
    return compiled


def _files_by_triton(request: Request) -> tuple[Any, str]:
    compiled = _by_triton(request)
    files = {name: base64.b64encode(Path(path).read_bytes()).decode() for name, path in compiled.metadata_group.items()}
    return {"files": files, "hash": compiled.hash}, ""


def _by_stages(request: Request) -> tuple[Any, str]:
    """Gives what is kept, and the PTX that `ptxas.assemble` was given."""
    from triton._C import libtriton

    backend, options = _backend(request)
    source, context, stages = request.ast_source, libtriton.ir.context(), dict[str, Any]()
    libtriton.ir.load_dialects(context)
    backend.load_dialects(context)
    backend.add_stages(stages, options, source.language)
    with LANGUAGE_LOCK:
        parts = (backend.get_codegen_implementation(options), backend.get_module_map())
        code = syntax.retried(lambda: source.make_ir(request.gpu, options, *parts, context))
    asm, settings = dict[str, Any](), libtriton.get_cache_invalidating_env_vars()
    metadata = {"hash": store.key(request.source), "target": request.gpu, **vars(options), **settings}
    for kind, stage in stages.items():
        step = functools.partial(stage, code, metadata)
        code = ptxas.assemble(code, options, step) if kind == "cubin" else step()
        code = ptxas.mended(str(code)) if kind == "ptx" else code
        if kind != "llir":
            asm[kind] = code if kind == "cubin" else str(code)
    usage, asm["cubin"] = usage_of(asm["cubin"]), base64.b64encode(asm["cubin"]).decode()
    kept = {"asm": asm, "metadata": {name: metadata.get(name) for name in _KEPT}, "usage": usage}
    return kept, asm["ptx"]
