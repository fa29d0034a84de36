"""Python functions that launchers call. A module gets a copy of each one that it uses, so each stands alone."""

import torch


def checked(name: str, tensor: object, rank: int) -> torch.Tensor:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name}: expected a torch.Tensor, got {type(tensor).__name__}")
    if tensor.dim() != rank:
        raise ValueError(f"{name}: expected rank {rank}, got rank {tensor.dim()}, shape {tuple(tensor.shape)}")
    return tensor


def check_tensor(
    name: str, tensor: object, dtypes: list, shape: tuple, device: torch.device, strides: tuple | None = None
) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name}: expected a torch.Tensor, got {type(tensor).__name__}")
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name}: expected dtype {' or '.join(map(str, dtypes))}, got {tensor.dtype}")
    if tensor.shape != shape:
        ranks = "" if tensor.dim() == len(shape) else f" (rank {tensor.dim()}, not {len(shape)})"
        raise ValueError(f"{name}: expected shape {shape}, got {tuple(tensor.shape)}{ranks}")
    if tensor.device != device or device.type not in ("cuda", "cpu"):
        wanted = device if device.type in ("cuda", "cpu") else "cuda or cpu"
        raise ValueError(f"{name}: expected device {wanted}, got {tensor.device}")
    if tensor.layout != torch.strided:
        raise ValueError(f"{name}: expected a dense tensor, got {tensor.layout}")
    if type(tensor) is not torch.Tensor and tensor.numel() and not tensor.data_ptr():
        raise TypeError(f"{name}: expected a tensor with memory of its own, got {type(tensor).__name__}")
    if not tensor.untyped_storage().size() and tensor.numel():
        raise ValueError(f"{name}: expected a tensor with memory, got one whose storage was freed")
    if tensor.is_neg():
        raise ValueError(f"{name}: expected the values in memory, got a negated view; call resolve_neg()")
    if strides is None and not tensor.is_contiguous():
        raise ValueError(f"{name}: expected a contiguous tensor, got strides {tensor.stride()}")
    if strides and tensor.numel() and any(n > 1 and tensor.stride(i) != strides[i] for i, n in enumerate(shape)):
        raise ValueError(f"{name}: expected strides {strides}, got {tensor.stride()}")


def as_int(name: str, value: object, lowest: int, highest: int) -> int:
    if isinstance(value, torch.Tensor) or not hasattr(value, "__index__"):
        raise TypeError(f"{name}: expected an integer, got {type(value).__name__}")
    number = int(value.__index__())
    if not lowest <= number <= highest:
        raise ValueError(f"{name}: expected an integer from {lowest} to {highest}, got {number}")
    return number


def as_float(name: str, value: object) -> float:
    if isinstance(value, torch.Tensor) or not hasattr(value, "__float__"):
        raise TypeError(f"{name}: expected a number, got {type(value).__name__}")
    return float(value)


def as_address(name: str, value: object, device: torch.device) -> int:
    if isinstance(value, torch.Tensor):
        if value.device != device:
            raise ValueError(f"{name}: expected device {device}, got {value.device}")
        address = value.data_ptr()
        if address < 1 << 32 and value.numel() and not value.untyped_storage().size():
            raise ValueError(f"{name}: expected a tensor with memory, got one whose storage was freed")
        return address
    if value is not None and not isinstance(value, int):
        raise TypeError(f"{name}: expected a torch.Tensor or an address, got {type(value).__name__}")
    return value or 0


def device_of(*args: object) -> torch.device:
    """The device of the first tensor; with none, the current GPU if there is one."""
    for arg in args:
        if isinstance(arg, torch.Tensor):
            return arg.device
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def off_host(arg: object) -> object:
    """None for a CPU tensor, which says nothing of the device where it may be host-mapped."""
    return None if isinstance(arg, torch.Tensor) and arg.device.type == "cpu" else arg


def mapped(name: str, tensor: object, device: torch.device) -> torch.device:
    """Where a host-mapped argument must be. Under unified addressing, a pinned tensor's address is valid on a GPU."""
    if device.type != "cuda" or not isinstance(tensor, torch.Tensor) or tensor.device.type != "cpu":
        return device
    if tensor.numel() and not tensor.is_pinned():
        raise ValueError(f"{name}: expected a pinned CPU tensor or one on {device}, got pageable memory; pin it")
    return tensor.device


def multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 4


def overlap(*spans: tuple[int, int, bool]) -> bool:
    """Whether memory that is written is also in another span. Each is an address, a size and whether it is written."""
    end = written_end = 0
    for start, size, written in sorted(spans):
        if start < (end if written else written_end):
            return True
        end, written_end = max(end, start + size), max(written_end, start + size if written else 0)
    return False


def compute(operation: str, dtype: torch.dtype, *values: float) -> float:
    """An operation on scalars, rounded as the device rounds it."""
    return getattr(torch, operation)(*(torch.tensor(value, dtype=dtype, device="cpu") for value in values)).item()


class Address:
    """A bare address, in the form that Triton takes a pointer in."""

    def __init__(self, address: int, dtype: torch.dtype) -> None:
        self.address, self.dtype = address, dtype

    def data_ptr(self) -> int:
        return self.address
