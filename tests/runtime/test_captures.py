"""A jit function builds again when something that it reads has changed, and only then."""

import functools
import sys
from dataclasses import dataclass
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
import torch

import tl2triton
import tl2triton.language as T
from tests.support import DEVICE

FACTOR = 2


def filling(value):
    @T.prim_func
    def fill(Y: T.Tensor((1,), "float32")):
        with T.Kernel(1, threads=32):
            Y[0] = value

    return fill


class Config:
    default = 2

    def __init__(self, **values):
        vars(self).update(values)

    @property
    def derived(self):
        return self.helper()

    def helper(self):
        return self.hidden

    def __call__(self):
        return self.called


class Slots:
    __slots__ = ("factor",)

    def __init__(self):
        self.factor = 2


@dataclass(frozen=True)
class Frozen:
    inner: Config


def closing():
    value = 2

    def change():
        nonlocal value
        value = 3

    return Config(read=lambda: value, change=change)


def setter(name):
    return lambda config: setattr(config, name, 3)


def layers():
    outer = torch.nn.Module()
    outer.inner = type("Layer", (torch.nn.Module,), {"factor": 2})()
    return type("Model", (torch.nn.Module,), {"__init__": lambda self: vars(self).update(vars(outer))})()


CHANGES = {
    "attribute": (lambda: Config(factor=2), lambda c: c.factor, setter("factor")),
    "slot": (Slots, lambda c: c.factor, setter("factor")),
    "class attribute": (Config, lambda c: c.default, setter("default")),
    "property": (lambda: Config(hidden=2), lambda c: c.derived, setter("hidden")),
    "call": (lambda: Config(called=2), lambda c: c(), setter("called")),
    "computed name": (lambda: Config(a1=2), lambda c: getattr(c, f"a{1}"), setter("a1")),
    "added": (Config, lambda c: getattr(c, "added", 2), setter("added")),
    "nested": (lambda: Config(x=SimpleNamespace(y=2)), lambda c: c.x.y, lambda c: setter("y")(c.x)),
    "frozen": (lambda: Frozen(Config(y=2)), lambda c: c.inner.y, lambda c: setter("y")(c.inner)),
    "in a list": (lambda: [Config(y=2)], lambda c: c[0].y, lambda c: setter("y")(c[0])),
    "dict": (lambda: Config(x={"y": 2}), lambda c: c.x["y"], lambda c: c.x.update(y=3)),
    "array": (lambda: Config(x=np.array([2.0])), lambda c: float(c.x[0]), lambda c: c.x.fill(3)),
    "tensor": (lambda: torch.tensor(2.0), lambda c: c.item(), lambda c: c.add_(1)),
    "closure": (closing, lambda c: c.read(), lambda c: c.change()),
    "submodule": (layers, lambda c: c.inner.factor, lambda c: setter("factor")(c.inner)),
    "module": (
        lambda: (module := ModuleType("settings"), setattr(module, "y", 2))[0],
        lambda c: c.y,
        setter("y"),
    ),
}


def stored(kernel):
    return kernel.program.kernels[0].body[-1].value.value


@pytest.mark.parametrize("captured", [False, True], ids=["argument", "captured"])
@pytest.mark.parametrize("kind", CHANGES)
def test_a_changed_value_gets_a_new_kernel(kind, captured):
    make, read, change = CHANGES[kind]
    config = make()
    if captured:
        call = tl2triton.jit(lambda: filling(read(config)))
    else:
        call = functools.partial(tl2triton.jit(lambda given: filling(read(given))), config)
    first = call()
    assert call() is first and stored(first) == 2
    change(config)
    assert stored(call()) == 3 and call() is call()


@T.macro
def weighted(x):
    return x * FACTOR


def test_an_eager_function_follows_its_config_its_annotations_and_its_macros(monkeypatch):
    @tl2triton.jit
    def scaled(X, config):
        n = T.const("n")
        X: T.Tensor((n,), config.dtype)
        Y = T.empty((n,), "float32")
        with T.Kernel(n, threads=32) as i:
            Y[i] = weighted(X[i]) + config.shift
        return Y

    config, x = Config(dtype="float32", shift=0.0), torch.ones(2, device=DEVICE)
    assert scaled(x, config).tolist() == [2, 2]
    first = scaled.compile(x, config)
    config.shift = 1
    assert scaled(x, config).tolist() == [3, 3]
    config.shift = 0.0
    assert scaled.resolve(x, config)[0] is first
    monkeypatch.setattr(sys.modules[__name__], "FACTOR", 5)
    assert scaled(x, config).tolist() == [5, 5]
    config.dtype = "float16"
    assert scaled(x.half(), config).tolist() == [5, 5]


def test_a_list_changed_after_a_call_does_not_reach_a_later_size():
    @tl2triton.jit
    def filled(X, values):
        n = T.const("n")
        X: T.Tensor((n,), "float32")
        with T.Kernel(n, threads=32) as i:
            X[i] = values[0]

    values = [1]
    filled.compile(n=1, values=values)
    values[0] = 2
    assert stored(filled.compile(n=2, values=[1])) == 1


def test_logs_counters_and_what_is_not_read_cause_no_build():
    log, config = [], Config(builds=0, step=0, factor=2)

    @tl2triton.jit
    def make(config, shift):
        log.append(shift)
        config.builds += 1
        return filling(config.factor + shift)

    for config.step in range(3):
        assert (stored(make(config, 0)), stored(make(config, 1))) == (2, 3)
    assert (log, config.builds) == ([0, 1], 2)


def test_the_search_does_not_enter_other_installed_packages():
    """pytest rewrites the `assert` into calls of its own functions, which lead to every loaded module."""

    @tl2triton.jit
    def checked(value):
        assert value in [1, 2]
        return filling(value)

    assert len(checked.watch({"value": 1}).state) < 10
