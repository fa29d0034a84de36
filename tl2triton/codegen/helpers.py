"""Triton functions that generated kernels call. A module gets a copy of each one that it uses."""

# mypy: disable-error-code="no-untyped-def"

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
