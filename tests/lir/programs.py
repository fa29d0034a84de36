"""Short ways to write lowered IR by hand."""

from types import SimpleNamespace

from tl2triton.ir.dtypes import INT32
from tl2triton.lir import ops
from tl2triton.lir.nodes import LoweredFunction, Return, Symbol, lift
from tl2triton.lir.types import Type, pointer

SOURCE = SimpleNamespace(name="f", loc=None)


def symbol(name, dtype=INT32, *shape):
    return Symbol(name, Type(dtype, shape))


def pointers(name, dtype=INT32, *shape):
    return symbol(name, pointer(dtype), *shape)


def op(name, *args, **keywords):
    """A call with the type that its row gives it."""
    result = ops.row(name).result(*map(lift, args), **{key: lift(value) for key, value in keywords.items()})
    return ops.call(name, result, *args, **keywords)


def function(params, *body):
    return LoweredFunction(SOURCE, tuple(params), (*body, Return(lift(0))))
