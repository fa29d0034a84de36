"""`-D` values, as people type them."""

import inspect
import math

import pytest

import tl2triton.language as T
from tl2triton.cli.errors import UsageError
from tl2triton.cli.values import parse_definitions, value_of


def kernel(plain, flag=True, count=1, scale=1.0, mode="sum", bias=None, dtype=T.float32, *, typed: "bool"):
    pass


def read(definition):
    ((name, text),) = parse_definitions([definition]).items()
    return value_of(text, inspect.signature(kernel).parameters[name], {"BLOCK": 64, "T": T}, {"auto", "off"})


@pytest.mark.parametrize(
    ("definition", "expected"),
    [
        *((f"flag={word}", False) for word in ("False", "false", "FALSE", "no", "off", "N")),
        ("typed=no", False),
        ("plain=false", False),
        ("plain = true ", True),
        ("plain=off", "off"),
        ("plain='false'", "false"),
        ("mode=false", "false"),
        ("mode=none", "none"),
        ("mode=3-4", "3-4"),
        ("bias=none", None),
        ("bias=null", None),
        ("dtype=T.float16", T.float16),
        ("dtype=float16", "float16"),
        ("plain=[T.int8, T.int32]", [T.int8, T.int32]),
        ("plain=row-major", "row-major"),
        ("plain=BLOCK", "BLOCK"),
        ("count=BLOCK", 64),
        ("count=2*BLOCK", 128),
        ("plain=1<<10", 1024),
        ("plain=0128", 128),
        ("count=auto", "auto"),
        ("count=(32, 4)", (32, 4)),
        ("scale=-inf", -math.inf),
        ("scale=1/math.sqrt(64)", 0.125),
    ],
)
def test_a_value_is_read(definition, expected):
    value = read(definition)
    assert (value, type(value)) == (expected, type(expected))


@pytest.mark.parametrize(
    ("definition", "message"),
    [
        ("flag=flase", "expected True or False"),
        ("count=4k", "expected an integer"),
        ("count=4,096", "expected an integer"),
        ("count=", "expected an integer"),
        ("plain=no", "ambiguous"),
        ("plain=none", "ambiguous"),
        ("dtype=T.flaot16", "flaot16"),
        ("flag", "expected -D name=value"),
    ],
)
def test_an_unclear_value_is_refused(definition, message):
    with pytest.raises(UsageError, match=message):
        read(definition)
