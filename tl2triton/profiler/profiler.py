"""What `kernel.get_profiler()` returns."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from tl2triton.profiler.bench import do_bench
from tl2triton.profiler.compare import torch_assert_close
from tl2triton.profiler.params import KernelParam, TensorSupplyType, get_tensor_supply, kernel_params


def copies(values: Sequence[Any]) -> list[Any]:
    """Copies of the tensors among `values`, with the same strides, and sharing memory where those did."""
    memo: dict[Any, Any] = {}
    pinned = functools.cache(lambda storage: storage.pin_memory())

    def copied(tensor: torch.Tensor) -> torch.Tensor:
        made = copy.deepcopy(tensor.detach(), memo)
        if tensor.is_pinned():
            made.set_(pinned(made.untyped_storage()), made.storage_offset(), made.shape, made.stride())
        return made

    return [copied(value) if isinstance(value, torch.Tensor) else value for value in values]


def _as_list(outputs: Any) -> list[Any]:
    if isinstance(outputs, (list, tuple)):
        return list(outputs)
    return [] if outputs is None else [outputs]


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.is_floating_point() and tensor.element_size() == 1 else tensor


class Profiler:
    """Runs, checks and times a kernel, on inputs that it generates unless it is given `input_tensors`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """Takes `(kernel, tensor_supply_type)`, or TileLang's `(params, result_idx, supply_type, adapter)`."""
        has_params = isinstance(args[0], list | tuple) if args else "params" in kwargs
        (self._from_params if has_params else self._from_kernel)(*args, **kwargs)

    def _from_kernel(self, kernel: Any, tensor_supply_type: TensorSupplyType | None = None) -> None:
        self._from_params(kernel_params(kernel.program), kernel.out_idx, tensor_supply_type, kernel)

    def _from_params(
        self, params: Sequence[KernelParam], result_idx: Any = None, supply_type: Any = None, adapter: Any = None
    ) -> None:
        if not all(isinstance(n, int) and -len(params) <= n < len(params) for n in _as_list(result_idx)):
            raise ValueError(f"result_idx: expected positions among {len(params)} parameters, got {result_idx!r}")
        self.func = self.adapter = adapter
        self.params = list(params)
        self.result_idx = [n % len(params) for n in _as_list(result_idx)]
        self.supply_type = supply_type or TensorSupplyType.Auto
        self.supply = get_tensor_supply(self.supply_type)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.func(*args, **kwargs)

    def with_default_adapter(self, adapter: Any) -> Profiler:
        """Makes another kernel with the same parameters the one that is run."""
        self.func = self.adapter = adapter
        return self

    # Existing programs call these two, underscores and all.
    def _get_params(self, with_output: bool = False) -> list[KernelParam]:
        return [param for n, param in enumerate(self.params) if with_output or n not in self.result_idx]

    def _get_inputs(
        self, with_output: bool = False, dynamic_symbolic_constraints: Mapping[str, int] | None = None
    ) -> list[Any]:
        sizes = dynamic_symbolic_constraints or {}
        return [
            sizes[param.name] if param.is_scalar() and param.name in sizes else self.supply(param.sized(sizes))
            for param in self._get_params(with_output)
        ]

    def _outputs(self, reference: Callable[..., Any], inputs: Sequence[Any] | None) -> tuple[list[Any], list[Any]]:
        inputs = self._get_inputs() if inputs is None else inputs
        expected = _as_list(reference(*inputs))
        actual = _as_list(self.func(*inputs))
        if len(actual) != len(expected):
            raise AssertionError(f"the kernel returns {len(actual)} tensors, and the reference {len(expected)}")
        return actual, expected

    def assert_allclose(
        self,
        reference_program: Callable[..., Any],
        input_tensors: Sequence[Any] | None = None,
        atol: float = 1e-2,
        rtol: float = 1e-2,
        max_mismatched_ratio: float = 0.01,
    ) -> None:
        """Compares each output with the reference's; where that returns None, the output is not checked."""
        for actual, expected in zip(*self._outputs(reference_program, input_tensors), strict=True):
            if expected is not None:
                names: dict[str, Any] = {"base_name": "the kernel", "ref_name": "the reference"}
                torch_assert_close(_widened(actual), _widened(expected), rtol, atol, max_mismatched_ratio, **names)

    def manual_assert_close(
        self,
        reference_program: Callable[..., Any],
        input_tensors: Sequence[Any] | None = None,
        manual_check_prog: Callable[[list[Any], list[Any]], Any] | None = None,
    ) -> None:
        """Gives the kernel's outputs and the reference's to `manual_check_prog`, which raises if they differ."""
        if manual_check_prog is None:
            raise TypeError("manual_assert_close needs manual_check_prog")
        manual_check_prog(*self._outputs(reference_program, input_tensors))

    def assert_consistent(self, repeat: int = 10) -> None:
        """Checks that the same inputs give the same outputs again and again, which a race may not."""
        inputs = self._get_inputs()
        first = _as_list(self.func(*copies(inputs)))
        for _ in range(repeat):
            for later, earlier in zip(_as_list(self.func(*copies(inputs))), first, strict=True):
                torch_assert_close(later, earlier, 1e-5, 1e-8, 0, base_name="a later run", ref_name="the first")

    def run_once(self, func: Callable[..., Any] | None = None) -> Any:
        return (func or self.func)(*self._get_inputs())

    def do_bench(
        self,
        func: Callable[..., Any] | None = None,
        warmup: float = 25,
        rep: float = 100,
        n_warmup: int = 0,
        n_repeat: int = 0,
        input_tensors: Sequence[Any] | None = None,
        backend: str = "event",
        quantiles: Sequence[float] | None = None,
        return_mode: str = "mean",
        dynamic_symbolic_constraints: Mapping[str, int] | None = None,
        device: Any = None,
        early_stop_baseline: float | None = None,
        profiler: str | None = None,
    ) -> Any:
        """Milliseconds for one call of the kernel, or of `func` on the kernel's inputs. See `bench.do_bench`.

        `profiler`, the old choice between TVM's timer and PyTorch's, has no effect.
        """
        if input_tensors is None:
            input_tensors = self._get_inputs(dynamic_symbolic_constraints=dynamic_symbolic_constraints)
        if device is None:
            device = next((value.device for value in input_tensors if isinstance(value, torch.Tensor)), None)
        # `launch` is the plain call even where calls are being sanitized.
        own = getattr(self.func, "launch", self.func)
        call = partial(own if func is None or func is self.func else func, *input_tensors)
        options: dict[str, Any] = {"device": device, "early_stop_baseline": early_stop_baseline}
        return do_bench(call, warmup, rep, n_warmup, n_repeat, quantiles, backend, return_mode, **options)
