"""Aligned text. Cells are never wrapped or cut, so a piped table keeps every digit."""

import re

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from caffe_repro.reports.document import Cell, Document, Facts, Heading, Paragraph, Status, Table, cell_text

_STYLES: dict[Status | None, str] = {"good": "green", "bad": "bold red", "muted": "dim", None: ""}
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


def show(document: Document, console: Console) -> None:
    def line(text: str, style: str = "") -> None:
        console.print(Text(text, style), soft_wrap=True)

    line(_plain(document.title), "bold")
    for block in (*document.blocks, *document.summary):
        match block:
            case Heading():
                line("\n" + _plain(block.text), "bold")
            case Paragraph():
                line("\n" + _plain(block.text), _STYLES[block.status])
            case Facts():
                line("".join(f"\n{_plain(label)}: {_plain(value)}" for label, value in block.items.items()))
            case Table() if not block.folded_under:
                header, *rows = _aligned(block)
                line("\n" + header, "bold")
                styled = (Text(row, _STYLES[block.statuses.get(index)]) for index, row in enumerate(rows))
                console.print(Text("\n").join(styled), soft_wrap=True)


def _aligned(table: Table) -> list[str]:
    rows = [[_plain(cell) for cell in row] for row in (table.columns, *table.rows)]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]

    def padded(column: int, cell: str) -> str:
        space = " " * (widths[column] - cell_len(cell))
        return cell + space if column < table.text_columns else space + cell

    return ["  ".join(padded(column, cell) for column, cell in enumerate(row)).rstrip() for row in rows]


def _plain(cell: Cell) -> str:
    return _UNPRINTABLE.sub("\ufffd", cell_text(cell))
