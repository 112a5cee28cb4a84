"""One-line changes to a Python file, and a sound rewriting of it."""

import ast
import copy
import io
import tokenize
from typing import NamedTuple

OTHER_OPERATOR = {ast.Add: ast.Sub, ast.Sub: ast.Add, ast.Mult: ast.Div, ast.Div: ast.Mult}
OTHER_FUNCTION = {
    **{"cos": "sin", "sin": "cos", "tanh": "sigmoid", "sigmoid": "tanh", "exp": "exp2"},
    **{"mean": "sum", "sum": "mean", "rsqrt": "sqrt", "sqrt": "rsqrt", "log": "log2"},
    **{"softmax": "log_softmax", "softplus": "relu", "silu": "gelu", "gelu": "silu"},
    **{"min": "max", "max": "min", "tril": "triu", "triu": "tril", "abs": "neg"},
}


class Change(NamedTuple):
    kind: str
    lines: range  # of the statement that holds it
    code: str  # the line as it now reads
    source: str  # the whole file


def variants(node, variables):
    """Each mistake that can be made in one expression, with its kind."""

    def changed(**fields):
        new = copy.copy(node)
        vars(new).update(fields)
        return new

    match node:
        case ast.BinOp(left, op, right):
            if type(op) in OTHER_OPERATOR:
                yield "operator", changed(op=OTHER_OPERATOR[type(op)]())
            yield "term left out", left
            yield "term left out", right
        case ast.UnaryOp(ast.USub(), ast.Constant(int() as axis)):
            yield "axis or constant", ast.Constant(-2 if axis == 1 else -1)
        case ast.UnaryOp(ast.USub(), operand):
            yield "operator", operand
        case ast.Constant(value) if type(value) in (int, float):
            yield "axis or constant", ast.Constant(value + 1 if type(value) is int else value * 1.1)
        case ast.Name(name, ast.Load()) if name in variables:
            for other in sorted(variables - {name}):
                yield "variable", ast.Name(other)
        case ast.Call(function, args):
            if len(args) > 1:
                yield "arguments swapped", changed(args=[*args[:-2], args[-1], args[-2]])
            if args:
                yield "call left out", args[0]
            if isinstance(function, ast.Attribute):
                yield "call left out", function.value
                if other := OTHER_FUNCTION.get(function.attr):
                    yield "function", changed(func=ast.Attribute(function.value, other))
            yield "factor added", ast.BinOp(node, ast.Mult(), ast.Constant(1.02))


def changes(source, lines_run):
    """Every change to one line of a statement that ran, as a function that makes it."""
    for function in ast.walk(ast.parse(source)):
        if not isinstance(function, ast.FunctionDef):
            continue
        names = [node for node in ast.walk(function) if isinstance(node, ast.Name)]
        for statement in ast.walk(function):
            is_simple = isinstance(statement, ast.Assign | ast.AugAssign | ast.Return)
            if not (is_simple and statement.value and statement.lineno in lines_run):
                continue
            nearby = (n for n in names if 0 <= statement.lineno - n.lineno < 6)
            variables = {n.id for n in nearby if isinstance(n.ctx, ast.Store)}
            for node in ast.walk(statement.value):
                if isinstance(node, ast.expr) and node.lineno == node.end_lineno:
                    for kind, new in variants(node, variables):
                        yield planted(source, statement, node, kind, new)


def planted(source, statement, node, kind, new):
    lines, text = source.splitlines(), ast.unparse(new)
    old = lines[node.lineno - 1].encode()
    text = f"({text})" if isinstance(new, ast.BinOp) and node is not statement.value else text
    code = (old[: node.col_offset] + text.encode() + old[node.end_col_offset :]).decode()
    lines[node.lineno - 1] = code
    span = range(statement.lineno, statement.end_lineno + 1)
    return Change(kind, span, code.strip(), "\n".join(lines) + "\n")


def with_other_text(source):
    """No line reads as it did, so comparing the two files tells nothing."""
    lines = source.splitlines()
    for token in tokenize.generate_tokens(io.StringIO(source).readline):
        if token.type in (tokenize.NEWLINE, tokenize.NL) and token.line.strip():
            lines[token.start[0] - 1] += "  # ported"
    return "\n".join(lines) + "\n"


class OtherSteps(ast.NodeTransformer):
    """Reaches the same values by other operations, and gives each function other bytecode."""

    def visit_FunctionDef(self, node):
        self.generic_visit(node)
        node.body.insert(bool(ast.get_docstring(node)), self.parsed("_ported = None", node))
        return node

    def visit_Call(self, node):
        self.generic_visit(node)
        name, args = ast.unparse(node.func), [f"({ast.unparse(arg)})" for arg in node.args]
        if name == "torch.matmul" and len(args) == 2:
            return self.parsed(f"({args[1]}.mT @ {args[0]}.mT).mT.contiguous()", node).value
        if name == "torch.rsqrt" and len(args) == 1:
            return self.parsed(f"{args[0]}.sqrt().reciprocal()", node).value
        if name == "torch.cat" and args and isinstance(node.args[0], ast.Tuple):
            node.args[0] = self.parsed(f"[x.clone() for x in {args[0]}]", node).value
        return node

    @staticmethod
    def parsed(text, place):
        statement = ast.parse(text).body[0]
        for node in ast.walk(statement):
            ast.copy_location(node, place)
        return statement
