"""Writes a line of `T.print`. Triton's own print has no mask or format, so on NVIDIA's GPUs PTX calls `vprintf`."""

from __future__ import annotations

from tl2triton.backends.emit import tensor as tn
from tl2triton.backends.emit.builder import Builder
from tl2triton.ir.dtypes import INT32
from tl2triton.ir.printing import Line

_IN_FIRST_THREAD = (
    ".reg .b32 thread;",
    ".reg .pred first;",
    "mov.u32 thread, %tid.x;",
    "setp.eq.u32 first, thread, 0;",
)


def assembly(line: Line, guard: str | None = None) -> tuple[str, ...]:
    """`$1` and on are the values, as 64 bits each. It prints where the predicate `guard` holds, or else in thread 0."""
    text, count = f"{line.message}\n\0".encode(), len(line.values)
    return (
        "{",
        ".extern .func (.param .b32 printed) vprintf(.param .b64 format, .param .b64 fields);",
        f".global .align 1 .b8 line[{len(text)}] = {{{', '.join(map(str, text))}}};",
        f".local .align 8 .b8 words[{8 * count}];",
        ".reg .b64 place; .param .b64 at_line; .param .b64 at_words; .param .b32 outcome;",
        *(() if guard else _IN_FIRST_THREAD),
        f"@!{guard or 'first'} bra skipped;",
        *(f"st.local.b64 [words+{8 * n}], ${n + 1};" for n in range(count)),
        "cvta.global.u64 place, line; st.param.b64 [at_line], place;",
        "cvta.local.u64 place, words; st.param.b64 [at_words], place;",
        "call (outcome), vprintf, (at_line, at_words);",
        "skipped: }",
    )


def print_tiles(builder: Builder, line: Line) -> None:
    """A line for each element that is running, in row-major order."""
    fields = [tn.typed(builder.evaluate(value)) for value in line.values]
    masks = builder.running(tn.axes_of(*fields))
    axes = tn.axes_of(*fields, *masks)
    turn = tn.typed(tn.constant(0, INT32))
    for axis in axes:
        turn = tn.infix("-", tn.infix("*", turn, tn.constant(axis.size, INT32)), tn.indices(axis))
    turn = tn.where(masks + tn.padding_masks(axes), turn, tn.constant(int(INT32.lowest), INT32))
    label = line.label.encode("unicode_escape").decode().replace("%", "%%")
    ptx = " ".join(assembly(line)) if builder.context.facts.target.backend == "cuda" else ""
    values = [tn.aligned(field, axes) for field in fields]
    builder.perform("print", line.message, label, line.has_value, ptx, turn.value, tuple(values))
