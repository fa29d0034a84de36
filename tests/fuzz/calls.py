"""Has some of a program's values pass through CUDA C, and some of its shared memory be written by it."""

from dataclasses import replace

from tests.fuzz import judge
from tl2triton.errors import UnsupportedError
from tl2triton.ir import build, visit
from tl2triton.ir.dtypes import INT32, INT64
from tl2triton.ir.expr import Load, Op, Space, Var
from tl2triton.ir.intrinsics import CFunction, CPointer, CSource, CValue
from tl2triton.ir.schedule import Copy
from tl2triton.ir.stmt import Intrinsic, Store
from tl2triton.runtime.kernel import Kernel

SOURCE = """
template <class T> TL_DEVICE T same(T x) { return x; }
template <class T> TL_DEVICE void put(T *place, T x) { *place = x; }
"""


def _through_c(store, random):
    target, value, loc = store.target, store.value, store.loc
    if value.dtype.bits < 16 or target.buffer.root in {load.buffer.root for load in value.loads}:
        return store
    if target.buffer.space is Space.SHARED and random.random() < 0.5:
        address, op = Op("address", (target,), INT64), (CPointer(value.dtype, space="shared"), CValue(value.dtype))
        anywhere = (Load(target.buffer, (build.cast(address, INT32),) * len(target.indices)),)
        return Intrinsic(CFunction("put", op), (), (address, value), anywhere, anywhere, loc=loc)
    op, result = CFunction("same", (CValue(value.dtype),), result=CValue(value.dtype)), Var("result", value.dtype)
    return Intrinsic(op, (result,), (value,), loc=loc), replace(store, value=result)


def with_calls(program, random):
    def changed(kernel):
        stmts = list(visit.walk(kernel.body))
        copied = set(visit.walk(stmt for stmt in stmts if isinstance(stmt, Copy)))
        stores = [stmt for stmt in stmts if isinstance(stmt, Store) and stmt not in copied]
        chosen = random.sample(stores, min(len(stores), 4))
        return replace(kernel, body=visit.transform(kernel.body, lambda x: _through_c(x, random) if x in chosen else x))

    return replace(program, kernels=tuple(map(changed, program.kernels)), c_sources=(CSource(SOURCE),))


def judge_with_calls(source, random, runner=judge.RUNNER):
    """The result is that of the program without them. No other back end could take over a refused one."""
    function, _ = judge.load(source)
    try:
        kernel = Kernel(with_calls(function.program, random), options={"backend": "gluon"})
        judge.compare(kernel, judge.expected(function.program), 0, runner)
    except UnsupportedError as error:
        return f"refused: {error.message}"
    return "right"
