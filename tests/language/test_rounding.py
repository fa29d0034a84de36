"""Stochastic rounding, and the directed modes of the `ieee_` functions."""

import itertools
import math
from fractions import Fraction

import numpy as np
import pytest
import torch

import tl2triton.language as T
from tests import ptx
from tests.support import assert_same
from tests.tracing import program, run
from tl2triton import CompileError, reference

COUNT = 256


def words(count):
    return torch.from_numpy(np.random.default_rng(0).integers(1 << 32, size=count, dtype=np.uint32))


def share_of(word, lane, dtype):
    """A lane's random bits, as a fraction of a step."""
    a, b, c, d = word.to_bytes(4, "little")
    if dtype == "float16":
        return (word >> 16 * (lane % 2) & 0x1FFF) / 0x2000
    pairs = {"bfloat16": [(b, a), (d, c)] * 2, "float4_e2m1fn": [(c, a), (a, c), (d, b), (b, d)]}
    high, low = pairs.get(dtype, [(b, a), (a, b), (d, c), (c, d)])[lane]
    return (high * 256 + low) / 0x10000


def levels_of(dtype):
    element = T.dtype(dtype).element
    with np.errstate(invalid="ignore"):
        every = np.arange(1 << element.bits - 1, dtype=f"u{element.numpy.itemsize}").view(element.numpy).astype(float)
    return every[np.isfinite(every)]


def stochastically(x, shares, dtype):
    levels = levels_of(dtype)
    below = (np.searchsorted(levels, abs(x), "right") - 1).clip(0, len(levels) - 2)
    part = (abs(x) - levels[below]) / (levels[below + 1] - levels[below])
    return torch.tensor(np.copysign(levels[below + (part + shares >= 1)], x)).float()


def samples(dtype):
    """Numbers at and between the levels of a type, the lowest and highest among them, and beyond."""
    levels, random = levels_of(dtype), np.random.default_rng(1)
    below = random.choice([*range(6), *range(0, len(levels) - 1, len(levels) // 8), len(levels) - 2], COUNT)
    x = levels[below] + random.integers(8, size=COUNT) / 8 * (levels[below + 1] - levels[below])
    x[:4] = 0, math.inf, levels[-1], np.finfo(np.float32).max
    return x * random.choice([-1, 1], COUNT)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float8_e4m3fn", "float8_e5m2", "float4_e2m1fn"])
def test_a_carry_from_a_lanes_random_bits_rounds_up(dtype):
    x, bits = samples(dtype), words(COUNT // 4)

    @run(torch.tensor(x).float(), bits, out := torch.zeros(COUNT), threads=32)
    def _(X, Bits, Y):
        for i in T.Parallel(COUNT // 4):
            for j in T.vectorized(4):
                Y[i * 4 + j] = T.cast(X[i * 4 + j], dtype, round="rs", rbits=Bits[i])

    expected = stochastically(x, [share_of(int(bits[n // 4]), n % 4, dtype) for n in range(COUNT)], dtype)
    assert_same(out.view(torch.int32), expected.view(torch.int32))


def test_lanes_are_the_elements_that_share_a_word():
    def narrowed(x, word):
        return T.cast(x, "float8_e4m3fn", round="rs", rbits=word)

    def body(X, Bits, Y):
        for i in T.Parallel(COUNT // 4):
            Y[0, i * 4 : i * 4 + 4] = narrowed(X[i * 4 : i * 4 + 4], Bits[i])
        for n, width in enumerate((4, 2, 1)):
            for i in T.Parallel(COUNT):
                word = Bits[i // width]
                Y[n + 1, i] = narrowed(X[i], word)
        for i in T.Parallel(COUNT // 4):
            for j in T.serial(4):
                Y[4, i * 4 + j] = narrowed(X[i * 4 + j], Bits[i])
            own = T.alloc_var("uint32")
            for j in T.vectorized(4):
                own = Bits[i * 4 + j]
                Y[5, i * 4 + j] = narrowed(X[i * 4 + j], own)

    x, bits = samples("float8_e4m3fn"), words(COUNT)
    args = torch.tensor(x).float(), bits, torch.zeros(6, COUNT)
    reference.evaluate(program(body, *args, threads=32).program, args)
    for row, (width, lanes) in zip(args[2], [(4, 4), (4, 4), (2, 2), (1, 1), (4, 1), (1, 1)], strict=True):
        shares = [share_of(int(bits[n // width]), n % lanes, "float8_e4m3fn") for n in range(COUNT)]
        assert_same(row, stochastically(x, shares, "float8_e4m3fn"), 0, 0)


def test_no_carry_reaches_a_nan():
    @run(torch.tensor([0x7FFFFFFF, 0x7F800001, -1], dtype=torch.int32).view(torch.float32), out := torch.zeros(3, 3))
    def _(X, Y):
        for n, dtype in enumerate(("bfloat16", "float16", "float8_e4m3fn")):
            for i in T.Parallel(3):
                Y[n, i] = T.cast(X[i], dtype, round="rs", rbits=-1)

    assert out.isnan().all()


@pytest.mark.parametrize(
    ("message", "function"),
    [
        ("together", lambda x: T.cast(x, "bfloat16", round="rs")),
        ("together", lambda x: T.cast(x, "bfloat16", rbits=1)),
        ("always saturates", lambda x: T.cast(x, "bfloat16", round="rs", sat=False, rbits=1)),
        ("rbits must be an integer", lambda x: T.cast(x, "bfloat16", round="rs", rbits=x)),
        ("from float32 to int8", lambda x: T.cast(x, "int8", round="rs", rbits=1)),
        ("from float16 to float8_e5m2", lambda x: T.cast(T.half(x), "float8_e5m2", round="rs", rbits=1)),
        ("needs float32 or float64", lambda x: T.ieee_mul(T.half(x), T.half(x), "rz")),
    ],
)
def test_a_rounding_that_does_not_exist_is_an_error(message, function):
    def body(X):
        X[0] = function(X[0])

    with pytest.raises(CompileError, match=message):
        program(body, torch.zeros(1))


def directed(error_of, nearest, mode):
    """The number that `mode` gives. `error_of` a number has the sign of the exact result less that number."""
    if mode == "rz":
        mode = "ru" if np.signbit(nearest) else "rd"
    sign, endless = (1, type(nearest)(math.inf)) if mode == "ru" else (-1, type(nearest)(-math.inf))

    def is_enough(x):
        return x == endless if np.isinf(x) else sign * error_of(Fraction(float(x))) <= 0

    while not is_enough(nearest):
        nearest = np.nextafter(nearest, endless)
    while nearest != -endless and is_enough(np.nextafter(nearest, -endless)):
        nearest = np.nextafter(nearest, -endless)
    return nearest


ERRORS = {
    "add": (2, lambda a, b: a + b, lambda r, a, b: a + b - r),
    "sub": (2, lambda a, b: a - b, lambda r, a, b: a - b - r),
    "mul": (2, lambda a, b: a * b, lambda r, a, b: a * b - r),
    "fmaf": (3, lambda a, b, c: a * b + c, lambda r, a, b, c: a * b + c - r),
    "fdiv": (2, lambda a, b: a / b, lambda r, a, b: a / b - r),
    "frcp": (1, lambda a: 1 / a, lambda r, a: 1 / a - r),
    "fsqrt": (1, np.sqrt, lambda r, a: a - r * abs(r)),
}
MODES = ("rz", "ru", "rd")


def expected_of(name, mode, operands):
    _, plain, error = ERRORS[name]
    kind, nearest = type(operands[0]), plain(*operands)
    divides_by_zero = name in ("fdiv", "frcp") and operands[-1] == 0
    if not np.isfinite(operands).all() or divides_by_zero or (name == "fsqrt" and operands[0] < 0):
        return operands[2] if name == "fmaf" and np.isfinite(operands[:2]).all() else nearest
    exact = [Fraction(float(x)) for x in operands]
    if name == "fmaf" and (total := plain(*exact)):
        largest = Fraction(float(np.finfo(kind).max))
        nearest = kind(max(-largest, min(total, largest)))
    return directed(lambda r: error(r, *exact), nearest, mode)


def operands_of(kind, count):
    info, random = np.finfo(kind), np.random.default_rng(2)
    edges = [0.0, 1, 3, info.max, info.tiny, info.smallest_subnormal * 3, 1 + info.eps, math.inf, info.eps**3]
    data = random.standard_normal((3, count))
    data[:, : count // 2] = random.choice(edges, (3, count // 2)) * random.choice([-1, 1], (3, count // 2))
    data[2, -8:] = -data[0, -8:] * data[1, -8:]
    return data.astype(kind)


@pytest.mark.parametrize(
    ("kind", "names", "modes"), [(np.float32, ERRORS, MODES), (np.float64, ("fmaf", "fdiv"), ["rd"])]
)
def test_directed_roundings_are_exact(kind, names, modes):
    cases, data = list(itertools.product(names, modes)), operands_of(kind, 128)

    def body(X, Y):
        for i in T.Parallel(data.shape[1]):
            for n, (name, mode) in enumerate(cases):
                Y[n, i] = getattr(T, f"ieee_{name}")(*(X[k, i] for k in range(ERRORS[name][0])), mode)

    args = torch.from_numpy(data), torch.from_numpy(np.zeros((len(cases), data.shape[1]), kind))
    ptx.run(program(body, *args, threads=128), *args)
    with np.errstate(all="ignore"):
        for (name, mode), row in zip(cases, args[1], strict=True):
            expected = [expected_of(name, mode, operands[: ERRORS[name][0]]) for operands in data.T]
            assert_same(row, torch.from_numpy(np.array(expected, kind)), 0, 0, f"{name}.{mode}")


def test_terms_that_cancel_are_negative_only_when_rounding_down():
    @run(torch.tensor([1.0, 0.0]), out := torch.ones(4))
    def _(X, Y):
        for n, mode in enumerate(MODES):
            Y[n] = T.ieee_sub(X[0], X[0], mode)
        Y[3] = T.ieee_add(X[1], X[1], "rd")

    assert out.tolist() == [0] * 4 and out.signbit().tolist() == [False, False, True, False]
