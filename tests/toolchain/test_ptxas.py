"""The choice of assembler, and what it is given."""

import re
from types import SimpleNamespace

import pytest

from tests.runtime_programs import scale
from tl2triton.runtime.kernel import Kernel
from tl2triton.toolchain import ptxas, sass

MULTIPLY_ADD = """
.version 8.0
.target sm_90a
.address_size 64
.entry multiply_add(.param .u64 y, .param .f32 a, .param .f32 b) {
    .reg .f32 a1, b1;
    .reg .u64 y1;
    ld.param.u64 y1, [y];
    ld.param.f32 a1, [a];
    ld.param.f32 b1, [b];
    mul.f32 a1, a1, a1;
    add.f32 a1, a1, b1;
    st.global.f32 [y1], a1;
}
"""


@pytest.mark.parametrize(("fuses", "expected"), [(True, ["FFMA"]), (False, ["FMUL", "FADD"])])
def test_the_newer_assembler_fuses_only_where_allowed(fuses, expected):
    cubin = ptxas._by_newer(MULTIPLY_ADD, SimpleNamespace(enable_fp_fusion=fuses, ptx_options=None))
    assert re.findall(r"\bF(?:FMA|MUL|ADD)\b", sass.disassemble(cubin)) == expected


def test_a_binary_is_built_again_for_another_assembler(monkeypatch, tmp_path):
    monkeypatch.setenv("TL2TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("TL2TRITON_PLAIN_TRITON", raising=False)
    monkeypatch.setattr(ptxas, "_newer_is_usable", lambda: True)
    path = ptxas._newer().path
    for version in ("12.9", "12.9", "13.1"):
        monkeypatch.setattr(ptxas, "_newer", lambda version=version: SimpleNamespace(path=path, version=version))
        Kernel(scale()).build("sm_90")
    assert len(list(tmp_path.glob("*/binaries/*"))) == 2
