"""Turns the kernels of a PTX module into blocks that can stand inside another kernel."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

from tl2triton.cuda_c.wrappers import IN, OUT
from tl2triton.errors import UnsupportedError

_MARK = re.compile(rf"(?:mov\.b32 \S+, 0; )?// ({IN}|{OUT}) (\d+) (%\w+)")
_COMMENT = re.compile(r'("[^"\n]*")|//[^\n]*|/\*.*?\*/', re.DOTALL)
_FUNCTION = re.compile(r"(\.extern )?\.(?:func|entry) (?:\([^)]*\) ?)?(\w+) ?(\([^)]*\))?[^;{]*([;{])")
_VARIABLE = re.compile(r"(?<![\w.])(?:\.(\w+) )?(\.(?:global|const|shared) \.[^;=\[]* (\w+)(?:[\[ ][^;]*)?;)")
_CALL = re.compile(
    r"\{\s*((?:(?:\.reg|\.param|st\.param)(?:[^;{}]|\{[^;]*\})*;\s*)*)"
    r"call(?:\.uni)?\s*(?:\(\w+\),)?\s*([\w$]+)(?:,\s*\([^)]*\))?;((?:\s*ld\.param[^;]*;)*)\s*\}"
)
_REGISTER = re.compile(r"%(rd|rs|r|p|f|fd|rq)(?=\d+\b|<)")
"""The compiler of the kernel round it names its operands alike."""
_INSTRUCTION = re.compile(r"(?:^|[;{}]|\w:(?!:))\s*(?:@!?\S+\s+)?([a-z]\w*(?:\.[\w:]+)*)(?=[\s;])")
_INDEX = re.compile(r"%(n?tid|n?ctaid|n?clusterid|cluster_n?ctaid)\.[xyz]")
_BARRIER = re.compile(r"\bbar(?:rier)?(?:\.cta)?\.(?:(?:sync|arrive)\S* |red\S* [^,]*, ?)([^,; ]+)")
_OWN_REGISTERS = re.compile(r"%(laneid|warpid|lanemask|n?smid|clock|globaltimer)")

_ARITHMETIC = """
    abs add addc and bfe bfi bfind bmsk bra brev brx clz cnot copysign cos createpolicy cvt cvta div dp2a dp4a ex2 fma
    fns isspacep lg2 lop3 mad mad24 madc mapa max min mov mul mul24 neg not or popc prmt rcp rem rsqrt sad selp set setp
    shf shl shr sin slct sqrt sub subc szext tanh testp xor
"""
_EXCHANGES = ("activemask", "elect", "match", "mma", "movmatrix", "redux", "shfl", "vote")
_READS = ("ld", "ldu", "ldmatrix", "prefetch", "prefetchu", "nanosleep", "trap")
_MEETINGS = ("bar", "barrier", "ldmatrix", "stmatrix", "wmma", "wgmma", "setmaxnreg")
_SHARED_ALIGNMENT = 1024

Bounds = tuple[int, int]
_ANY = (-(1 << 31), 1 << 32)


@dataclass(frozen=True)
class Body:
    """The instructions of one call. `<IN n>` and `<OUT n>` stand for its words."""

    text: str
    kept: dict[int, int] = field(compare=False)
    """The words that it gives back as they came: for each, the number that it came by."""

    @cached_property
    def opcodes(self) -> set[str]:
        """Of all but arithmetic, and the thread's own memory."""
        found = (name.split(".") for name in _INSTRUCTION.findall(self.text))
        return {name for name, *parts in found if not {"local", "const"} & set(parts)}.difference(_ARITHMETIC.split())

    @property
    def indices(self) -> list[str]:
        """The special registers that tell a thread's or a block's place."""
        return list(dict.fromkeys(found[0] for found in _INDEX.finditer(self.text)))

    def barriers(self, given: Callable[[int], Bounds]) -> list[Bounds]:
        """The numbers of the named barriers that it may use. `given` has the bounds of each word that comes in."""

        def bounds(operand: str, depth: int = 0) -> Bounds:
            if found := re.fullmatch(r"(-?[1-9]\d*|0)U?|<IN (\d+)>", operand):
                return (int(found[1]), int(found[1])) if found[1] else given(int(found[2]))
            setters = re.findall(rf"(@\S+ )?(?<![\w.])(?!bar)([a-z]+)[.\w]* {re.escape(operand)}, ?([^;]*);", self.text)
            if len(setters) != 1 or setters[0][0] or depth > 8:
                return _ANY
            _, opcode, rest = setters[0]
            (a, b), *others = (bounds(x.strip(), depth + 1) for x in rest.split(",")[:2])
            c, d = others[0] if others else (a, b)
            if opcode in ("mov", "selp"):
                return min(a, c), max(b, d)
            if opcode == "shr" and a >= 0 and c >= 0:
                return a >> d, b >> c
            return (a + c, b + d) if opcode == "add" else (0, d) if opcode == "and" and c >= 0 else _ANY

        return [bounds(operand) for operand in _BARRIER.findall(self.text)]

    @property
    def is_collective(self) -> bool:
        return not self.opcodes.isdisjoint((*_EXCHANGES, *_MEETINGS))

    @property
    def writes(self) -> bool:
        return bool(self.opcodes.difference(_EXCHANGES, _READS))

    @property
    def varies(self) -> bool:
        """Whether two threads, or two calls, may get different results of the same operands and memory."""
        return self.is_collective or self.writes or bool(_OWN_REGISTERS.search(self.text))

    @property
    def is_harmless(self) -> bool:
        """Whether it ends, and does no harm, whatever its operands."""
        return not self.opcodes and not re.search(r"\bbr[ax]\b|\.local|\.const", self.text)


class Module:
    """`declarations` must stand once, at the top of the kernel that holds the bodies."""

    def __init__(self, ptx: str) -> None:
        text = _COMMENT.sub(lambda found: found[1] or " ", _MARK.sub(_marked, ptx))
        text = " ".join(_REGISTER.sub(r"%c_\1", text).replace("$", "_S").split())
        self._functions: dict[str, tuple[list[str], str]] = {}
        mentions = Counter(re.findall(r"\w+", text))
        used = (found for found in _VARIABLE.finditer(text) if mentions[found[3]] > 1)
        self.declarations = [_declaration(found[1], found[2]) for found in used]
        text = _VARIABLE.sub("", text)
        for head in _FUNCTION.finditer(text):
            if head[1]:
                self.declarations.append(head[0])
            elif head[4] == "{":
                params = re.findall(r"(\w+)\s*(?:\[\d*\])?\s*[,)]", (head[3] or "").replace("()", ""))
                self._functions[head[2]] = params, _block_at(text, head.end())

    def body(self, entry: str, origins: dict[int, int]) -> Body:
        text = self._inlined(entry, ())
        uses = Counter(re.findall(r"%\w+", text))
        inputs = {int(n): name for name, n in re.findall(r"mov\.b32 (%\w+), <IN (\d+)>;", text)}
        outputs = {int(n): name for n, name in re.findall(r"mov\.b32 <OUT (\d+)>, (%\w+);", text)}
        assigned = Counter(re.findall(r"%\w+", " ".join(re.findall(r"[a-z]\S* (\{[^}]*\}|%[^,;]*)", text))))
        kept = {n: old for n, old in origins.items() if outputs.get(n, "") == inputs.get(old)}
        kept = {n: old for n, old in kept.items() if assigned[outputs[n]] == 1}
        for number in kept:
            text = text.replace(f"mov.b32 <OUT {number}>, {outputs[number]};", "")
            uses[outputs[number]] -= 1
        for number, name in inputs.items():
            text = text.replace(f"mov.b32 {name}, <IN {number}>;", "") if uses[name] == 1 else text
        return Body(" ".join(text.split()), kept)

    def _inlined(self, name: str, callers: tuple[str, ...]) -> str:
        """A function's parameters become local memory, which the assembler takes back into registers."""
        if name in callers:
            raise UnsupportedError("a C function calls itself", hint="write the recursion as a loop")

        def replaced(call: re.Match[str]) -> str:
            before, callee, after = call.groups()
            if callee not in self._functions:
                return call[0]
            params, _ = self._functions[callee]
            names = {"retval0": "func_retval0", **{f"param{n}": param for n, param in enumerate(params)}}
            before, after = (re.sub(r"\w+", lambda x: names.get(x[0], x[0]), part) for part in (before, after))
            own = rf"\b(ld|st)\.param(?=[^;]*\[(?:{'|'.join(names.values())})\b)"
            inner = re.sub(own, r"\1.local", self._inlined(callee, (*callers, name)))
            return f"{{ {before.replace('.param', '.local')} {inner} {after.replace('.param', '.local')} }}"

        text = self._functions[name][1]
        if re.search(r"\.callprototype", text):
            raise UnsupportedError("a C function is called through a pointer", hint="make it a template's parameter")
        text, returns = re.subn(r"\bret(\.uni)?;", f"bra end_of_{name};", re.sub(r"(?<=[;:}]) ret;$", "", text))
        return f"{{ {_CALL.sub(replaced, text)} {f'end_of_{name}:' * bool(returns)} }}"


def _marked(mark: re.Match[str]) -> str:
    kind, number, register = mark.groups()
    return f"mov.b32 {register}, <IN {number}>;" if kind == IN else f"mov.b32 <OUT {number}>, {register};"


def _declaration(linkage: str, text: str) -> str:
    """Static shared memory comes before the kernel's own, whose swizzles need it to start at a whole period."""
    if not text.startswith(".shared"):
        return text
    found = re.fullmatch(r"\.shared (?:\.align \d+ )?\.[a-z]+(\d+) (\w+)(?:\[(\d+)\])?;", text)
    if linkage == "extern" or not found:
        raise UnsupportedError("C code has `extern __shared__` memory", hint="pass it the address of a T.alloc_shared")
    periods = -(-int(found[1]) // 8 * int(found[3] or 1) // _SHARED_ALIGNMENT)
    return f".shared .align {_SHARED_ALIGNMENT} .b8 {found[2]}[{periods * _SHARED_ALIGNMENT}];"


def _block_at(text: str, start: int) -> str:
    depth = 1
    for brace in re.compile(r"[{}]").finditer(text, start):
        if not (depth := depth + (1 if brace[0] == "{" else -1)):
            break
    return text[start : brace.start()].strip()
