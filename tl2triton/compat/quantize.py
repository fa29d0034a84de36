"""The integer unpackers of `tilelang.quantize`, which TileLang later moved into its examples."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

import tl2triton.language as T

Unpacker = Callable[..., Any]


def _field(nbit: int, val: Any, pos: Any) -> Any:
    """Field `pos` of a word, counted from its low end."""
    return T.cast((val >> T.cast(pos * nbit, val.dtype)) & ((1 << nbit) - 1), "int32")


def _tir_packed_to_unsigned_convert(storage_type: str = "uint", storage_nbit: int = 8) -> Unpacker:
    return lambda nbit, val, pos, dtype: T.cast(_field(nbit, val, pos), dtype)


def _tir_packed_to_unsigned_convert_with_zeros(storage_type: str = "uint", storage_nbit: int = 8) -> Unpacker:
    return lambda nbit, val, pos, zero, dtype: T.cast(_field(nbit, val, pos) - zero, dtype)


def _tir_packed_to_signed_convert(storage_type: str = "uint", storage_nbit: int = 8) -> Unpacker:
    """For fields that are stored with half of their range added."""
    return lambda nbit, val, pos, dtype: T.cast(_field(nbit, val, pos) - (1 << nbit - 1), dtype)


def _tir_packed_int_to_int_convert(storage_type: str = "uint", storage_nbit: int = 8) -> Unpacker:
    """For fields in two's complement."""
    return lambda nbit, val, pos, dtype: T.cast((_field(nbit, val, pos) ^ (1 << nbit - 1)) - (1 << nbit - 1), dtype)


def general_compress(lowprecision_weight: torch.Tensor, source_bits: int = 4, storage_dtype: Any = None) -> Any:
    """Packs the last dimension into bytes, first element lowest."""
    fields = lowprecision_weight.to(torch.int32).unflatten(-1, (-1, 8 // source_bits)) & ((1 << source_bits) - 1)
    shifts = torch.arange(0, 8, source_bits, device=fields.device)
    return (fields << shifts).sum(-1).to(torch.int8).view(storage_dtype or torch.int8)
