"""How the library reports long work without knowing who is watching."""

from collections.abc import Iterable
from typing import Protocol, TypeVar

Item = TypeVar("Item")


class Tracker(Protocol):
    def __call__(self, items: Iterable[Item], total: int, description: str, /) -> Iterable[Item]: ...


def untracked(items: Iterable[Item], total: int, description: str) -> Iterable[Item]:
    return items
