"""Instructions on registers give the values that the PTX ISA defines."""

import math
import operator
from fractions import Fraction

import numpy as np
import pytest

from tests.ptx import card
from tests.ptx.snippets import EXECUTORS, kernel, rows

NAN, INF, TINY = "0f7FC00000", "0f7F800000", "0f00000001"

# A row's result is the first operand of its last instruction: its bits, or the float that they stand for.
TABLES = {
    "integers": {
        "add.s32 r, 0x7FFFFFFF, 1": -(2**31),
        "add.sat.s32 r, 0x7FFFFFFF, 1": 2**31 - 1,
        "sub.u16 h, 1, 2": 0xFFFF,
        "mov.b32 r1, 0x0001FFFF; add.s16x2 r, r1, r1": 0x0002FFFE,
        "mov.b32 r1, 0x0001FFFF; mov.b32 r2, 0x80000005; max.s16x2 r, r1, r2": 0x00010005,
        "mul.lo.s32 r, 0x10001, 0x10001": 0x20001,
        "mul.hi.s32 r, -2, 3": -1,
        "mul.hi.u32 r, -2, 3": 2,
        "mul.hi.u64 d, -1, -1": -2,
        "mul.hi.s64 d, -5, 0x4000000000000000": -2,
        "mul.wide.s16 r, -300, 300": -90000,
        "mul.wide.u32 d, -1, 2": 2**33 - 2,
        "mad.wide.s32 d, -1, 4, 100": 96,
        "mul24.lo.s32 r, 0x1FFFFFF, 5": -5,
        "div.s32 r, -7, 2": -3,
        "rem.s32 r, -7, 2": -1,
        "div.u32 r, -7, 2": 2**31 - 4,
        "rem.s64 d, 7, -4": 3,
        "abs.s32 r, -5": 5,
        "neg.s64 d, 5": -5,
        "min.s32 r, -1, 1": -1,
        "min.u32 r, -1, 1": 1,
        "sad.u32 r, 3, 10, 100": 107,
        "dp4a.s32.u32 r, 0xFF020304, 0xFF010101, 1": -245,
        "add.cc.u32 r, -1, 1; addc.u32 r, 5, 5": 11,
        "sub.cc.u32 r, 0, 1; subc.u32 r, 5, 2": 2,
        "mad.lo.cc.u32 r, -1, 1, 1; madc.hi.u32 r, -1, 4, 10": 14,
    },
    "bits": {
        "xor.b16 h, 0xFF00, 0x0FF0": 0xF0F0,
        "not.b64 d, 0": -1,
        "cnot.b32 r, 0": 1,
        "lop3.b32 r, 0xF0, 0xCC, 0xAA, 0x6A": 0x6A,
        "shl.b32 r, 1, 32": 0,
        "shr.s32 r, -8, 40": -1,
        "shr.u32 r, -8, 28": 15,
        "shr.s16 h, -8, 256": -1,
        "shf.l.wrap.b32 r, 0x80000000, 1, 33": 3,
        "shf.r.clamp.b32 r, 5, 7, 40": 7,
        "popc.b64 r, -2": 63,
        "clz.b32 r, 0": 32,
        "clz.b64 r, 0x100": 55,
        "bfind.s32 r, -9": 3,
        "bfind.u32 r, 0": -1,
        "bfind.shiftamt.u32 r, 1": 31,
        "brev.b32 r, 6": 0x60000000,
        "bfe.u32 r, 0xABCD, 4, 8": 0xBC,
        "bfe.s32 r, 0xABCD, 4, 8": 0xBC - 256,
        "bfe.s32 r, 0x80000000, 28, 8": -8,
        "bfe.s32 r, -1, 4, 0": 0,
        "bfi.b32 r, 0x1F, 0xAAAA, 4, 4": 0xAAFA,
        "bmsk.clamp.b32 r, 4, 8": 0xFF0,
        "szext.wrap.s32 r, 0x80, 8": -128,
        "prmt.b32 r, 0x33221100, 0x77665544, 0x0527": 0x00552277,
        "prmt.b32 r, 0x7F80, 0, 0x9880": 0x00FFFF80,
    },
    "moves": {
        "mov.b16 h1, 1; mov.b16 h2, 2; mov.b32 r, {h1, h2}": 0x20001,
        "mov.b64 d, 0x500000007; mov.b64 {_, r1}, d; mov.b32 r, r1": 5,
        "setp.lt.s32 p, -1, 1": 1,
        "setp.lo.u32 p, -1, 1": 0,
        "setp.eq.s32 p|q, 1, 2; mov.pred p, q": 1,
        "setp.eq.s32 q, 1, 1; setp.eq.and.s32 p, 1, 1, !q": 0,
        f"setp.ne.f32 p, {NAN}, 1.0": 0,
        f"setp.neu.f32 p, {NAN}, 1.0": 1,
        f"setp.geu.f32 p, {NAN}, 1.0": 1,
        f"setp.gt.ftz.f32 p, {TINY}, 0.0": 0,
        "mov.b32 r1, 0x40003C00; mov.b32 r2, 0x3C004000; setp.lt.f16x2 q|p, r1, r2; not.pred p, p": 1,
        "set.lt.f32.s32 r, 1, 2": 1.0,
        "set.lt.u32.f32 r, 1.0, 2.0": -1,
        "setp.eq.s32 p, 1, 2; selp.f64 d, 1.5, 2.5, p": 2.5,
    },
    "floats": {
        "add.rn.f32 r, 16777216.0, 1.0": 2.0**24,
        "add.rp.f32 r, 16777216.0, 1.0": 2.0**24 + 2,
        "sub.rm.f32 r, 1.0, 1.0": -0.0,
        "add.sat.f32 r, 0.75, 0.5": 1.0,
        f"add.ftz.f32 r, {TINY}, {TINY}": 0.0,
        f"add.f32 r, {TINY}, {TINY}": 2,
        f"mul.rn.f32 r, {INF}, 0.0": 0x7FFFFFFF,
        "mul.rz.f32 r, 0f7F000000, 4.0": 0x7F7FFFFF,
        "fma.rn.f32 r, 4097.0, 4097.0, -16785408.0": 1.0,
        "fma.rn.f32 r, 4097.0, 4097.0, 0f0D800000": 16785410.0,
        "fma.rn.f64 d, 134217729.0, 134217729.0, -18014398777917440.0": 1.0,
        "div.rn.f32 r, 1.0, 3.0": 0x3EAAAAAB,
        "div.rz.f32 r, 1.0, 3.0": 0x3EAAAAAA,
        "rcp.rp.f64 d, 3.0": 0x3FD5555555555556,
        "sqrt.rn.f32 r, 2.0": 0x3FB504F3,
        "ex2.approx.ftz.f32 r, -130.0": 0.0,
        "ex2.approx.f32 r, 0.0": 1.0,
        "lg2.approx.f32 r, 0.0": -math.inf,
        "neg.f32 r, 0.0": -0.0,
        "copysign.f32 r, -1.0, 2.0": -2.0,
        f"max.f32 r, {NAN}, 1.0": 1.0,
        f"max.NaN.f32 r, {NAN}, 1.0": 0x7FFFFFFF,
        "min.f32 r, 0.0, 0f80000000": -0.0,
        "max.f32 r, 0f80000000, 0.0": 0.0,
        "max.xorsign.abs.f32 r, -3.0, 2.0": -3.0,
        f"testp.subnormal.f32 p, {TINY}": 1,
        "mov.b32 r1, 0x40003C00; add.f16x2 r, r1, r1": 0x44004000,
        "mov.b16 h1, 0x3F81; mov.b16 h2, 0xBF82; fma.rn.bf16 h, h1, h1, h2": 0x3880,
        "mov.b16 h1, 0x3C00; mov.b16 h2, 0xC000; fma.rn.relu.f16 h, h1, h1, h2": 0,
    },
    "conversions": {
        "mov.b32 r1, 0x180; cvt.s32.s8 r, r1": -128,
        "mov.b32 r1, -1; cvt.u64.u32 d, r1": 2**32 - 1,
        "mov.b32 r1, -1; cvt.u64.s32 d, r1": -1,
        "mov.b32 r1, 300; cvt.sat.s8.s32 r, r1": 127,
        "mov.b32 r1, -300; cvt.sat.u16.s32 h, r1": 0,
        "cvt.rni.s32.f32 r, 2.5": 2,
        "cvt.rmi.s32.f32 r, -2.5": -3,
        "cvt.rzi.s32.f32 r, 3.0e9": 2**31 - 1,
        "cvt.rzi.u32.f32 r, -1.0": 0,
        "cvt.rzi.s64.f64 d, 1.0e19": 2**63 - 1,
        f"cvt.rzi.s32.f32 r, {NAN}": 0,
        f"cvt.rzi.s64.f32 d, {NAN}": -(2**63),
        "cvt.rpi.f32.f32 r, -0.5": -0.0,
        "cvt.sat.f32.f32 r, 1.5": 1.0,
        "mov.b32 r1, 16777217; cvt.rn.f32.s32 r, r1": 2.0**24,
        "mov.b64 d1, 0x1000001000000001; cvt.rn.f32.s64 r, d1": 2.0**60 + 2.0**37,
        "mov.b64 d1, -1; cvt.rz.f64.u64 d, d1": 2.0**64 - 2048,
        "cvt.rn.f16.f32 h, 65520.0": 0x7C00,
        "cvt.rz.f16.f32 h, 1.0e6": 0x7BFF,
        "cvt.rn.satfinite.f16.f32 h, 1.0e6": 0x7BFF,
        "cvt.rn.bf16.f32 h, 1.01171875": 0x3F82,
        "cvt.rz.bf16.f32 h, 1.01171875": 0x3F81,
        f"cvt.rn.bf16.f32 h, {NAN}": 0x7FFF,
        "cvt.rn.f16x2.f32 r, 1.0, 2.0": 0x3C004000,
        "cvt.rn.relu.bf16x2.f32 r, -1.0, 2.0": 0x4000,
        "mov.b16 h1, 1; cvt.f32.f16 r, h1": 2.0**-24,
        "mov.f32 r1, 1.00048828125; cvt.rna.tf32.f32 r, r1": 1 + 2.0**-10,
        "cvt.rn.satfinite.e4m3x2.f32 h, 1000.0, 1.0625": 0x7E38,
        f"cvt.rn.satfinite.e5m2x2.f32 h, {INF}, 1.375": 0x7B3E,
        f"cvt.rn.satfinite.e4m3x2.f32 h, {NAN}, 0.001953125": 0x7F01,
        "mov.b16 h1, 0x7E38; cvt.rn.f16x2.e4m3x2 r, h1": 0x5F003C00,
        "mov.b32 r1, 0x5F003C00; cvt.rn.satfinite.e4m3x2.f16x2 h, r1": 0x7E38,
    },
}
_SIZES = {"p": 4, "h": 2, "r": 4, "d": 8}


def _result(row):
    return row.split(";")[-1].split()[1][0]


def _body(table):
    lines = []
    for number, row in enumerate(table):
        name = _result(row)
        widening = "selp.b32 r, 1, 0, p;" if name == "p" else ""
        lines.append(f"{row}; {widening} st.global.b{8 * _SIZES[name]} [out+{8 * number}], {name.replace('p', 'r')};")
    return "\n".join(lines)


def _bits(value, size):
    return int(np.array(value, f"f{size}").view(f"u{size}")) if isinstance(value, float) else value % 256**size


@pytest.mark.parametrize("execute", EXECUTORS)
@pytest.mark.parametrize("family", TABLES)
def test_known_values(family, execute):
    table = TABLES[family]
    got = rows(_body(table), np.uint64, len(table), threads=1, execute=execute)[0]
    want = {row: hex(_bits(value, _SIZES[_result(row)])) for row, value in table.items()}
    assert dict(zip(table, map(hex, got), strict=True)) == want


def test_the_assembler_accepts_every_row():
    assert card.assemble(kernel("\n".join(map(_body, TABLES.values()))).text)


def _rounded(exact, dtype, mode):
    """By looking among the neighbours of a close guess."""
    limit, finfo = np.array(np.inf, dtype), np.finfo(dtype)
    beyond = Fraction(2) ** finfo.maxexp
    guess = np.array(float(max(min(exact, Fraction(float(finfo.max))), Fraction(float(finfo.min)))), dtype)
    with np.errstate(over="ignore"):
        near = [np.nextafter(guess, -limit), guess, np.nextafter(guess, limit)]
    values = {
        (Fraction(float(x)) if np.isfinite(x) else int(np.sign(x)) * max(beyond, abs(exact) + 1)): x for x in near
    }
    below, above = max(v for v in values if v <= exact), min(v for v in values if v >= exact)
    if mode == "rn":
        distance = {v: abs(max(min(v, beyond), -beyond) - exact) for v in (below, above)}
        return values[min(distance, key=lambda v: (distance[v], _bits(float(values[v]), finfo.bits // 8) & 1))]
    return values[{"rm": below, "rp": above, "rz": below if exact > 0 else above}[mode]]


_EXACT = {"add": operator.add, "mul": operator.mul, "div": operator.truediv, "fma": lambda a, b, c: a * b + c}


@pytest.mark.parametrize("execute", EXECUTORS)
@pytest.mark.parametrize("bits", [32, 64])
def test_each_mode_rounds_as_fractions_do(bits, execute):
    """Operands have few digits or many, and lie anywhere in the range. Some sums cancel."""
    random, dtype, register = np.random.default_rng(0), np.dtype(f"f{bits // 8}"), "r" if bits == 32 else "d"
    finfo, shape = np.finfo(dtype), (128, 3)
    digits = 2.0 ** random.choice([2, finfo.nmant // 2 + 1, finfo.nmant], shape)
    spread = random.choice([2, 30, finfo.maxexp - 1], (len(digits), 1))
    data = np.ldexp(np.floor(random.uniform(1, 2, shape) * digits) / digits, random.integers(-spread, spread, shape))
    data = (data * random.choice([-1, 1], shape)).astype(dtype)
    data[:32, 2] = -(data[:32, 0].clip(-9, 9) * data[:32, 1].clip(-9, 9))
    opcodes = [f"{name}.{mode}.f{bits}" for name in _EXACT for mode in ("rn", "rz", "rm", "rp")]
    lines = [f"mad.wide.u32 data, t, {data[0].nbytes}, data;"]
    lines += [f"ld.global.f{bits} {register}{n}, [data+{n * dtype.itemsize}];" for n in range(3)]
    for number, opcode in enumerate(opcodes):
        operands = ", ".join(f"{register}{n}" for n in range(3 if "fma" in opcode else 2))
        lines += [f"{opcode} {register}, {operands};", f"st.global.f{bits} [out+{number * bits // 8}], {register};"]
    got = rows("\n".join(lines), dtype, len(opcodes), threads=len(data), data=data, execute=execute)
    for opcode, column in zip(opcodes, got.T, strict=True):
        name, mode, _ = opcode.split(".")
        exact = (_EXACT[name](*(Fraction(float(x)) for x in row[: 3 if name == "fma" else 2])) for row in data)
        np.testing.assert_array_equal(column, [_rounded(value, dtype, mode) for value in exact], opcode)
