"""Writes the tensor cores' instructions as shuffles and arithmetic, for a device or a back end that lacks them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

from tl2triton.errors import UnsupportedError
from tl2triton.ir import build, dtypes, visit
from tl2triton.ir.dtypes import FLOAT32, INT32, INT64, UINT16, UINT32, DType
from tl2triton.ir.expr import Expr, Var
from tl2triton.ir.intrinsics import WARP, LoadMatrices, Mma
from tl2triton.ir.program import Kernel
from tl2triton.ir.stmt import Block, Collective, Intrinsic, Let, Stmt
from tl2triton.passes.context import Context


def expand_intrinsics(kernel: Kernel, context: Context) -> Kernel:
    """For whole tiles. Refuses what only real threads can do."""
    if refusal := needs_threads(kernel):
        raise refusal
    if not any(isinstance(stmt, Intrinsic) for stmt in visit.walk(kernel.body)):
        return kernel
    body = visit.transform(kernel.body, lambda x: expanded(x, kernel.thread) if isinstance(x, Intrinsic) else x)
    return replace(kernel, body=body)


def needs_threads(kernel: Kernel) -> UnsupportedError | None:
    """Why no back end but Gluon's can serve a kernel, if that is so."""
    if calls := visit.c_calls(kernel.body):
        message = f"{calls[0].op.name} is CUDA C, which runs only in the Gluon back end, on NVIDIA's sm_80 and later"
        hint = "for the CPU, AMD or portable code, write it as a @T.macro or as a function for T.call_triton"
        return UnsupportedError(message, calls[0].loc, hint)
    if kernel.is_clustered:
        message = "the blocks of a cluster are joined only in the Gluon back end, on NVIDIA's sm_90 and later"
        return UnsupportedError(message, kernel.loc, "exchange data through a tensor and T.sync_grid")
    return None


def expanded(stmt: Intrinsic, thread: Var) -> Block:
    warp = _Warp(stmt, thread)
    values = warp.product(stmt.op) if isinstance(stmt.op, Mma) else warp.matrices(stmt.op)
    return (*warp.stmts, *(Let(var, value, loc=stmt.loc) for var, value in zip(stmt.outputs, values, strict=True)))


def _field(word: Expr, shift: build.Operand, dtype: DType) -> Expr:
    bits = build.cast(build.binary("shr", word, build.cast(shift, word.dtype)), dtypes.integer(dtype.bits, False))
    return build.reinterpret(bits, dtype)


def _chosen(index: Expr, choices: Sequence[Expr]) -> Expr:
    value = choices[0]
    for number, choice in enumerate(choices[1:], 1):
        value = build.select(build.binary("eq", index, build.const(number, index.dtype)), choice, value)
    return value


class _Warp:
    def __init__(self, stmt: Intrinsic, thread: Var) -> None:
        self.stmt, self.stmts = stmt, list[Stmt]()
        self.lane = build.binary("floormod", build.cast(thread, INT32), WARP)
        self.group, self.member = (build.binary(name, self.lane, 4) for name in ("floordiv", "floormod"))

    def named(self, value: Expr, name: str) -> Expr:
        self.stmts.append(Let(var := Var(name, value.dtype), value, loc=self.stmt.loc))
        return var

    def from_lane(self, value: Expr, first: build.Operand, offset: build.Operand) -> Expr:
        lane = build.add(first, offset)
        self.stmts.append(Collective("shuffle", var := Var("theirs", value.dtype), value, lane=lane, loc=self.stmt.loc))
        return var

    def matrices(self, op: LoadMatrices) -> list[Expr]:
        row, dtype = self.stmt.args, self.stmt.args[0].dtype
        each = 32 // dtype.bits

        def joined(parts: Sequence[Expr]) -> Expr:
            word: Expr = build.const(0, UINT32)
            for position, part in enumerate(parts):
                bits = build.cast(build.reinterpret(part, dtypes.integer(part.dtype.bits, False)), UINT32)
                word = build.binary("or", word, build.binary("shl", bits, position * part.dtype.bits))
            return self.named(word, "word")

        def word_of(lane: Expr, matrix: int, index: Expr) -> Expr:
            return self.named(_chosen(index, [self.from_lane(word, 8 * matrix, lane) for word in words]), "word")

        words, found = [joined(row[n : n + each]) for n in range(0, len(row), each)], []
        for matrix in range(op.count):
            if op.transposed:
                index, shift = build.binary("floordiv", self.group, 2), build.binary("floormod", self.group, 2)
                rows = (build.add(build.mul(self.member, 2), half) for half in range(2))
                word = joined([_field(word_of(lane, matrix, index), build.mul(shift, 16), UINT16) for lane in rows])
            else:
                word = word_of(self.group, matrix, self.member)
            found += [_field(word, position * dtype.bits, dtype) for position in range(each)]
        return found

    def product(self, op: Mma) -> list[Expr]:
        wide = (INT64 if op.saturates else INT32) if op.total is INT32 else dtypes.promote(op.total, FLOAT32)
        *carried, rest = op.split(self.stmt.args)
        operands = []
        for dtype, parts in zip((op.left, op.right, op.total), carried, strict=True):
            if dtype.bits < 8:
                parts = [_field(part, shift, dtype) for part in parts for shift in (0, 4)]
            operands.append([self.named(build.cast(build.reinterpret(x, dtype), wide), "own") for x in parts])
        (left, right, totals), places, quad = operands, next(iter(rest), None), build.mul(self.group, 4)
        columns: list[dict[int, Expr]] = [{}, {}]
        for side, member, (position, value) in itertools.product(range(2), range(4), enumerate(right)):
            lane = build.mul(build.add(build.mul(self.member, 2), side), 4)
            columns[side][op.of_right(member, position)[0]] = self.from_lane(value, lane, member)
        for member, (position, value) in itertools.product(range(4), enumerate(left)):
            (row, k), factor = op.of_left(member, position), self.from_lane(value, quad, member)
            others = [[column[k]] if places is None else [] for column in columns]
            index: Expr = build.const(0)
            if places is not None:
                (holder, bit), size = op.place_of_kept(row // 8, k), 2 if op.left.bits == 32 else 4
                index = build.binary("shr", self.from_lane(places, quad, holder), bit + (size == 2))
                index, first = build.binary("and", index, size - 1), k * 2 // size * size
                others = [[column[first + n] for n in range(size)] for column in columns]
            for side, choices in enumerate(others):
                at = row // 8 * 2 + side
                totals[at] = self.named(build.add(totals[at], build.mul(factor, _chosen(index, choices))), "total")
        if op.saturates:
            totals = [build.binary("min", build.binary("max", x, INT32.lowest), INT32.highest) for x in totals]
        return [build.cast(total, op.total) for total in totals]
