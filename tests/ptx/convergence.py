"""Finds where a warp that a branch has split need not be whole again.

The machine reunites threads as early as it can. A GPU may leave them apart up to the branch's post-dominator, and an
aligned instruction that both parts reach before then runs once for each.
"""

import networkx as nx

from tests.ptx.isa.table import Jump

_END = -1


def _is_aligned(opcode):
    name, *modifiers = opcode.split(".")
    return "aligned" in modifiers or (name == "bar" and "warp" not in modifiers)


class Convergence:
    """Nobody waits for threads that `exit` or `trap`, so it is enough that the ways which do neither must meet."""

    def __init__(self, code):
        self._code, self._flow, self._found = code, nx.DiGraph(), {}
        for position, instruction in enumerate(code):
            opcode, action = instruction.statement.opcode, instruction.action
            is_jump = isinstance(action, Jump)
            ends = not is_jump and opcode in ("exit", "ret", "ret.uni", "trap")
            targets = [target.position for target in action.targets] if is_jump else [_END] * ends
            if instruction.guard or not targets:
                targets.append(position + 1)
            self._flow.add_edges_from((position, target) for target in targets)
        early = [(at, _END) for at, each in enumerate(code[:-1]) if each.statement.opcode in ("exit", "trap")]
        flows = [self._flow, nx.restricted_view(self._flow, [], early)] if early else [self._flow]
        self._post_dominators = [nx.immediate_dominators(nx.reverse_view(flow), _END) for flow in flows]

    def reached_apart(self, branch):
        """The first aligned statement that two ways from the branch lead to before they must meet, or None."""
        if branch not in self._found:
            shared = set.intersection(*(self._shared(branch, each.get(branch, _END)) for each in self._post_dominators))
            statements = (self._code[position].statement for position in sorted(shared))
            self._found[branch] = next((s for s in statements if _is_aligned(s.opcode)), None)
        return self._found[branch]

    def _shared(self, branch, meeting):
        before = nx.restricted_view(self._flow, [meeting], [])
        seen, shared = set(), set()
        for way in set(self._flow[branch]) - {meeting}:
            reached = {way, *nx.descendants(before, way)} - {_END}
            shared |= seen & reached
            seen |= reached
        return shared
