"""Keeping other people's text from acting on a terminal."""

import re

# Controls, line and paragraph separators, marks that reorder text, and lone surrogates.
_ACTIVE = re.compile("[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """One line, in which each character that a terminal would obey stands as its Python escape."""
    return _ACTIVE.sub(lambda found: ascii(found[0])[1:-1], text)


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))
