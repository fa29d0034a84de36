"""What the tests of the tile-IR passes share."""

from dataclasses import replace

import torch

from tests.support import assert_same, check, placed
from tl2triton import reference
from tl2triton.backends.tile import pipeline
from tl2triton.ir import visit
from tl2triton.passes.context import Context, Facts
from tl2triton.passes.run import Runner


def _results(program, kernel, args):
    copies = placed(args, "cpu")
    reference.evaluate(replace(program, kernels=(kernel,)), copies)
    return [arg for arg in copies if isinstance(arg, torch.Tensor)]


class Rewritten:
    """A one-kernel program just after a pass, which is checked not to change what the program computes."""

    def __init__(self, step, prim_func, *args, facts=None, tolerance=None):
        program, passes = prim_func.program, pipeline.PASSES
        context = Context(
            program, facts or Facts(ragged=frozenset(var.name for var in (*program.sizes, *program.params)))
        )
        runner = Runner(program.kernels[0], context)
        self.before = runner.run(program.kernels[0], passes[: passes.index(step)])
        self.kernel = runner.run(self.before, [step])
        self.notes = context.notes
        for got, want in zip(*(_results(program, k, args) for k in (self.kernel, *program.kernels)), strict=True):
            assert_same(got, want, tolerance, tolerance)

    @property
    def tiles(self):
        """The shape of each on-chip buffer."""
        return {buffer.name: buffer.dims for buffer in visit.buffers(self.kernel.body) if buffer.on_chip}

    def all(self, kind):
        return [stmt for stmt in visit.walk(self.kernel.body) if isinstance(stmt, kind)]


def rewritten(step, prim_func, *args, facts=None, tolerance=None):
    """Checks a pass with the evaluator, then the generated code. The arguments end up holding the results."""
    result = Rewritten(step, prim_func, *args, facts=facts, tolerance=tolerance)
    check(prim_func, *args, rtol=tolerance, atol=tolerance, compiles=False)
    return result


def whole_numbers(*shape, dtype=torch.float32, low=-4, high=5):
    """Small integers, so that sums and products are exact in any order."""
    return torch.randint(low, high, shape).to(dtype)
