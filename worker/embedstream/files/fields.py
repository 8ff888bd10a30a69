"""From a row's fields, whatever their letter case, to an input message."""

import json
import re
from collections.abc import Iterable
from typing import Any

from embedstream.files.rows import RowFault
from embedstream.files.text import BOM, is_blank
from embedstream.messages.parse import LongNumber
from embedstream.settings import FieldSettings

_DEFAULTS = FieldSettings()
_TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False, "": False}
_EXACT_INTEGERS = 2**53
_ROUNDED_BY_A_SPREADSHEET = re.compile(r"\d([.,]\d+)?E\+\d\d")
_MISSING = object()


def fold(name: str) -> str:
    return name.strip().strip(BOM).casefold()


def listing(names: Iterable[str], most: int = 12) -> str:
    shown = [name[:40] for name in names if name.strip()]
    return ", ".join(shown[:most]) + (", ..." if len(shown) > most else "") or "none"


def is_json_container(text: str) -> bool:
    if not text.lstrip().startswith(("{", "[")):
        return False
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


class Fields:
    def __init__(self, settings: FieldSettings) -> None:
        self.text = settings.text_field
        self.id = settings.id_field
        self.metadata = settings.metadata_field
        self.wanted = (*self.text, self.id, *self.metadata, "prompt_name", "deleted")
        # The defaults are a guess. A field that the user named has to be there.
        defaults = (*_DEFAULTS.text_field, _DEFAULTS.id_field, *_DEFAULTS.metadata_field)
        self.named = [path for path in self.wanted[:-2] if fold(path) not in defaults]
        self.found: set[str] = set()

    def message(self, row: dict[str, Any]) -> dict[str, Any]:
        folded = _fold_keys(row)
        values = {}
        for path in self.wanted:
            value = _find(row, path, folded)
            if value is not _MISSING:
                self.found.add(path)
                values[path] = value

        message: dict[str, Any] = {}
        if (found_id := self._id(values.get(self.id))) is not None:
            message["id"] = found_id
        if _is_deleted(values.get("deleted")):
            if not message:
                raise RowFault("the row is marked deleted, but has no id")
            return message | {"deleted": True}
        message["text"] = self._text(values, row)
        if (prompt_name := values.get("prompt_name")) not in (None, ""):
            if not isinstance(prompt_name, str):
                raise RowFault("prompt_name is not a string")
            message["prompt_name"] = prompt_name
        if len(self.metadata) > 1:
            if metadata := {path: values[path] for path in self.metadata if path in values}:
                message["metadata"] = metadata
        elif self.metadata and values.get(self.metadata[0]) is not None:
            message["metadata"] = values[self.metadata[0]]
        return message

    def _id(self, value: Any) -> str | int | None:
        if value is None or (isinstance(value, str) and is_blank(value)):
            if self.id in self.named:
                raise RowFault(f"there is no id in {self.id!r}")
            return None
        if isinstance(value, float) and value.is_integer() and abs(value) < _EXACT_INTEGERS:
            return int(value)  # data frames write 7.0 once a column has a gap
        if isinstance(value, LongNumber) and value.is_integer:
            return value.digits
        if isinstance(value, bool) or not isinstance(value, str | int):
            raise RowFault(f"{self.id!r} is not a string or an integer. Choose another with --id-field")
        if isinstance(value, str) and _ROUNDED_BY_A_SPREADSHEET.fullmatch(value):
            raise RowFault(f"the id {value} was rounded by a spreadsheet. Export that column as text")
        return value

    def _text(self, values: dict[str, Any], row: dict[str, Any]) -> str:
        if not any(path in values for path in self.text):
            wraps_rows = any(isinstance(v, list) and v and isinstance(v[0], dict) for v in row.values())
            cure = "If the rows are in a list within it, take them out with jq" if wraps_rows else ""
            raise RowFault(
                f"there is no field {listing(self.text)}; it has {listing(row)}. "
                + (cure or "Choose one with --text-field")
            )
        parts = [(path, values[path]) for path in self.text if values.get(path) is not None]
        for path, part in parts:
            if not isinstance(part, str):
                raise RowFault(f"{path!r} is not a string")
        text = "\n\n".join(part for _, part in parts)
        if is_blank(text):
            raise RowFault("the text is empty")
        return text


def _fold_keys(row: dict[str, Any]) -> dict[str, Any]:
    """Each folded name's own spelling, or None where two share it."""
    folded: dict[str, Any] = {}
    for key in row:
        name = fold(key)
        folded[name] = None if name in folded else key
    return folded


def _find(holder: Any, path: str, folded: dict[str, Any] | None = None) -> Any:
    """A name that holds dots wins over the path that it spells, and the exact spelling over others."""
    first, dot, rest = path.partition(".")
    if isinstance(holder, list):
        if not first.isdecimal() or int(first) >= len(holder):
            return _MISSING
        return _find(holder[int(first)], rest) if dot else holder[int(first)]
    if not isinstance(holder, dict):
        return _MISSING
    if path in holder:
        return holder[path]
    folded = _fold_keys(holder) if folded is None else folded
    if (name := fold(path)) in folded:
        if folded[name] is None:
            raise RowFault(f"several fields are named like {path!r}. Give the exact spelling of one")
        return holder[folded[name]]
    return _find(_find(holder, first, folded), rest) if dot else _MISSING


def _is_deleted(value: Any) -> bool:
    if value is None:
        return False
    truth = _TRUTH.get(fold(str(value))) if isinstance(value, str | int) else None
    if truth is None:
        raise RowFault("'deleted' is neither true nor false. If it means something else, rename it")
    return truth
