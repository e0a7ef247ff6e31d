"""Write an expression's gradients as expressions, so that each is one fused pass too."""

import ast
from collections.abc import Iterator
from functools import lru_cache

from slowcase_kernels.elementwise.expression import MAX_LENGTH, Node, Operation, evaluate, names_in, parse

GRADIENT = "_gradient"  # the name of the result's gradient
# The gradient of each operand, from the result's gradient g, the operands a and b, and the result y.
RULES = {
    "+": ("{g}", "{g}"),
    "-": ("{g}", "(-{g})"),
    "*": ("({g} * {b})", "({g} * {a})"),
    "/": ("({g} / {b})", "(-{g} * ({y} / {b}))"),
    "neg": ("(-{g})",),
    "exp": ("({g} * {y})",),
    "log": ("({g} / {a})",),
    "sqrt": ("({g} / (2 * {y}))",),
    "rsqrt": ("(-0.5 * {g} * {y} ** 3)",),
    "sin": ("({g} * cos({a}))",),
    "cos": ("({g} * -sin({a}))",),
    "erf": ("(1.1283791670955126 * exp(-{a} ** 2) * {g})",),
    "tanh": ("tanh_backward({g}, {y})",),
    "sigmoid": ("sigmoid_backward({g}, {y})",),
    "relu": ("relu_backward({g}, {a})",),
    "silu": ("silu_backward({g}, {a})",),
    "gelu": ("gelu_backward({g}, {a})",),
}


def _text(node: Node) -> str:
    """Write a tree as an expression that `parse` reads back."""
    if not isinstance(node, Operation):
        return node if isinstance(node, str) else f"({ast.unparse(ast.Constant(node))})"
    operands = list(map(_text, node.operands))
    if node.symbol == "neg":
        return f"(-{operands[0]})"
    if node.symbol == "pow" or not node.symbol.isidentifier():
        return f"({operands[0]} {node.symbol.replace('pow', '**')} {operands[1]})"
    return f"{node.symbol}({', '.join(operands)})"


def _rules(node: Operation) -> tuple[str, ...]:
    """Return a template of each operand's gradient. Raise ValueError where there is none."""
    if node.symbol == "pow" and not names_in(node.operands[1]):
        power = evaluate(node.operands[1], {})
        if power:
            lowered = "{a}" if power == 2 else f"{{a}} ** {_text(power - 1)}"
            return f"({{g}} * ({_text(power)} * {lowered}))", ""
    if node.symbol not in RULES:
        raise ValueError(f"{node.symbol} has no rule.")
    return RULES[node.symbol]


def _terms(node: Node, gradient: str) -> Iterator[tuple[str, str]]:
    """Apply the chain rule: yield a name and a term of its gradient, for each place where a name stands."""
    if len(gradient) > MAX_LENGTH:
        raise ValueError("The gradient is too long.")
    if isinstance(node, str):
        yield node, gradient
    elif isinstance(node, Operation) and names_in(node):
        parts = dict(zip("ab", map(_text, node.operands), strict=False))
        for operand, rule in zip(node.operands, _rules(node), strict=True):
            yield from _terms(operand, rule.format(g=gradient, y=_text(node), **parts))


@lru_cache(maxsize=1024)
def of(expression: str) -> dict[str, tuple[str, list[str]]]:
    """Return each name's gradient, and the names that this reads. It is empty if one cannot be written."""
    tree = parse(expression)
    terms: dict[str, list[str]] = {}
    if GRADIENT in names_in(tree):
        return {}
    try:
        for name, term in _terms(tree, GRADIENT):
            terms.setdefault(name, []).append(term)
        sums = {name: " + ".join(summands) for name, summands in terms.items()}
        return {name: (text, sorted(names_in(parse(text)))) for name, text in sums.items()}
    except ValueError:
        return {}
