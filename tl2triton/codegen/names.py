"""The allocator of every name in a generated module."""

from __future__ import annotations

import builtins
import keyword
import unicodedata

_MODULES = ("tl", "triton", "torch", "libdevice", "gl", "gluon")
_AMBIGUOUS = ("l", "I", "O")
# `site` and IPython add names to `builtins`; leaving those out keeps the output the same in every process.
_ADDED = ("copyright", "credits", "exit", "help", "license", "quit", "display", "get_ipython")
_BUILTINS = {name for name in dir(builtins) if not name.startswith("_")}.difference(_ADDED)
_RESERVED = frozenset((*_MODULES, *_AMBIGUOUS, *keyword.kwlist, *_BUILTINS))

_SHADOWABLE = frozenset(("bin", "compile", "filter", "format", "hash", "input", "pow", "round", "sum"))
"""Builtins that generated code never calls, so that an entry point may have their name."""

_TRITON_OWN = frozenset(
    (
        *("self", "grid", "warmup", "debug", "options", "params", "specialization", "specialize_impl", "backend"),
        *("num_warps", "num_stages", "num_ctas", "maxnreg", "enable_fp_fusion", "launch_cooperative_grid"),
        *("interpreter_semantic", "_semantic", "_generator"),
    )
)
"""Names that Triton's launcher and interpreter put beside a jit function's own."""

_MAX_LENGTH = 60


class Names:
    """Hands out distinct identifiers, each as near to the user's name as it can be."""

    def __init__(self, parent: Names | None = None) -> None:
        self._parent = parent
        self._taken: set[str] = set()
        self._next: dict[str, int] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._taken or (self._parent is not None and name in self._parent)

    def scope(self) -> Names:
        """An allocator for one function, which shadows none of the names given out so far."""
        return Names(self)

    def fresh(self, hint: str, *, jit: bool = False, public: bool = False) -> str:
        """A new name. `jit` is for Triton functions and their variables, `public` for a module's entry point."""
        stem = _identifier(hint, ascii_only=jit)
        if not public:
            stem = stem[:_MAX_LENGTH]
        reserved = stem in _RESERVED and not (public and stem in _SHADOWABLE)
        name = f"{stem}_" if reserved or (jit and stem in _TRITON_OWN) else stem
        while name in self:
            self._next[stem] = self._next.get(stem, 1) + 1
            name = f"{stem}_{self._next[stem]}"
        self._taken.add(name)
        return name


def _identifier(hint: str, ascii_only: bool) -> str:
    # Python compares identifiers in NFKC form, so two spellings of one name must not both be given out.
    text = unicodedata.normalize("NFKC", hint)
    if ascii_only and not text.isascii():
        text = "".join(map(_spelled, unicodedata.normalize("NFKD", text)))
    if not text.isidentifier():
        text = "".join(char if f"_{char}".isidentifier() else "_" for char in text).strip("_")
    if text.startswith("__"):
        text = text.strip("_")
    return text if text.isidentifier() else f"v{text}"


def _spelled(char: str) -> str:
    """A character in ASCII: accents go, Greek letters become their names, and the rest their code points."""
    if char.isascii():
        return char
    if unicodedata.combining(char):
        return ""
    words = unicodedata.name(char, "").split()
    if words[:1] == ["GREEK"]:
        return words[-1].capitalize() if char.isupper() else words[-1].lower()
    return f"u{ord(char):x}"
