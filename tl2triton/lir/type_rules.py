"""The rules that give each operation's result type.

A rule takes the operation's arguments, and raises `InvalidIR` if they do not suit it. The rules are stricter than
Triton, which promotes mixed operands and adds leading axes: here every conversion and every new axis is written out.
Only a Python literal takes its type from the other operand, and only where it does so in Triton; and int32 widens to
int64 in arithmetic and comparisons.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any

from tl2triton.ir.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, INT8, INT32, INT64, UINT32, DType
from tl2triton.ir.verify import InvalidIR
from tl2triton.lir import types
from tl2triton.lir.nodes import Assembly, Call, Combiner, Items, Literal, Value, parts
from tl2triton.lir.types import STATIC, VOID, Compound, Opaque, Type

Rule = Callable[..., Type]

BITS = ("bool", "int", "uint")
INTEGERS = ("int", "uint")
NUMBERS = (*INTEGERS, "float")
ANY = (*BITS, "float")
_LITERAL_RANK = {"bool": 0, "int": 1, "uint": 1, "float": 2}


def require(holds: Any, otherwise: str) -> None:
    if not holds:
        raise InvalidIR(otherwise)


def _listed(values: Iterable[Value]) -> str:
    return " and ".join(str(value.type) for value in values)


def _constant(value: Value) -> Any:
    if isinstance(value, Items):
        return tuple(map(_constant, value.items))
    if not isinstance(value, Literal):
        raise InvalidIR(f"a value of {value.type} stands where a constant must")
    return value.value


def _shape(value: Value) -> tuple[int, ...]:
    shape = _constant(value)
    require(all(size > 0 and size.bit_count() == 1 for size in shape), f"{shape} has a size that is no power of two")
    return shape


def _axis(tile: Value, axis: Value) -> int:
    position = _constant(axis)
    require(0 <= position < len(tile.type.shape), f"{tile.type} has no axis {position}")
    return position


def _of_kind(value: Value, kinds: Iterable[str]) -> DType:
    require(value.type.dtype.kind in kinds, f"{value.type} is not of kind {' or '.join(kinds)}")
    return value.type.dtype


def _compound(value: Value, *kinds: str) -> Compound:
    dtype = _of_kind(value, kinds)
    assert isinstance(dtype, Compound)
    return dtype


def broadcast_shape(*values: Value) -> tuple[int, ...]:
    shapes = [value.type.shape for value in values if value.type.shape]
    fits = len(set(map(len, shapes))) <= 1 and all(len(set(sizes) - {1}) <= 1 for sizes in zip(*shapes, strict=True))
    if not fits:
        raise InvalidIR(f"{_listed(values)} do not broadcast")
    return tuple(map(max, zip(*shapes, strict=True)))


def _spreads(value: Value, shape: tuple[int, ...]) -> None:
    own = value.type.shape
    fits = not own or (len(own) == len(shape) and all(a in (1, b) for a, b in zip(own, shape, strict=True)))
    require(fits, f"{value.type} does not broadcast to {list(shape)}")


def _holds(dtype: DType, value: Value) -> bool:
    """Whether a value has this type, or is a literal that Triton gives it."""
    if not isinstance(value, Literal) or isinstance(dtype, Opaque) or value.type is STATIC:
        return value.type.dtype is dtype
    if _LITERAL_RANK[value.type.dtype.kind] > _LITERAL_RANK[dtype.kind]:
        return False
    return dtype.is_float or dtype.lowest <= _constant(value) <= dtype.highest


def _common(values: tuple[Value, ...], kinds: Iterable[str], weak: bool) -> DType:
    """The one type of some operands. With `weak`, a literal takes that of the others."""
    first = next((value for value in values if not isinstance(value, Literal)), values[0])
    dtype = _of_kind(first, kinds)
    if not all(_holds(dtype, value) if weak else value.type.dtype is dtype for value in values):
        raise InvalidIR(f"{_listed(values)} differ in dtype")
    return dtype


def elementwise(count: int, kinds: Iterable[str], weak: bool = False) -> Rule:
    """`count` operands and the result have one dtype."""

    def rule(*values: Value) -> Type:
        require(len(values) == count, f"it takes {count} operands, not {len(values)}")
        return Type(_common(values, kinds, weak), broadcast_shape(*values))

    return rule


def _widens(a: Value, b: Value) -> bool:
    return {a.type.dtype, b.type.dtype} == {INT32, INT64} and not isinstance(a, Literal) and not isinstance(b, Literal)


def arithmetic(a: Value, b: Value) -> Type:
    return Type(INT64, broadcast_shape(a, b)) if _widens(a, b) else elementwise(2, NUMBERS, weak=True)(a, b)


def extreme(a: Value, b: Value) -> Type:
    """Triton makes an int32 of a literal here, which only a wider or an unsigned integer then converts."""
    wide = any(x.type.dtype.is_integer and x.type.dtype.bits >= 32 and not isinstance(x, Literal) for x in (a, b))
    return elementwise(2, NUMBERS, weak=wide)(a, b)


def maths(count: int) -> Rule:
    def rule(*values: Value) -> Type:
        result = elementwise(count, ("float",))(*values)
        require(result.dtype in (FLOAT32, FLOAT64), f"it takes float32 or float64, not {result.dtype}")
        return result

    return rule


def add(a: Value, b: Value) -> Type:
    if not types.is_pointer(a.type.dtype):
        return arithmetic(a, b)
    _of_kind(b, ("int",))
    return Type(a.type.dtype, broadcast_shape(a, b))


def compare(a: Value, b: Value) -> Type:
    """A literal may be of any type here: Triton widens the comparison to hold it."""
    if a.type is STATIC and b.type is STATIC:
        return Type(BOOL)
    dtypes = [_of_kind(value, ANY) for value in (a, b)]
    literal = isinstance(a, Literal) or isinstance(b, Literal)
    require(literal or dtypes[0] is dtypes[1] or _widens(a, b), f"{a.type} and {b.type} differ in dtype")
    return Type(BOOL, broadcast_shape(a, b))


def condition(value: Value) -> Type:
    require(value.type == Type(BOOL), f"a condition is {value.type}, not a scalar bool")
    return value.type


def where(mask: Value, a: Value, b: Value) -> Type:
    _of_kind(mask, ("bool",))
    return Type(_common((a, b), ANY, weak=True), broadcast_shape(mask, a, b))


def bit_count(word: Value) -> Type:
    require(word.type.dtype in (INT32, INT64), f"it takes int32 or int64, not {word.type.dtype}")
    return Type(INT32, word.type.shape)


def philox(seed: Value, c0: Value, c1: Value, c2: Value, c3: Value) -> Type:
    _of_kind(seed, INTEGERS)
    require(all(c.type == Type(UINT32, c0.type.shape) for c in (c0, c1, c2, c3)), "counters are uint32 of one shape")
    return Type(types.tuple_of(UINT32, 4), broadcast_shape(seed, c0))


def cast(value: Value, dtype: Value, bitcast: Value | None = None) -> Type:
    source = _of_kind(value, (*ANY, "pointer", "unknown"))
    is_pointer = isinstance(dtype, Call) and dtype.op == "pointer_type"
    target = types.pointer(_constant(dtype.args[0])) if isinstance(dtype, Call) and is_pointer else _constant(dtype)
    if is_pointer or types.is_pointer(source):
        require(all(t is INT64 or types.is_pointer(t) for t in (source, target)), f"{source} cannot become {target}")
    require(bitcast is None or source.bits == target.bits, f"{source} and {target} differ in width")
    return Type(target, value.type.shape)


def fixed(result: Type) -> Rule:
    """For an operation whose arguments are all constants."""

    def rule(*args: Value) -> Type:
        for arg in args:
            _constant(arg)
        return result

    return rule


def static(value: Value) -> Type:
    return STATIC


def same(value: Value) -> Type:
    return value.type


def arange(start: Value, stop: Value) -> Type:
    return Type(INT32, _shape(Items((Literal(_constant(stop) - _constant(start)),))))


def zeros(shape: Value, dtype: Value) -> Type:
    return Type(_constant(dtype), _shape(shape))


def full(shape: Value, value: Value, dtype: Value) -> Type:
    result = zeros(shape, dtype)
    require(not value.type.shape and _holds(result.dtype, value), f"{value.type} cannot fill {result}")
    return result


def broadcast_to(value: Value, shape: Value) -> Type:
    _spreads(value, _shape(shape))
    return Type(value.type.dtype, _shape(shape))


def reshape(tile: Value, shape: Value) -> Type:
    result = Type(tile.type.dtype, _shape(shape))
    require(math.prod(tile.type.shape) == math.prod(result.shape), f"{tile.type} cannot be reshaped to {result}")
    return result


def permute(tile: Value, order: Value) -> Type:
    shape, axes = tile.type.shape, _constant(order)
    require(sorted(axes) == list(range(len(shape))), f"{axes} is no order of the axes of {tile.type}")
    return Type(tile.type.dtype, tuple(shape[axis] for axis in axes))


def transpose(tile: Value) -> Type:
    return permute(tile, Items((Literal(1), Literal(0))))


def interleave(a: Value, b: Value) -> Type:
    require(a.type == b.type and a.type.shape, f"{a.type} and {b.type} are not tiles of one type")
    return Type(a.type.dtype, (*a.type.shape[:-1], 2 * a.type.shape[-1]))


def _without(tile: Value, axis: int) -> Type:
    return Type(tile.type.dtype, tile.type.shape[:axis] + tile.type.shape[axis + 1 :])


def gather(tile: Value, index: Value, axis: Value) -> Type:
    _of_kind(index, INTEGERS)
    position = _axis(tile, axis)
    fits = _without(tile, position).shape == _without(index, _axis(index, axis)).shape
    require(fits, f"{tile.type} and {index.type} differ outside axis {position}")
    return Type(tile.type.dtype, index.type.shape)


def take(tile: Value, index: Value) -> Type:
    require(0 <= _constant(index) < (tile.type.shape or (0,))[-1], f"{tile.type} has no element {_constant(index)}")
    return _without(tile, len(tile.type.shape) - 1)


def pick(tile: Value, chosen: Value, axis: Value) -> Type:
    _of_kind(chosen, ("bool",))
    _spreads(chosen, tile.type.shape)
    return _without(tile, _axis(tile, axis))


def scan(tile: Value, axis: Value, combiner: Value | None = None, reverse: Value | None = None) -> Type:
    """Triton widens some narrow tiles and not others, so none is given to it."""
    require(_of_kind(tile, NUMBERS).bits >= 32, f"{tile.type} is narrower than 32 bits")
    require(combiner is None or isinstance(combiner, Combiner), "it takes a combiner")
    _axis(tile, axis)
    return tile.type


def reduce(tile: Value, axis: Value, combiner: Value | None = None) -> Type:
    scan(tile, axis, combiner)
    return _without(tile, _axis(tile, axis))


def reduce_pairs(tile: Value, how: Value, axis: Value, count: Value) -> Type:
    shape, first = scan(tile, axis).shape, _axis(tile, axis)
    end = first + _constant(count)
    require(_constant(how) in ("sum", "max", "min"), f"it cannot reduce by {_constant(how)}")
    require(shape[first:end] == (2,) * (end - first), f"{tile.type} has no {end - first} pairs from axis {first} on")
    return Type(tile.type.dtype, shape[:first] + shape[end:])


def dot(
    a: Value, b: Value, old: Value | None = None, input_precision: Value | None = None, out_dtype: Value | None = None
) -> Type:
    left, right = a.type, b.type
    fits = len(left.shape) == len(right.shape) == 2 and left.shape[1] == right.shape[0]
    require(fits, f"{left} and {right} are not matrices with one inner size")
    eight_bit = all(operand.dtype.is_float and operand.dtype.bits == 8 for operand in (left, right))
    require(eight_bit or left.dtype is right.dtype, f"{left} and {right} differ in dtype")
    total = FLOAT32 if out_dtype is None else _constant(out_dtype)
    totals = {
        INT8: (INT32,),
        FLOAT16: (FLOAT16, FLOAT32),
        BFLOAT16: (FLOAT32,),
        FLOAT32: (FLOAT32,),
        FLOAT64: (FLOAT64,),
    }
    require(total in totals.get(FLOAT16 if eight_bit else left.dtype, ()), f"{left.dtype} is not summed in {total}")
    result = Type(total, (left.shape[0], right.shape[1]))
    if old is not None:
        require(old.type == result, f"the accumulator is {old.type}, not {result}")
    return result


def _accessed(pointer: Value, mask: Value | None, value: Value | None) -> Type:
    """The tile that an access through pointers or a block pointer moves."""
    dtype = _compound(pointer, "pointer", "block_pointer")
    result = Type(dtype.element, dtype.block or pointer.type.shape)
    if mask is not None:
        _of_kind(mask, ("bool",))
        _spreads(mask, pointer.type.shape)
    if value is not None:
        require(_holds(result.dtype, value), f"{value.type} does not suit {pointer.type}")
        _spreads(value, result.shape)
    return result


def load(pointer: Value, mask: Value | None = None, other: Value | None = None, **options: Value) -> Type:
    return _accessed(pointer, mask, other)


def store(pointer: Value, value: Value, mask: Value | None = None, **options: Value) -> Type:
    _accessed(pointer, mask, value)
    return VOID


def atomic(pointer: Value, value: Value, mask: Value | None = None, *constants: Value, **options: Value) -> Type:
    _compound(pointer, "pointer")
    return _accessed(pointer, mask, value)


def _indices(items: Value, rank: int) -> tuple[Value, ...]:
    values = items.items if isinstance(items, Items) else ()
    scalars = all(value.type.dtype.is_integer and not value.type.shape for value in values)
    require(len(values) == rank and scalars, f"it takes {rank} scalar integers, one for each dimension")
    return values


def _origin(items: Value, rank: int) -> None:
    require(all(_holds(INT32, value) for value in _indices(items, rank)), "an origin is int32")


def block_pointer(base: Value, extents: Value, strides: Value, origin: Value, block: Value, order: Value) -> Type:
    shape = _shape(block)
    _spreads(base, ())
    for items in (extents, strides, order):
        _indices(items, len(shape))
    _origin(origin, len(shape))
    return Type(types.block_pointer(_compound(base, "pointer").element, shape))


def descriptor_load(descriptor: Value, origin: Value) -> Type:
    dtype = _compound(descriptor, "descriptor")
    _origin(origin, len(dtype.block))
    return Type(dtype.element, dtype.block)


def descriptor_store(descriptor: Value, origin: Value, tile: Value) -> Type:
    require(tile.type == descriptor_load(descriptor, origin), f"{tile.type} does not suit {descriptor.type}")
    return VOID


def grid_sync(counter: Value) -> Type:
    require(counter.type == Type(types.pointer(INT32)), f"the counter is {counter.type}")
    return VOID


def assertion(holds: Value, message: Value) -> Type:
    _of_kind(holds, ("bool",))
    require(isinstance(_constant(message), str), "a message is a string")
    return VOID


def printing(line: Value, label: Value, has_value: Value, ptx: Value, turn: Value, fields: Value) -> Type:
    require(all(isinstance(_constant(text), str) for text in (line, label, ptx)), "a message is a string")
    _constant(has_value)
    for value in (turn, *parts(fields)):
        _of_kind(value, NUMBERS)
    return VOID


def assembly(code: Value, *args: Value) -> Type:
    assert isinstance(code, Assembly)
    wanted, given = [Type(dtype) for _, dtype in code.params], [arg.type for arg in args]
    require(wanted == given, f"{code.name} takes {', '.join(map(str, wanted))}, not {', '.join(map(str, given))}")
    return code.result
