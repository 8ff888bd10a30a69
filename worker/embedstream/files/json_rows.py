"""JSON Lines, JSON arrays, and maps that follow one another. A broken row costs only itself."""

import json
import re
from collections.abc import Iterator
from itertools import dropwhile
from typing import Any

from embedstream.files.fields import is_json_container
from embedstream.files.rows import MAX_ROW_CHARACTERS, TOO_DEEP, TOO_LONG, BadRow, Parsed, RowFault
from embedstream.files.text import BOM, Text, is_blank
from embedstream.messages.parse import LongNumber

BROKEN = "broken JSON"
_GAP = re.compile(rf"[\s,{BOM}\x1a\x1e]*")
_SAFE_DIGITS = 15
# A string cannot span lines, so a lost quote spoils no more than its own.
_TOKEN = re.compile(r'"(?:[^"\\\n]++|\\.?)*+"?|[{}\[\],:\n]')


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        raise RowFault("the JSON names one field twice")
    return mapping


# Not orjson, which rounds long numbers. Here they stay as they were written.
_DECODER = json.JSONDecoder(
    object_pairs_hook=_unique,
    parse_int=lambda digits: int(digits) if len(digits) <= _SAFE_DIGITS else LongNumber(digits),
    parse_float=lambda digits: float(digits) if len(digits) <= _SAFE_DIGITS else LongNumber(digits),
)


def read_json(text: Text, text_field: str) -> Iterator[Parsed | BadRow]:
    values = _line_values(text) if _is_one_to_a_line(text.head()) else _Stream(text).values()
    for line, value in values:
        if isinstance(value, RowFault):
            yield BadRow(line, str(value))
        elif isinstance(value, dict):
            yield line, value
        elif not isinstance(value, str):
            yield BadRow(line, "the row is neither a JSON map nor a string")
        elif is_json_container(value):
            yield BadRow(line, "the row is JSON that was encoded twice. Decode it once: jq -r .")
        else:
            yield line, {text_field: value}


def _is_one_to_a_line(head: list[str]) -> bool:
    filled = (line.rstrip() for line in head if not is_blank(line))
    lines = list(dropwhile(lambda line: not line.lstrip().startswith(("[", "{", '"')), filled))
    if not lines:
        return True
    if lines[0].lstrip().startswith("["):
        # Each line a list of cells, such as ["id", "text"]: those are not two texts.
        return len(lines) > 1 and all(re.fullmatch(r"\[\s*[^\s{].*\]", line) for line in lines[:2])
    whole = [line.lstrip().startswith("{") and line.endswith("}") for line in lines]
    whole[-1] |= len(lines) > 1 and lines[-1].startswith('{"')  # the head may end within it
    return whole[0] or sum(whole) * 2 >= len(lines) or not lines[0].lstrip().startswith("{")


def parse(source: str) -> Any:
    """The value, or the RowFault that says why there is none."""
    if len(source) > MAX_ROW_CHARACTERS:
        return RowFault(TOO_LONG)
    try:
        return _DECODER.decode(source)
    except json.JSONDecodeError as error:
        place = f"character {error.pos + 1} of the row"
        return RowFault(f"{BROKEN}: {error.msg.removesuffix(' at')} at {place}")
    except RecursionError:
        return RowFault(TOO_DEEP)
    except RowFault as fault:
        return fault


def _line_values(text: Text) -> Iterator[tuple[int, Any]]:
    for number, line in text.lines():
        if not is_blank(line):
            yield number, parse(line.strip().lstrip("\x1e").removesuffix(","))


class _Stream:
    """The rows within arrays, or between them, however they are laid out in lines."""

    def __init__(self, text: Text) -> None:
        self._text = text
        self._buffer = ""
        self._at = 0
        self._line = 1

    def values(self) -> Iterator[tuple[int, Any]]:
        in_array = False
        while opener := self._next_character():
            line = self._line
            if opener == ("]" if in_array else "["):
                in_array = not in_array
                self._advance(self._at + 1)
            else:
                yield line, self._value()
        if in_array:
            yield self._line, RowFault("the JSON array has no closing ], so the file may be cut short")

    def _next_character(self) -> str:
        while True:
            gap = _GAP.match(self._buffer, self._at)
            self._advance(gap.end() if gap else self._at)
            if self._at < len(self._buffer):
                return self._buffer[self._at]
            self._buffer, self._at = self._text.read(), 0
            if not self._buffer:
                return ""

    def _advance(self, end: int) -> None:
        self._line += self._buffer.count("\n", self._at, end)
        self._at = end

    def _value(self) -> Any:
        if self._buffer[self._at] in '{"':
            try:
                value, end = _DECODER.raw_decode(self._buffer, self._at)
            except (ValueError, RecursionError, RowFault):
                pass  # broken, or only not all here yet
            else:
                self._advance(end)
                return value
        first_line = self._line
        source = self._take_row()
        value = parse(source)
        if isinstance(value, RowFault) and (more := source.rstrip().count("\n")):
            return RowFault(f"{value} (the row runs to line {first_line + more})")
        return value

    def _take_row(self) -> str:
        """Up to where the brackets close, or where a broken row gives way to the next."""
        parts: list[str] = []
        length = 0
        opened: list[str] = []
        last = ""
        while True:
            start, keep = self._at, len(self._buffer)
            for token in _TOKEN.finditer(self._buffer, start):
                kind = token[0][0]
                if kind == '"' and token.end() == len(self._buffer):
                    keep = token.start()  # the string may go on in the next piece
                    break
                if kind == "{" and opened[-1:] == ["{"] and last != ":":
                    return self._end_row(parts, token.start())
                if not opened and kind in ",]\n" and (length or token.start() > start):
                    return self._end_row(parts, token.start())
                if kind in "{[":
                    opened.append(kind)
                elif kind == "]" and opened == ["{"]:
                    return self._end_row(parts, token.start())
                elif kind in "}]":
                    del opened[-1:]
                    if not opened:
                        return self._end_row(parts, token.end())
                if kind != "\n":
                    last = kind
            if length <= MAX_ROW_CHARACTERS:
                parts.append(self._buffer[start:keep])
            length += keep - start
            self._advance(keep)
            rest = self._buffer[keep:]
            if len(rest) > MAX_ROW_CHARACTERS:
                # Too long to parse in any case. Keep only what tells where the string ends.
                parts.append(rest if length <= MAX_ROW_CHARACTERS else "")
                length += len(rest)
                rest = '"' + "\\" * ((len(rest) - len(rest.rstrip("\\"))) % 2)
            more = self._read(at_least=len(rest) if len(rest) > 1 << 16 else 1)
            self._buffer, self._at = rest + more, 0
            if not more:
                return self._end_row(parts, len(rest))

    def _read(self, at_least: int) -> str:
        # A long string is scanned again from its start, so the buffer doubles to keep that linear.
        pieces = []
        while at_least > 0 and (piece := self._text.read()):
            pieces.append(piece)
            at_least -= len(piece)
        return "".join(pieces)

    def _end_row(self, parts: list[str], end: int) -> str:
        parts.append(self._buffer[self._at : end])
        self._advance(end)
        return "".join(parts)
