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


def listing(*lines):
    """A line may start with `label:`, and a branch names one."""
    lines = [line.rpartition(": ") for line in ("UMOV UR6, 0x1", "UMOV UR7, 0x1", *lines)]
    labels = {label: f"{16 * n:#x}" for n, (label, _, _) in enumerate(lines) if label}
    return "\n".join(f"/*{16 * n:04x}*/  {line.format(**labels)} ;" for n, (_, _, line) in enumerate(lines))


USE = "FADD R10, R153, R10"
SPIN = ("spin: SYNCS.PHASECHK.TRANS64.TRYWAIT P1, [UR8], R3", "@!P1 BRA {spin}", "BRA {back}")
LOST, EARLY = "overwrites an operand that the next iteration needs", "overwrites an operand of a running product"


def kinds(text):
    return {fault.partition(" ")[2] for fault in faults(text)}


def test_a_carried_operand_may_move_to_the_registers_of_the_last_product():
    moves = ["MOV R25, R153", "IMAD.MOV.U32 R61, RZ, RZ, R25"]
    last = "HGMMA.64x8x16.F32 R88, R60, gdesc[UR4], R88, gsb0"
    assert faults(loop([PRODUCT, WAIT, WRITE], [*moves, last, WAIT])) == []
    assert kinds(loop([PRODUCT, WAIT, WRITE], [*moves, "STS [R2], R61"])) == {LOST}


@pytest.mark.parametrize("order", [1, -1])
def test_another_role_is_not_what_follows_a_loop(order):
    consumer = (f"top: {PRODUCT}", WAIT, WRITE, "@P0 BRA {top}", "BRA {dispatch}")
    first, second = (consumer, (USE, "BRA {dispatch}"))[::order]
    assert faults(listing("dispatch: @P2 EXIT", "BRX R2 -0x40", *first, *second)) == []


def test_a_fault_in_a_role_is_found():
    role = (f"top: {PRODUCT}", WAIT, WRITE, USE, "@P0 BRA {top}", "BRA {dispatch}")
    assert kinds(listing("dispatch: @P2 EXIT", "BRX R2 -0x40", "BRA {dispatch}", *role)) == {LOST}


def test_a_wait_out_of_line_is_no_loop_of_products():
    code = ("@!P1 BRA {spin}", f"back: {PRODUCT}", WAIT, WRITE, USE, "BRA {end}", *SPIN, "end: EXIT")
    assert faults(listing(*code)) == []


def test_code_out_of_line_belongs_to_its_loop():
    code = (f"top: {PRODUCT}", "@!P1 BRA {aside}", f"back: {WAIT}", "@P0 BRA {top}", "EXIT")
    assert kinds(listing(*code, f"aside: {WRITE}", USE, *SPIN)) == {LOST, EARLY}


def test_a_loop_may_hold_an_exit():
    assert kinds(loop([PRODUCT, WAIT, WRITE, USE, "@P3 EXIT"])) == {LOST}


def test_the_arms_of_a_branch_do_not_follow_each_other():
    arms = ("top: @P1 BRA {other}", WRITE, PRODUCT, "BRA {join}", "other: MOV R153, RZ", USE)
    assert faults(listing(*arms, f"join: {WAIT}", "@P0 BRA {top}", "EXIT")) == []


def test_a_wait_under_a_branch_protects_only_its_arm():
    assert kinds(listing(PRODUCT, "@P1 BRA {join}", WAIT, f"join: {WRITE}", "EXIT")) == {EARLY}


def test_an_operand_may_be_made_for_each_run_of_an_inner_loop():
    inner = (f"inner: {PRODUCT}", WAIT, "@P0 BRA {inner}", "FMUL R153, R8, R9", USE)
    assert faults(listing(f"outer: {WRITE}", *inner, "@P1 BRA {outer}", "EXIT")) == []
    assert kinds(listing(WRITE, "outer: NOP", *inner, "@P1 BRA {outer}", "EXIT")) == {LOST}


def test_an_inner_loop_may_carry_an_operand_from_one_run_to_the_next():
    inner = (f"inner: {PRODUCT}", WAIT, WRITE, "@P0 BRA {inner}")
    assert faults(listing(WRITE, "outer: NOP", *inner, "@P1 BRA {outer}", "EXIT")) == []


def test_one_products_result_may_be_the_next_ones_operand():
    first = "HGMMA.64x16x16.F16 R152, gdesc[UR4], RZ, !UPT, gsb0"
    body = (f"top: {first}", WAIT, PRODUCT, WAIT, WRITE, USE, "@P0 BRA {top}", "EXIT")
    assert faults(listing("UMOV UR4, 0x1", "UMOV UR5, 0x1", *body)) == []


def test_a_wait_may_leave_the_last_group_running():
    other, all_but_one = PRODUCT.replace("R152", "R160"), WAIT.replace("0x0", "0x1")
    assert faults(loop([WRITE, PRODUCT, other, all_but_one])) == []
    assert kinds(loop([WRITE, other, PRODUCT, all_but_one])) == {EARLY}


@pytest.mark.parametrize("operands", ["R152, gdesc[UR4], R24, R33, 0x1", "R152, gdesc[UR4].tnspB, R24, UP0, R33"])
def test_a_sparse_product_needs_its_places(operands):
    sparse = f"HGMMA.SP.64x8x32.F32 R24, {operands}, gsb0"
    assert faults(loop([sparse, WAIT, "LDS R33, [R2]"])) == []
    assert kinds(loop([sparse, WAIT, "LDS R33, [R2]", "STS [R3], R33"])) == {LOST}
    assert kinds(loop([sparse, "LDS R33, [R2]", WAIT])) == {EARLY}


def test_a_descriptor_is_set_by_what_runs_first_not_by_what_is_listed_first():
    product, sets = "HGMMA.64x8x16.F32 R24, R152, gdesc[UR8], R24, gsb0", ("UMOV UR10, 0x1", "UMOV UR11, 0x1")
    assert faults(listing("BRA {later}", f"back: {product}", "EXIT", "later: NOP", *sets, "BRA {back}")) == []
    unset = listing("@P0 BRA {role}", *sets, "EXIT", f"role: {product}", "EXIT")
    assert faults(unset) == ["the product at 0x60 has a descriptor that was never set"]


def test_a_group_is_empty_only_if_no_path_holds_a_product():
    close = "close: HGMMA.64x8x16.F16 RZ, gdesc[URZ], RZ, !UPT, gsb0"
    aside = ("WARPGROUP.ARRIVE", "@P0 BRA {aside}", close, "EXIT", f"aside: {PRODUCT}", "BRA {close}")
    assert faults(listing(*aside), products=1) == []
    empty = listing("WARPGROUP.ARRIVE", close, "EXIT")
    assert faults(empty, products=1) == ["the group at 0x20 holds no product", "a product is missing"]
