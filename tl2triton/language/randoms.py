"""Random numbers from Philox. Each thread has a stream; so has each iteration of a T.Parallel."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from tl2triton.errors import CompileError
from tl2triton.frontend import lazy, values
from tl2triton.frontend.builder import Builder, Frame, current
from tl2triton.frontend.values import Value
from tl2triton.ir import build
from tl2triton.ir.dtypes import UINT32, UINT64
from tl2triton.ir.expr import Expr, Load, Op
from tl2triton.ir.stmt import Let, Parallel, Store
from tl2triton.language import annotating, launch, maths

__all__ = ["rng_init", "rng_rand", "rng_rand_float"]

_PHILOX = "curandStatePhilox4_32_10_t"
_GENERATORS = (_PHILOX, "curandStateMRG32k3a_t", "curandStateXORWOW_t")
_KEY_STEP = 0x9E3779B97F4A7C15
"""An odd number, so that distinct multiples of it are distinct keys."""


@dataclass
class _Stream:
    """A thread's state. `seeded_in` and `drawn_in` are the parallel loops, if any, of the last seeding and draw."""

    seed: Load
    sequence: Load
    position: Load
    draws: Load
    seeded_in: Frame | None = None
    drawn_in: Frame | None = None


def _parallel(builder: Builder) -> Frame | None:
    return next((frame for frame in builder.frames if frame.kind == "parallel"), None)


def rng_init(seed: Any, seq: Any = None, off: Any = 0, generator: str = _PHILOX) -> None:
    """Starts the thread's stream `seq` of `seed` at position `off`. By default each thread along x has its own."""
    builder = current()
    kernel = builder.launched("T.rng_init")
    if generator not in _GENERATORS:
        raise CompileError(f"{generator!r} is not a generator", hint=f"use one of {', '.join(_GENERATORS)}")
    if generator != _PHILOX:
        annotating.warn(generator, "replaced by Philox", "it is Triton's only generator")
    if seq is None:
        seq = launch.get_block_binding() * launch.get_thread_extent() + launch.get_thread_binding()
    names = ("seed", "sequence", "position", "draws")
    state: Any = (build.load(builder.local(name, UINT64), ()) for name in names)
    stream = kernel.random_stream or _Stream(*state)
    kernel.random_stream, stream.seeded_in = stream, _parallel(builder)
    for target, value in ((stream.seed, seed), (stream.sequence, seq), (stream.position, off)):
        values.store([target], values.integer(value, "an argument of T.rng_init"))


def _philox(seed: Expr, block: Expr, sequence: Expr, word: int) -> Expr:
    halves = (build.cast(build.binary("shr", wide, shift), UINT32) for wide in (block, sequence) for shift in (0, 32))
    return Op("philox", (seed, *halves, build.const(word)), UINT32)


def _next_in_thread(stream: _Stream) -> Expr:
    """cuRAND's order: the four words of one block of the counter, then the next block."""
    block, place = build.binary("shr", stream.position, 2), build.binary("and", stream.position, 3)
    chosen = _philox(stream.seed, block, stream.sequence, 0)
    for word in (1, 2, 3):
        chosen = build.select(
            build.binary("eq", place, word), _philox(stream.seed, block, stream.sequence, word), chosen
        )
    return chosen


def _next_in_iteration(builder: Builder, stream: _Stream, frame: Frame) -> Expr:
    """A key of the iteration's own, so that no result depends on which thread runs it or when."""
    assert isinstance(loop := frame.head, Parallel)
    if stream.drawn_in is not frame:
        stream.drawn_in, loc = frame, builder.here()
        outside = builder.frames[builder.frames.index(frame) - 1]
        outside.items.append(Store(stream.position, build.add(stream.position, 1), loc=loc))
        frame.items.insert(0, Store(stream.draws, build.const(1, UINT64), loc=loc))
    iteration = build.cast(build.flatten(loop.axes, build.row_major(loop.extents)), UINT64)
    number = build.binary("or", build.binary("shl", iteration, 32), stream.draws)
    return _philox(build.add(stream.seed, build.mul(number, _KEY_STEP)), stream.position, stream.sequence, 0)


def rng_rand() -> Value:
    """The stream's next uint32."""
    builder = current()
    stream, frame = builder.launched("T.rng_rand").random_stream, _parallel(builder)
    if stream is None:
        raise CompileError("no stream of random numbers has been started", hint="call T.rng_init(seed) first")
    if frame is None or frame is stream.seeded_in:
        word, counter = _next_in_thread(stream), stream.position
    else:
        word, counter = _next_in_iteration(builder, stream, frame), stream.draws
    with lazy.effect("random", UINT32) as result:
        builder.emit(Let(result, word))
        values.store([counter], build.add(counter, 1))
    return Value(result)


def rng_rand_float(bit: int = 32, dist: str = "uniform") -> Value:
    """A float of 32 or 64 bits: "uniform" above 0 and up to 1, or standard "normal"."""
    if bit not in (32, 64) or dist not in ("uniform", "normal"):
        raise CompileError(f'T.rng_rand_float takes 32 or 64 and "uniform" or "normal", got {bit!r} and {dist!r}')
    if dist == "normal":
        radius = maths.sqrt(-2 * maths.log(rng_rand_float(bit)))
        return radius * maths.sin(rng_rand_float(bit) * (2 * math.pi))
    return rng_rand().astype(f"float{bit}") * 2.0**-32 + (2.0**-33 if bit == 32 else 2.0**-32)
