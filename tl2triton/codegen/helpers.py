"""Triton functions that generated kernels call. A module gets a copy of each one that it uses."""

# mypy: disable-error-code="no-untyped-def, annotation-unchecked"

import triton
import triton.language as tl


@triton.jit
def floordiv(a, b):
    """Division that rounds down. Triton's `//` truncates, except on constants; this is right for both."""
    quotient = a // b
    rest = a - quotient * b
    return tl.where((rest != 0) & ((rest < 0) != (b < 0)), quotient - 1, quotient)


@triton.jit
def floormod(a, b):
    """The remainder that has the sign of `b`."""
    rest = a % b
    return tl.where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest)


@triton.jit
def ceildiv(a, b):
    """Division that rounds up, whatever the signs."""
    quotient = a // b
    rest = a - quotient * b
    return tl.where((rest != 0) & ((rest < 0) == (b < 0)), quotient + 1, quotient)


@triton.jit
def count_bits(x):
    """How many bits are set, by sums of ever wider fields. The libdevice of Triton 3.6 cannot count on AMD."""
    width: tl.constexpr = x.dtype.primitive_bitwidth
    ones: tl.constexpr = (1 << width) // 255
    x = x.to(tl.uint64 if width == 64 else tl.uint32)
    x -= (x >> 1) & (0x55 * ones)
    x = (x & (0x33 * ones)) + ((x >> 2) & (0x33 * ones))
    return ((((x + (x >> 4)) & (0x0F * ones)) * ones) >> (width - 8)).to(tl.int32)


@triton.jit
def combine_mul(a, b):
    return a * b


@triton.jit
def combine_or(a, b):
    return a | b


@triton.jit
def combine_and(a, b):
    return a & b


@triton.jit
def combine_xor(a, b):
    return a ^ b


@triton.jit
def combine_max(a, b):
    return tl.where((a > b) | (b != b), a, b)


@triton.jit
def combine_min(a, b):
    return tl.where((a < b) | (b != b), a, b)


@triton.jit
def combine_max_nan(a, b):
    return tl.where((a > b) | (a != a), a, b)


@triton.jit
def combine_min_nan(a, b):
    return tl.where((a < b) | (a != a), a, b)


@triton.jit
def atomic_extreme(ptr, value, mask, is_max: tl.constexpr, sem: tl.constexpr):
    """Atomic max or min of floats that skips NaN, which Triton's own do not. Returns the old values."""
    word: tl.constexpr = tl.int64 if value.dtype == tl.float64 else tl.int32
    ptr = ptr.to(tl.pointer_type(word))
    # A NaN of the right sign loses to everything.
    losing: tl.constexpr = -1 if is_max else (1 << word.primitive_bitwidth - 1) - 1
    bits = tl.where(value == value, value.to(word, bitcast=True), losing)
    old_bits = _atomic_extreme_of_bits(ptr, bits, mask, is_max, sem)
    old = old_bits.to(value.dtype, bitcast=True)
    # One of the other sign in memory wins, so it is swapped out. If another thread did so first, its number goes back.
    mask = mask & (old != old) & ((old_bits >= 0) == is_max) & (value == value)
    other_bits = tl.atomic_xchg(ptr, bits, mask=mask, sem=sem)
    other = other_bits.to(value.dtype, bitcast=True)
    mask = mask & (other == other)
    _atomic_extreme_of_bits(ptr, other_bits, mask, is_max, sem)
    return tl.where(mask, other, old)


@triton.jit
def _atomic_extreme_of_bits(ptr, bits, mask, is_max: tl.constexpr, sem: tl.constexpr):
    """Positive floats are in the order of their bits as signed integers; negative ones in reverse, as unsigned."""
    unsigned: tl.constexpr = tl.uint64 if bits.dtype == tl.int64 else tl.uint32
    unsigned_ptr, unsigned_bits = ptr.to(tl.pointer_type(unsigned)), bits.to(unsigned, bitcast=True)
    if is_max:
        positive = tl.atomic_max(ptr, bits, mask=mask & (bits >= 0), sem=sem)
        negative = tl.atomic_min(unsigned_ptr, unsigned_bits, mask=mask & (bits < 0), sem=sem)
    else:
        positive = tl.atomic_min(ptr, bits, mask=mask & (bits >= 0), sem=sem)
        negative = tl.atomic_max(unsigned_ptr, unsigned_bits, mask=mask & (bits < 0), sem=sem)
    return tl.where(bits >= 0, positive, negative.to(bits.dtype, bitcast=True))


@triton.jit
def atomic_extreme_16(ptr, value, mask, is_max: tl.constexpr):
    """Atomic max or min of 16-bit floats, by compare-and-swap on the words that hold them. Returns the old values."""
    ptr, mask = tl.broadcast(ptr, tl.cast(mask, tl.int1))
    address = ptr.to(tl.int64, bitcast=True)
    # A swap takes no mask, so idle elements aim at an active one's word, and offer it only its own value.
    spare = _largest(tl.where(mask, address, 0))
    address = tl.where(mask, address, spare)
    word_ptr = (address & -4).to(tl.pointer_type(tl.int32), bitcast=True)
    shift = ((address & 2) * 8).to(tl.int32)
    wanted = tl.cast(value, tl.float32)
    bits = tl.cast(value, ptr.dtype.element_ty).to(tl.uint16, bitcast=True).to(tl.int32)
    word = tl.where(mask, tl.atomic_or(word_ptr, 0, mask=mask, sem="relaxed"), 0)
    previous = (word >> shift).to(tl.uint16)
    pending = mask
    while _largest(pending.to(tl.int32)) != 0:
        previous = tl.where(pending, (word >> shift).to(tl.uint16), previous)
        old = previous.to(ptr.dtype.element_ty, bitcast=True).to(tl.float32)
        pending = pending & (((wanted > old) if is_max else (wanted < old)) | ((old != old) & (wanted == wanted)))
        updated = tl.where(pending, word ^ ((previous.to(tl.int32) ^ bits) << shift), word)
        seen = tl.atomic_cas(word_ptr, word, updated, sem="relaxed")
        pending = pending & (seen != word)
        word = seen
    return previous.to(ptr.dtype.element_ty, bitcast=True)


@triton.jit
def _largest(x):
    return x if len(x.shape) == 0 else tl.max(x)


@triton.jit
def print_lines(line: tl.constexpr, label: tl.constexpr, has_value: tl.constexpr, ptx: tl.constexpr, turn, fields):
    """Formats `line` with the fields of each element, highest `turn` first; the lowest int32 is no turn.

    `ptx` does that on NVIDIA's GPUs. Without it, Triton prints the last field's whole tile, with 0 for no turn.
    """
    never: tl.constexpr = -(2**31)
    now = _largest(turn)
    if ptx != "":
        while now != never:
            words = [_as_word(field, turn == now) for field in fields]
            tl.inline_asm_elementwise(ptx, "=r" + ",l" * len(fields), words, tl.int32, is_pure=False, pack=1)
            now = _largest(tl.where(turn < now, turn, never))
    elif now != never:
        if has_value:
            tl.device_print(label, tl.where(turn != never, fields[len(fields) - 1], 0))
        else:
            tl.device_print(label)


@triton.jit
def _as_word(x, chosen):
    """The chosen element in 64 bits, as `printf` takes it."""
    if len(x.shape) > 0:
        bits = x.to(tl.int64 if x.dtype.primitive_bitwidth == 64 else tl.int32, bitcast=True)
        x = tl.sum(tl.where(chosen, bits, 0)).to(x.dtype, bitcast=True)
    return x.to(tl.float64).to(tl.int64, bitcast=True) if x.dtype.is_floating() else x.to(tl.int64)


@triton.jit
def grid_sync(counter):
    """Waits for every program of a cooperative launch. `counter` starts at zero and counts arrivals."""
    programs = tl.num_programs(0) * tl.num_programs(1) * tl.num_programs(2)
    tl.debug_barrier()
    arrived = tl.atomic_add(counter, 1, sem="acq_rel") + 1
    goal = (arrived + programs - 1) // programs * programs
    while arrived < goal:
        arrived = tl.atomic_add(counter, 0, sem="acquire")
    tl.debug_barrier()


@triton.jit
def afresh(x):
    """`x`, made anew in each iteration of a loop, so that ptxas keeps its registers."""
    unknown = tl.inline_asm_elementwise("mov.u32 $0, %smid;", "=r", [], tl.int32, is_pure=False, pack=1)
    return tl.where(unknown >= 0, x, tl.zeros_like(x))


@triton.jit
def launched():
    """True, but Triton cannot tell. A product just before a pipelined loop would keep its operand's shared memory
    for the whole loop; in a branch, it gives it back."""
    return tl.num_programs(0) > 0


@triton.jit
def pick(x, chosen, axis: tl.constexpr):
    """The one slice of `x` along `axis` that `chosen` marks. Summing bits, not values, keeps it exact."""
    width: tl.constexpr = x.dtype.primitive_bitwidth
    word: tl.constexpr = tl.int64 if width == 64 else tl.int32 if width == 32 else tl.int16 if width == 16 else tl.int8
    return tl.sum(tl.where(chosen, x.to(word, bitcast=True), 0), axis).to(word).to(x.dtype, bitcast=True)


@triton.jit
def take(x, index: tl.constexpr):
    """`x[..., index]`, which Triton lacks: halves the last axis once for each bit of the index."""
    length: tl.constexpr = x.shape[-1]
    for bit in tl.static_range(20):
        if 2 << bit < length:
            x = tl.split(tl.reshape(x, x.shape[:-1] + (x.shape[-1] // 2, 2)))[(index >> bit) % 2]
    return tl.split(x)[index * 2 // length]


@triton.jit
def finished(product):
    """`product`, waited for. Otherwise ptxas may overwrite its left operand's registers while it still runs."""
    return tl.where(launched(), product, tl.zeros_like(product))


@triton.jit
def opaque(x):
    """`x`, hidden from a faulty rewrite of Triton's. LLVM, which runs later, removes the product."""
    return x * launched()


@triton.jit
def unaligned(x):
    """A vector of integers, of which Triton may take only the first of each run to be a multiple of anything."""
    return tl.where(launched(), x, tl.arange(0, x.shape[0]).to(x.dtype))


@triton.jit
def reduce_pairs(x, how: tl.constexpr, axis: tl.constexpr, count: tl.constexpr):
    """Reduces `count` axes of two elements. Along a longer one, Triton 3.6 and 3.7 may combine the wrong threads."""
    for _ in tl.static_range(count):
        x = tl.sum(x, axis) if how == "sum" else tl.max(x, axis) if how == "max" else tl.min(x, axis)
    return x


@triton.jit
def as_mask(condition):
    """A scalar condition in a form that Triton's interpreter, too, can spread over a tile."""
    return tl.where(condition, True, False)


@triton.jit
def to_e4m3(x):
    """Rounds to the nearest even. On sm_89 Triton first drops 13 bits, so the next one up records if any was set."""
    bits = x.to(tl.int32, bitcast=True)
    return ((bits | (bits & 8191) + 8191) & -8192).to(tl.float32, bitcast=True).to(tl.float8e4nv)


@triton.jit
def to_e5m2(x):
    """Rounds to the nearest even, and saturates. Before sm_90, Triton's own conversion does not."""
    size = tl.minimum(tl.abs(x), 57344.0)
    # The last place of this power of two is that of the result, so an addition does the rounding.
    power = (tl.maximum(size.to(tl.int32, bitcast=True) >> 23, 113) + 21 << 23).to(tl.float32, bitcast=True)
    bits = (size + power - power).to(tl.float16).to(tl.int16, bitcast=True) >> 8
    bits = tl.where(x == x, bits | x.to(tl.int32, bitcast=True) >> 24 & 128, 127)
    return bits.to(tl.uint8).to(tl.float8e5, bitcast=True)


@triton.jit
def power(x, y):
    """`x ** y` in float32, as precise as CUDA's `powf`. libdevice's loses bits to a large `y`."""
    x, y = tl.broadcast(tl.cast(x, tl.float32), tl.cast(y, tl.float32))
    size, times = tl.abs(x), tl.minimum(tl.maximum(y, -1e30), 1e30)
    high, low = _long_log2(size)
    half = tl.minimum(tl.maximum(tl.floor(times * high * 0.5 + 0.5), -100.0), 100.0)
    scale = (half.to(tl.int32) + 127 << 23).to(tl.float32, bitcast=True)
    result = tl.exp2(tl.fma(times, low, tl.fma(times, high, half * -2.0))) * scale * scale
    at_end = (size == 0) | (size == float("inf"))
    result = tl.where(at_end, tl.where((size > 1) == (y > 0), float("inf"), 0.0), result)
    whole = tl.floor(y) == y
    odd = whole & (tl.floor(y * 0.5) != y * 0.5)
    result = tl.where(odd & (x.to(tl.int32, bitcast=True) < 0), result * -1.0, result)
    result = tl.where((x != x) | (y != y) | ((x < 0) & ~(whole | at_end)), float("nan"), result)
    return tl.where((y == 0) | (x == 1), 1.0, result)


@triton.jit
def _long_log2(x):
    """The logarithm of a positive float32 as the sum of two, from the series of 2 atanh(u) = log(m)."""
    tiny = x < 1e-30
    bits = tl.where(tiny, x * 16777216.0, x).to(tl.int32, bitcast=True)
    exponent = bits - 0x3F3504F3 >> 23  # puts m within a factor of sqrt(2) of 1
    n = (bits - (exponent << 23)).to(tl.float32, bitcast=True) - 1.0
    whole = (exponent - tl.where(tiny, 24, 0)).to(tl.float32)
    inverse = 1.0 / (n + 2.0)
    u = n * inverse
    u_low = tl.fma(u, n * -1.0, tl.fma(u, -2.0, n)) * inverse
    square = u * u
    square_low = tl.fma(u * 2.0, u_low, tl.fma(u, u, square * -1.0))
    rest = (
        (((square * 0.22195308 + 0.26230818) * square + 0.3205989) * square + 0.41219857) * square + 0.57707804
    ) * square - 7.028462e-09
    series = tl.fma(square, 0.9617967, 2.88539)
    series_low = tl.fma(square, 0.9617967, 2.88539 - series) + (square * rest + square_low * 0.9617967 + 3.851926e-08)
    high = tl.fma(u, series, whole)
    return high, tl.fma(u, series, whole - high) + (u * series_low + u_low * series)
