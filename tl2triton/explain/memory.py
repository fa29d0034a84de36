"""The speed problems of a kernel's global accesses. Each counts by its share of the block's traffic."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tl2triton.explain.problems import Problem, Subject
from tl2triton.explain.traffic import SECTOR, VECTOR, Source, Stream
from tl2triton.ir import build
from tl2triton.ir.dtypes import INT32
from tl2triton.ir.expr import Buffer

_FEWEST_RUNS = 16
"""Neighbouring blocks share the sectors round a few scalars."""
_LEAST_BYTES = 256


def scattered(subject: Subject) -> Iterator[Problem]:
    for stream in subject.traffic.streams:
        if stream.source is Source.UNKNOWN or len(stream.runs[0]) < _FEWEST_RUNS or _run_bytes(stream) >= SECTOR:
            continue
        cost = 1 + (stream.moved_bytes - stream.used_bytes) / subject.traffic.bytes / 2
        name, verb = stream.tensor.name, "written" if stream.writes else "read"
        share = f"{SECTOR * stream.used_bytes / stream.moved_bytes:.0f} of each {SECTOR} bytes that memory moves"
        if stream.source is Source.GATHER:
            what = f"{name} is {verb} at loaded places, {_run_bytes(stream)} bytes at each: it may use only {share}"
            change = "move a whole row for each index, or sort the indices so that neighbours are close"
            yield Problem(1 + (cost - 1) / 2, what, change, stream.loc)
        else:
            gap = int(np.median(np.diff(stream.runs[0])))
            apart = f", {gap} bytes apart" if _is_static(stream.tensor) else ""
            what = f"{name} is {verb} with a stride, in runs of {_run_bytes(stream)} bytes{apart}: it uses {share}"
            change = f"let neighbouring iterations or threads run along the contiguous axis of {name}, for {SECTOR}"
            yield Problem(cost, what, f"{change} bytes or more; a tile can be turned on the chip", stream.loc)


def unaligned(subject: Subject) -> Iterator[Problem]:
    """One problem for all the tensors that have one cause."""
    found: dict[tuple[str, str], list[Stream]] = {}
    for stream in subject.traffic.streams:
        if stream.source is Source.UNKNOWN or _run_bytes(stream) < SECTOR or stream.width >= VECTOR // 2:
            continue
        if stream.tensor.root.name in subject.facts.unaligned:
            cause = "the address is", "pass a tensor that starts on a multiple of 16 bytes, such as a fresh copy"
        elif (stream.runs[0] % VECTOR).any():
            cause = "the rows are", "make row lengths and offsets multiples of 16 elements, by padding if need be"
        else:
            continue
        found.setdefault(cause, []).append(stream)
    for (part, change), streams in found.items():
        weight = sum(x.used_bytes * (2 if subject.products else 1.2 / x.width) for x in streams)
        names = ", ".join(dict.fromkeys(stream.tensor.name for stream in streams))
        what = f"{part} not known to be aligned to 16 bytes in {names}, so the accesses are narrow"
        what += " and cannot use TMA" * bool(subject.products and subject.target.has_tma)
        if subject.traffic.bytes >= _LEAST_BYTES:
            loc = max(streams, key=lambda stream: stream.used_bytes).loc
            yield Problem(1 + weight / subject.traffic.bytes, what, change, loc)


def wide_offsets(subject: Subject) -> Iterator[Problem]:
    wide = [x for x in subject.traffic.streams if (_reach(x.tensor) > INT32.highest or _is_wide(x.tensor, subject))]
    if wide:
        loses_tma = subject.facts.wide and subject.target.has_tma and bool(subject.products)
        names = ", ".join(dict.fromkeys(stream.tensor.name for stream in wide))
        what = f"offsets into {names} are computed in 64 bits" + ", and TMA is not used" * loses_tma
        change = "call the kernel on slices of fewer than 2**31 elements"
        yield Problem(1.5 if loses_tma else 1.2, what, change, wide[0].loc)


def _run_bytes(stream: Stream) -> int:
    return int(np.median(stream.runs[1]))


def _is_static(tensor: Buffer) -> bool:
    return None not in map(build.as_int, (*tensor.shape, *build.strides_of(tensor)))


def _is_wide(tensor: Buffer, subject: Subject) -> bool:
    return subject.facts.wide and not _is_static(tensor)


def _reach(tensor: Buffer) -> int:
    pairs = zip(tensor.shape, build.strides_of(tensor), strict=True)
    return sum((build.as_int(n) or 0) * abs(build.as_int(step) or 0) for n, step in pairs) if _is_static(tensor) else 0
