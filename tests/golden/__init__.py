"""The generated code of a dozen examples, kept so that a change to it shows. `python -m tests.golden` renews it."""

from pathlib import Path
from unittest import mock

from bench import cases
from bench.digest import TARGETS
from bench.rows import ROWS
from tl2triton.hardware import triton_version

TRITON = "3.6.0"
"""The release that the files are generated for, whichever is installed. Generating code does not run Triton."""

NAMES = (
    *("gemm-narrow", "gemm-ragged", "gemm-fp8", "gemm-split-k", "w4a16-16", "gemv", "convolution"),
    *("causal-2-stages", "attention-backward", "gqa-decode", "rmsnorm", "topk-gating"),
)
"""Rows of the benchmark, each with its first tiles."""
IN_GLUON = ("gemv", "rmsnorm")
"""The rows whose code from the Gluon back end is kept too."""

FOLDER = Path(__file__).parent


def modules(name):
    """Each golden file of a row, and the text that it should hold. `tilelang` must stand for tl2triton."""
    row = next(row for row in ROWS if row.name == name)
    made = cases.build(cases.Case(cases.OURS, row, row.tiles[0]))
    # A factory remembers its kernels, and they their code.
    tiles, gluon = (made.with_options(backend=backend) for backend in ("triton", "gluon"))
    with mock.patch.object(triton_version, "full_version", lambda: TRITON):
        texts = {target: tiles.get_kernel_source(target=target) for target in TARGETS}
        texts |= {"gluon": gluon.get_kernel_source(target="sm_90")} if name in IN_GLUON else {}
    return {FOLDER / f"{name}.{kind}.txt": text for kind, text in texts.items()}
