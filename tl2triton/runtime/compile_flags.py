"""What the flags of nvcc and hipcc mean here. Those that change results become options; the rest are reported."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from tl2triton.passes.context import Options

_OBEYED: dict[str, dict[str, bool]] = {
    "use_fast_math": {"fast": True},
    "ffast-math": {"fast": True},
    "fno-fast-math": {"fast": False},
    "fmad=false": {"fuses": False},
    "fmad=true": {"fuses": True},
    "ffp-contract=off": {"fuses": False},
    "ffp-contract=fast": {"fuses": True},
    "ftz=true": {"keeps_subnormals": False},
    "ftz=false": {"keeps_subnormals": True},
    "fgpu-flush-denormals-to-zero": {"keeps_subnormals": False},
    "fno-gpu-flush-denormals-to-zero": {"keeps_subnormals": True},
    "prec-div=true": {"precise_division": True},
    "prec-sqrt=true": {"precise_roots": True},
}
"""What each flag asks for, by its name without dashes. A later flag wins."""
_PRECISE_PARTS = ("keeps_subnormals", "precise_division", "precise_roots")
"""Each takes back a part of fast math. It has no parts here, so each takes back all of it."""

_FOR_C = "only macros, headers and their folders are passed on, and only to calls into C"
_IGNORED = {
    r"prec-(div|sqrt)=false": "the correctly rounded result is within the error that it allows",
    r"(D|U|define-macro=|undefine-macro=)[A-Z_0-9]+(=.*)?": _FOR_C,
    r"""[IL].+ | (isystem|(pre-)?include(-path)?|library-path|library|std|x|ccbin|compiler-bindir)=.*
        | l(?!ineinfo)\w+ | expt-.* | extended-lambda | (no-)?restrict | f(PIC|openmp)
        | (Xcompiler|compiler-options|Xlinker|Xcudafe)=.*
    """: _FOR_C,
    r"(arch|gpu-architecture|gpu-arch|code|gpu-code|gencode|generate-code|offload-arch)=.*": (
        "code is made for the device that holds the tensors"
    ),
    r"""O\d | (optimize|opt-level|dopt|maxrregcount|register-usage-level|def-(load|store)-cache|dl[cs]m|mllvm)=.*
        | (allow-expensive-optimizations|threads|t|split-compile)=.* | extra-device-vectorization
    """: "it tunes a compiler that is not used, or one that Triton runs",
    r"""[gGvw] | W.+ | (device-)?debug | verbose | lineinfo | generate-line-info | keep | res-usage | resource-usage
        | disable-warnings | warn-.* | diag-suppress=.*
    """: "it asks only for messages or debugging information",
}
"""Why each flag changes no result, by a pattern for it without its dashes."""

_TAKES_A_VALUE = re.compile(
    r"""[DILUtx] | X(compiler|cudafe|linker|ptxas) | (compiler|ptxas)-options | (gpu-)?(arch|architecture|code)
    | gencode | generate-code | (un)?define-macro | (pre-)?include(-path)? | isystem | ccbin | diag-suppress | fmad
    | ftz | prec-(div|sqrt) | maxrregcount | mllvm | std | threads""",
    re.VERBOSE,
)
_FOR_PTXAS = ("Xptxas", "ptxas-options")


def split(flags: Any) -> list[str]:
    """The words of a string of flags, or of a list of such strings."""
    given = list(flags) if isinstance(flags, Iterable) and not isinstance(flags, str) else [flags or ""]
    if not all(isinstance(text, str) for text in given):
        raise TypeError(f"compile_flags: expected a string or a list of strings, got {flags!r}")
    try:
        return [word for text in given for word in shlex.split(text)]
    except ValueError as error:
        raise ValueError(f"compile_flags: cannot split {flags!r}: {error}") from None


def _joined(words: Iterable[str]) -> Iterator[str]:
    """Each flag as one word with its value, those that are passed on to ptxas among them."""
    for flag in (rest := iter(words)):
        if _TAKES_A_VALUE.fullmatch(flag.lstrip("-")):
            flag += ("" if flag in ("-D", "-I", "-L", "-U") else "=") + next(rest, "")
        name, _, value = flag.lstrip("-").partition("=")
        yield from _joined(value.replace(",", " ").split()) if name in _FOR_PTXAS else (flag,)


def for_c(words: Iterable[str]) -> Iterator[str]:
    """The flags that NVRTC gets: macros, headers and folders of headers. The others become options."""
    for flag in _joined(words):
        if found := re.fullmatch(r"--?(?:([DUI])|(define-macro|undefine-macro|include-path|isystem)=)(.+)", flag):
            yield f"-{found[1] or found[2][0].upper()}{found[3]}"
        elif found := re.fullmatch(r"--?(?:pre-)?include=(.+)", flag):
            yield f"--pre-include={os.path.abspath(found[1]) if os.path.exists(found[1]) else found[1]}"


def apply(words: Iterable[str], options: Options) -> tuple[Options, dict[str, str | None]]:
    """The options under these flags, and why each other flag is ignored: None for one that is not known."""
    asked: dict[str, Any] = {}
    ignored: dict[str, str | None] = {}
    for flag in _joined(words):
        if (name := flag.lstrip("-")) in _OBEYED:
            asked |= _OBEYED[name]
        else:
            ignored[flag] = next((why for form, why in _IGNORED.items() if re.fullmatch(form, name, re.VERBOSE)), None)
    fast = (options.fast_math or asked.get("fast", False)) and not any(asked.get(part) for part in _PRECISE_PARTS)
    fuses = options.fp_fusion and asked.get("fuses", True)
    flushes = asked.get("keeps_subnormals") is False
    if fast and flushes:
        flushes, ignored["--ftz=true"] = False, "it is part of fast math, which may flush subnormal numbers anywhere"
    return replace(
        options, fast_math=fast, fp_fusion=fuses, flush_subnormals=options.flush_subnormals or flushes
    ), ignored
