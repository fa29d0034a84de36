"""Python functions that only translated launchers call. A module gets a copy of each one that it uses."""

import torch


def check(name: str, x: torch.Tensor, dtype: object, shape: tuple, device: object = None, dense: bool = True) -> tuple:
    if not isinstance(x, torch.Tensor):
        raise TypeError(f"{name}: expected a torch.Tensor, got {type(x).__name__}")
    if x.dtype != dtype and not (isinstance(dtype, list) and x.dtype in dtype):
        raise TypeError(f"{name}: expected dtype {dtype}, got {x.dtype}")
    if x.dim() != len(shape) or x.shape != tuple([x.size(i) if type(n) is str else n for i, n in enumerate(shape)]):
        raise ValueError(f"{name}: expected shape {shape}, got {tuple(x.shape)}")
    if device and x.device != device:
        raise ValueError(f"{name}: expected device {device}, got {x.device}")
    if x.layout != torch.strided or (dense and not x.is_contiguous()):
        raise ValueError(f"{name}: expected a contiguous tensor")
    if not torch.compiler.is_compiling() and (x.is_neg() or not x.untyped_storage().data_ptr()) and x.numel():
        raise ValueError(f"{name}: expected a tensor with memory that holds its values")
    return x.shape


def check_strides(name: str, x: torch.Tensor, strides: tuple) -> None:
    if x.numel() and any(x.size(i) > 1 and x.stride(i) != stride for i, stride in enumerate(strides)):
        raise ValueError(f"{name}: expected strides {strides}, got {x.stride()}")


def expect(holds: bool, message: str, /, **got: object) -> None:
    if not holds:
        raise ValueError(message + "".join(f", got {name} = {value!r}" for name, value in got.items()))


def one_of(name: str, value: object, *checked: object) -> object:
    value = str(value).removeprefix("torch.") if isinstance(value, torch.dtype) else value
    if value not in checked:
        raise ValueError(f"{name}={value!r}: this module was translated only for {name} in {list(checked)}")
    return checked[checked.index(value)]


def pinned(configs: list, device: torch.device, /, **values: object) -> dict:
    """The first config that has the values given. With none given, a GPU gets no config, and so autotunes."""
    given = {name: value for name, value in values.items() if value is not None}
    for config in configs:
        if all(config.kwargs[name] == value for name, value in given.items()):
            options = {"num_warps": config.num_warps, "num_stages": config.num_stages}
            return {**config.kwargs, **options} if given or device.type != "cuda" else {}
    raise ValueError(f"this module was not translated for {', '.join(f'{n}={v!r}' for n, v in given.items())}")


def share_memory(written: list, read: list) -> bool:
    if torch.compiler.is_compiling():
        return False
    pairs = ((a, b) for i, a in enumerate(written) for b in written[i + 1 :] + read)
    return any(-a.nbytes < a.data_ptr() - b.data_ptr() < b.nbytes for a, b in pairs)


def fitting_stages(device: torch.device, stage_bytes: int, other_bytes: int, num_stages: int) -> int:
    gpu = torch.cuda.get_device_properties(device) if device.type == "cuda" else None
    return max(1, min(num_stages, (getattr(gpu, "shared_memory_per_block_optin", 65536) - other_bytes) // stage_bytes))


def has_old_ptxas(device: torch.device) -> bool:
    if device.type != "cuda" or torch.version.hip:
        return False
    from triton.backends.nvidia.compiler import get_ptxas

    major, minor = torch.cuda.get_device_capability(device)
    return major >= 9 and tuple(map(int, get_ptxas(10 * major + minor).version.split("."))) < (13, 4)
