"""Random programs whose warps take roles, and hand rows over through a ring and its barriers.

How many rows a block hands over, and whether it does at all, is loaded or follows from its index in a large grid.
All roles agree on both, so each program is free of races and of deadlock.
"""

from contextlib import contextmanager, nullcontext

from tests.fuzz.writer import Writer

MOST = 12
"""Rows that a block hands over."""


def program(random):
    w = RoleWriter(random)
    roles = [w.produce, *(lambda n=n: w.consume(n) for n in range(w.consumers))]
    order = w.random.sample(range(len(roles)), len(roles))
    is_outside, chained = w.chance(0.5), w.chance(0.6)
    with w.only_if(is_outside and w.condition_of_block):
        for place, role in enumerate(order):
            low, high = place * w.group, (place + 1) * w.group
            head = f"if tx >= {low} and tx < {high}"
            if chained:
                head = "else" if place == len(order) - 1 else f"{'elif' if place else 'if'} tx < {high}"
            with w.nested(head):
                w.emit(f"t = tx - {low}")
                with w.only_if(not is_outside and w.condition_of_block):
                    roles[role]()
    return w.source(w.pick({}, {}, {"target": "sm_80"}))


class RoleWriter(Writer):
    def __init__(self, random):
        super().__init__(random)
        self.grid = self.pick((1, 1), (3, 1), (24, 1), (9, 5), (132, 1), (2, 40))
        self.blocks = self.grid[0] * self.grid[1]
        self.group, self.slots = self.pick(32, 32, 64, 128), self.pick(1, 2, 2, 3, 4)
        self.consumers = self.pick(1, 1, 1, 2)
        self.threads = self.group * (1 + self.consumers)
        self.alternate = self.consumers == 2 and self.slots % 2 == 0 and self.chance(0.6)
        """Whether each consumer takes every other row, rather than all."""
        self.replies = self.consumers == 1 and self.chance(0.2)
        """Whether the consumer leaves an answer in the slot, which the producer reads before it fills it again."""
        self.params.append(f'Table: T.Tensor(({self.blocks + MOST},), "int32")')
        self.params.append(f'Rows: T.Tensor(({MOST + 2}, {self.group}), "float32")')
        self.condition_of_block = self._condition_of_block()
        self.jobs = self.pick("1", "1", "2", "Table[block + 1] % 3")
        counts = ["Table[block] % 7", "Table[0] % 7", "Table[block + job] % 4", "block % 7", "step * 3", "5"]
        self.rows = self.pick(*counts, f"T.min(block // {max(self.blocks // 5, 1)}, 6)", "T.max(Table[block] - 94, 0)")
        self.skips = self.pick(None, None, None, "Table[r] % 3 != 0", "Table[block + r] > 80", "(block + r) % 4 != 3")
        self.is_flat = self.jobs == "1" and not self.skips and self.chance(0.7)
        """Whether the number of a row is that of its step, rather than a count in a variable."""
        self.emit(f'ring = T.alloc_shared(({self.slots}, {self.group}), "float32")')
        self.emit(f"filled = T.alloc_barrier([{self.group}] * {self.slots})")
        takers = self.group * (1 if self.alternate else self.consumers)
        self.emit(f"drained = T.alloc_barrier([{takers}] * {self.slots})")
        if self.replies:
            self.emit("T.fill(ring, 1)", "T.sync_threads()")

    def _condition_of_block(self):
        rare = [f"block == {self.blocks - 1}", f"block == {self.random.randrange(self.blocks)}", "Table[block] > 80"]
        rare += [f"Table[block] % 10 == {self.random.randrange(10)}", f"block % 23 == {self.pick(0, 22, 11)}"]
        common = ["Table[block] > 0", "step * 40 > 64", f"bx >= {self.grid[0] // 2}", None, None]
        return self.pick(*rare, *common * (0 if self.blocks > 30 else 1 if self.blocks > 3 else 3))

    def only_if(self, condition):
        return self.nested(f"if {condition}") if condition else nullcontext()

    @contextmanager
    def each_row(self):
        """Gives the number of the row among all that the block hands over."""
        if self.is_flat:
            with self._steps(self.rows.replace("job", "0")):
                yield "r"
            return
        count = self.name("count")
        self.emit(f'{count} = T.alloc_var("int32", init=0)')
        with self.nested(f"for job in T.serial({self.jobs})"), self._steps(self.rows), self.only_if(self.skips):
            yield count
            self.emit(f"{count} += 1")

    @contextmanager
    def _steps(self, rows):
        """Each role may shape its loop in its own way."""
        form, name = self.pick("for", "for", "for", "for", "pairs", "while"), self.name("k")
        if form == "for":
            with self.nested(f"for r in T.serial({rows})"):
                yield
        elif form == "pairs":
            with self.nested(f"for {name} in T.serial(T.ceildiv({rows}, 2))"), self.nested("for half in T.serial(2)"):
                self.emit(f"r = {name} * 2 + half")
                with self.nested(f"if r < {rows}"):
                    yield
        else:
            self.emit(f'{name} = T.alloc_var("int32", init=0)')
            with self.nested(f"while {name} < {rows}"):
                self.emit(f"r = {name}")
                yield
                self.emit(f"{name} += 1")

    def produce(self):
        with self.each_row() as row:
            slot = f"{row} % {self.slots}"
            self.emit(f"T.barrier_wait(drained[{slot}], ({row} // {self.slots} & 1) ^ 1)")
            if self.replies:
                self.emit(f"{self.tensor('Y', (MOST, self.group), 'float32').at([row, 't'])} = ring[{slot}, t]")
            own = f"ring[{slot}, t] = Rows[{row} + block % 3, t] + r"
            whole = [f"T.copy(Rows[{row}, :], ring[{slot}, :])"]
            whole += [f"T.tma_copy(Rows[{row}, :], ring[{slot}, :], barrier=filled[{slot}])"]
            self.emit(own if self.replies else self.pick(own, own, *whole), f"T.barrier_arrive(filled[{slot}])")

    def consume(self, number):
        total, by_tile = self.name("total"), not self.replies and self.chance(0.3)
        self.emit(
            f'{total} = T.alloc_{"fragment" if by_tile else "local"}(({self.group if by_tile else 1},), "float32")'
        )
        self.emit(f"T.clear({total})")
        with self.each_row() as row, self.only_if(self.alternate and f"{row} % 2 == {number}"):
            slot = f"{row} % {self.slots}"
            self.emit(f"T.barrier_wait(filled[{slot}], {row} // {self.slots} & 1)")
            cell = f"ring[{slot}, {self.pick('t', 't', f'{self.group - 1} - t', f'(t + r) % {self.group}')}]"
            if by_tile:
                self.emit(f"for i in T.Parallel({self.group}):", f"    {total}[i] = {total}[i] * 2 + ring[{slot}, i]")
            else:
                self.emit(f"{total}[0] = {total}[0] * 2 + {cell}", *[f"{cell} = {total}[0]"] * self.replies)
            self.emit(f"T.barrier_arrive(drained[{slot}])")
        output = self.tensor("Y", (self.group,), "float32")
        self.emit(f"T.copy({total}, {output.at([':'])})" if by_tile else f"{output.at(['t'])} = {total}[0]")
