"""What the check of machine code takes for a fault in a loop of products, and what it lets pass."""

import pytest

from tl2triton.toolchain.sass import faults

PRODUCT = "HGMMA.64x8x16.F32 R24, R152, gdesc[UR4], R24, gsb0"
WAIT = "WARPGROUP.DEPBAR.LE gsb0, 0x0"
WRITE = "F2FP.F16.F32.PACK_AB R153, R27, R26"


def loop(body, after=()):
    lines = ["UMOV UR6, 0x1", "UMOV UR7, 0x1", *body, "@P0 BRA 0x20", *after, "EXIT"]
    return "\n".join(f"/*{16 * n:04x}*/  {line} ;" for n, line in enumerate(lines))


@pytest.mark.parametrize(
    "body,after",
    [
        ([PRODUCT, WAIT], []),
        ([WRITE, PRODUCT, WAIT], []),
        ([PRODUCT, WAIT, WRITE], []),
        ([PRODUCT, WAIT, WRITE], [PRODUCT]),
        ([PRODUCT, WAIT, "FMUL R153, R8, R9", "FADD R10, R153, R10", WRITE], ["MOV R153, RZ", "STS [R2], R153"]),
        ([PRODUCT, WAIT, WRITE, "STS.128 [R150], R8"], []),
    ],
)
def test_an_operand_may_be_kept_made_anew_or_carried(body, after):
    assert faults(loop(body, after)) == []


@pytest.mark.parametrize(
    "body,after",
    [
        ([PRODUCT, WAIT, WRITE, PRODUCT, WAIT], []),
        ([PRODUCT, WAIT, WRITE, "FADD R10, R153, R10"], []),
        ([PRODUCT, WAIT, WRITE, "STSM.16.M88.4 [R2], R152"], []),
        ([PRODUCT, WAIT, WRITE], ["STS [R2], R153"]),
    ],
)
def test_an_operand_is_lost_if_its_registers_serve_something_else(body, after):
    assert faults(loop(body, after)) == ["0x40 overwrites an operand that the next iteration needs"]


def test_a_carried_operand_must_wait_for_its_product():
    assert set(faults(loop([PRODUCT, WRITE, WAIT]))) == {"0x30 overwrites an operand of a running product"}
