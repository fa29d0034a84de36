"""Writes the reference in docs/api.md from the docstrings. `python -m tests.reference_page` renews the page."""

import inspect
import re

import tl2triton
from tests.processes import ROOT
from tl2triton.autotuner.decorator import TunedFunction
from tl2triton.runtime.jit import JitFunction
from tl2triton.runtime.tilelang_api import TileLangJitMembers, TileLangMembers

PAGE = ROOT / "docs/api.md"
WRITTEN = re.compile(r"(?<=docstrings\. -->\n).*?(?=<!--)", re.DOTALL)

# The members that are for users; the others serve the compiler's own packages.
KERNEL = "__call__ sanitize precompile with_options get_kernel_source explain build target triton_kernels triton_kernel"
JIT = """
    __call__ sanitize compile par_compile missing with_pass_configs get_tir get_kernel_source explain mode
    triton_kernels triton_kernel
"""
TUNED = "__call__ compile candidates get_tir get_kernel_source get_tunner"


def text_of(name, value):
    assert value.__doc__, f"{name} has no docstring"
    return inspect.cleandoc(value.__doc__).replace("](api.md#", "](#")


def signature_of(function):
    """Without annotations, or `self` and its slash."""
    params = [param for param in inspect.signature(function).parameters.values() if param.name != "self"]
    return str(inspect.Signature([param.replace(annotation=param.empty) for param in params])).replace("'", '"')


def entry(name, value):
    call = f"`{name}{signature_of(value)}`\n\n" if inspect.isfunction(value) else ""
    return f"### `{name}`\n\n{call}{text_of(name, value)}"


def members(holder, kind, names):
    rows = ["| Member | Is |", "|---|---|"]
    for name in names:
        value = inspect.getattr_static(kind, name)
        shown = holder if name == "__call__" else f"{holder}.{name}"
        call = signature_of(value) if inspect.isfunction(value) else ""
        rows.append(f"| `{shown}{call}` | {' '.join(text_of(name, value).split())} |")
    return "\n".join(rows)


def section(title, holder, kind, names, theirs=None):
    parts = [f"## {title}", text_of(title, kind), members(holder, kind, names)]
    if theirs:
        others = sorted(name for name in vars(theirs) if not name.startswith("_") and name not in names)
        parts.append(f"TileLang's other members are there too: {', '.join(f'`{name}`' for name in others)}.")
    return parts


def reference():
    public = {name: getattr(tl2triton, name) for name in tl2triton.__all__ if name not in ("Kernel", "__version__")}
    errors = {name: value for name, value in public.items() if isinstance(value, type) and issubclass(value, Exception)}
    rows = [f"| `{name}` | {' '.join(text_of(name, value).split())} |" for name, value in errors.items()]
    kernel = [*KERNEL.split(), "get_profiler", "export_library"]
    parts = [
        "## Names in `tl2triton`",
        "`__version__` is the release, and `Kernel` the class of [kernels](#kernels).",
        *(entry(name, value) for name, value in public.items() if name not in errors),
        "## Errors and warnings",
        "[debugging.md](debugging.md#errors) says what to do about each.",
        "\n".join(["| Class | Means |", "|---|---|", *rows]),
        *section("Kernels", "kernel", tl2triton.Kernel, kernel, TileLangMembers),
        *section("Jit functions", "function", JitFunction, JIT.split(), TileLangJitMembers),
        *section("Tuned functions", "tuned", TunedFunction, TUNED.split()),
    ]
    return "\n" + "\n\n".join(parts) + "\n\n"


def renewed():
    page, count = WRITTEN.subn(lambda _: reference(), PAGE.read_text(encoding="utf-8"))
    assert count == 1, f"{PAGE.name} has lost the comments round its reference"
    return page


if __name__ == "__main__":
    PAGE.write_text(renewed(), encoding="utf-8")
