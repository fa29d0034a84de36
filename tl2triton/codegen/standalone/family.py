"""One draft for all the configurations of a program, with the source's names for its numbers."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, reduce
from typing import Any

from tl2triton.codegen.standalone import conditions, numbers, trees
from tl2triton.codegen.standalone.branches import Fork
from tl2triton.codegen.standalone.conditions import Row
from tl2triton.codegen.standalone.draft import Draft, Forms, joined
from tl2triton.codegen.standalone.numbers import Probe
from tl2triton.errors import CompileError

_MOST_NAMES, _MOST_STATEMENTS, _MOST_GROUPS = 24, 3000, 4
"""Each name costs a lowering or two of all the statements, for each group of configurations. These bound that work."""

_Part = tuple[Draft, list[Row]]


@dataclass(eq=False)
class Configuration:
    """One build of a program."""

    values: Row
    """Its keywords, and the source's other numbers that have names."""
    lower: Callable[[], Forms]
    vary: Callable[[Row], Configuration | None] | None = None
    """The same with other values, in the tiles that are written. Gives itself if that is the same program."""
    is_coarsened: bool = False
    """Whether the planner took larger tiles than are written."""

    @cached_property
    def forms(self) -> Forms:
        return self.lower()


@dataclass(frozen=True, eq=False)
class Entry:
    """A program of the module, and so a launcher."""

    name: str
    configurations: Sequence[Configuration]
    """The first gives the defaults."""
    keywords: Sequence[str] = ()
    tuned: Sequence[str] = ()
    """The keywords that may be chosen for speed."""
    texts: Mapping[str, str] = field(default_factory=dict)
    """The source's expressions for names."""
    doc: str | None = None
    is_trusted: bool = False
    """Whether the source's own list says that those keywords leave its results alone."""


@dataclass(frozen=True, eq=False)
class Family:
    draft: Draft
    rows: Sequence[Row]
    written: Sequence[Mapping[str, Sequence[str]]]
    """That of each row's own draft."""
    names: Sequence[str]
    probes: Sequence[Probe]
    enlarged: Row
    """What the source has for the names of tiles that the planner made larger."""


def _usable(rows: Sequence[Row], entry: Entry) -> list[str]:
    """The launcher can work out a name only from the keywords that it is given."""
    chosen = [name for name in entry.keywords if name not in entry.tuned]
    count = len(conditions.projected(rows, chosen))
    everywhere = (name for name in rows[0] if all(name in row for row in rows))
    return [x for x in everywhere if x in entry.keywords or len(conditions.projected(rows, [*chosen, x])) == count]


def other_values(value: Any) -> list[Any]:
    """Likely to keep whole tiles whole: a tile shrinks, and a tensor grows."""
    if type(value) is float:
        return [value * 1.5] * bool(value)
    if type(value) is not int or value < 2:
        return []
    halves = [value // 2] * (value % 2 == 0 and value > 2)
    return [*halves, value * 2] if 32 <= value <= 256 else [value * 2, *halves]


class _Prober:
    def __init__(self, configuration: Configuration, names: Sequence[str], sketch: Callable[[Forms], Draft]) -> None:
        self._configuration, self._names, self._sketch = configuration, names, sketch

    def draft(self, changes: Row) -> tuple[Draft | None, Configuration | None]:
        assert self._configuration.vary
        other = self._configuration.vary(changes)
        try:
            return self._sketch(other.forms) if other else None, other
        except CompileError:
            return None, None

    def probes(self, base: Draft, values: Row, changes: Row) -> list[Probe]:
        found = []
        size = sum(1 for body in base.bodies.values() for _ in trees.statements(body))
        most = min(_MOST_NAMES, _MOST_STATEMENTS // max(size, 1))
        for name in [name for name in self._names if other_values(values.get(name))][:most]:
            partial = []
            for value in other_values(values[name]):
                draft, other = self.draft({**changes, name: value})
                if draft and other and other.values.get(name) == value:
                    partial.append(numbers.probed(base, draft, name, {**values, **other.values}))
                    if partial[-1].is_whole:
                        del partial[:-1]
                        break
            found += partial
        return found

    def enlargements(self, actual: Draft, keywords: Sequence[str]) -> dict[str, int]:
        """The values with which the source would have the tiles that the planner took."""
        written, values = self.draft({})[0], self._configuration.values
        if written is None:
            return {}
        became, sizes = numbers.probed(written, actual, "", values).seen, dict[str, set[Any]]()
        for node, name in numbers.followed(written, values, self.probes(written, values, {})).items():
            sizes.setdefault(name, set()).update([became[node]] if node in became else ())
        single = {name: min(found) for name, found in sizes.items() if len(found) == 1 and name not in keywords}
        return {name: size for name, size in single.items() if size != values[name]}


def family_of(entry: Entry, write: Callable[[Forms], Draft], sketch: Callable[[Forms], Draft]) -> Family:
    """`write` makes a draft for the module, and `sketch` one that is only looked at."""
    drafts = {configuration: write(configuration.forms) for configuration in entry.configurations}
    groups = conditions.grouped(drafts, lambda configuration: drafts[configuration].shape())
    rows = {configuration: configuration.values for configuration in drafts}
    names, probes, enlarged = _usable(list(rows.values()), entry), {}, dict[str, Any]()
    for first, *others in groups[:_MOST_GROUPS]:
        base = drafts[first]
        if first.vary and not base.has_gluon:
            prober = _Prober(first, names, sketch)
            changes = prober.enlargements(base, entry.keywords) if first.is_coarsened else {}
            enlarged |= {name: first.values[name] for name in changes}
            for configuration in (first, *others) if changes else ():
                varied = configuration.vary(changes) or configuration
                rows[configuration] = {**configuration.values, **varied.values}
            probes[first] = prober.probes(base, rows[first], changes)
    names = _usable(list(rows.values()), entry)
    # Conditions name a flag, or else what the caller sets, where that will do.
    keywords = sorted(entry.keywords, key=lambda x: (type(rows[groups[0][0]][x]) is not bool, x in entry.tuned))

    def named(group: Sequence[Configuration]) -> _Part:
        own, alike = [rows[member] for member in group], [drafts[member] for member in group]
        return numbers.name_numbers(alike, own, probes.get(group[0], ()), names, keywords), own

    def join(earlier: _Part, later: _Part) -> _Part:
        fork = Fork(conditions.separating(later[1], earlier[1], keywords), later[1], earlier[1])
        return joined(later[0], earlier[0], fork), earlier[1] + later[1]

    # Those that check and allocate alike are joined first, so that the launcher's branches name no tile.
    hosts = conditions.grouped(groups, lambda group: drafts[group[0]].host_shape())
    draft, _ = reduce(join, (reduce(join, map(named, alike)) for alike in hosts))
    for body in draft.bodies.values():
        conditions.shorten(body, list(rows.values()), keywords)
    written = [one.written for one in drafts.values()]
    return Family(draft, list(rows.values()), written, names, probes.get(groups[0][0], ()), enlarged)
