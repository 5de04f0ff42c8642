"""The one error type that users see. Any other exception is a bug and keeps its traceback."""

import difflib
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

StrPath = str | os.PathLike[str]

_LONGEST_EXCERPT = 160


@dataclass(frozen=True)
class Location:
    """A place in a user's file."""

    path: StrPath
    line: int | None = None
    part: str | None = None  # such as 'layer "conv1" (Convolution)'
    excerpt: str | None = None

    def __str__(self) -> str:
        place = f"{self.path}:{self.line}" if self.line else f"{self.path}"
        return f"{place}: {self.part}" if self.part else place


class CaffeReproError(Exception):
    """Something is wrong with an input or the machine: says where, what, and what to try."""

    def __init__(self, problem: str, where: Location | StrPath | None = None, hint: str | None = None):
        super().__init__(problem, where, hint)
        self.problem = problem
        self.where = where if where is None or isinstance(where, Location) else Location(where)
        self.hint = hint

    def __str__(self) -> str:
        lines = [f"{self.where}: {self.problem}" if self.where else self.problem]
        if self.where and self.where.excerpt:
            lines.append(f"  {self.where.line} | {self.where.excerpt[:_LONGEST_EXCERPT]}")
        if self.hint:
            lines.append(f"hint: {self.hint}")
        return "\n".join(lines)


def all_at_once(errors: list[CaffeReproError], what: str) -> CaffeReproError:
    """One error that lists several, so that a file is not mended one line per run."""
    if len(errors) == 1:
        return errors[0]
    items = [f"\n  {e.where}: {e.problem}" + (f" ({e.hint})" if e.hint else "") for e in errors]
    return CaffeReproError(f"{len(errors)} {what}:{''.join(items)}")


def did_you_mean(name: str, known: Iterable[str]) -> str | None:
    by_lower_case = {candidate.lower(): candidate for candidate in known}
    nearest = difflib.get_close_matches(name.lower(), by_lower_case, n=1)
    return f'did you mean "{by_lower_case[nearest[0]]}"?' if nearest else None


def counted(count: int, noun: str) -> str:
    """Such as "1 class", "1,000 classes" and "2 axes"."""
    plural = noun.removesuffix("is") + ("es" if noun.endswith(("s", "ch", "x")) else "s")
    return f"{count:,} {noun if count == 1 else plural}"


def some_of(names: Iterable[object], most: int = 6) -> str:
    """A list short enough for a message."""
    texts = [str(name) for name in names]
    rest = f" and {len(texts) - most:,} more" if len(texts) > most else ""
    return ", ".join(texts[:most]) + rest if texts else "none"


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Wraps the imports of an optional feature."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise CaffeReproError(
            f"this feature needs the package {error.name}, which is not installed",
            hint=f'in the caffe-repro checkout, run: pip install ".[{extra}]"',
        ) from error
