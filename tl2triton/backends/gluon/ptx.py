"""The inline PTX that generated kernels use. Each piece becomes a small named function of the module.

Triton takes a scalar to be the same in all threads, and would store it from one of them, so memory is reached only
through these and those of `hopper.py`.
"""

from __future__ import annotations

from dataclasses import replace
from functools import cache

from tl2triton.backends.gluon.assembly import acting, braced, listed, numbered, outputs, placeholders, pure
from tl2triton.ir.dtypes import BOOL, FLOAT32, INT32, INT64, UINT32, UINT64, DType
from tl2triton.lir.nodes import Assembly


def _address(space: str) -> DType:
    return INT32 if space.startswith("shared") else INT64


def _guard(guarded: bool) -> tuple[str, str, dict[str, DType]]:
    """The end of the name, the start of the instruction, and the parameter."""
    return ("_if", "@{guard} ", {"guard": BOOL}) if guarded else ("", "", {})


def words_of(size: int, element: int) -> tuple[int, DType]:
    """The registers that hold `size` bytes of elements of `element` bytes."""
    return (size // 8, UINT64) if element == 8 else (max(size // 4, 1), UINT32)


def _shape(size: int, word: DType) -> str:
    count = size * 8 // word.bits
    return f"v{count}.b{word.bits}" if count > 1 else f"{'u' if size < 4 else 'b'}{size * 8}"


THREAD = pure("thread_index", ["mov.u32 $0, %tid.x;"], [INT32])
SHARED_BASE = pure("shared_base", ["mov.u32 $0, global_smem;"], [INT32])
EXIT = acting("exit_if", ["@{guard} exit;"], guard=BOOL)
LEAVE = acting("leave", ["exit;"])
OPAQUE = acting("opaque_test", ["mov.pred $0, {test};"], [BOOL], test=BOOL)
"""LLVM does not know that lanes must come to a shuffle together, and would copy one into both arms of a branch."""
UNIFORM = acting("same_in_warp", ["shfl.sync.idx.b32 $0, {value}, 0, 31, -1;"], [INT32], value=INT32)
"""Shows ptxas that a warp's lanes agree, so that it keeps what follows from the value in uniform registers."""
BALLOT = acting("ballot", ["vote.sync.ballot.b32 $0, {test}, {lanes};"], [UINT32], test=BOOL, lanes=UINT32)
SYNC_WARP = acting("sync_warp", ["bar.warp.sync {lanes};"], lanes=UINT32)
DIVIDE_FAST = pure("divide_approx", ["div.approx.f32 $0, {x}, {y};"], [FLOAT32], x=FLOAT32, y=FLOAT32)
COMMIT = acting("commit_copies", ["cp.async.commit_group;"])
AWAIT_ALL_COPIES = acting("wait_all_copies", ["cp.async.wait_all;"])
PROXY_FENCE = acting("fence_async_shared", ["fence.proxy.async.shared::cta;"])


@cache
def computed(count: int, dtype: DType = FLOAT32) -> Assembly:
    """No instruction. The values must have been worked out by here."""
    name = f"computed_{count}" if dtype is FLOAT32 else f"computed_{count}_{dtype}"
    return acting(name, ["/* Computed. */"], **numbered("x", count, dtype))


@cache
def end_of(part: str) -> Assembly:
    return acting(f"end_of_{part}", [f"/* The end of the {part}. */"])


@cache
def wait_copies(pending: int) -> Assembly:
    return acting(f"wait_copies_{pending}", [f"cp.async.wait_group {pending};"])


INIT_MBARRIER = acting(
    "mbarrier_init",
    ["@{guard} mbarrier.init.shared::cta.b64 [{address}], {count};"],
    address=INT32,
    count=INT32,
    guard=BOOL,
)
ARRIVE = acting("mbarrier_arrive", ["mbarrier.arrive.shared::cta.b64 _, [{address}];"], address=INT32)
TRACK_COPIES = acting("mbarrier_await_copies", ["cp.async.mbarrier.arrive.shared::cta.b64 [{address}];"], address=INT32)


MEET_BLOCKS = acting(
    "meet_blocks_if",
    [
        "{{ .reg .b32 seen, goal; .reg .pred waits; @!{guard} bra over;",
        "atom.acq_rel.gpu.global.add.u32 seen, [{address}], 1;",
        "div.u32 goal, seen, {blocks}; mad.lo.u32 goal, goal, {blocks}, {blocks};",
        "again: ld.acquire.gpu.global.u32 seen, [{address}]; setp.lt.u32 waits, seen, goal; @waits bra again; over: }}",
    ],
    address=INT64,
    blocks=INT32,
    guard=BOOL,
)


@cache
def wait_mbarrier(is_limited: bool, in_cluster: bool = False) -> Assembly:
    """The high word of the GPU's clock counts steps of 4.3 s."""
    opcode = f"mbarrier.try_wait.parity{'.acquire.cluster' * in_cluster}.shared::cta.b64"
    test = f"again: {opcode} done, [{{address}}], {{parity}};"
    lines = ["{{ .reg .pred done;", test, "@!done bra again; }}"]
    if is_limited:
        clock = "@done bra over; mov.u32 now, %globaltimer_hi; min.u32 first, first, now; sub.u32 now, now, first;"
        lines = ["{{ .reg .pred done; .reg .b32 first, now; mov.u32 first, -1;", test, clock]
        lines += ["setp.gt.u32 done, now, 4; @!done bra again; trap; over: }}"]
    return acting(f"mbarrier_wait{'_or_trap' * is_limited}", lines, address=INT32, parity=INT32)


@cache
def prefetch(level: str, guarded: bool) -> Assembly:
    suffix, predicate, guard = _guard(guarded)
    opcode = "prefetchu.L1" if level == "uniform" else f"prefetch.global.{level}"
    return acting(opcode + suffix, [f"{predicate}{opcode} [{{address}}];"], address=INT64, **guard)


@cache
def set_registers(count: int, grows: bool) -> Assembly:
    return acting(f"set_registers_{count}", [f"setmaxnreg.{'inc' if grows else 'dec'}.sync.aligned.u32 {count};"])


@cache
def leave_with(registers: int) -> Assembly:
    """Whole warp groups give up their other registers, and exit."""
    lines = ["{{ @!{guard} bra stay;", *set_registers(registers, False).lines, "exit; stay: }}"]
    return acting("release_and_exit_if", lines, guard=BOOL)


@cache
def named_barrier(waits: bool) -> Assembly:
    verb = "sync" if waits else "arrive"
    return acting(f"barrier_{verb}", [f"barrier.{verb} {{number}}, {{threads}};"], number=INT32, threads=INT32)


@cache
def load(space: str, size: int, element: int, guarded: bool, kind: str = "") -> Assembly:
    """Gives zero where the guard fails. `kind` is `nc` for a constant tensor, or an atomic's order and scope."""
    count, word = words_of(size, element)
    suffix, predicate, guard = _guard(guarded)
    opcode = f"ld.{space}.nc" if kind == "nc" else ".".join(filter(None, ("ld", kind, space)))
    zeros = [f"mov.b{word.bits} {result}, 0;" for result in outputs(count * guarded)]
    line = f"{predicate}{opcode}.{_shape(size, word)} {listed(outputs(count))}, [{{address}}];"
    return acting(
        f"{opcode}.{_shape(size, word)}{suffix}", [*zeros, line], [word] * count, address=_address(space), **guard
    )


@cache
def store(space: str, size: int, element: int, guarded: bool, kind: str = "") -> Assembly:
    count, word = words_of(size, element)
    (suffix, predicate, guard), values = _guard(guarded), numbered("x", count, word)
    opcode = ".".join(filter(None, ("st", kind, space, _shape(size, word))))
    return acting(
        opcode + suffix,
        [f"{predicate}{opcode} [{{address}}], {listed(placeholders(values))};"],
        address=_address(space),
        **values,
        **guard,
    )


@cache
def copy_async(size: int, guarded: bool, fills: bool) -> Assembly:
    """With `fills`, it reads `size` bytes or none, and writes zeros for those that it does not read."""
    suffix, predicate, guard = _guard(guarded)
    opcode = f"cp.async.{'cg' if size == 16 else 'ca'}.shared.global{'.L2::128B' * (size == 16)}"
    line = f"{predicate}{opcode} [{{address}}], [{{source}}], {size}{', {size}' * fills};"
    return acting(
        f"cp_async_{size}{'_or_zero' * fills}{suffix}",
        [line],
        address=INT32,
        source=INT64,
        **({"size": INT32} if fills else {}),
        **guard,
    )


@cache
def add_vector(space: str, kind: str, count: int, guarded: bool) -> Assembly:
    """A relaxed atomic addition of `count` words of f32, f16x2 or bf16x2."""
    (suffix, predicate, guard), values = _guard(guarded), numbered("x", count, UINT32)
    opcode = f"red.{space}.add{'.noftz' * (kind != 'f32')}{f'.v{count}' * (count > 1)}.{kind}"
    return acting(
        opcode + suffix,
        [f"{predicate}{opcode} [{{address}}], {listed(placeholders(values))};"],
        address=_address(space),
        **values,
        **guard,
    )


@cache
def atomic(space: str, order: str, operation: str, word: DType, returns: bool, guarded: bool) -> Assembly:
    """`operation` is like `add.f32`. It gives zero where the guard fails."""
    suffix, predicate, guard = _guard(guarded)
    values = {"expected": word, "value": word} if operation.startswith("cas") else {"value": word}
    opcode = f"{'atom' if returns else 'red'}.{order}.{space}.{operation}"
    zero = [f"mov.b{word.bits} $0, 0;"] * (returns and guarded)
    line = f"{predicate}{opcode} {'$0, ' * returns}[{{address}}], {', '.join(placeholders(values))};"
    return acting(opcode + suffix, [*zero, line], [word] * returns, address=_address(space), **values, **guard)


@cache
def shuffle(mode: str) -> Assembly:
    line = f"shfl.sync.{mode}.b32 $0, {{value}}, {{lane}}, 31, {{lanes}};"
    return acting(f"shuffle_{mode}", [line], [UINT32], value=UINT32, lane=INT32, lanes=UINT32)


@cache
def match(word: DType) -> Assembly:
    return acting(
        f"match_{word.bits}",
        [f"match.any.sync.b{word.bits} $0, {{value}}, {{lanes}};"],
        [UINT32],
        value=word,
        lanes=UINT32,
    )


@cache
def warp_reduce(op: str, dtype: DType) -> Assembly:
    kind = "b32" if op in ("and", "or", "xor") else "s32" if dtype is INT32 else "u32"
    return acting(f"redux_{op}_{dtype}", [f"redux.sync.{op}.{kind} $0, {{value}}, -1;"], [dtype], value=dtype)


_MOVE_IF = ["{{ @!{guard} bra kept;", "mov.b32 $0, {new};", "kept: }}"]
MOVE_IF = replace(pure("move_if", _MOVE_IF, [FLOAT32], old=FLOAT32, new=FLOAT32, guard=BOOL), tied=1)
"""Written without the branch, it would become a selection again."""


@cache
def narrow_pair(kind: str) -> Assembly:
    """Two fp32 values as f16, bf16, e4m3 or e5m2, in the low bits of a word."""
    if kind.startswith("e"):
        lines = [
            "{{ .reg .b16 pair;",
            f"cvt.rn.satfinite.{kind}x2.f32 pair, {{high}}, {{low}};",
            "cvt.u32.u16 $0, pair; }}",
        ]
    else:
        lines = [f"cvt.rn.{kind}x2.f32 $0, {{high}}, {{low}};"]
    return pure(f"to_{kind}x2", lines, [UINT32], low=FLOAT32, high=FLOAT32)


@cache
def widen_pair(kind: str, half: int) -> Assembly:
    """One half of a word of 8-bit floats, as two f16."""
    lines = [
        "{{ .reg .b16 pair<2>;",
        "mov.b32 {{pair0, pair1}}, {word};",
        f"cvt.rn.f16x2.{kind}x2 $0, pair{half}; }}}}",
    ]
    return pure(f"from_{kind}x2_{('low', 'high')[half]}", lines, [UINT32], word=UINT32)


@cache
def pair_operation(name: str, kind: str) -> Assembly:
    """Rounded, and so never fused."""
    return pure(f"{name}_{kind}x2", [f"{name}.rn.{kind}x2 $0, {{x}}, {{y}};"], [UINT32], x=UINT32, y=UINT32)


@cache
def dot_bytes(left: DType, right: DType) -> Assembly:
    kinds = ".".join("s32" if dtype.kind == "int" else "u32" for dtype in (left, right))
    return pure(
        f"dp4a.{kinds}", [f"dp4a.{kinds} $0, {{x}}, {{y}}, {{total}};"], [INT32], x=UINT32, y=UINT32, total=INT32
    )


PERMUTE = pure(
    "permute_bytes", ["prmt.b32 $0, {low}, {high}, {order};"], [UINT32], low=UINT32, high=UINT32, order=INT32
)


@cache
def load_matrices(count: int, transposed: bool) -> Assembly:
    shape = f"x{count}{'.trans' * transposed}"
    line = f"ldmatrix.sync.aligned.m8n8.{shape}.shared.b16 {braced(outputs(count))}, [{{address}}];"
    return acting(f"ldmatrix_{shape}", [line], [UINT32] * count, address=INT32)


@cache
def store_matrices(transposed: bool) -> Assembly:
    shape, values = f"x4{'.trans' * transposed}", numbered("x", 4, UINT32)
    line = f"stmatrix.sync.aligned.m8n8.{shape}.shared.b16 [{{address}}], {braced(placeholders(values))};"
    return acting(f"stmatrix_{shape}", [line], address=INT32, **values)


@cache
def mma(kind: str, depth: int, total: DType, is_sparse: bool) -> Assembly:
    a, b, c = numbered("a", 4, UINT32), numbered("b", 4 if is_sparse else 2, UINT32), numbered("c", 4, total)
    result, metadata = "f32" if total is FLOAT32 else "s32", numbered("e", is_sparse, UINT32)
    operands = ", ".join(map(braced, (outputs(4), placeholders(a), placeholders(b), placeholders(c))))
    opcode = f"mma{'.sp::ordered_metadata' * is_sparse}.sync.aligned.m16n8k{depth}.row.col"
    lines = [f"{opcode}.{result}.{kind}.{kind}.{result}", f"{operands}{', {e0}, 0' * is_sparse};"]
    return acting(f"mma{'_sp' * is_sparse}_{kind}", lines, [total] * 4, **a, **b, **c, **metadata)
