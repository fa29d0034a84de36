"""The element types that are attributes of `T`. Each also has vector forms, such as `T.float16x2`."""

from tl2triton.frontend import dtypes
from tl2triton.frontend.values import dtype

bool = boolean = dtype("bool")
int4, int8, int16, int32, int64 = (dtype(f"int{bits}") for bits in (4, 8, 16, 32, 64))
uint4, uint8, uint16, uint32, uint64 = (dtype(f"uint{bits}") for bits in (4, 8, 16, 32, 64))
float16, float32, float64 = (dtype(f"float{bits}") for bits in (16, 32, 64))
bfloat16, tfloat32 = dtype("bfloat16"), dtype("tfloat32")
float8_e4m3, float8_e4m3fn, float8_e5m2 = dtype("float8_e4m3"), dtype("float8_e4m3fn"), dtype("float8_e5m2")
float8_e8m0fnu, float4_e2m1fn = dtype("float8_e8m0fnu"), dtype("float4_e2m1fn")
short, int, long, uint, half, float, double = int16, int32, int64, uint32, float16, float32, float64
ptr = handle = dtype("handle")

_SCALARS = (*dtypes.ELEMENTS, *dtypes.WITHOUT_TRITON_TYPE)
_NAMES = (*_SCALARS, *dtypes.SYNONYMS, *(f"{name}x{n}" for name in _SCALARS if name != "handle" for n in dtypes.LANES))
TYPES = {"boolean": boolean, "ptr": ptr, **{name: dtype(name) for name in _NAMES}}
