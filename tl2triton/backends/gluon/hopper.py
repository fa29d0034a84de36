"""The inline PTX of sm_90's asynchronous units: TMA and wgmma."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace
from functools import cache

from tl2triton.backends.gluon.assembly import acting, braced, numbered, outputs, placeholders, pure
from tl2triton.ir.dtypes import BOOL, FLOAT32, INT32, INT64, UINT32, DType
from tl2triton.lir.nodes import KERNEL_NAME, Assembly


def _elected(*lines: str) -> list[str]:
    """For a whole warp, of which one lane acts. It is the same lane each time."""
    return ["{{ .reg .pred chosen; elect.sync _|chosen, -1;", *(f"@chosen {line}" for line in lines), "}}"]


SHOW_BARRIERS = acting("fence_mbarrier_init", ["fence.mbarrier_init.release.cluster;"])
PREFETCH_MAP = acting("prefetch_tensor_map", _elected("prefetch.tensormap [{map}];"), map=INT64)
ARRIVE_IF = acting(
    "mbarrier_arrive_if", ["@{guard} mbarrier.arrive.shared::cta.b64 _, [{address}];"], address=INT32, guard=BOOL
)
COMMIT_STORES = acting("commit_stores", ["cp.async.bulk.commit_group;"])
DRAIN_STORES = acting("drain_stores", ["cp.async.bulk.wait_group.read 0;"])


@cache
def tensor_map(parameter: int) -> Assembly:
    """The address of a descriptor. Gluon cannot pass one to inline PTX, so this names the kernel's parameter."""
    lines = ["{{ .reg .b64 own;", f"mov.b64 own, {KERNEL_NAME}_param_{parameter};", "cvta.param.u64 $0, own; }}"]
    return pure(f"tensor_map_{parameter}", lines, [INT64])


@cache
def expect_bytes(arrives: bool) -> Assembly:
    line = "arrive.expect_tx.shared::cta.b64 _," if arrives else "expect_tx.relaxed.cta.shared::cta.b64"
    lines = _elected(f"mbarrier.{line} [{{barrier}}], {{size}};")
    return acting(f"mbarrier{'_arrive' * arrives}_expect", lines, barrier=INT32, size=INT32)


@cache
def tma(kind: str, rank: int) -> Assembly:
    """`kind` is "load", "store" or "add". The coordinates run from the innermost dimension out."""
    place = numbered("x", rank, INT32)
    box = f"[{{map}}, {braced(placeholders(place))}]"
    if kind == "load":
        opcode = f"cp.async.bulk.tensor.{rank}d.shared::cluster.global.mbarrier::complete_tx::bytes"
        lines = _elected(f"{opcode} [{{address}}], {box}, [{{barrier}}];")
        return acting(f"tma_load_{rank}d", lines, address=INT32, map=INT64, **place, barrier=INT32)
    unit = f"async.bulk.tensor.{rank}d.global.shared::cta"
    opcode = f"cp.reduce.{unit}.add.tile" if kind == "add" else f"cp.{unit}"
    lines = _elected(f"{opcode}.bulk_group {box}, [{{address}}];")
    return acting(f"tma_{kind}_{rank}d", lines, address=INT32, map=INT64, **place)


Descriptor = tuple[int, bool, tuple[int, ...]]
"""The high word of an operand's descriptor, whether it is transposed, and each instruction's step in the low word."""


@dataclass(frozen=True)
class Group:
    """The instructions of a whole product: `tall` rows of tiles, each 64 high and as wide as one of `widths`.

    `b` has a step for each tile of a row and each part of the sum. Without `a`, the left operand is in registers.
    """

    kind: str
    depth: int
    total: DType
    widths: tuple[int, ...]
    tall: int
    a: Descriptor | None
    b: Descriptor
    clears: bool
    """Whether the sums start from nothing, and are no parameters."""
    waits: bool
    is_sparse: bool = False


@cache
def wgmma(group: Group) -> Assembly:
    a, b, tall, widths, total = group.a, group.b, group.tall, group.widths, group.total
    steps, each = len(b[2]) // len(widths), sum(widths) // 2
    c = numbered("c", tall * each * (not group.clears), total)
    left = {"a": INT32} if a else numbered("a", 4 * tall * steps, UINT32)
    places = numbered("e", tall * steps * group.is_sparse, UINT32)
    types = f"{'f32' if total is FLOAT32 else 's32'}.{group.kind}.{group.kind}"
    flags = ", 1, 1" * (total is FLOAT32)
    if group.kind in ("f16", "bf16"):
        flags += "".join(f", {int(operand[1])}" for operand in (a, b) if operand)
    # The moves keep ptxas 12 from taking a sum that starts from a constant to stay one.
    moves = [" ".join(f"mov.f32 {x}, {x};" for x in outputs(len(c)))] * (total is FLOAT32 and bool(c))
    # Each instruction has descriptors of its own, since ptxas 13.4 drops some of those that read alike.
    count = steps * len(widths) * tall
    lines = [f"{{{{ .reg .b32 low; .reg .b64 a<{count}>, b<{count}>;", *moves, "wgmma.fence.sync.aligned;"]
    for step, (column, width) in itertools.product(range(steps), enumerate(widths)):
        opcode = f"wgmma.mma_async{'.sp' * group.is_sparse}.sync.aligned.m64n{width}k{group.depth}.{types}"
        first, number = sum(widths[:column]) // 2, (column * steps + step) * tall
        lines.append(f"add.s32 low, {{b}}, {b[2][column * steps + step]}; mov.b64 b{number}, {{{{low, {b[0]:#x}}}}};")
        for tile in range(tall):
            position = tile * steps + step
            if a:
                lines.append(f"add.s32 low, {{a}}, {a[2][position]}; mov.b64 a{number + tile}, {{{{low, {a[0]:#x}}}}};")
            sums = braced(outputs(width // 2, tile * each + first))
            operand = f"a{number + tile}" if a else braced(placeholders(left)[4 * position : 4 * position + 4])
            metadata, adds = f"{{e{position}}}, 0, " * group.is_sparse, int(step > 0 or not group.clears)
            lines.append(f"{opcode} {sums}, {operand}, b{number}, {metadata}{adds}{flags};")
    lines += ["wgmma.commit_group.sync.aligned;", "wgmma.wait_group.sync.aligned 0; }}" if group.waits else "}}"]
    name = f"wgmma{'_sp' * group.is_sparse}_{group.kind}_{64 * tall}x{sum(widths)}x{group.depth * steps}"
    return replace(acting(name, lines, [total] * (tall * each), **c, **left, **places, b=INT32), tied=len(c))


@cache
def wait_products(pending: int) -> Assembly:
    return acting(f"wgmma_wait_{pending}", [f"wgmma.wait_group.sync.aligned {pending};"])


@cache
def settled(count: int, dtype: DType) -> Assembly:
    """After a wait. Nothing that uses these registers can then be moved before it, nor can their place be reused."""
    values = numbered("x", count, dtype)
    return replace(acting(f"settled_{count}", ["/* Ready. */"], [dtype] * count, **values), tied=count)
