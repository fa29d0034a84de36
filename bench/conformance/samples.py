"""Samples of the tensors that a kernel call leaves, and a verdict on two compilers' samples of the same call."""

from __future__ import annotations

import enum
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypedDict

import torch

PLACES = 256
TOLERANCE = 0.02
"""For the norm of the difference of two samples, over the norm of upstream's."""

_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Rows(NamedTuple):
    """A copy of the rows that hold a tensor's sampled places, which depend only on its shape."""

    bits: torch.Tensor
    dtype: torch.dtype
    places: tuple[torch.Tensor, torch.Tensor]

    @property
    def values(self) -> torch.Tensor:
        return self.bits.view(self.dtype).float()


class Sample(TypedDict):
    values: list[float]
    written: list[bool]
    """Whether the call changed each place."""
    ordered: list[float]
    """The same places, with what the call wrote to each row sorted."""
    step: float
    """The largest relative gap between neighbouring values of the dtype."""
    variation: float
    """How far `values` is from that of another run."""
    ordered_variation: float


def rows_of(tensor: torch.Tensor) -> Rows:
    bits = torch.atleast_2d(tensor.detach().view(_BITS[tensor.element_size()]))
    if not bits.numel():
        bits = bits.new_zeros(1, 1)
    places = torch.arange(PLACES, device=bits.device) * 2654435761 % bits.numel()
    rows, row_of_place = (places // bits.shape[-1]).unique(return_inverse=True)
    dtype = torch.uint8 if tensor.dtype is torch.float4_e2m1fn_x2 else tensor.dtype
    return Rows(bits[torch.unravel_index(rows, bits.shape[:-1])], dtype, (row_of_place, places % bits.shape[-1]))


def sample(before: Rows | None, after: Rows, again: Rows) -> Sample:
    """From a tensor before a call, or None if the call made it, and after two runs of that call."""

    def changed(rows: Rows) -> torch.Tensor:
        return rows.bits != before.bits if before else torch.ones_like(rows.bits, dtype=torch.bool)

    values, other = (rows.values[rows.places].tolist() for rows in (after, again))
    ordered, other_ordered = (
        (rows.values.where(changed(rows), 0).sort().values)[rows.places].tolist() for rows in (after, again)
    )
    return Sample(
        values=values,
        written=changed(after)[after.places].tolist(),
        ordered=ordered,
        step=torch.finfo(after.dtype).eps if after.dtype.is_floating_point else 0.0,
        variation=_distance(zip(other, values, strict=True)),
        ordered_variation=_distance(zip(other_ordered, ordered, strict=True)),
    )


def _same(x: float, y: float) -> bool:
    return x == y or (math.isnan(x) and math.isnan(y))


def _distance(pairs: Iterable[tuple[float, float]]) -> float:
    """Relative to the second of each pair. An infinity or a NaN matches only itself."""
    pairs = list(pairs)
    size = math.hypot(*(y for _, y in pairs if math.isfinite(y))) or 1.0
    error = math.hypot(*(x - y for x, y in pairs if not _same(x, y))) / size
    return math.inf if math.isnan(error) else error


class Kind(enum.IntEnum):
    """From the best to the worst."""

    NOT_COMPARED = enum.auto()
    AGREES = enum.auto()
    ROUNDING = enum.auto()
    FREE_ORDER = enum.auto()
    UPSTREAM_VARIES = enum.auto()
    DIFFERS = enum.auto()


class Verdict(NamedTuple):
    kind: Kind
    distance: float = 0.0
    remark: str = ""

    def __str__(self) -> str:
        if self.kind is Kind.DIFFERS:
            return f"differs by {self.distance:.2g}{self.remark}"
        return "" if self.kind is Kind.AGREES else self.kind.name.lower().replace("_", " ")


def _judge_tensor(ours: Sample, theirs: Sample) -> Verdict:
    """Leaves out only the places that neither side wrote. Only upstream's own variation excuses a difference."""
    places = zip(ours["values"], theirs["values"], ours["written"], theirs["written"], strict=True)
    pairs = [(x, y) for x, y, *written in places if any(written)]
    if not pairs:
        return Verdict(Kind.NOT_COMPARED)
    distance, reordered = _distance(pairs), _distance(zip(ours["ordered"], theirs["ordered"], strict=True))
    if distance <= TOLERANCE:
        return Verdict(Kind.AGREES)
    if all(_same(x, y) or abs(x - y) <= ours["step"] * min(abs(x), abs(y)) for x, y in pairs):
        return Verdict(Kind.ROUNDING, distance)
    if theirs["variation"] > TOLERANCE and reordered <= TOLERANCE:
        return Verdict(Kind.FREE_ORDER, distance)
    if theirs["variation"] > TOLERANCE and reordered <= 2 * theirs["ordered_variation"] < math.inf:
        return Verdict(Kind.UPSTREAM_VARIES, distance)
    return Verdict(Kind.DIFFERS, distance, ", in order only" if reordered <= TOLERANCE else "")


def judge(ours: Sequence[Sample], theirs: Sequence[Sample]) -> Verdict:
    """The worst verdict on any tensor of a call."""
    if len(ours) != len(theirs):
        return Verdict(Kind.NOT_COMPARED)
    worst = max(map(_judge_tensor, ours, theirs), default=Verdict(Kind.NOT_COMPARED))
    inputs = [(x, y) for x, y in zip(ours, theirs, strict=True) if not any(x["written"] + y["written"])]
    if any(_distance(zip(x["values"], y["values"], strict=True)) > TOLERANCE for x, y in inputs):
        return worst._replace(remark=f"{worst.remark}, as do its inputs")
    return worst
