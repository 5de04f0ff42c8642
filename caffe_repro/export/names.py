"""Caffe's names may hold any character. These functions make them safe to stand in Python source."""

import keyword
import re
from collections.abc import Container


def escaped(text: str) -> str:
    """Plain text in a comment, in a docstring or between double quotes."""
    shown = (char if char.isprintable() and char != "\\" else char.encode("unicode_escape").decode() for char in text)
    return "".join(shown).replace('"', '\\"')


def quoted(text: str) -> str:
    return f'"{escaped(text)}"'


def identifier(text: str, fallback: str) -> str:
    name = "_".join(re.findall("[A-Za-z0-9]+", text))
    if not name[:1].isalpha():
        name = f"{fallback}_{name}".rstrip("_")
    return f"{name}_" if keyword.iskeyword(name) else name


def unused(name: str, taken: Container[str]) -> str:
    candidate, number = name, 1
    while candidate in taken:
        number += 1
        candidate = f"{name}_{number}"
    return candidate
