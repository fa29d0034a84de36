"""What is compared by identity is one object, even for threads that ask for it at the same moment."""

import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.processes import python
from tl2triton.compat.internals import placeholder
from tl2triton.frontend.dtypes import ElementType
from tl2triton.frontend.parameters import named_size
from tl2triton.frontend.values import expr
from tl2triton.interning import InternTable
from tl2triton.ir import build
from tl2triton.ir.dtypes import FLOAT32
from tl2triton.ir.expr import Var
from tl2triton.lir import types
from tl2triton.runtime.variant import load_module

X = Var("x")
FIRST = 100_000
"""Past the numbers that other tests may have left in a table."""
MAKERS = {
    "constant": lambda n: build.const(n, FLOAT32),
    "operation": lambda n: build.mul(X, n),
    "named size": lambda n: expr(named_size(f"rows_{n}")),
    "vector type": lambda n: ElementType(f"int8x{n}"),
    "descriptor type": lambda n: types.descriptor(FLOAT32, (n, 8)),
    "placeholder": lambda n: placeholder(f"tvm.Node{n}"),
    "source": lambda n: load_module(f"n = {n}\n")["__source__"],
}


@pytest.fixture
def frequent_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(interval)


@pytest.mark.usefixtures("frequent_switches")
@pytest.mark.parametrize("kind", MAKERS)
def test_threads_that_ask_together_get_one_object(kind, monkeypatch):
    monkeypatch.setattr("tl2triton.cache.store.source_file", lambda source: None)
    threads, start = 4, threading.Barrier(4, timeout=60)

    def ask(_):
        made = []
        for first in range(FIRST, FIRST + 3000, 100):
            start.wait()
            made += map(MAKERS[kind], range(first, first + 100))
        return made

    with ThreadPoolExecutor(threads) as pool:
        answers = list(pool.map(ask, range(threads)))
    assert {len(set(map(id, same))) for same in zip(*answers, strict=True)} == {1}


def test_a_table_keeps_only_what_is_used():
    table = InternTable()
    kept = table.setdefault("kept", Var("a"))
    table.setdefault("dropped", Var("b"))
    gc.collect()
    assert dict(table) == {"kept": kept} and table.setdefault("kept", Var("c")) is kept


FORK = """
import os, signal, threading
from tl2triton.interning import InternTable

class Slow:
    def __hash__(self):
        inside.set()
        forked.wait()
        return 0

table, inside, forked = InternTable(), threading.Event(), threading.Event()
threading.Thread(target=table.setdefault, args=(Slow(), Slow)).start()
inside.wait()
if not (child := os.fork()):
    signal.alarm(20)
    os._exit(table.setdefault("key", Slow) is not Slow)
forked.set()
print(os.waitpid(child, 0)[1])
"""


def test_a_child_forked_while_another_thread_interns_can_intern():
    done = python("-c", FORK)
    assert done.stdout.split() == ["0"], done.stderr
