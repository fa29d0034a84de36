"""Random products whose roles are written by hand: a producer fills a ring by TMA, and consumers multiply."""

from contextlib import contextmanager

from tests.fuzz.tiles import turned

GROUP = 128


def by_hand(w):
    Ring(w).write()


class Ring:
    def __init__(self, w):
        self.w = w
        self.slots, self.roles = w.pick(1, 2, 2, 3, 4), w.pick(1, 1, 2)
        self.size = GROUP if self.roles == 2 else w.pick(GROUP, GROUP, 2 * GROUP)
        """The threads of each consumer."""
        w.rows, w.depth = 64 * self.size // GROUP, min(w.depth, 64)
        w.threads = GROUP + self.roles * self.size
        self.arrival, self.flipped = w.pick("all", "all", "elected", "bytes"), w.chance(0.5)
        self.jobs, self.blocks = w.pick(1, 1, 2), w.grid[0] * w.grid[1]
        self.trips = w.pick(w.trips, w.trips, w.trips, "step", f"Table[block] % {w.trips + 1}")
        self.lefts = [w.tile((self.slots, w.rows, w.depth)) for _ in range(self.roles)]
        self.right = w.tile((self.slots, *turned((w.depth, w.columns), self.flipped)))
        self.extents = w.span(w.rows, self.jobs * self.blocks * self.roles), w.span(w.columns, 1)
        w.declare(f"full = T.alloc_barrier([{GROUP if self.arrival == 'all' else 1}] * {self.slots})")
        w.declare(f"free = T.alloc_barrier([{self.roles * self.size}] * {self.slots})")

    def write(self):
        w, first = self.w, self.w.chance(0.5)
        roles = [(self.size, lambda low, n=n: self.consume(n)) for n in range(self.roles)]
        roles.insert(0 if first else len(roles), (GROUP, self.produce))
        low, sets_registers = 0, w.chance(0.4)
        for size, role in roles:
            groups = ", ".join(map(str, range(low // GROUP, (low + size) // GROUP)))
            with w.nested(w.pick(f"with T.ws({groups})", f"if tx >= {low} and tx < {low + size}")):
                if sets_registers:
                    w.emit("T.set_max_nreg(40, 0)" if role == self.produce else "T.set_max_nreg(232, 1)")
                with w.nested(f"for job in T.serial({self.jobs})"):
                    role(low)
            low += size

    def row(self, consumer):
        return f"((job * {self.blocks} + block) * {self.roles} + {consumer}) * {self.w.rows}"

    @contextmanager
    def steps(self):
        with self.w.nested(f"for k in T.serial({self.trips})"):
            self.w.emit(f"turn = job * ({self.trips}) + k", f"slot = turn % {self.slots}")
            yield

    def produce(self, low):
        w, inner = self.w, self.w.pick(*[self.w.span(self.w.depth, self.w.trips)] * 5, "n")
        along = w.shifted(f"k * {w.depth}")
        loads = [(tile, (self.row(n), along), (self.extents[0], inner)) for n, tile in enumerate(self.lefts)]
        loads.append((self.right, turned((along, "0"), self.flipped), turned((inner, self.extents[1]), self.flipped)))
        width = 1 if "8" in w.dtype else 4 if w.dtype == "float32" else 2
        with self.steps():
            w.emit(f"T.barrier_wait(free[slot], turn // {self.slots} & 1 ^ 1)")
            if self.arrival == "bytes":
                size = (self.roles * w.rows + w.columns) * w.depth * width
                w.emit(f"if tx == {low}:", f"    T.mbarrier_arrive_expect_tx(full[slot], {size})")
            for tile, origin, extents in loads:
                ends = f"{w.window(tile.shape[1:], origin, extents, w.dtype)}, {tile}[slot, :, :]"
                arrives = ', annotations={"emit_arrive": True}' * (self.arrival == "elected" and tile is self.right)
                if self.arrival == "all" and w.chance(0.15):
                    w.emit(f"T.copy({ends})", "T.fence_proxy_async()")
                else:
                    w.emit(f"T.tma_copy({ends}, barrier=full[slot]{arrives})")
            if self.arrival == "all":
                w.emit("T.barrier_arrive(full[slot])")

    def consume(self, number):
        w, origin = self.w, (self.row(number), "0")
        result = w.sums((w.rows, w.columns))
        form = w.pick("gemm", "awaited", "late" if self.slots > 1 else "awaited")
        operands = f"{self.lefts[number]}[slot, :, :], {self.right}[slot, :, :], {result}, transpose_B={self.flipped}"
        w.emit(f"T.clear({result})")
        with self.steps():
            w.emit(f"T.barrier_wait(full[slot], turn // {self.slots} & 1)")
            w.emit(f"T.{'gemm' if form == 'gemm' else 'wgmma_gemm'}({operands}{w.policy})")
            if form == "late":
                w.emit("T.wait_wgmma(1)", "if k > 0:", f"    T.barrier_arrive(free[(turn - 1) % {self.slots}])")
            else:
                w.emit(*["T.wait_wgmma(0)"] * (form == "awaited"), "T.barrier_arrive(free[slot])")
        if form == "late":
            last = f"((job + 1) * ({self.trips}) - 1) % {self.slots}"
            w.emit("T.wait_wgmma(0)", f"if {self.trips} > 0:", f"    T.barrier_arrive(free[{last}])")
        if w.chance(0.6):
            w.put(result, origin, self.extents)
            return
        staged, meet = w.tile(result.shape, w.total), f"T.sync_threads({number + 1}, {self.size})"
        output = w.window(result.shape, origin, self.extents, w.total, "SmallOut")
        w.emit(f"T.copy({result}, {staged})", "T.fence_proxy_async()", meet)
        w.emit(f"T.tma_copy({staged}, {output})", "T.tma_store_wait(0)", meet)
