"""GitHub-flavoured Markdown."""

import re
from collections.abc import Iterable

from caffe_repro.reports.document import Block, Cell, Document, Facts, Heading, Paragraph, Table, cell_text

_MARKUP = re.compile(r"[\\`*\[\]<>|&]|(?<![^\W_])_|_(?![^\W_])")  # an underscore inside a word is harmless


def markdown(document: Document) -> str:
    parts = [f"# {_escaped(document.title)}", *filter(None, map(_block, (*document.blocks, *document.summary)))]
    return "\n\n".join(parts) + "\n"


def _block(block: Block) -> str | None:
    match block:
        case Heading():
            return f"## {_escaped(block.text)}"
        case Paragraph():
            return _escaped(block.text)
        case Facts():
            return "\n".join(f"- {_escaped(label)}: {_escaped(value)}" for label, value in block.items.items())
        case Table():
            rule = "|" + "".join("---|" if i < block.text_columns else "--:|" for i in range(len(block.columns)))
            title = f"### {_escaped(block.folded_under)}\n\n" if block.folded_under else ""
            return title + "\n".join([_row(block.columns), rule, *map(_row, block.rows)])
    return None


def _row(cells: Iterable[Cell]) -> str:
    return "| " + " | ".join(map(_escaped, cells)) + " |"


def _escaped(cell: Cell) -> str:
    return _MARKUP.sub(r"\\\g<0>", cell_text(cell)).replace("\n", " ")
