"""Random race-free TileLang programs, as source text.

A statement is a function of the writer and the scope, and may return a larger scope. It is free of races because it
writes distinct elements of one buffer and reads only other buffers, or the element that it writes.
"""

import math
from dataclasses import replace

from tests.fuzz import threads
from tests.fuzz.expressions import EXACT, STORED, TYPES, UNSIGNED, WIDE, Scope, Value
from tests.fuzz.writer import Writer


def program(random):
    """The source of a module with a prim_func `fuzzed`. Its arguments are whole numbers up to `STORED`, or `step`."""
    w = Writer(random)
    inputs = [w.tensor("X", w.shape(), w.pick(*TYPES), "input") for _ in range(2)]
    scope = Scope().plus(*inputs, step=4, block=math.prod(w.grid))
    if w.chance(0.1):
        w.emit(f"T.annotate_safe_value({{{inputs[0].name}: 7}})")
    if w.chance(0.1):
        w.emit(f'T.use_swizzle(2, order="{w.pick("row", "column")}")')
    _block(w, _new_buffer(w, scope), w.random.randint(1, 5), shown=scope)
    options = w.pick({}, {}, {"schedule": "literal"}, {"access": "pointers"}, {"num_warps": 2})
    return w.source(options | w.pick({}, {"target": "sm_90"}))


def _block(w, scope, length, shown=None):
    """Some statements, then outputs for most of what they made."""
    shown, lines = shown or scope, len(w.lines)
    for _ in range(length):
        forms = [*SIMPLE, *(NESTED if scope.depth < 2 else ()), *([_jump] * 3 if scope.can_break else ())]
        scope = w.pick(*forms)(w, scope) or scope
    made = [array for array in scope.arrays if array not in shown.arrays and array.space in ("shared", "fragment")]
    for array in made:
        if array is made[-1] or w.chance(0.7):
            w.show(array)
    for value in scope.values[len(shown.values) :]:
        w.emit(f"{w.tensor('Y', (), 'float32').at([])} = {value.text}")
    if len(w.lines) == lines:
        w.emit("pass")


def _on_chip(scope):
    return [array for array in scope.arrays if array.space in ("shared", "fragment")]


def _writable(w, scope):
    return w.pick(*(array for array in scope.arrays[::-1] if array.space != "input" and array.bound == STORED))


def _new_buffer(w, scope):
    array = w.allocate()
    w.fill(scope, array)
    return scope.plus(array)


def _new_global(w, scope):
    return _elementwise(w, scope.plus(array := w.tensor("G", w.shape(), w.pick(*TYPES))), array)


def _walk(w, scope, extent):
    """A loop's extent, and a one-to-one map from its index into `extent`."""
    part = w.random.randint(1, extent)
    forms = [(extent, "{}")] * 5 + [(part, "{}"), (part, f"{{}} + {extent - part}"), (extent, f"{extent - 1} - {{}}")]
    forms += [((extent + 1) // 2, "2 * {}"), (extent, f"({{}} + {w.counter(scope)[0]}) % {extent}")]
    return w.pick(*forms)


def _elementwise(w, scope, array=None):
    array = array or _writable(w, scope)
    others = scope.without(array.root)
    order = list(range(len(array.shape)))[:: w.pick(1, 1, -1)]
    walks = {dim: _walk(w, scope, array.shape[dim]) for dim in order[w.pick(0, 0, len(order) - 1) :]}
    fixed = [w.index(others, extent) for extent in array.shape]
    flat = len(array.shape) == 2 and w.chance(0.15)
    extents = [math.prod(array.shape)] if flat else [n for n, _ in walks.values()]
    with w.parallel(others, extents, partial=True) as (inner, axes):
        if flat:
            target = array.at([f"{axes[0]} // {array.shape[1]}", f"{axes[0]} % {array.shape[1]}"])
        else:
            moving = {dim: form.format(axis) for (dim, (_, form)), axis in zip(walks.items(), axes, strict=True)}
            target = array.at([moving.get(dim, index) for dim, index in enumerate(fixed)])
        old = Value(target, array.dtype)
        _iteration(w, inner.plus(values=[old.to("int32") if array.dtype in UNSIGNED else old] * 3), target, array.dtype)
    return scope


def _iteration(w, scope, target, dtype):
    if w.chance(0.2):
        scope = w.let(scope)
    if w.chance(0.07):
        w.jump(scope)
    if w.chance(0.15):
        scope = w.variable(scope)
        with w.loop(scope) as inner:
            if w.chance(0.3):
                w.jump(inner)
            w.assign(inner)
        w.emit(f"{target} = T.abs({scope.variables[-1]})")
    elif w.chance(0.1):
        with w.loop(scope) as inner:
            w.emit(f"{target} = {w.stored(inner, dtype)}")
    elif w.chance(0.25):
        for head in (f"if {w.condition(scope)}", "else")[: w.pick(1, 2)]:
            with w.nested(head):
                w.emit(f"{target} = {w.stored(scope, dtype)}")
    else:
        w.emit(f"{target} = {w.stored(scope, dtype)}")


def _region(w, scope, array, extents):
    """A box of `array` with `extents` on its last axes."""
    lead = len(array.shape) - len(extents)
    indices = [w.index(scope, extent) for extent in array.shape[:lead]]
    for whole, extent in zip(array.shape[lead:], extents, strict=True):
        if w.chance(0.3) and extent < whole:
            start = f"({w.index(scope, whole - extent + 1)})"
            indices.append(f"{start}:{start} + {extent}")
        else:
            start = w.pick(0, whole - extent, w.random.randint(0, whole - extent))
            indices.append(f"{start}:{start + extent}")
    return array.at(indices)


def _copy(w, scope):
    target = _writable(w, scope)
    others = scope.without(target.root)
    source = w.pick(*(array for array in others.arrays[::-1] if array.bound <= STORED))
    rank = w.random.randint(1, min(len(source.shape), len(target.shape)))
    common = [min(pair) for pair in zip(source.shape[-rank:], target.shape[-rank:], strict=True)]
    extents = [w.pick(extent, w.random.randint(1, extent)) for extent in common]
    if target.dtype in UNSIGNED or w.chance(0.25):
        w.emit(f"T.fill({_region(w, others, target, extents)}, {w.stored(others, target.dtype, 0)})")
    else:
        w.emit(f"T.copy({_region(w, others, source, extents)}, {_region(w, others, target, extents)})")


def _element(w, scope):
    """One element, stored alike by every thread or by one."""
    array = _writable(w, scope)
    others = scope.without(array.root)
    store = f"{array.at([w.index(others, extent) for extent in array.shape])} = {w.stored(others, array.dtype)}"
    w.emit("T.sync_threads()")
    if array.space != "fragment" and w.chance(0.5):
        w.emit(f"if tx == {w.random.randrange(w.threads)}:", f"    {store}")
    else:
        w.emit(store)
    w.emit("T.sync_threads()")


def _view(w, scope):
    array, name = w.pick(*_on_chip(scope)), w.name("view")
    count = math.prod(array.shape)
    rows = w.pick(*(rows for rows in range(1, 34) if count % rows == 0))
    shape = w.pick((rows, count // rows), (count,))
    if array.dtype in ("int32", "int16") and array.bound == STORED and w.chance(0.5):
        # The bytes of a small integer are small too. Writing one would break the bound, so the view is read-only.
        shape = (*shape[:-1], shape[-1] * int(array.dtype[3:]) // 8)
        view = replace(array, name=name, base=array.root, dtype="int8", shape=shape, bound=STORED + 1)
        w.emit(f'{name} = T.view({array.name}, {view.shape}, "int8")')
        return scope.plus(view)
    w.emit(f"{name} = T.reshape({array.name}, {shape})")
    return scope.plus(replace(array, name=name, base=array.root, shape=shape))


def _result(w, shape, source, bound):
    """A fragment that holds `bound` exactly."""
    fitting = [name for name in (source.dtype, "float32", "int32") if bound <= EXACT.get(name, WIDE)]
    return w.allocate(shape or (1,), w.pick(*fitting), "fragment", bound + 1)


def _small(w, scope):
    return w.pick(*(array for array in _on_chip(scope)[::-1] if array.bound <= 1000))


def _reduce(w, scope):
    source, kind = _small(w, scope), w.pick("sum", "max", "min", "absmax", "abssum")
    dim = w.random.randrange(len(source.shape))
    shape = source.shape[:dim] + w.pick((), (), (1,)) + source.shape[dim + 1 :]
    result = _result(w, shape, source, source.bound * (source.shape[dim] if "sum" in kind else 1) + STORED)
    keeps = kind != "abssum" and w.chance(0.3)
    if keeps:
        w.fill(scope, result)
    w.emit(f"T.reduce_{kind}({source.name}, {result.name}, dim={dim}{', clear=False' if keeps else ''})")
    return scope.plus(result)


def _scan(w, scope):
    source = _small(w, scope)
    dim = w.random.randrange(len(source.shape))
    result = _result(w, source.shape, source, source.bound * source.shape[dim] + STORED)
    w.emit(f"T.copy({source.name}, {result.name})")
    w.emit(f"T.{w.pick('cumsum', 'cummax')}({result.name}, dim={dim}, reverse={w.chance(0.3)})")
    return scope.plus(result)


def _accumulate(w, scope):
    """Many iterations combine into each element of an on-chip buffer."""
    rows, columns = w.shape(2)
    result = w.allocate((rows,), w.pick("float32", "int32"), bound=STORED * (rows * columns + 1))
    w.fill(scope, result)
    with w.parallel(scope, (rows, columns)) as (inner, (i, _)):
        own, value = result.at([i]), w.value(inner, 1).within(STORED).to(result.dtype).text
        forms = [f"{own} += {value}", f"{own} -= {value}", f"{own} = T.max({own}, {value})"]
        if result.space == "shared":
            forms.append(f"T.atomic_add({result.at([w.index(inner, rows)])}, {value})")
        w.emit(*w.pick([w.pick(*forms)], [f"if {w.condition(inner)}:", f"    {w.pick(*forms)}"]))
    return scope.plus(result)


def _gemm(w, scope):
    rows, columns, inner_size = (w.pick(16, 32, 64, 24, 8, 5, 1, 48) for _ in range(3))
    dtype, total = w.pick(("float16", "float32"), ("bfloat16", "float32"), ("int8", "int32"), ("float32", "float32"))
    result = w.allocate((rows, columns), total, "fragment", 4 * inner_size * STORED**2 + STORED)
    flips = w.chance(0.3), w.chance(0.4)
    shapes = [(rows, inner_size)[:: -1 if flips[0] else 1], (inner_size, columns)[:: -1 if flips[1] else 1]]
    rooms = [w.pick(shape, shape, (shape[0], shape[1] + 16), (2, *shape)) for shape in shapes]
    operands = [w.allocate(room, dtype, w.pick("shared", "shared", "fragment")) for room in rooms]

    def product(scope, clear):
        for operand in operands:
            w.fill(scope, operand)
        a, b = (x.name if x.shape == s else _region(w, scope, x, s) for x, s in zip(operands, shapes, strict=True))
        w.emit(f"T.gemm({a}, {b}, {result.name}, transpose_A={flips[0]}, transpose_B={flips[1]}, clear_accum={clear})")

    if w.chance(0.6):
        w.fill(scope, result)
        with w.loop(scope, ("T.Pipelined", "T.serial")) as inner:
            product(inner, w.pick(False, False, w.condition(inner, 0)))
    else:
        product(scope, True)
    return scope.plus(result)


def _atomic(w, scope):
    source, dtype = _small(w, scope), w.pick("float32", "int32")
    total = w.tensor("A", w.pick(source.shape, w.shape(len(source.shape))), dtype, "total")
    kind = w.pick("add", "add", "max", "min")
    if w.chance(0.4):
        w.emit(f"T.atomic_{kind}({total.at([w.pick(0, 'block') for _ in total.shape])}, {source.name})")
        return
    with w.parallel(scope, source.shape) as (inner, _):
        target = total.at([w.index(inner, extent, checked=True) for extent in total.shape])
        w.emit(f"T.atomic_{kind}({target}, {w.stored(inner, dtype, 1)})")


def _branch(w, scope):
    for head in (f"if {w.condition(scope)}", "else")[: w.pick(1, 2)]:
        with w.nested(head):
            _block(w, replace(scope, depth=scope.depth + 1), w.random.randint(1, 2))


def _loop(w, scope):
    with w.loop(scope, ("T.serial", "T.Pipelined", "T.unroll", "range")) as inner:
        _block(w, inner, w.random.randint(1, 3))


def _guard(w, scope):
    """A tile operation that only some threads reach."""
    w.emit("T.sync_threads()")
    with w.nested(f"if tx < {max(w.threads // 2, 1)}"):
        _copy(w, scope)
    w.emit("T.sync_threads()")


def _jump(w, scope):
    w.jump(scope)


def _return(w, scope):
    w.emit(f"if {w.condition(scope, 0)} and {w.condition(scope, 0)}:", "    T.thread_return()")


def _serial(w, scope):
    """A short serial loop along a row, whose steps may read what earlier ones wrote."""
    array = _writable(w, scope)
    length, k = min(array.shape[-1], 8), w.name("k")
    with w.parallel(scope.without(array.root), array.shape[:-1] or (1,)) as (inner, axes):
        row, inner = axes[: len(array.shape) - 1], inner.plus(**{k: length})
        with w.nested(f"for {k} in {w.pick('T.serial', 'T.unroll')}({length})"):
            written, read = (w.pick(k, k, f"{length - 1} - {k}", f"{k} // 2", f"({k} + 1) % {length}") for _ in "ab")
            old = Value(array.at([*row, read]), array.dtype).to("int32").text
            w.emit(f"{array.at([*row, written])} = ({old} + {w.value(inner, 1).to('int32').text}) % {STORED}")


def _nested(w, scope):
    """Parallel loops inside each other, where the inner extent may follow the outer index."""
    rows, columns = w.shape(2)
    result = w.allocate((rows, columns))
    w.emit(f"T.fill({result.name}, 2)")
    with w.parallel(scope, (rows,)) as (outer, (i,)):
        outer, j = w.let(outer) if w.chance(0.5) else outer, w.name("j")
        with w.nested(f"for {j} in T.Parallel({w.pick(columns, f'T.min({i} + 1, {columns})')})"):
            w.emit(f"{result.at([i, j])} = {w.stored(outer.plus(**{j: columns}), result.dtype, 1)}")
    return scope.plus(result)


def _long(w, scope):
    """A loop over global memory that is too long, or too loosely bounded, for one tile."""
    length, i = w.pick(20000, 300), w.name("i")
    output = w.tensor("Y", (length,), "int32")
    with w.nested(f"for {i} in T.Parallel({w.pick(length, 'step * 40', f'step * {length // 2 - 1}')})"):
        w.emit(f"{output.at([i])} = {w.stored(scope.plus(**{i: length}), 'int32', 1)}")


def _transpose(w, scope):
    source = w.allocate(w.shape(2))
    result = w.allocate(source.shape[::-1], source.dtype)
    w.fill(scope, source)
    w.emit(f"T.transpose({source.name}, {result.name})")
    return scope.plus(source, result)


def _flags(w, scope):
    """A tile of bools, read whole and by element."""
    flags, name = w.allocate(w.shape(w.pick(1, 2)), "bool"), w.name("x")
    with w.parallel(scope, flags.shape) as (inner, axes):
        w.emit(f"{flags.at(axes)} = {w.condition(inner)}")
    w.emit(f'{name} = T.cast(T.{w.pick("any_of", "all_of")}({flags.name}), "int32")')
    return scope.plus(replace(flags, bound=1), values=[Value(name)])


def _tiles(w, scope):
    """A loop that fills a buffer a band at a time, and may read the bands before."""
    bands, rows, columns = w.pick(2, 3, 4), w.pick(1, 4, 8, 5), w.pick(4, 16, 7)
    shape, k = (bands * rows, columns), w.name("k")
    whole = w.allocate(shape, "int32") if w.chance(0.5) else w.tensor("G", shape, "int32")
    band = w.allocate((rows, columns), "int32")
    w.emit(f"T.fill({whole.at([':', ':'])}, 1)")
    with w.nested(
        f"for {k} in {w.pick('T.serial({})', 'T.unroll({})', 'T.Pipelined({}, num_stages=3)').format(bands)}"
    ):
        starts = [f"{w.pick(k, k, f'({k} + 1) % {bands}', f'({bands - 1} - {k})', f'{k} // 2')} * {rows}" for _ in "ab"]
        read, written = (whole.at([f"{start}:{start} + {rows}", ":"]) for start in starts)
        w.emit(f"T.copy({read}, {band.name})")
        _elementwise(w, scope.plus(band, **{k: bands}), band)
        w.emit(f"T.copy({band.name}, {written})")
    return scope.plus(whole)


def _ring(w, scope):
    """Stages that a loop fills in turn, and reads at once or a step late."""
    stages, shape = w.pick(2, 3), w.shape(w.pick(1, 2))
    ring, total = w.allocate((stages, *shape), "int32", "shared"), w.allocate(shape, "int32")
    w.emit(f"T.fill({ring.name}, 1)", f"T.clear({total.name})")
    with w.loop(scope, ("T.serial", "T.Pipelined")) as inner:
        k = list(inner.counters)[-1]
        with w.parallel(inner, shape, partial=True) as (each, axes):
            w.emit(f"{ring.at([f'{k} % {stages}', *axes])} = {w.stored(each, 'int32', 1)}")
        with w.parallel(inner, shape) as (_, axes):
            stage = ring.at([f"({k} + {w.pick(0, 0, 1)}) % {stages}", *axes])
            w.emit(f"{total.at(axes)} = ({total.at(axes)} * 3 + {stage}) % {STORED}")
    return scope.plus(total, *([ring] if w.chance(0.2) else []))


def _reducer(w, scope):
    (rows, columns), name = w.shape(2), w.name("reducer")
    result = w.allocate((rows,), w.pick("float32", "int32"), "fragment", STORED * (columns + 1))
    w.emit(f'{name} = T.alloc_reducer(({rows},), "{result.dtype}", "{w.pick("sum", "max", "min")}")')
    w.emit(f"T.reducer_init({name}, 3)")
    with w.parallel(scope, (rows, columns), partial=True) as (inner, (i, _)):
        w.emit(f"T.reducer_update({name}[{i}], {w.stored(inner, result.dtype, 1)})")
    w.emit(f"T.finalize_reducer({name}, {result.name})")
    return scope.plus(result)


def _scalar(w, scope):
    return w.pick(w.let, w.variable, w.assign, w.assign)(scope)


SIMPLE = (
    *(_elementwise, _elementwise, _elementwise, _elementwise, _new_buffer, _new_buffer, _new_global, _copy, _copy),
    *(_element, _view, _reduce, _reduce, _scan, _accumulate, _gemm, _atomic, _scalar, _scalar),
    *(_serial, _serial, _reducer, _return, _nested, _long, _transpose, _flags, _new_global),
)
NESTED = (
    _branch,
    _branch,
    _loop,
    _loop,
    _loop,
    _guard,
    _ring,
    _tiles,
    _tiles,
    threads.section,
    threads.section,
    threads.section,
)
