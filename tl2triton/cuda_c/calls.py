"""Compiles all the calls of a kernel together, since they may share variables, and places a C error in the program."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from tl2triton.cuda_c import nvrtc, wrappers
from tl2triton.cuda_c.inlining import Body, Module
from tl2triton.cuda_c.wrappers import Wrapper
from tl2triton.errors import CompileError, Location, located
from tl2triton.ir.program import Program
from tl2triton.ir.stmt import Intrinsic

_HEADERS = {
    "FP16": r"half|\bh[a-z0-9]+\(",
    "BF16": r"bfloat|bf16",
    "FP8": r"fp8",
    "STD": r"\bstd::|(CHAR|SHRT|INT\d*|LONG)_(MAX|MIN)\b|#\s*include\s*<(?!cuda_[bfr]|c?stdint|tl_templates)",
}
"""Each takes longer to compile than most calls do, so it is included only for a source that may use it."""
_MOST_LINES = 12


@dataclass(frozen=True)
class Compiled:
    wrapper: Wrapper
    body: Body


def compile_calls(
    program: Program, calls: Sequence[Intrinsic], capability: int, flags: Sequence[str]
) -> tuple[list[Compiled], list[str]]:
    """Also gives the declarations that they need."""
    wrapped, parts = [], dict[str, tuple[str, Location | None]]()
    # The prelude stands for what a header would include, so it comes first.
    headers = {flag: flag.partition("=")[2] for flag in program.c_flags if flag.startswith("--pre-include=")}
    if bad := [path for path in headers.values() if '"' in path or not path.isprintable()]:
        raise CompileError(f"C cannot include a header named {bad[0]!r}", calls[0].loc)
    parts["source 0"] = "".join(f'#include "{path}"\n' for path in headers.values()), calls[0].loc
    for number, source in enumerate(program.c_sources, 1):
        parts[f"source {number}"] = source.text.removeprefix("\ufeff"), source.loc
    for number, call in enumerate(calls):
        with located(call.loc):
            wrapped.append(wrappers.wrap(call.op, call.args, number))
        parts[f"call {number}"] = wrapped[-1].text, call.loc
    # The empty line ends a last line that goes on with a backslash.
    text = "".join(f'#line 1 "{name}"\n{part}\n\n' for name, (part, _) in parts.items())
    needs = (name for name, pattern in _HEADERS.items() if re.search(f'{pattern}|#\\s*include\\s*"', text))
    head = "".join(f"#define TL2TRITON_{name}\n" for name in needs)
    # A macro with a name such as N would spoil the prelude, so it follows it.
    own = {flag: found for flag in program.c_flags if (found := re.fullmatch(r"-([DU])([A-Za-z][^=]*)(=.*)?", flag))}
    head += "#include <prelude.cuh>\n"
    for kind, name, value in (found.groups() for found in own.values()):
        head += f"#undef {name}\n" if kind == "U" else f"#define {name} {(value or '=1')[1:]}\n"
    passed = (flag for flag in program.c_flags if flag not in own and flag not in headers)
    try:
        ptx, _ = nvrtc.compile_source(head + text, capability, (*flags, *passed))
    except nvrtc.Rejected as error:
        raise _error(error, parts) from None
    with located(calls[0].loc):
        module = Module(ptx)
        bodies = [module.body(f"{wrappers.ENTRY}{number}", x.origins) for number, x in enumerate(wrapped)]
    return list(map(Compiled, wrapped, bodies)), module.declarations


def _error(error: nvrtc.Rejected, parts: dict[str, tuple[str, Location | None]]) -> CompileError:
    """At the line that imported the faulty source, or else at the call that led to the fault."""
    log = str(error).strip()
    named = re.findall(r"(?:source|call) \d+", log)
    if line := re.search(r"ptxas.* line (\d+)", log):
        earlier = "\n".join(error.ptx.splitlines()[: int(line[1])])
        named += [f"call {number}" for number in re.findall(rf"\.entry {wrappers.ENTRY}(\d+)", earlier)[-1:]]
    loc = parts[next((name for name in named if name in parts), "call 0")][1]
    first = re.sub(r"^call \d+\(\d+\): (error.*)\n.*\n *\^", r"\1", log.split("\n\n")[0])
    return CompileError("\n  ".join(["NVRTC cannot compile the CUDA C:", *first.splitlines()[:_MOST_LINES]]), loc)
