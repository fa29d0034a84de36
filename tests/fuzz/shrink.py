"""Shortens a failing program."""

import ast
import copy


def shrink(source, still_fails):
    """Drops statements, options and operands for as long as `still_fails(source)` holds."""
    tree = ast.parse(source)
    for edits in (_statement_edits, _option_edits, _statement_edits, _operand_edits, _statement_edits):
        for holder, key, replacement in edits(tree):
            kept = copy.copy(holder)
            holder[key] = replacement
            if (candidate := _text(tree)) and still_fails(candidate):
                source = candidate
            else:
                holder.clear()
                (holder.update if isinstance(holder, dict) else holder.extend)(kept)
    return source


def _statement_edits(tree):
    for node in ast.walk(tree.body[-1].body[0]) if isinstance(tree.body[-1].body[0], ast.With) else ():
        for body in (getattr(node, name, None) for name in ("body", "orelse")):
            for stmt in reversed(list(body)) if isinstance(body, list) else ():
                for replacement in ([], *([stmt.body] if hasattr(stmt, "body") else [])):
                    if stmt in body:
                        yield body, slice(at := body.index(stmt), at + 1), replacement


def _option_edits(tree):
    options = vars(tree.body[1])
    for name in ast.literal_eval(options["value"]):
        others = {key: value for key, value in ast.literal_eval(options["value"]).items() if key != name}
        yield options, "value", ast.parse(repr(others), mode="eval").body


def _operand_edits(tree):
    for stmt in ast.walk(tree.body[-1]):
        while isinstance(stmt, ast.Assign | ast.AugAssign):
            value = stmt.value
            parts = [] if isinstance(value, ast.Subscript) else ast.iter_child_nodes(value)
            for part in (x for x in parts if isinstance(x, ast.Call | ast.BinOp | ast.Subscript | ast.IfExp)):
                if stmt.value is value:
                    yield vars(stmt), "value", part
            if stmt.value is value:
                break


def _text(tree):
    """The source without the parameters that it no longer uses, or None if it is not Python."""
    try:
        tree = ast.parse(ast.unparse(tree))
    except SyntaxError:
        return None
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    tree.body[-1].args.args = [arg for arg in tree.body[-1].args.args if arg.arg in used]
    return ast.unparse(tree) + "\n"
