"""`tilelang.tools.compile_only`: writes the Triton module of a file's first program, with no GPU."""

from __future__ import annotations

import argparse
import json
import runpy
import sys
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from tl2triton.compat import install, kernels
from tl2triton.compat.targets import Target
from tl2triton.frontend import PrimFunc
from tl2triton.runtime.jit import JitFunction

DEFAULT_TARGET = "c"
"""It gives portable code."""


def cuda_codegen_available() -> bool:
    """Code for any architecture is generated without its toolkit."""
    return True


def resolve_target(target: str) -> Any:
    """A target that asks nothing of the machine. CUDA with no architecture is sm_80."""
    text = target.strip()
    is_dict = text.startswith("{")
    attrs = json.loads(text) if is_dict else {"kind": (text or "auto").split()[0].lower()}
    if attrs.get("kind", "auto") == "auto":
        raise ValueError(f"the target must be explicit, not {target!r}")
    if attrs["kind"] != "cuda":
        return attrs if is_dict else text
    return {"kind": "cuda", "arch": "sm_80", **(attrs if is_dict else Target.attributes_in(text))}


def load_example(path: str) -> Any:
    install()
    return SimpleNamespace(**runpy.run_path(path))


def discover_prim_func(module: Any) -> PrimFunc:
    for value in vars(module).values():
        if isinstance(value, JitFunction | PrimFunc):
            return value.get_tir() if isinstance(value, JitFunction) else value
    raise RuntimeError("there is no @tilelang.jit function or prim_func in the file")


def compile_kernel_source(func: PrimFunc, target: Any = DEFAULT_TARGET) -> str:
    target = resolve_target(target) if isinstance(target, str) else target
    return kernels.lower(func, "portable" if target == DEFAULT_TARGET else target).kernel_source


def cli_main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("tilelang.tools.compile_only", description=__doc__)
    parser.add_argument("input_file", type=Path)
    parser.add_argument("--output_file", type=Path, required=True)
    parser.add_argument("--target", default=DEFAULT_TARGET)
    args = parser.parse_args(argv)
    source, output = args.input_file, args.output_file
    try:
        if source.exists() and output.exists() and output.samefile(source):
            raise ValueError("--output_file must not be the input file")
        output.unlink(missing_ok=True)
        output.write_text(compile_kernel_source(discover_prim_func(load_example(str(source))), args.target), "utf-8")
    except Exception as error:
        print(f"tilelang compile-only error: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(cli_main())
