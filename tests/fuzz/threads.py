"""Random per-thread code: locals, divergent control flow, shuffles and exchanges through memory."""

from dataclasses import replace

from tests.fuzz.expressions import STORED, Value


def section(w, outer):
    """A stretch of per-thread code. Nothing that varies by thread outlives it, except in memory."""
    arrays = tuple(array for array in outer.arrays if array.space != "fragment")
    scope = replace(outer, arrays=arrays, variables=(), can_break=False, depth=0).plus(tx=w.threads)
    w.emit("T.sync_threads()")
    scope = w.variable(scope)
    for _ in range(w.random.randint(1, 4)):
        scope = w.pick(_step, _local, _step, _collective, _exchange, _atomic, _vector, _vote)(w, scope)
    own = [value.text for value in scope.values if value not in outer.values]
    own += [array.at([n]) for array in scope.arrays if array.space == "local" for n in range(array.shape[0])]
    output = w.tensor("Y", (w.threads, len(own)), "float32")
    w.emit(*(f"{output.at(['tx', n])} = {text}" for n, text in enumerate(own)), "T.sync_threads()")
    return outer.plus(*(array for array in scope.arrays if array.space == "shared" and array not in arrays))


def _step(w, scope):
    """A statement that changes only the thread's own state, so threads may differ on whether they run it."""
    forms = [w.assign, w.let]
    if locals_ := [array for array in scope.arrays if array.space == "local"]:
        forms += [lambda scope: _store(w, scope, w.pick(*locals_))] * 2
    if scope.depth < 2:
        forms += [lambda scope: _branch(w, scope), lambda scope: _loop(w, scope)] * 2
    if scope.can_break:
        forms += [w.jump] * 2
    return w.pick(*forms)(scope) or scope


def _steps(w, scope):
    for _ in range(w.random.randint(0, 2)):
        scope = _step(w, scope)
    w.assign(scope)


def _store(w, scope, array):
    w.emit(f"{array.at([w.index(scope, array.shape[0])])} = {w.stored(scope, array.dtype)}")


def _branch(w, scope):
    for head in (f"if {w.condition(scope)}", "else")[: w.pick(1, 2)]:
        with w.nested(head):
            _steps(w, replace(scope, depth=scope.depth + 1))


def _loop(w, scope):
    with w.loop(scope) as inner:
        _steps(w, inner)


def _local(w, scope):
    array, e = w.allocate((w.pick(4, 1, 2, 3, 8),), space="local"), w.name("e")
    with w.nested(f"for {e} in {w.pick('T.vectorized', 'T.serial', 'T.unroll')}({array.shape[0]})"):
        w.emit(f"{array.at([e])} = {w.stored(scope.plus(**{e: array.shape[0]}), array.dtype, 1)}")
    return scope.plus(array)


def _collective(w, scope):
    if w.threads % 32:
        return scope
    value, name = w.value(scope, 1).within(STORED).to(w.pick("int32", "float32")), w.name("x")
    forms = [f"T.shfl_{kind}({value.text}, {w.pick(1, 2, 5, 16)})" for kind in ("xor", "up", "down")]
    forms += [f"T.warp_reduce_{kind}({value.text})" for kind in ("sum", "max", "min")]
    forms += [f"T.shfl_sync({value.text}, {w.index(scope, 32)})"]
    w.emit(f"{name} = {w.pick(*forms)}")
    return scope.plus(values=[Value(name, value.dtype, 32 * STORED)])


def _exchange(w, scope):
    """Each thread writes its own row of a buffer that all then read."""
    shape = (w.threads, w.pick(1, 2, 3))
    box = w.allocate(shape, space="shared") if w.chance(0.7) else w.tensor("G", shape, "int32")
    row = w.pick("tx", f"{w.threads - 1} - tx", f"(tx + 5) % {w.threads}")
    w.emit(*(f"{box.at([row, n])} = {w.stored(scope, box.dtype, 1)}" for n in range(shape[1])), "T.sync_threads()")
    return w.let(scope.plus(box))


def _vector(w, scope):
    """Each thread fills its own run of a shared tile, as a hand-written copy does."""
    width, e = w.pick(2, 4, 8, 3), w.name("e")
    columns = w.pick(*(n for n in (width, 2 * width, 16, 32) if w.threads * width % n == 0))
    tile = w.allocate((w.threads * width // columns, columns), space="shared")
    flat = w.pick(f"(tx * {width} + {e})", f"({e} * {w.threads} + tx)")
    with w.nested(f"for {e} in {w.pick('T.vectorized', 'T.serial')}({width})"):
        value = w.stored(scope.plus(**{e: width, flat: w.threads * width}), tile.dtype, 1)
        w.emit(f"{tile.at([f'{flat} // {columns}', f'{flat} % {columns}'])} = {value}")
    w.emit("T.sync_threads()")
    return scope.plus(tile)


def _vote(w, scope):
    forms = ["T.syncthreads_count({})", "T.syncthreads_or({})"]
    forms += [] if w.threads % 32 else ["T.popcount(T.ballot_sync({}))", "T.any_sync({})", "T.all_sync({})"]
    name = w.name("x")
    w.emit(f'{name} = T.cast({w.pick(*forms).format(w.condition(scope))}, "int32")')
    return scope.plus(values=[Value(name, "int32", w.threads)])


def _atomic(w, scope):
    total = w.tensor("A", (w.pick(1, 7, 40),), w.pick("int32", "float32"), "total")
    target = total.at([w.index(scope, total.shape[0], checked=True)])
    with w.nested(f"if {w.condition(scope)}"):
        w.emit(f"T.atomic_{w.pick('add', 'max', 'min')}({target}, {w.stored(scope, total.dtype, 1)})")
    return scope
