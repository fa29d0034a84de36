"""Random programs about integers: chains of divisions and remainders, and loops with unusual bounds.

Triton reasons about runs of consecutive numbers to vectorise loads and to share values and masks between elements.
The tiles here are long enough for it to act on what it concludes.
"""

import math

from tests.fuzz.writer import Writer

SHAPES = ((1024,), (512,), (256,), (2048,), (640,), (128, 16), (16, 64), (4, 256), (64, 8), (32, 48), (8, 4, 32))
DIVISORS = (*(48, 24, 12, 96, 80, 20) * 3, 16, 64, 4, 8, 32, 3, 2, 7, 128, 100)
SHIFTS = (512, 192, 64, 16, 48, 128, 1, 3, 8, 4, 32, 96, 1000)
DIVISIONS = (
    *("({} % {})", "({} // {})", "({} % {})", "T.truncmod({}, {})", "T.truncdiv({}, {})") * 2,
    "T.ceildiv({}, {})",
)
STARTS = {
    "uint32": (0, 2**31 - 3, 2**31, 2**32 - 40),
    "uint64": (0, 2**31 - 3, 2**32 - 3, 2**62),
    "uint16": (0, 2**15 - 3, 2**16 - 40),
    "uint8": (0, 125, 200),
    "int64": (-3, 2**31 - 3, 2**32 - 3, -(2**31) - 3),
    "int32": (-3, -100, 2**31 - 40),
    "int16": (-3, 2**15 - 40),
}


def program(random):
    w = Writer(random)
    w.threads = w.pick(128, 128, 64, 32, 256)
    w.params.append('Sized: T.Tensor((m, n), "int32")')
    for _ in range(w.random.randint(1, 3)):
        w.pick(_tile, _tile, _tile, _stepped_tile, _bounded_loop)(w)
    return w.source(w.pick({}, {}, {"access": "pointers"}, {"num_warps": 1}) | w.pick({}, {}, {"target": "sm_80"}))


def _divisor(w):
    number = w.pick(*DIVISORS)
    return w.pick(*[number] * 8, f"(-{number})", "n", "m", f"(step * {number})", f"(block * 16 + {number})")


def _start(w, axes, scalars):
    """A run of numbers along some axis, which may begin below zero."""
    axis, other, shift = w.pick(axes[-1], *axes), w.pick(*axes), w.pick(*SHIFTS)
    scalar = w.pick(*scalars)
    runs = [axis, axis, *[f"({axis} - {shift})"] * 6, f"({axis} + {shift})", f"({shift} - {axis})"]
    runs += [f"({axis} - {scalar} * {shift})", f"({scalar} * {shift} + {axis})", f"({other} * {shift} + {axis})"]
    text = w.pick(*runs, f"({axis} - {other} * {shift})", f"({axis} * {w.pick(2, 4, 3, -1)} - {shift})")
    return w.pick(*[text] * 6, f'T.cast({text}, "int64")')


def _chain(w, axes, scalars):
    text = _start(w, axes, scalars)
    for _ in range(w.pick(1, 1, 1, 2, 2, 3)):
        text = w.pick(*DIVISIONS).format(text, _divisor(w))
        if w.chance(0.25):
            axis, number = w.pick(*axes), w.pick(*SHIFTS[2:-1])
            forms = [f"({text} + {axis})", f"({text} - {number})", f"({text} * {number} + {axis} % {number})"]
            forms += [f"T.{w.pick('min', 'max')}({text}, {w.pick(number, axis, 0)})", f"({text} & {number - 1})"]
            forms += [f"({text} >> 2)", f"({text} ^ {number})", f"({text} if {axis} < {number} else {axis})"]
            text = w.pick(*forms, f"({text} + {axes[-1]})", f"T.abs({text})", f"({text} | {number})")
    return text


def _tile(w, scalars=("step", "block")):
    """A chain is a value, the place of a load, a condition, or the place of an atomic."""
    shape, dtype = w.pick(*SHAPES), w.pick("float32", "float32", "float16", "int8", "int32")
    axes = [w.name("i") for _ in shape]
    source = w.tensor("X", (w.pick(4096, 1024, 256),), dtype, "input")
    with w.nested(f"for {', '.join(axes)} in T.Parallel({', '.join(map(str, shape))})"):
        use = w.pick("value", "value", "load", "load", "window", "rows", "mask", "atomic")
        chain = _chain(w, axes[:-1] if use == "window" and axes[1:] else axes, scalars)
        flat = " + ".join(f"{axis} * {math.prod(shape[n + 1 :])}" for n, axis in enumerate(axes))
        if use == "atomic":
            total = w.tensor("A", (256,), "int32", "total")
            w.emit(f'T.atomic_add({total.at([chain])}, T.cast({source.at([flat])}, "int32"))')
            return
        target = w.tensor("Y", shape, "int32" if use == "value" else dtype).at(axes)
        if use == "mask":
            test = f"{chain} {w.pick('<', '>=', '==', '<=', '>', '!=')} {w.pick(0, 0, 1, -1, 4, 8, 16, -16)}"
            w.emit(f"if {test}:", f"    {target} = {source.at([flat])}")
        elif use == "rows":
            matrix = w.tensor("X", (w.pick(64, 100), w.pick(64, 48)), dtype, "input")
            w.emit(f"{target} = {matrix.at([chain, w.pick(axes[-1], _chain(w, axes, scalars))])}")
        else:
            place = f"{chain} + {axes[-1]}" if use == "window" else w.pick(chain, chain, f"{chain} + 128")
            w.emit(f"{target} {w.pick('=', '=', '+=')} {chain if use == 'value' else source.at([place])}")


def _stepped_tile(w):
    k = w.name("k")
    with w.nested(f"for {k} in T.serial({w.pick('3', '-2, 1', '-step, step', '1, -3, -2', 'step - 3, 1')})"):
        _tile(w, (k, k, "block"))


def _bounded_loop(w):
    """A few steps from a loaded start, which may lie near the end of a type or beyond the sign bit."""
    dtype = w.pick("uint32", "uint32", *STARTS)
    offsets, seen = w.tensor("X", (8,), "uint8", "input"), w.tensor("Y", (12, 64), "int64")
    first, last, k, i = (w.name(stem) for stem in ("first", "last", "k", "i"))
    start = f'T.cast({w.pick(*STARTS[dtype])}, "{dtype}")'
    w.emit(f'{first} = {start} + T.cast({offsets.at(["block"])} % 4, "{dtype}")')
    loaded = f'{start} + T.cast({offsets.at(["block + 4"])} % 9, "{dtype}")'
    w.emit(f"{last} = {w.pick(loaded, loaded, f'{first} + T.cast(4, {dtype!r})')}")
    heads = [f"T.serial({first}, {last})", f"T.serial({first}, {last}, {w.pick(2, 3)})", f"range({first}, {last})"]
    with w.nested(f"for {k} in {w.pick(*heads, f'T.Pipelined({first}, {last}, num_stages=2)')}"):
        value = w.pick(k, f"{k} % 7", f"{k} // 3", f"({k} >> 1)", f"T.min({k}, {first} + 1)", f"({k} > {start})")
        row = f'T.cast({k} - {first}, "int32")'
        w.emit(f"for {i} in T.Parallel(64):", f'    {seen.at([row, i])} = T.cast({value}, "int64") + {i}')
