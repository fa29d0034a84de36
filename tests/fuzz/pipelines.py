"""Random programs around pipelined loops of sm_90-sized products: what TMA, wgmma and producer warps are for."""

from tests.fuzz import rings
from tests.fuzz.tiles import MOST_TRIPS, TileWriter, turned


def program(random):
    w = TileWriter(random)
    forms = [_matmul] * 7 + [_sparse] * 2 + [rings.by_hand] * 3 + [_forward] * 4 + [_backward] * 3 + [_recurrence]
    (_matmul if w.is_wide else w.pick(*forms))(w)
    return w.source({"target": "sm_90"})


def _along(w, size):
    """Where step k's tile starts on the axis that the loop walks, and that axis's extent."""
    others = (f"({w.trips - 1} - k) * {size}", f"Table[block + k] % {w.trips} * {size}", f"k * {size // 2}")
    return w.pick(*others) if w.rarely(0.2) else f"k * {size}", w.pick(*[w.span(size, w.trips)] * 12, "n", "n", "m")


def _small(value):
    return f'T.cast({value}, "int32") % 5 - 2'


def _matmul(w):
    shape, flips = (w.rows, w.columns), (w.chance(0.25), w.chance(0.5))
    if w.rarely(0.15):
        w.depth = w.columns = w.pick(32, 64)
        shape = w.rows, w.columns
    a = w.tile(turned((w.rows, w.depth), flips[0]), space="fragment" if w.rarely(0.15) else "shared")
    b = w.tile(turned((w.depth, w.columns), flips[1]))
    held = w.tile(a.shape, space="fragment") if a.name.startswith("s") and w.chance(0.15) else a
    results = [w.sums(shape) for _ in range(2 if w.rows * w.columns <= 8192 and w.rarely(0.2) else 1)]
    looks_back = w.rarely(0.15)
    if looks_back:
        w.declare(f"T.fill({b}, 1)")
    with w.jobs() as (job, count):
        across = 2 if count % 2 == 0 and w.chance(0.5) else 1
        origin = f"{job} // {across} * {w.rows}", f"{job} % {across} * {w.columns}"
        extents = w.span(w.rows, count // across), w.span(w.columns, across)
        both = w.window(shape, origin, extents, w.total, "SmallOut") if w.rarely(0.12) else None
        for result in results:
            w.emit(f"T.copy({both}, {result})" if both else w.pick(*[f"T.clear({result})"] * 4, f"T.fill({result}, 3)"))

        def product(result, fetches=(0, 1)):
            along, inner = _along(w, w.depth)
            if 0 in fetches:
                w.fetch(a, (origin[0], along), (extents[0], inner), flips[0])
            if 1 in fetches:
                w.fetch(b, (along, origin[1]), (inner, extents[1]), flips[1])
            if held is not a:
                w.emit(f"T.copy({a}, {held})")
            with w.sometimes(0.06):
                w.multiply(held, b, result, flips, w.pick("k == 0", "k == 1", True) if w.rarely(0.12) else False)

        for _ in range(2 if w.rarely(0.15) else 1):
            with w.steps(), w.sometimes(0.1):
                if w.rarely(0.08):
                    with w.nested(f"for part in {w.pick('T.serial(2)', 'T.Pipelined(2, num_stages=2)')}"):
                        w.fetch(a, (origin[0], f"(k * 2 + part) * {w.depth}"), (extents[0], 6 * w.depth), flips[0])
                        product(results[0], (1,))
                else:
                    product(results[0])
                if len(results) > 1 or w.rarely(0.1):
                    product(results[-1], w.pick((0,), (1,), (0, 1)))
                _touch(w, results[0], origin, extents)
        if looks_back:
            w.each(shape, f"{results[0]}[i, j] += {w.number(f'{b}[i % 16, j % 16]')}")
        if both:
            w.emit(f"T.copy({results[0]}, {both})")
        for result in results:
            w.put(result, origin, extents, spare=a if a.name.startswith("s") else None)


def _touch(w, result, origin, extents):
    """Perhaps uses a sum between two of its products."""
    if w.rarely(0.12):
        bias = w.vector(w.columns, f"k * {w.columns}", w.columns * w.trips)
        w.each(result.shape, f"{result}[i, j] = {w.pick('', '-')}{result}[i, j] + {bias}[j]")
    if w.rarely(0.12):
        with w.sometimes(0.3):
            w.put(result, origin, extents, in_loop=True)


def _sparse(w):
    """Four bits of a word give the places of two values among four, or of one 32-bit value among two."""
    is_narrow, is_wide = "8" in w.dtype, w.dtype == "float32"
    depth, bits = w.pick(64, 128) if is_narrow else w.pick(32, 64, 64 if is_wide else 128), 32 if is_narrow else 16
    flips, words = (w.rarely(0.15), w.chance(0.5)), depth * (2 if is_wide else 1) // bits
    a, places = w.tile(turned((w.rows, depth // 2), flips[0])), w.tile((w.rows, words), f"int{bits}")
    b, result = w.tile(turned((depth, w.columns), flips[1])), w.sums((w.rows, w.columns))
    with w.jobs() as (job, count):
        origin, extents = (f"{job} * {w.rows}", "0"), (w.span(w.rows, count), w.span(w.columns, 1))
        w.emit(f"T.clear({result})")
        with w.steps(), w.sometimes(0.1):
            kept = (
                turned((origin[0], f"k * {depth // 2}"), flips[0]),
                turned((extents[0], w.trips * depth // 2), flips[0]),
            )
            w.emit(f"T.copy({w.window(a.shape, *kept, w.dtype)}, {a})")
            where = (origin[0], f"k * {words}"), (extents[0], w.trips * words)
            source = w.window(places.shape, *where, places.dtype, "OneOfTwo" if is_wide else "TwoOfFour")
            w.emit(f"T.copy({source}, {places})")
            w.fetch(b, (f"k * {depth}", "0"), (w.span(depth, w.trips), extents[1]), flips[1])
            w.emit(f"T.gemm_sp({a}, {places}, {b}, {result}, transpose_A={flips[0]}, transpose_B={flips[1]}{w.policy})")
            _touch(w, result, origin, extents)
        w.put(result, origin, extents)


def _scores(w, left, right, scores, row, column):
    """A product that is masked before, after or never."""
    kept = w.pick(f"{row} + i >= {column} + j", f"{column} + j < 40 * step", f"{row} + i - {column} - j < 40")
    mask = w.pick("before", "before", "after", "last", "none")
    if mask == "before":
        w.each(scores.shape, f"{scores}[i, j] = T.if_then_else({kept}, 0, -999)")
    w.multiply(left, right, scores, (False, True), mask != "before")
    masking = f"{scores}[i, j] = T.if_then_else({kept}, {scores}[i, j], -999)"
    if mask == "after":
        w.each(scores.shape, masking)
    elif mask == "last":
        with w.nested(f"if k >= {w.trips - 1}"):
            w.each(scores.shape, masking)


def _resident(w, shape, origin, extents):
    """An operand that is loaded once, before the loop."""
    tile = w.tile(shape, space=w.pick("shared", "shared", "shared", "fragment"))
    w.fetch(tile, origin, extents, in_loop=False)
    return tile


def _forward(w):
    """Attention, with a sign in place of the factor that rescales the sum."""
    width, flipped = w.pick(32, 64, 64, 96, 128) if w.rows < 192 else 32, w.chance(0.2)
    square, shape = (w.rows, width), (w.rows, w.columns)
    is_latent = w.chance(0.15)
    if is_latent:
        shape, flipped = (w.rows, w.depth), False
    keys = w.tile((width, w.depth))
    values = keys if is_latent else w.tile(turned((width, shape[1]), flipped))
    scores, result = w.sums(square), w.sums(shape)
    weights = w.tile(square, space=w.pick("fragment", "fragment", "shared"))
    top, old, sign, part, total = (w.sums((w.rows,)) for _ in range(5))
    with w.jobs() as (job, count):
        row, height = f"{job} * {w.rows}", w.span(w.rows, count)
        query = _resident(w, (w.rows, w.depth), (row, "0"), (height, w.depth))
        extra = _resident(w, (w.rows, 32), (row, "0"), (height, 32)) if w.chance(0.2) else None
        w.emit(f"T.clear({result})", f"T.fill({top}, -1500)", f"T.clear({total})")
        with w.steps(), w.sometimes(0.15):
            column, length = _along(w, width)
            w.fetch(keys, (column, "0"), (length, w.depth))
            when = "never" if is_latent else w.pick("early", "late", "late")
            if when == "early":
                w.fetch(values, (column, "0"), (length, shape[1]), flipped)
            _scores(w, query, keys, scores, row, column)
            if extra:
                w.fetch(more := w.tile((width, 32)), (column, "0"), (length, 32))
                w.multiply(extra, more, scores, (False, True))
            w.emit(f"T.copy({top}, {old})", f"T.reduce_max({scores}, {top}, dim=1, clear=False)")
            w.each((w.rows,), f"{sign}[i] = T.if_then_else({top}[i] > {old}[i], -1, 1)")
            w.each(square, f"{scores}[i, j] = {_small(f'{scores}[i, j] - {top}[i]')}")
            w.emit(f"T.reduce_sum({scores}, {part}, dim=1)", f"T.copy({scores}, {weights})")
            w.each((w.rows,), f"{total}[i] = {total}[i] * {sign}[i] + {part}[i]")
            rescale = w.pick("before", "before", "before", "after", "never")
            if rescale == "before":
                w.each(shape, f"{result}[i, j] *= {sign}[i]")
            if when == "late":
                w.fetch(values, (column, "0"), (length, shape[1]), flipped)
            w.multiply(weights, values, result, (False, flipped))
            if rescale == "after":
                w.each(shape, f"{result}[i, j] *= {sign}[i]")
            if w.rarely(0.1):
                w.put(w.pick(scores, result), (row, "0"), (height, width), in_loop=True)
        w.each(shape, f"{result}[i, j] += {total}[i]")
        w.emit(f"T.copy({top}, {w.parameter('SmallOut', (height,), w.total)}[{row} : {row} + {w.rows}])")
        w.put(result, (row, "0"), (height, shape[1]), spare=query if query.name.startswith("s") else None)


def _backward(w):
    """Attention's gradients: a block keeps two sums, and adds a third in each step to a tensor that all share."""
    w.rows, depth, width = min(w.rows, 128), min(w.depth, 64), w.pick(32, 64, 64)
    square, shape = (w.rows, width), (w.rows, depth)
    queries, slopes, keys = w.tile((width, depth)), w.tile((width, depth)), w.tile(shape)
    scores, changes, first, second = w.sums(square), w.sums(square), w.sums(shape), w.sums(shape)
    weights, deltas = (w.tile(square, space=w.pick("fragment", "fragment", "shared")) for _ in range(2))
    with w.jobs() as (job, count):
        origin, extents = (f"{job} * {w.rows}", "0"), (w.span(w.rows, count), depth)
        w.fetch(keys, origin, extents, in_loop=False)
        values = _resident(w, shape, origin, extents) if w.chance(0.6) else None
        w.emit(f"T.clear({first})", f"T.clear({second})")
        with w.steps(), w.sometimes(0.1):
            column, length = _along(w, width)
            w.fetch(queries, (column, "0"), (length, depth))
            _scores(w, keys, queries, scores, origin[0], column)
            w.each(square, f"{scores}[i, j] = {_small(f'{scores}[i, j] - {w.vector(width, column, length)}[j]')}")
            w.fetch(slopes, (column, "0"), (length, depth))
            if values:
                w.multiply(values, slopes, changes, (False, True), True)
            w.emit(f"T.copy({scores}, {weights})")
            w.multiply(weights, slopes, first)
            w.each(square, f"{deltas}[i, j] = {_small(f'{scores}[i, j] * {changes if values else scores}[i, j]')}")
            w.multiply(deltas, queries, second)
            if w.chance(0.6):
                staged, third = deltas if deltas.name.startswith("s") else w.tile(square), w.sums((width, depth))
                if staged is not deltas:
                    w.emit(f"T.copy({deltas}, {staged})")
                w.multiply(staged, keys, third, (True, False), True)
                w.put(third, (column, "0"), (length, depth), in_loop=True, is_common=True)
        w.put(first, origin, extents, spare=keys)
        w.put(second, origin, extents)


def _recurrence(w):
    """Each step's right operand is made from the sum so far: on the chip, or through a tensor."""
    shape = 64, w.columns
    a, state, result = w.tile((64, 64)), w.tile(shape), w.sums(shape)
    with w.jobs() as (job, count):
        origin, extents = (f"{job} * 64", "0"), (64 * count, w.columns)
        name = w.chance(0.6) and w.parameter("SmallOut", (MOST_TRIPS + 1, *extents), w.dtype)
        w.emit(f"T.fill({result}, 1)", f"T.fill({state}, 1)")
        with w.steps():
            w.fetch(a, (origin[0], "k * 64"), (extents[0], w.span(64, w.trips)))
            if name:
                w.emit(f"T.copy({name}[k, {origin[0]}, 0], {state})")
            w.multiply(a, state, result)
            w.each(shape, f"{state}[i, j] = {_small(f'{result}[i, j]')}")
            if name:
                w.emit(f"T.copy({state}, {name}[k + 1, {origin[0]}, 0])", "T.sync_threads()")
        w.put(result, origin, extents, spare=state)
