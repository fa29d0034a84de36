"""A case is one row, with one tile configuration, on one side. Here it becomes a kernel, inputs and a check."""

import dataclasses
import importlib
import inspect

import torch

from bench.pytorch import PEERS
from bench.rows import Row

OURS, UPSTREAM, PYTORCH = "tl2triton", "upstream", "pytorch"


@dataclasses.dataclass(frozen=True, eq=False)
class Case:
    """Cases that run the same kernel on the same inputs are equal, whichever rows they come from."""

    side: str
    row: Row
    tiles: dict = dataclasses.field(default_factory=dict)
    options: dict = dataclasses.field(default_factory=dict)
    """Fields of `Options` that replace the planner's choices, on our side."""

    def __str__(self):
        return " ".join(filter(None, (self.side, self.row.name, brief(self.tiles), spelled(self.options))))

    @property
    def keywords(self):
        """The arguments of the example's factory."""
        return {**self.row.shape, **dict.fromkeys(self.row.dynamic), **self.tiles}

    @property
    def kernel(self):
        """Equal for cases that run the same kernel."""
        return self.side, self.row.example, repr(self.keywords), repr(self.options)

    @property
    def data(self):
        """Equal for cases that have the same inputs."""
        return self.row.example, repr(self.row.shape)

    def __eq__(self, other):
        return (self.kernel, self.data) == (other.kernel, other.data)

    def __hash__(self):
        return hash((self.kernel, self.data))


def brief(tiles):
    return ",".join(map(str, tiles.values()))


def spelled(options):
    return " ".join(f"{name}={value}" for name, value in options.items())


def shrunk(row):
    """The row at its small, ragged size."""
    return dataclasses.replace(row, shape={**row.shape, **row.small})


def example(row):
    """The factory, the maker of inputs and the reference of a row's example."""
    name, _, variant = row.example.partition(":")
    module = importlib.import_module(f"examples.{name}")
    if variant:
        return [getattr(module, item) for item in (f"{name}_{variant}", f"{variant}_inputs", f"{variant}_reference")]
    return getattr(module, name), module.inputs, module.reference


def _call(function, row, *args, **keywords):
    """Calls `function` with those of the row's sizes and flags that it names."""
    names = inspect.signature(function).parameters
    return function(*args, **{name: value for name, value in row.shape.items() if name in names}, **keywords)


def inputs(row, device):
    torch.manual_seed(0)
    return _call(example(row)[1], row, device=device)


def reference(row, args):
    return _call(example(row)[2], row, *args)


def peer(row, args):
    """PyTorch's own operation on these inputs, as a function of no arguments."""
    return _call(PEERS[row.example], row, *args)


def build(case):
    kernel = example(case.row)[0](**case.keywords)
    if not case.options:
        return kernel
    options = dataclasses.replace(kernel.options, **case.options)
    return type(kernel)(kernel.prim_func, kernel.out_idx, pass_configs=kernel.pass_configs, options=options)


def tensors(results):
    return [results] if isinstance(results, torch.Tensor) else list(results)


def compare(results, expected, tolerance):
    """The largest relative error, or an AssertionError. Results past the expected ones are workspaces."""
    expected = tensors(expected)
    worst = 0.0
    for position, (got, want) in enumerate(zip(tensors(results)[: len(expected)], expected, strict=True)):
        if (got.shape, got.dtype) != (want.shape, want.dtype):
            raise AssertionError(f"result {position} is {got.dtype}{[*got.shape]}, not {want.dtype}{[*want.shape]}")
        if not want.is_floating_point():
            if wrong := int((got != want).sum()):
                raise AssertionError(f"result {position} has {wrong} wrong elements")
            continue
        want = want.float()
        difference = got.float() - want
        error = float(difference.norm() / want.norm())
        peak = float(difference.abs().max() / want.abs().max())  # a few wild elements hide in a norm
        if not (error <= tolerance and peak <= 0.1):
            raise AssertionError(f"result {position} is wrong: relative error {error:.2g}, at worst {peak:.2g}")
        worst = max(worst, error)
    return worst
