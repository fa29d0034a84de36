"""Comparing tensors, with an allowance for a few stray elements."""

from __future__ import annotations

import numpy as np
import torch


def _comparable(tensor: torch.Tensor) -> torch.Tensor:
    """The same values in a layout and type that PyTorch can subtract."""
    tensor = tensor.detach().to_dense()
    if tensor.is_floating_point():
        return tensor.float() if tensor.element_size() == 1 else tensor
    return tensor.long() if tensor.dtype in (torch.bool, torch.uint16, torch.uint32, torch.uint64) else tensor


def torch_assert_close(
    tensor_a: torch.Tensor,
    tensor_b: torch.Tensor,
    rtol: float = 1e-2,
    atol: float = 1e-3,
    max_mismatched_ratio: float = 0.001,
    verbose: bool = False,
    equal_nan: bool = True,
    check_device: bool = True,
    check_dtype: bool = True,
    check_layout: bool = True,
    check_stride: bool = False,
    base_name: str = "LHS",
    ref_name: str = "RHS",
) -> bool:
    """Raises AssertionError if more than `max_mismatched_ratio` of the elements are outside the tolerance."""
    checked = {"shape": True, "device": check_device, "dtype": check_dtype, "layout": check_layout}
    pairs = {name: (getattr(tensor_a, name), getattr(tensor_b, name)) for name, wanted in checked.items() if wanted}
    if check_stride:
        pairs["stride"] = tensor_a.stride(), tensor_b.stride()
    for name, (left, right) in pairs.items():
        if left != right:
            raise AssertionError(f"{base_name} has the {name} {left}, but {ref_name} has {right}")
    a, b = _comparable(tensor_a), _comparable(tensor_b).to(tensor_a.device)
    common = torch.promote_types(a.dtype, b.dtype)
    a, b = a.to(common), b.to(common)
    apart = ~torch.isclose(a, b, rtol=rtol, atol=atol, equal_nan=equal_nan)
    count, allowed = int(apart.sum()), int(a.numel() * max_mismatched_ratio)
    summary = f"{count} of {a.numel()} elements are mismatched at rtol={rtol}, atol={atol}, and {allowed} may be"
    if verbose:
        print(summary)
    if count > allowed:
        first = tuple(map(int, np.unravel_index(int(apart.flatten().byte().argmax()), tuple(a.shape))))
        raise AssertionError(
            f"{summary}; the first is at {first}, where {base_name} has {a[first].item()} and {ref_name} has "
            f"{b[first].item()}; the largest difference is {(a.float() - b.float()).abs().max().item()}"
        )
    return True
