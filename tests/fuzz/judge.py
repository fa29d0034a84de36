"""Runs a fuzzed program, and raises unless tl2triton treats it rightly."""

import runpy
import tempfile
import zlib
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from triton.errors import TritonError

import tl2triton
from tests.fuzz import barriers
from tests.fuzz.expressions import STORED
from tests.support import DEVICE
from tl2triton.errors import CompileError, SanitizerError
from tl2triton.ir import build, sizes
from tl2triton.ir.expr import Var
from tl2triton.reference import scalars
from tl2triton.reference.sanitizer import Sanitizer

VERDICTS = ("right", "refused", "undefined")
MAX_STEPS = 20_000
MAX_ELEMENTS = 1 << 22


class Undefined(Exception):
    """The program has no one right result, or is too large to find it."""


class Impatient(Sanitizer):
    steps = 0

    def begin(self, stmt, lanes):
        self.steps += 1
        if self.steps > MAX_STEPS:
            raise Undefined("it runs too long")
        super().begin(stmt, lanes)


def load(source):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "fuzzed.py")
        path.write_text(source)
        module = runpy.run_path(str(path))
    return module["fuzzed"], module["OPTIONS"] | ({} if DEVICE == "cpu" else {"target": None})


def arguments(program, device="cpu"):
    """Arguments that depend only on the parameters, so that a program's source is all it takes to repeat a failure."""
    known = {size: {"m": 19, "n": 80}.get(size.name, 5) for size in program.sizes}
    return [2 if isinstance(param, Var) else _tensor(param, known, device) for param in program.params]


def _tensor(param, known, device):
    shape, strides = ([sizes.evaluate(x, known) for x in part] for part in (param.shape, build.strides_of(param)))
    count = 1 + sum(max(extent - 1, 0) * stride for extent, stride in zip(shape, strides, strict=True))
    if not 0 < count <= MAX_ELEMENTS:
        raise Undefined("a tensor is too large")
    seed = zlib.crc32(param.name.encode())
    generator, offset = torch.Generator().manual_seed(seed), int(seed % 8 == 0)
    low = 0 if param.dtype.lowest == 0 else -STORED
    numbers = torch.randint(low, STORED + 1, (offset + count,), generator=generator)
    return numbers.to(getattr(torch, param.dtype.name)).to(device).as_strided(shape, strides, offset)


def expected(program):
    args = arguments(program)
    try:
        Impatient(program).run(args)
    except SanitizerError as error:
        raise Undefined(str(error)) from error
    return args


def _compare(kernel, want, tolerance):
    got = arguments(kernel.program, DEVICE)
    with barriers.watched():
        kernel(*got)
    for param, actual, wanted in zip(kernel.program.params, got, want, strict=True):
        if isinstance(actual, torch.Tensor):
            torch.testing.assert_close(
                actual.cpu().double(),
                wanted.double(),
                rtol=tolerance,
                atol=tolerance,
                equal_nan=True,
                msg=lambda text, name=param.name: f"wrong result\n{name}: {text}",
            )


def _reject_undefined_arithmetic(program):
    """Raises Undefined if a conversion, a shift, a division or a signed result is out of its range."""
    convert, apply = scalars.convert, scalars.apply

    def require(holds):
        if not np.all(holds):
            raise Undefined("arithmetic is out of range")

    def checked_convert(x, dtype):
        if dtype.is_integer and (wide := scalars.widened(x)).dtype.kind == "f":
            require((wide > dtype.lowest - 1.0) & (wide < dtype.highest + 1.0))
        return convert(x, dtype)

    def checked_apply(name, dtype, *operands):
        if name in ("shl", "shr"):
            require((operands[1] >= 0) & (operands[1] < dtype.bits))
        elif dtype.is_integer and name.endswith(("div", "mod")):
            require(operands[1] != 0)
        elif dtype.name in ("int32", "int64") and name in ("add", "sub", "mul"):
            require(abs(scalars.OPERATIONS[name](*(x.astype(float) for x in operands))) <= dtype.highest)
        return apply(name, dtype, *operands)

    with mock.patch.multiple(scalars, convert=checked_convert, apply=checked_apply):
        expected(program)


def judge_valid(source, compiles=False):
    """The sanitizer finds nothing, and the generated code gives exactly the evaluator's result."""
    function, options = load(source)
    want = expected(function.program)
    kernel = tl2triton.compile(function, **options)
    _compare(kernel, want, 0)
    if compiles:
        kernel.build()
    return "right"


def judge_damaged(source, compiles=False):
    """The program is refused at a line of its own, or is right, or at least compiles where it has no right result."""
    try:
        function, options = load(source)
        kernel = tl2triton.compile(function, **options)
        kernel.get_kernel_source()
        if compiles:
            kernel.build()
        # Damage can make a value fractional, and so make the order of a sum matter.
        want = expected(function.program)
        try:
            _compare(kernel, want, 1e-2)
        except AssertionError:
            _reject_undefined_arithmetic(function.program)
            raise
    except CompileError as error:
        assert error.loc and error.loc.file.endswith("fuzzed.py"), f"an error has no location in the program\n{error}"
        assert not isinstance(error.__cause__, TritonError), f"an error comes from inside Triton\n{error}"
        return "refused"
    except Undefined:
        return "undefined"
    return "right"
