"""`${calc:EXPRESSION}`: arithmetic on numbers and config keys. It runs no code."""

import ast
import math
import operator
import re
from collections.abc import Callable
from typing import Any

from hydra.core.override_parser.types import Quote, QuotedString
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import InterpolationResolutionError

Number = int | float

LONGEST_EXPRESSION = 500


def _power(base: Number, exponent: Number) -> Any:
    math.pow(base, exponent)  # fails at once where the power is huge or complex
    return base**exponent


def _round(value: Number, digits: int | None = None) -> Number:
    return round(value) if digits is None else round(float(value), digits)


OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: _power,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "min": min,
    "max": max,
    "abs": abs,
    "int": int,
    "round": _round,
    **{name: getattr(math, name) for name in ("floor", "ceil", "sqrt", "exp")},
    **{name: getattr(math, name) for name in ("log", "log2", "log10")},
}
ALLOWED = f"numbers, keys, + - * / // % ** and the functions {', '.join(FUNCTIONS)}"


def calculate(expression: str, value_of: Callable[[str], object]) -> Number:
    """Raises `ValueError` with the reason. `value_of` gives the value of a dotted key."""

    def evaluate(node: ast.expr) -> Number:
        value: object
        match node:
            case ast.Constant():
                value = node.value
            case ast.Name() | ast.Attribute() if re.fullmatch(r"[\w.]+", key := ast.unparse(node)):
                value = value_of(key)
            case ast.UnaryOp() if type(node.op) in OPERATORS:
                value = OPERATORS[type(node.op)](evaluate(node.operand))
            case ast.BinOp() if type(node.op) in OPERATORS:
                value = OPERATORS[type(node.op)](evaluate(node.left), evaluate(node.right))
            case ast.Call(func=ast.Name(id=name), keywords=[]) if name in FUNCTIONS:
                value = FUNCTIONS[name](*map(evaluate, node.args))
            case _:
                raise ValueError(f"{ast.unparse(node)} isn't allowed; it takes {ALLOWED}")
        if isinstance(value, bool) or not isinstance(value, int | float):
            raise ValueError(f"{ast.unparse(node)} is not a number")
        if not math.isfinite(value):  # for a huge integer, this raises the same error itself
            raise OverflowError
        return value

    if len(expression) > LONGEST_EXPRESSION:
        raise ValueError(f"it has more than {LONGEST_EXPRESSION} characters")
    try:
        return evaluate(ast.parse(expression.strip(), mode="eval").body)
    except (SyntaxError, RecursionError):
        raise ValueError(f"it can't be parsed; it takes {ALLOWED}") from None
    except OverflowError:
        raise ValueError("a value in it is too large") from None
    except (ZeroDivisionError, TypeError) as error:
        raise ValueError(str(error)) from None


def resolver() -> Callable[..., Number]:
    """The function that OmegaConf calls for `${calc:...}`."""
    under_way: list[str] = []

    def calc(*parts: object, _root_: DictConfig) -> Number:
        def value_of(key: str) -> object:
            if (value := OmegaConf.select(_root_, key, throw_on_missing=True)) is None:
                raise ValueError(f"{key} has no value")
            return value

        expression = ",".join(map(str, parts))
        under_way.append(expression)
        try:
            if expression in under_way[:-1]:
                raise ValueError("it depends on its own result")
            return calculate(expression, value_of)
        except InterpolationResolutionError:  # of a key that it reads
            raise
        except ValueError as error:
            raise InterpolationResolutionError(f"${{calc:{expression[:80]}}}: {error}") from None
        finally:
            under_way.pop()

    return calc


def quote_expressions(override: str) -> str:
    """Quote each value that is a `${calc:...}`, whose parentheses and braces Hydra would refuse."""

    def quoted(found: re.Match[str]) -> str:
        if found[1] is None:
            return found[0]
        expression = found[1].strip("'\"")
        return QuotedString(f'${{calc:"{expression}"}}', Quote.single).with_quotes()

    in_quotes = r"""'[^']*'|"[^"]*\""""
    value = r"(?<=[=,:\[ ])\$\{calc:((?:[^{}]|\{[^{}]*\})*)\}(?=$|[,\]} ])"
    return re.sub(f"{in_quotes}|{value}", quoted, override)
