"""What the executor reports. Each fault names its line of PTX."""


class Fault(RuntimeError):
    """Code raises one with a bare message, and the decoder or the machine adds the place."""

    line = None

    def at(self, statement):
        if self.line is None:
            self.line = statement.line
            self.args = (f"{self.args[0]}\n  {statement}",)
        return self


class Unsupported(Fault):
    """An instruction, modifier, operand or directive that the executor does not know."""


class OutOfBounds(Fault):
    pass


class Misaligned(Fault):
    pass


class Race(Fault):
    """Two accesses to shared memory that nothing orders."""


class Deadlock(Fault):
    """A barrier, or an instruction of a whole warp, that cannot complete."""


class Divergence(Fault):
    """An aligned instruction that a split warp may run in parts."""


class Runaway(Fault):
    """The kernel has run more instructions than it was allowed."""


class Trap(Fault, AssertionError):
    """A failed assertion, or a `trap`."""
