"""The proof that no wait blocks, against enumeration and simulation."""

import itertools
import random

import numpy as np

from tl2triton.ir import build
from tl2triton.ir.build import binary
from tl2triton.ir.dtypes import INT8, INT32, UINT8, UINT64
from tl2triton.ir.expr import Buffer, Space, Var
from tl2triton.ir.linear import Linear
from tl2triton.ir.program import Kernel, Program
from tl2triton.ir.stmt import Arrive, For, If, Jump, Store, Wait
from tl2triton.passes.analysis.threads import evaluate
from tl2triton.passes.context import Context, Facts
from tl2triton.passes.serialize.constraints import contradict
from tl2triton.passes.serialize.proof import prove_order
from tl2triton.passes.serialize.simulate import Run, Sample
from tl2triton.passes.serialize.symbolic import Evaluation, Fact, Fork, Unknowns


def test_a_contradiction_is_reported_only_where_there_is_no_solution():
    rng, atoms, found = random.Random(0), [Var(name) for name in "xyz"], 0
    points = np.array(list(itertools.product(range(-12, 13), repeat=3)))
    for _ in range(300):
        rows = [[rng.randint(-3, 3) for _ in range(4)] for _ in range(rng.randint(2, 6))]
        if contradict(Linear({atom: c for atom, c in zip(atoms, row, strict=False) if c}, row[3]) for row in rows):
            found += 1
            assert not np.logical_and.reduce([points @ row[:3] + row[3] >= 0 for row in rows]).any(), rows
    assert found > 30


def test_a_symbolic_value_admits_the_true_one():
    rng, x = random.Random(0), Var("x")
    names = ["add", "sub", "mul", "floordiv", "floormod", "truncdiv", "truncmod", "ceildiv", "min", "and", "xor", "shr"]

    def expression(depth):
        if not depth:
            return x
        if rng.random() < 0.15:
            return build.cast(build.cast(expression(depth - 1), rng.choice([INT8, UINT8])), INT32)
        if rng.random() < 0.15:
            test = binary(rng.choice(["lt", "le", "gt", "ge", "eq", "ne"]), expression(depth - 1), rng.randint(-2, 2))
            return build.select(test, expression(depth - 1), 5)
        return binary(rng.choice(names), expression(depth - 1), rng.randint(1, 7))

    def admitted(node, unknowns, facts, expected):
        try:
            value = Evaluation(unknowns, facts, lambda _, part: unknowns.named(x) if part is x else None)(node)
            yield unknowns.allow(facts, value - expected, value * -1 + expected)
        except Fork as fork:
            for way in fork.ways:
                yield from admitted(node, unknowns, [*facts, *way], expected)

    for _ in range(400):
        node, given, unknowns = expression(3), rng.randint(-300, 300), Unknowns()
        own = unknowns.named(x)
        facts = [Fact(own - given, None), Fact(own * -1 + given, None)]
        expected = evaluate(node, lambda part, given=given: given)
        assert any(admitted(node, unknowns, facts, expected)), (node, given)


def pipeline(rng):
    """A producer and a consumer in one loop, with one thing slightly wrong about half the time."""
    thread, n, k, slots = Var("thread"), Var("n"), Var("k"), rng.choice([1, 2, 3])
    full, free = (Buffer(x, UINT64, (build.const(slots),), Space.BARRIER, arrive_counts=(32,) * slots) for x in "ab")
    data = Buffer("data", INT32, (n,), Space.GLOBAL)
    counted, odd = rng.random() < 0.5, rng.randint(0, 9)
    rare = rng.choice([binary("eq", k, 17), binary("eq", build.load(data, [k]), 3), binary("gt", k, build.sub(n, 3))])
    cell = build.load(Buffer("sent", INT32, (), Space.LOCAL), ())
    step = cell if counted else k
    slot, phase = binary("floormod", step, slots), binary("floordiv", step, slots)
    produce = Wait(free, slot, build.add(phase, int(odd != 0))), Arrive(full, slot)
    consume = Wait(full, slot, binary("floordiv", step, slots + (odd == 1))), Arrive(free, slot)
    produce = (If(build.unary("not", rare), produce),) if odd == 2 else produce
    consume = (*consume, If(rare, consume[1:])) if odd == 3 else consume
    body = If(binary("lt", thread, 32), produce, consume), Store(cell, build.add(cell, 1))
    body = {
        4: (If(rare, body),),
        5: (If(rare, (Jump("continue"),)), *body),
        6: (*body, If(rare, (Jump("break"),))),
    }.get(odd, body)
    one = build.const(1)
    loop = For(k, build.const(0), rng.choice([n, build.const(40), binary("ceildiv", n, 2)]), one, body)
    kernel = Kernel("k", (one, one, one), (Var("x"), Var("y"), Var("z")), 64, thread, (loop,))
    return kernel, Context(Program("p", (data,), (kernel,)), Facts(ragged=frozenset("n")))


def test_a_loop_is_proved_only_where_no_sample_blocks():
    samples = [Sample(size, seed) for size in (3, 4, 7, 12, 60) for seed in range(12)] + [Sample(61)]
    verdicts = []
    for seed in range(60):
        kernel, context = pipeline(random.Random(seed))
        blocks = any(Run(kernel, kernel.body, sample, [np.ones(64, bool)]).blocked for sample in samples)
        verdicts.append((prove_order(kernel, context) == [], blocks))
    assert (True, True) not in verdicts
    assert verdicts.count((True, False)) > 20
    assert verdicts.count((False, True)) > 10
