"""TileLang's names for the keys of `pass_configs`."""

from __future__ import annotations

import enum

from tl2triton.runtime.pass_configs import IGNORED, OBEYED, REFUSED

_IRREGULAR = {
    "tl.disable_safe_memory_legalize": "TL_DISABLE_SAFE_MEMORY_ACCESS",
    "tl.dump_ir_path": "TL_DUMP_IR_DIR",
    "tirx.disable_cse_tir": "TIR_DISABLE_CSE",
    "tir.enable_equiv_terms_in_cse_tir": "TIR_ENABLE_EQUIV_TERMS_IN_CSE",
}
_SIMPLIFIER_OPTIONS = """
    apply_constraints_to_boolean_branches convert_boolean_to_and_of_ors propagate_knowns_to_prove_conditional
    propagate_knowns_to_simplify_expressions transitively_prove_inequalities
"""
_KEYS = {
    **{
        _IRREGULAR.get(key, key.replace("tirx.", "tir.").replace(".", "_").upper()): key
        for key in (*OBEYED, *REFUSED, *IGNORED)
    },
    **{f"TL_SIMPLIFY_{key.upper()}": key for key in _SIMPLIFIER_OPTIONS.split()},
    "TL_SIMPLIFY_ENABLE_LET_INLINE": "enable_simplify_let_inline",
}

PassConfigKey = enum.Enum("PassConfigKey", _KEYS, type=str, module=__name__)  # type: ignore[misc]
