"""Damages a valid program the way a slip of the hand would: a wrong rank, type, argument, name or scope."""

import ast
import copy

NUMBERS = (0, 1, -1, 2, 3, 17, 1000, 1 << 21, 2.5)
JUNK = ("None", "'text'", "1.5", "-3", "0", "()", "(2, 2)", "[1]", "True", "T.float16", "T")
TYPES = ("float32", "int32", "float16", "bool", "uint8", "uint32", "float8_e4m3", "int64", "float33", "")
FUNCTIONS = (
    *("alloc_shared", "alloc_fragment", "alloc_local", "alloc_var", "Parallel", "serial", "Pipelined", "vectorized"),
    *("copy", "fill", "clear", "gemm", "reduce_sum", "cumsum", "atomic_add", "reshape", "cast", "exp", "Kernel"),
    "cpoy",
)


def damaged(source, random):
    tree = ast.parse(source)
    function = tree.body[-1]
    kind, change = random.choice(DAMAGES)
    body = [node for part in function.body for node in ast.walk(part)]
    annotations = [node for arg in function.args.args for node in ast.walk(arg.annotation)]
    # Python itself evaluates annotations, and reports a wrong name there.
    node = random.choice(list(filter(kind, body + [x for x in annotations if not _is((ast.Name, ast.Attribute))(x)])))
    change(node, random, sorted({x.id for x in body if isinstance(x, ast.Name)}) if node in body else ["m", "T"])
    text = ast.unparse(ast.fix_missing_locations(tree)) + "\n"
    try:
        compile(text, "damaged", "exec")
    except SyntaxError:
        return damaged(source, random)
    return text


def _constant(kind):
    return lambda node: isinstance(node, ast.Constant) and type(node.value) is kind


def _is(kind):
    return lambda node: isinstance(node, kind)


def _set(field, choices):
    return lambda node, random, names: setattr(node, field, random.choice(choices or names))


def _rearrange(items, random, extra):
    """Drops, doubles, swaps, replaces or adds an item."""
    at, other = random.randrange(len(items)), random.randrange(len(items))
    action = random.choice(("drop", "double", "swap", "replace", "add"))
    if action == "swap":
        items[at], items[other] = items[other], items[at]
    else:
        new = {"drop": [], "double": [items[at], copy.deepcopy(items[at])], "replace": [extra]}
        items[at : at + 1] = new.get(action, [items[at], extra])


def _junk(random, names):
    return ast.parse(random.choice(random.choice((JUNK, names))), mode="eval").body


def _arguments(call, random, names):
    if call.keywords and random.random() < 0.5:
        keyword = random.choice(call.keywords)
        keyword.arg, keyword.value = random.choice(((keyword.arg, _junk(random, names)), ("axis", keyword.value)))
    elif call.args:
        _rearrange(call.args, random, _junk(random, names))
    else:
        call.args.append(_junk(random, names))


def _indices(subscript, random, names):
    indices = subscript.slice.elts if isinstance(subscript.slice, ast.Tuple) else [subscript.slice]
    _rearrange(indices, random, random.choice((_junk(random, names), ast.Slice())))
    subscript.slice = indices[0] if len(indices) == 1 else ast.Tuple(indices, ast.Load())


def _statements(holder, random, names):
    """Moves a statement into the block before it or out of its own, or drops or doubles one."""
    body = holder.body
    at = random.choice([at for at, stmt in enumerate(body) if hasattr(stmt, "body")] or [None])
    if at is None or random.random() < 0.4:
        _rearrange(body, random, ast.Pass())
    elif at + 1 < len(body) and random.random() < 0.5:
        body[at].body.append(body.pop(at + 1))
    else:
        body.insert(at + 1, body[at].body.pop())


DAMAGES = (
    (_constant(int), _set("value", NUMBERS)),
    (_constant(str), _set("value", TYPES)),
    (_is(ast.Name), _set("id", ())),
    (_is(ast.Attribute), _set("attr", FUNCTIONS)),
    (_is(ast.BinOp), _set("op", (ast.Div(), ast.Pow(), ast.LShift(), ast.MatMult(), ast.BitAnd(), ast.Sub()))),
    (_is(ast.Call), _arguments),
    (_is(ast.Call), _arguments),
    (_is(ast.Subscript), _indices),
    (_is(ast.Tuple), lambda node, random, names: _rearrange(node.elts, random, _junk(random, names))),
    (_is((ast.With, ast.For, ast.If)), _statements),
)
