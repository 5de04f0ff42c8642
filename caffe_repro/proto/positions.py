"""Where each field stands in a prototxt. Protobuf's own parser keeps no positions."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from caffe_repro import limits
from caffe_repro.errors import CaffeReproError, Location, StrPath

# An unclosed string runs to the end of its line, so that no text is scanned twice.
_COMMENT_OR_STRING = r"""\#.*|"(?:[^"\\\n]|\\.)*+"?|'(?:[^'\\\n]|\\.)*+'?"""
_TOKEN = re.compile(_COMMENT_OR_STRING + r"|[-+.\w]+|[{}<>\[\]]")
_BRACKET = re.compile(_COMMENT_OR_STRING + r"|([{<])|([}>])")

# Protobuf strings cannot hold surrogates, so bytes that were not UTF-8 ride in private-use characters.
HIDE_RAW_BYTES = {0xDC00 + byte: 0xF700 + byte for byte in range(0x80, 0x100)}
_RESTORE_RAW_BYTES = {hidden: raw for raw, hidden in HIDE_RAW_BYTES.items()}


@dataclass(slots=True)
class Span:
    """One value in the text: its line, and its token if it is a scalar or its fields if it is a message."""

    line: int | None
    token: str = ""
    fields: dict[str, list["Span"]] = field(default_factory=dict)

    def text_of(self, name: str) -> str:
        return self.fields[name][0].token.strip("\"'") if self.fields.get(name) else ""


def scan(lines: Sequence[str]) -> Span:
    """The tree of positions. It accepts any text: judging the syntax is protobuf's job."""
    current = root = Span(None)
    enclosing: list[tuple[Span, list[Span] | None]] = []
    values: list[Span] | None = None  # of the field that awaits a value
    in_list = False
    name_line = 0
    for line, token in _tokens(lines):
        if token in "}>":
            current, values = enclosing.pop() if enclosing else (root, None)
            in_list = values is not None
        elif token in "[]":
            in_list = token == "["
            values = values if in_list else None
        elif values is None:
            if token[0] not in "\"'{<":  # a string here continues the one before it
                values, name_line = current.fields.setdefault(token, []), line
        else:
            value = Span(line if in_list else name_line, token)
            values.append(value)
            values = values if in_list else None
            if token in "{<":
                enclosing.append((current, values))
                current, values, in_list = value, None, False
    return root


def check_limits(text: str, path: StrPath) -> None:
    """In one pass that builds nothing."""
    depth = blocks = 0
    for bracket in _BRACKET.finditer(text):
        if bracket[1]:
            blocks, depth = blocks + (depth == 0), depth + 1
        elif bracket[2]:
            depth = max(0, depth - 1)
        if depth > limits.NESTING or blocks > limits.LAYERS:
            problem = (
                f"blocks nest over {limits.NESTING} deep" if depth > 1 else f"it has over {limits.LAYERS:,} layers"
            )
            raise CaffeReproError(
                f"{problem}, which is the limit", Location(path, text.count("\n", 0, bracket.end()) + 1)
            )


def _tokens(lines: Sequence[str]) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(lines, start=1):
        for token in _TOKEN.findall(line):
            if token[0] != "#":
                yield number, token


@dataclass(frozen=True)
class Origin:
    """Where a message came from, for errors and for the paths that it names."""

    path: Path
    lines: Sequence[str] = field(default=(), repr=False, compare=False)
    span: Span = field(default_factory=lambda: Span(None), repr=False, compare=False)
    part: str | None = None

    def at(self, name: str, index: int = 0) -> "Origin":
        """The origin of a field, or this one if the field is not written out."""
        values = self.span.fields.get(name, [])
        return replace(self, span=values[index]) if index < len(values) else self

    def of_layer(self, name: str, type_name: str) -> "Origin":
        return replace(self, part=f'layer "{name}" ({type_name})' if type_name else f'layer "{name}"')

    @property
    def location(self) -> Location:
        line = self.span.line
        return Location(self.path, line, self.part, self.lines[line - 1].rstrip() if line else None)

    def error(self, problem: str, hint: str | None = None) -> CaffeReproError:
        return CaffeReproError(problem, self.location, hint)

    def candidates(self, written: str) -> list[Path]:
        """What a path in this file may mean: first Caffe's reading, then beside the file."""
        path = Path(written.translate(_RESTORE_RAW_BYTES))
        return list(dict.fromkeys([path, self.path.parent / path]))

    def find(self, written: str, what: str, hint: str | None = None) -> Path:
        if not written:
            raise self.error(f"no {what} is named", hint)
        candidates = self.candidates(written)
        for path in candidates:
            if path.exists():
                return path
        tried = " and ".join(dict.fromkeys(str(path.absolute()) for path in candidates))
        raise MissingFileError(f'{what} "{written}" not found; tried {tried}', self.location, hint)


class MissingFileError(CaffeReproError):
    """A file that a prototxt names is absent. Descriptions go on without it."""
