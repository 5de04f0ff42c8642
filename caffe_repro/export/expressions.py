"""A traced call as a Python expression, spelt as a person would spell it."""

import inspect
import math
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from caffe_repro.export.ir import Call, Constant, DeviceOf, Operand, Size, Variable
from caffe_repro.export.names import quoted
from caffe_repro.export.support import refusal
from caffe_repro.layers.forks.standalone import Standalone

LINE_WIDTH = 120

_COMPARISON, _OR, _AND, _SUM, _PRODUCT, _UNARY, _POWER, _ATOM = range(8)
_OPERATORS = {
    "add": ("+", _SUM),
    "sub": ("-", _SUM),
    "mul": ("*", _PRODUCT),
    "div": ("/", _PRODUCT),
    "truediv": ("/", _PRODUCT),
    "floordiv": ("//", _PRODUCT),
    "mod": ("%", _PRODUCT),
    "matmul": ("@", _PRODUCT),
    "pow": ("**", _POWER),
    "and": ("&", _AND),
    "or": ("|", _OR),
    "eq": ("==", _COMPARISON),
    "ne": ("!=", _COMPARISON),
    "lt": ("<", _COMPARISON),
    "le": ("<=", _COMPARISON),
    "gt": (">", _COMPARISON),
    "ge": (">=", _COMPARISON),
}
_PREFIXES = {"neg": "-", "invert": "~"}


@dataclass(frozen=True)
class Code:
    text: str
    precedence: int = _ATOM
    head: str = ""  # of a call, with its arguments, so that a long one can be broken into lines
    arguments: tuple[str, ...] = ()

    def binding(self, precedence: int) -> str:
        return self.text if self.precedence >= precedence else f"({self.text})"

    def lines(self, prefix: str, indent: str) -> list[str]:
        if len(indent + prefix + self.text) <= LINE_WIDTH or not self.arguments:
            return [indent + prefix + self.text]
        inner = (line for argument in self.arguments for line in _wrapped(f"{argument},", f"{indent}    "))
        return [f"{indent}{prefix}{self.head}(", *inner, f"{indent})"]


def _wrapped(argument: str, indent: str) -> list[str]:
    """Inside a call's brackets, any space that is not in a string may become a line break."""
    if '"' in argument:
        return [indent + argument]
    return textwrap.wrap(
        argument,
        LINE_WIDTH,
        initial_indent=indent,
        subsequent_indent=f"{indent} ",
        break_long_words=False,
        break_on_hyphens=False,
    )


class Speller:
    def __init__(self, operand: Callable[[Operand], Code]):
        self._operand = operand

    def call(self, call: Call) -> Code:
        try:
            return self._call(call.function, call.args, _without_defaults(call.function, call.kwargs))
        except _UnspellableError as error:
            raise refusal(call.node, f"its forward pass uses {error}, which cannot be written as source") from None

    def _call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Code:
        if isinstance(function, Standalone):
            return self.invocation(function.function.__name__, args, kwargs)
        path = torch.overrides.resolve_name(function)
        if not path:
            raise _UnspellableError(getattr(function, "__name__", "an unknown function"))
        if not path.startswith("torch.Tensor."):
            usual = path.replace("torch.nn.functional.", "F.").replace("torch.functional.", "torch.")
            return self.invocation(usual, args, kwargs)

        method, owner = path.removeprefix("torch.Tensor."), self.value(args[0]).binding(_ATOM)
        bare = method.strip("_")
        if method.endswith(".__get__"):
            return Code(f"{owner}.{method.removesuffix('.__get__')}")
        if bare == "getitem":
            return Code(f"{owner}[{self._index(args[1])}]")
        if bare in _PREFIXES:
            return Code(_PREFIXES[bare] + self.value(args[0]).binding(_UNARY), _UNARY)
        if len(args) == 2 and not kwargs:
            if bare in _OPERATORS:
                return self._operation(bare, *args)
            if method.startswith("__r") and bare[1:] in _OPERATORS:
                return self._operation(bare[1:], *args[::-1])
            if method.startswith("__i") and bare[1:] in _OPERATORS:
                return self._operation(bare[1:], *args)
        # A variable holds one value for good, so an in-place method becomes its plain twin.
        if bare != method and not hasattr(torch.Tensor, bare):
            raise _UnspellableError(f"Tensor.{method}")
        return self.invocation(f"{owner}.{bare}", args[1:], kwargs)

    def _operation(self, name: str, left: Any, right: Any) -> Code:
        symbol, precedence = _OPERATORS[name]
        chains = precedence not in (_POWER, _COMPARISON)
        sides = self.value(left).binding(precedence + (not chains)), self.value(right).binding(precedence + 1)
        return Code(f" {symbol} ".join(sides), precedence)

    def invocation(self, head: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Code:
        arguments = [self.value(arg).text for arg in args]
        arguments += [f"{name}={self.value(value).text}" for name, value in kwargs.items()]
        return Code(f"{head}({', '.join(arguments)})", _ATOM, head, tuple(arguments))

    def _index(self, index: Any) -> str:
        if isinstance(index, tuple) and len(index) > 1:
            return ", ".join(map(self._index, index))
        if isinstance(index, slice):
            parts = ("" if part is None else self.value(part).text for part in (index.start, index.stop, index.step))
            return ":".join(parts).removesuffix(":")
        return self._index(index[0]) if isinstance(index, tuple) and index else self.value(index).text

    def value(self, value: Any) -> Code:
        if isinstance(value, Variable | Constant):
            return self._operand(value)
        if isinstance(value, Size):
            return self._size(value)
        if isinstance(value, DeviceOf):
            return Code(f"{self._operand(value.of).binding(_ATOM)}.device")
        if isinstance(value, list | tuple):
            items = ", ".join(self.value(item).text for item in value)
            return Code(f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})")
        text = _literal(value)
        return Code(text, _UNARY if text.startswith("-") else _ATOM)

    def _size(self, size: Size) -> Code:
        factors = [f"{self._operand(size.of).binding(_ATOM)}.shape[{axis}]" for axis in size.axes]
        text = " * ".join(factors if size.scale == 1 else [str(size.scale), *factors])
        if size.offset:
            return Code(f"{text} {'+' if size.offset > 0 else '-'} {abs(size.offset)}", _SUM)
        return Code(text, _PRODUCT if " * " in text else _ATOM)


class _UnspellableError(Exception):
    pass


def _literal(value: Any) -> str:
    if isinstance(value, str):
        return quoted(value)
    if isinstance(value, float):
        if not math.isfinite(value):
            return f'float("{value}")'
        # A prototxt's 1e-05 arrives as 9.999999747378752e-06, which is the same float32.
        is_float32 = abs(value) < 1e38 and float(np.float32(value)) == value
        return repr(float(str(np.float32(value))) if is_float32 else float(value))
    if value is None or isinstance(value, int | torch.dtype | torch.memory_format):
        return repr(value)
    if value is Ellipsis:
        return "..."
    raise _UnspellableError(f"an argument of type {type(value).__name__}")


def _without_defaults(function: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Torch's Python wrappers hand a tracer every option, whether or not the layer gave it."""
    if not inspect.isfunction(function):
        return kwargs
    defaults = {name: parameter.default for name, parameter in inspect.signature(function).parameters.items()}
    return {name: value for name, value in kwargs.items() if name not in defaults or value != defaults[name]}
