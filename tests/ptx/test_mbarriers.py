"""mbarriers count arrivals, order shared memory and complete copies; their misuse is reported."""

import numpy as np
import pytest

from tests.ptx import Deadlock, Misaligned, Race, Unsupported, card
from tests.ptx.snippets import EXECUTORS, each, kernel

WORDS = np.arange(100, 356, dtype=np.int32)
FULL, EMPTY = "[tile+1008]", "[tile+1016]"
COPY = "cp.async.ca.shared.global [mine], [data+4], 4;"
STORE, LOAD = "st.shared.b32 [mine], t;", "xor.b32 r1, mine, 128; ld.shared.b32 r, [r1];"


def init(count, barrier=FULL):
    return f"setp.eq.u32 p, t, 0; @p mbarrier.init.shared::cta.b64 {barrier}, {count}; bar.sync 0;"


def arrive(barrier=FULL):
    return f"mbarrier.arrive.release.cta.shared::cta.b64 _, {barrier};"


def wait(parity=0, barrier=FULL, form="try_wait"):
    return f"{{ .reg .pred done; W: mbarrier.{form}.parity.shared::cta.b64 done, {barrier}, {parity}; @!done bra W; }}"


def pipeline(waits_for_room=True):
    """Warp 1 copies four rows of the data through one buffer, and warp 0 sums them."""
    return f"""{init(32)} {init(32, EMPTY)} mov.u32 r2, 0; mad.wide.u32 d, t, 4, data; setp.lt.u32 p, t, 32; @p bra C;
        P: not.b32 r3, r2; and.b32 r3, r3, 1; {wait("r3", EMPTY) * waits_for_room}
        cp.async.ca.shared.global [mine], [d], 4; cp.async.mbarrier.arrive.noinc.shared.b64 {FULL};
        add.u64 d, d, 128; add.u32 r2, r2, 1; setp.lt.u32 q, r2, 4; @q bra P; bra E;
        C: and.b32 r3, r2, 1; {wait("r3")} ld.shared.b32 r4, [mine+128]; add.u32 r, r, r4; {arrive(EMPTY)}
        add.u32 r2, r2, 1; setp.lt.u32 q, r2, 4; @q bra C; E:"""


ELECTED = "and.b32 r2, t, 31; setp.eq.u32 q, r2, 0; @q"

# The code, and the value of `r` in thread t of 64.
CASES = {
    "an exchange": (f"{init(64)} {STORE} {arrive()} {wait()} {LOAD}", lambda t: t ^ 32),
    "a test in a loop": (f"{init(64)} {STORE} {arrive()} {wait(form='test_wait')} {LOAD}", lambda t: t ^ 32),
    "one lane arrives for its warp": (
        f"{init(64)} {STORE} bar.warp.sync -1; {ELECTED} mbarrier.arrive.shared.b64 _, {FULL}, 32; {wait()} {LOAD}",
        lambda t: t ^ 32,
    ),
    "one lane waits for its warp": (
        f"{init(64)} {STORE} {arrive()} {ELECTED} bra A; bra B; A: {wait()} B: bar.warp.sync -1; {LOAD}",
        lambda t: t ^ 32,
    ),
    "a wait for a state": (
        f"{init(64)} {STORE} mbarrier.arrive.shared.b64 d, {FULL};"
        f"W: mbarrier.try_wait.shared.b64 q, {FULL}, d, 99; @!q bra W; {LOAD}",
        lambda t: t ^ 32,
    ),
    "the phase before the first is complete": (f"{init(1)} {wait(1)} mov.u32 r, 1;", lambda t: 1),
    "a test that fails": (
        f"{init(1)} mbarrier.test_wait.parity.shared.b64 q, {FULL}, 0; selp.b32 r, 1, 2, q;",
        lambda t: 2,
    ),
    "copies that are not counted": (
        f"{init(64)} {COPY} cp.async.mbarrier.arrive.shared.b64 {FULL}; {arrive()} {wait()} {LOAD}",
        lambda t: 101,
    ),
    "a pipeline": (pipeline(), lambda t: 4 * (180 + t) if t < 32 else 0),
}
TRACK = f"cp.async.mbarrier.arrive.noinc.shared.b64 {FULL};"
FAULTS = [
    (Deadlock, "cannot complete: 64 threads", f"{init(65)} {arrive()} {wait()}"),
    (Deadlock, "cannot complete: 64 threads", f"{init(1)} {wait(form='test_wait')}"),
    (Deadlock, "cannot complete", f"{init(64)} cp.async.mbarrier.arrive.shared.b64 {FULL}; {wait()}"),
    (Deadlock, "no initialised mbarrier", arrive()),
    (Deadlock, "no initialised", f"{init(64)} @p mbarrier.inval.shared.b64 {FULL}; bar.sync 0; {arrive()}"),
    (Deadlock, "count must be", init(0)),
    (Misaligned, "8 bytes of shared", init(1, "[tile+4]")),
    (Race, "next phase", f"{init(32)} {arrive()}"),
    (Race, "no barrier", f"{init(64)} @p mbarrier.init.shared.b64 {FULL}, 64; {arrive()}"),
    (Race, "no barrier", f"{init(64)} {arrive()} {STORE} {wait()} {LOAD}"),
    (Race, "no barrier", f"{init(2)} {STORE} {ELECTED} {arrive()} {wait()} {LOAD}"),
    (Race, "no barrier", f"{init(64)} {STORE} {arrive()} {ELECTED} bra A; bra B; A: {wait()} B: {LOAD}"),
    (Race, "not waited for", f"{init(64)} {COPY} {arrive()} {wait()} {LOAD}"),
    (Race, "not waited for", f"{init(64)} {COPY} {TRACK} bar.sync 0; {LOAD}"),
    (Race, "not waited for", f"{init(64)} {TRACK} {COPY} {wait()} bar.sync 0; {LOAD}"),
    (Race, None, pipeline(waits_for_room=False)),
    (Unsupported, "noComplete", f"mbarrier.arrive.noComplete.shared.b64 _, {FULL}, 16;"),
]


@pytest.mark.parametrize("execute", EXECUTORS)
@pytest.mark.parametrize("name", CASES)
def test_each_thread_gets_its_value(name, execute):
    body, value = CASES[name]
    for ahead in (None, "first", "last"):
        assert each(body, 64, blocks=3, data=WORDS, execute=execute, ahead=ahead) == [value(t) for t in range(64)] * 3


@pytest.mark.parametrize("kind, message, body", FAULTS, ids=range(len(FAULTS)))
def test_a_fault_is_found_whichever_warp_runs_first(kind, message, body):
    for ahead in (None, "first", "last"):
        with pytest.raises(kind, match=message):
            each(body, 64, data=WORDS, ahead=ahead)


def test_the_assembler_accepts_every_case():
    assert card.assemble(kernel("\n".join(f"{{ {body} }}" for body, _ in CASES.values())).text)
