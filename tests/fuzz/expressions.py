"""Random TileLang expressions, as source text.

Every value is a whole number with a known bound, and is computed in a type that holds it exactly. So neither the order
of a sum nor a fused multiply-add changes a result, and results can be compared for equality.
"""

from dataclasses import dataclass, field, replace

from tl2triton.ir import dtypes

EXACT = {"bool": 1, "int8": 127, "uint8": 127, "bfloat16": 256, "float16": 2048, "int16": 32767, "uint16": 32767}
WIDE = 1 << 23
STORED = 100
"""The bound on the values of inputs, and of any buffer that may be written again."""
UNSIGNED = ("uint8", "uint16", "uint32", "uint64")
TYPES = (*("float32", "int32", "float16") * 3, "bfloat16", "bfloat16", "int8", "int16", "int64", "float64", *UNSIGNED)


@dataclass(frozen=True)
class Value:
    text: str
    dtype: str = "int32"
    bound: int = STORED

    def to(self, dtype):
        return self if dtype == self.dtype else Value(f'T.cast({self.text}, "{dtype}")', dtype, self.bound)

    def within(self, bound):
        if self.bound <= bound:
            return self
        return Value(f"({self.to('int32').text} % {2 * bound - 1} - {bound - 1})", "int32", bound)


@dataclass(frozen=True)
class Array:
    """A buffer. An "input" is read-only and may be indexed out of range; a "global" is the block's own slice."""

    name: str
    shape: tuple
    dtype: str
    space: str
    bound: int = STORED
    base: str = ""

    @property
    def root(self):
        return self.base or self.name

    def at(self, indices):
        indices = ["block", *indices] if self.space == "global" else indices
        return f"{self.name}[{', '.join(map(str, indices))}]"


@dataclass(frozen=True)
class Scope:
    """What code may read. `counters` maps integer variables to their exclusive upper bounds."""

    arrays: tuple = ()
    counters: dict = field(default_factory=dict)
    values: tuple = ()
    variables: tuple = ()
    """The names of the int32 `T.alloc_var`s that may be assigned here."""
    depth: int = 0
    loops: int = 0
    can_break: bool = False

    def plus(self, *arrays, values=(), variables=(), **counters):
        more = {"counters": self.counters | counters, "variables": self.variables + tuple(variables)}
        return replace(self, arrays=self.arrays + arrays, values=self.values + tuple(values), **more)

    def without(self, *roots):
        return replace(self, arrays=tuple(array for array in self.arrays if array.root not in roots))


def _common(a, b, bound):
    """The operands, with one widened if their common type would not hold `bound`."""
    dtype = dtypes.promote(dtypes.named(a.dtype), dtypes.named(b.dtype))
    if bound > EXACT.get(dtype.name, WIDE):
        return _common(a.to("float32" if dtype.is_float else "int32"), b, bound)
    return a, b, dtype.name


class Expressions:
    def __init__(self, random):
        self.random = random

    def chance(self, probability):
        return self.random.random() > 1 - probability

    def pick(self, *choices):
        return self.random.choice(choices)

    def counter(self, scope):
        """Inner counters are the likelier ones."""
        items = list(scope.counters.items())[::-1]
        return self.pick(*items[:3] * 3, *items)

    def index(self, scope, extent, depth=1, checked=False):
        """An index below `extent`; with `checked`, one that may also be out of range."""
        (v, n), (w, m), k = self.counter(scope), self.counter(scope), self.random.randint(2, 5)
        forms = [(v, n - 1), (f"{v} + {k}", n - 1 + k), (f"{n - 1} - {v}", n - 1), (f"{v} // {k}", (n - 1) // k)]
        forms += [(f"{v} % {k}", k - 1), (f"2 * {v} + 1", 2 * n - 1), (f"{w} * {n} + {v}", m * n - 1)]
        forms += [(f"{v} + {w}", n + m - 2), (f"{v} ^ 1", n), (str(self.random.randrange(extent)), 0)]
        if depth and self.chance(0.1):
            loaded = self.load(scope, depth - 1).to("int32").text
            return loaded if checked and self.chance(0.5) else f"{loaded} % {extent}"
        if checked and n > 1 and self.chance(0.1):
            return f"{v} - 1"
        text, highest = self.pick(*forms[:1] * 5, *forms)
        return text if highest < extent or (checked and highest < 3 * extent) else f"({text}) % {extent}"

    def load(self, scope, depth=1):
        array = self.pick(*scope.arrays[::-1], *scope.arrays[-3:])
        text = array.at([self.index(scope, extent, depth, array.space == "input") for extent in array.shape])
        value = Value(text, array.dtype, array.bound)
        return (value.to("int32") if array.dtype in (*UNSIGNED, "bool") else value).within(WIDE >> 3)

    def value(self, scope, depth=2):
        if depth and self.chance(0.7):
            forms = (self._arithmetic, self._arithmetic, self._integer, self._conversion, self._conditional)
            return self.pick(*forms)(scope, depth - 1).within(WIDE >> 3)
        if self.chance(0.25):
            name, extent = self.counter(scope)
            return self.pick(Value(name, "int32", extent), *scope.values)
        return self.load(scope)

    def operand(self, scope, depth):
        """A value, or a literal, which may only stand beside a value."""
        number = self.random.randint(-9, 9)
        literals = (Value(f"({number})", "int32", 9), Value(f"({number}.0)", "float32", 9))
        return self.pick(*literals) if self.chance(0.3) else self.value(scope, depth)

    def condition(self, scope, depth=1):
        if depth and self.chance(0.25):
            form = self.pick("({} and {})", "({} or {})", "({} & {})", "({} | (not {}))")
            return form.format(self.condition(scope, depth - 1), self.condition(scope, depth - 1))
        comparison = self.pick("<", ">=", "==", "!=", ">", "<=")
        if self.chance(0.5):
            name, extent = self.counter(scope)
            return f"({self.pick(name, f'{name} % 3')} {comparison} {self.random.randint(0, min(extent, 40) // 2)})"
        a, b = self.value(scope, 0), self.operand(scope, 0)
        a, b, _ = _common(a, b, max(a.bound, b.bound))
        return f"({a.text} {comparison} {b.text})"

    def stored(self, scope, dtype, depth=2, bound=STORED):
        """A value that a buffer of `dtype` holds exactly."""
        text = self.value(scope, depth).within(bound).text
        return f"T.abs({text})" if dtype in UNSIGNED else text

    def _arithmetic(self, scope, depth):
        a, b = self.value(scope, depth), self.operand(scope, depth)
        form = self.pick("({} + {})", "({} - {})", "({} * {})", "T.max({}, {})", "T.min({}, {})")
        if "*" in form:
            a, b = a.within(1000), b.within(1000)
        bound = a.bound * b.bound if "*" in form else a.bound + b.bound
        a, b, dtype = _common(a, b, bound)
        return Value(form.format(a.text, b.text), dtype, bound)

    def _integer(self, scope, depth):
        a = self.value(scope, depth).to(self.pick("int32", "int32", "int64"))
        b = self.value(scope, 0).to("int32")
        divisor = self.pick("3", "4", "(-5)", f"({b.text} | 1)")
        divisions = ("({} // {})", "({} % {})", "T.ceildiv({}, {})", "T.truncdiv({}, {})", "T.truncmod({}, {})")
        forms = [form.format(a.text, divisor) for form in divisions]
        forms += [f"({a.text} {symbol} {b.text})" for symbol in "&|^"]
        forms += [f"({a.text} >> 2)", f"({a.text} << 1)", f"(~{a.text})"]
        spare = int(a.dtype[3:]) - 3
        forms += [f"(({a.text} << {spare}) >> {spare})", f"({a.text} >> ({b.text} & 3))", f"({a.text} & 7)"]
        forms += [f'T.cast(T.cast({a.text}, "{t}") % 5, "{a.dtype}")' for t in ("uint8", "int8", "uint32")]
        forms += [f'T.cast(T.cast({a.text}, "int64") * 1000000007 % 7, "{a.dtype}")']
        return Value(self.pick(*forms), a.dtype, 2 * max(a.bound, b.bound) + 8)

    def _conversion(self, scope, depth):
        a = self.value(scope, depth)
        real = a.to("float32").text
        return self.pick(
            a.to(self.pick(*(name for name in TYPES if name not in UNSIGNED and a.bound <= EXACT.get(name, WIDE)))),
            Value(f"(-{a.text})", a.dtype, a.bound),
            Value(f"T.abs({a.text})", a.dtype, a.bound),
            Value(f"T.{self.pick('floor', 'ceil', 'round', 'trunc')}({real} * 0.25)", "float32", a.bound),
            Value(f'T.cast({real} / 3.0, "int32")', "int32", a.bound),
            Value(f"T.floor(T.sqrt(T.abs({real})))", "float32", a.bound),
            Value(
                f'T.cast(T.cast({real}, "{self.pick("bfloat16", "float8_e5m2")}"), "float32")', "float32", 2 * a.bound
            ),
            Value(f'T.cast({self.condition(scope, 0)}, "int32")', "int32", 1),
        )

    def _conditional(self, scope, depth):
        a, b = self.value(scope, depth), self.operand(scope, depth)
        a, b, dtype = _common(a, b, max(a.bound, b.bound))
        form = self.pick("T.if_then_else({c}, {a}, {b})", "({a} if {c} else {b})")
        return Value(form.format(c=self.condition(scope, 0), a=a.text, b=b.text), dtype, max(a.bound, b.bound))
