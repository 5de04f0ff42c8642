"""A report as data. Everything in it is plain text, and each renderer escapes it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

Status = Literal["good", "bad", "muted"]
Cell = str | int | None  # integers get thousands separators


@dataclass(frozen=True)
class Heading:
    text: str


@dataclass(frozen=True)
class Paragraph:
    text: str
    status: Status | None = None


@dataclass(frozen=True)
class Facts:
    """Labelled headline values."""

    items: dict[str, Cell]


@dataclass(frozen=True)
class Table:
    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    text_columns: int = 1  # this many, from the left, are words; the rest are aligned as numbers
    statuses: dict[int, Status] = field(default_factory=dict)  # by row
    folded_under: str | None = None  # a title to fold the table under; a terminal leaves such tables out


@dataclass(frozen=True)
class Figure:
    """A picture, drawn by a template that escapes `values`. Only HTML shows it."""

    caption: str
    template: str
    values: dict[str, object]


Block = Heading | Paragraph | Facts | Table | Figure


@dataclass(frozen=True)
class Document:
    title: str
    blocks: Sequence[Block]
    summary: Sequence[Block] = ()  # where the eye lands: at the top of a page, and at the end of text


def cell_text(cell: Cell) -> str:
    return "" if cell is None else f"{cell:,}" if isinstance(cell, int) else cell
