"""The choice of assembler, and what it is given."""

import re
from types import SimpleNamespace

import pytest
import torch

import tl2triton.language as T
from tests.runtime_programs import scale
from tests.support import check
from tl2triton.hardware import device
from tl2triton.runtime.kernel import Kernel
from tl2triton.toolchain import compiler, negations, ptxas, sass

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


@pytest.mark.parametrize(("release", "usable"), [(12080, False), (13000, True)])
def test_choosing_an_assembler_does_not_initialise_cuda(monkeypatch, release, usable):
    def get_version(version):
        version._obj.value = release

    monkeypatch.setattr(device, "_driver_library", lambda: SimpleNamespace(cuDriverGetVersion=get_version))
    monkeypatch.setattr(ptxas, "_default", lambda: SimpleNamespace(path="older", version="12.8"))
    monkeypatch.setattr(ptxas, "_newer", lambda: SimpleNamespace(path="newer", version="13.1"))
    assert ptxas._newer_is_usable() is usable


@T.prim_func
def narrow_remainders(X: T.Tensor((512,), "int32"), Y: T.Tensor((256,), "int32")):
    with T.Kernel(3, threads=32) as block:
        for i in T.Parallel(512):
            rest = T.truncmod(T.truncmod(T.truncmod(i - i * 192, -80), block * 16 + 96), 80)
            T.atomic_add(Y[T.min(rest, i)], X[i])


def test_a_packed_addition_keeps_its_constant():
    kernel = check(narrow_remainders, torch.arange(512, dtype=torch.int32), torch.zeros(256, dtype=torch.int32))
    built = kernel.build("sm_90")
    assert not ptxas.has_packed_adds(built.ptx)
    assert sass.faults(built.sass) == []


@pytest.mark.parametrize("halves", ["{a, _}", "{_, a}"])
def test_half_of_a_packed_sum_is_assembled_with_its_constant(halves):
    head = MULTIPLY_ADD.partition(".entry")[0]
    ptx = f"""{head} .entry half(.param .u64 y) {{
        .reg .b16 a; .reg .b32 %r<3>; .reg .u64 y1;
        ld.param.u64 y1, [y]; mov.u32 %r0, %tid.x; mov.b32 %r1, 0x17e017e0;
        add.s16x2 %r2, %r0, %r1; mov.b32 {halves}, %r2; st.global.u16 [y1], a; }}"""
    options = SimpleNamespace(enable_fp_fusion=True, ptx_options=None)
    plain, mended = (sass.disassemble(ptxas._by_newer(x, options)) for x in (ptx, ptxas.without_packed_adds(ptx)))
    assert "0x17e0" in mended
    assert bool(sass.faults(plain)) == ("0x17e0" not in plain)


@pytest.mark.parametrize("backend", ["triton", "gluon"])
@pytest.mark.parametrize("start", [0, 1])
def test_a_negated_product_that_starts_from_a_constant_is_computed(backend, start):
    @T.prim_func
    def main(A: T.Tensor((64, 64), "float16"), B: T.Tensor((64, 64), "float16"), C: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=128):
            a, b = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 64), "float16")
            c = T.alloc_fragment((64, 64), "float32")
            T.copy(A, a)
            T.copy(B, b)
            T.fill(c, start)
            T.gemm(a, b, c, transpose_B=True)
            for i, j in T.Parallel(64, 64):
                C[i, j] = -c[i, j]

    a, b = torch.randint(-3, 4, (2, 64, 64)).half()
    built = check(main, a, b, torch.empty(64, 64), backend=backend).build("sm_90")
    assert len(re.findall(r"HGMMA\.64x64x16", built.sass)) == 4


def largest_negation(combine):
    @T.prim_func
    def main(X: T.Tensor((4, 128), "int32"), Y: T.Tensor((128,), "int32")):
        with T.Kernel(1, threads=128):
            for i in T.Parallel(128):
                Y[i] = combine(combine(combine(-X[0, i], -X[1, i]), -X[2, i]), -X[3, i])

    return main


@pytest.mark.parametrize("backend", ["triton", "gluon"])
@pytest.mark.parametrize("combine", [T.max, T.min])
def test_a_chain_of_integer_extremes_keeps_its_negations(combine, backend):
    x = torch.randint(-99, 99, (4, 128), dtype=torch.int32)
    built = check(largest_negation(combine), x, torch.empty_like(x[0]), backend=backend).build("sm_90")
    assert not negations.at_risk(built.ptx)
    assert len(re.findall(r"LOP3.* 0x33,", built.sass)) == 4


def test_plain_triton_is_refused_where_it_may_lose_a_negation():
    if ptxas._release(ptxas._default()) >= (13, 4):
        pytest.skip("this ptxas keeps it")
    (binary,) = Kernel(largest_negation(T.max), options={"backend": "triton"}).build("sm_90")
    with pytest.raises(ptxas.Miscompiled, match="integer negation"):
        compiler.compile_plainly(binary.request)


def test_only_the_negations_that_reach_a_chain_are_reworded():
    ptx = """neg.s32 %r1, %r0; neg.s32 %r2, %r0; sub.s32 %r3, 0, %r0; mov.b32 %r4, %r3;
        max.s32 %r5, %r1, 7; min.s32 %r6, %r5, %r9; max.u32 %r7, %r4, %r9; max.u32 %r8, %r7, 5;"""
    assert negations.at_risk(ptx) == {"%r3"}
    assert negations.spelt_out(ptx) == ptx.replace("sub.s32 %r3, 0, %r0;", "not.b32 %r3, %r0; add.s32 %r3, %r3, 1;")
