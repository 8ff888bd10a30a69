"""Finds good positions at which to cut a text into chunks.

In order of preference, a chunk ends after a paragraph, a sentence, a line, a word or a grapheme. White space
stays with the words before it.
"""

from collections.abc import Callable, Iterator

import regex

_LINE_END = r"(?>\r\n|[\n\r\x85\u2028])"
_PARAGRAPH = regex.compile(rf"(?:{_LINE_END}[ \t]*+{_LINE_END}|[\f\u2029])\s*+")
# Chinese, Japanese, Khmer and Burmese put no space after the mark that ends a sentence. A full-width full
# stop before a digit is excluded, since it may be a decimal point.
_NEEDS_NO_SPACE = r"[\p{ea=Wide}\p{ea=Fullwidth}\p{ea=Halfwidth}\p{Khmer}\p{Myanmar}](?<!．(?=\d))"
SENTENCE = regex.compile(
    r"""[\p{Sentence_Terminal}…](?:["'”’»)\]]*+\s++|""" + rf"(?<={_NEEDS_NO_SPACE})[」』”’）]*+\s*+)"
)
_LINE = regex.compile(rf"{_LINE_END}\s*+")
_WORD = regex.compile(r"[\s\u200b]++|[，、；：]")
KINDS = (_PARAGRAPH, SENTENCE, _LINE, _WORD)  # the kinds of boundary, the best first
# A grapheme is what a reader sees as one character: a letter with its accents, a flag, an emoji sequence.
_GRAPHEME = regex.compile(r"\X")
_MAX_GRAPHEME_LENGTH = 128  # in code points; a longer grapheme may be cut
_LAST_FLAG_HALVES = regex.compile(r"(?r)\p{Regional_Indicator}*")
_LAST_CONTENT = regex.compile(r"(?r)\S")
_LAST_SPACE = regex.compile(r"(?r)\s")


def min_preferred_end(after: int, limit: int) -> int:
    """Returns the earliest position at which a chunk may end at a paragraph, a sentence or a line.

    That is a third of the way from `after` to `limit`. Ending earlier would leave most of the chunk unused,
    so we prefer a weaker boundary that comes later, such as the end of a word.
    """
    return after + (limit - after) // 3


def best_end(
    text: str,
    start: int,
    after: int,
    limit: int,
    adjust: Callable[[int], int | None] = int,
    *,
    by_lines: bool = False,
) -> int:
    """Returns where the chunk that begins at `start` should end: past `after`, and no later than `limit`.

    `adjust` may move a candidate boundary back, or reject it by returning None. `by_lines` is for code, which
    has no sentences.
    """
    for pattern in (_PARAGRAPH, _LINE, _WORD) if by_lines else KINDS:
        lowest = after if pattern is _WORD else min_preferred_end(after, limit)
        for match in reversed(list(pattern.finditer(text, lowest, limit))):
            if _starts_a_grapheme(text, match.end()) and (end := adjust(match.end())) and end > after:
                return end
    return max((end for end in _grapheme_ends(text, start, limit, limit) if end > after), default=limit)


def ends_of(kind: "regex.Pattern[str]", text: str, start: int, end: int) -> Iterator[int]:
    """Yields each boundary of this kind that lies between `start` and `end`."""
    for match in kind.finditer(text, start, max(start, end)):
        if (at := match.end()) < end and _starts_a_grapheme(text, at):
            yield at


def best_start(text: str, start: int, earliest: int, end: int) -> int:
    """Returns where the next chunk starts, so that it overlaps the chunk from `start` to `end`.

    The position is after `start`, and not before `earliest`.
    """
    earliest = max(earliest, start + 1)
    for match in _WORD.finditer(text, earliest - 1, end):
        if match.end() < end and _starts_a_grapheme(text, match.end()):
            return int(match.end())
    return min((at for at in _grapheme_ends(text, start, earliest, end) if at >= earliest), default=end)


def content_end(text: str) -> int:
    """Returns where the text ends, not counting trailing white space."""
    match = _LAST_CONTENT.search(text)
    return int(match.end()) if match else 0


def last_word_start(text: str, after: int, end: int) -> int | None:
    match = _LAST_SPACE.search(text, after + 1, end)
    return int(match.end()) if match else None


def _starts_a_grapheme(text: str, at: int) -> bool:
    """Returns whether a grapheme starts at `at`, which follows white space or punctuation."""
    return not _GRAPHEME.fullmatch(text[at - 1 : at + 1])


def _grapheme_ends(text: str, start: int, near: int, limit: int) -> list[int]:
    """Returns the positions around `near` at which a grapheme ends.

    We scan only a short stretch, because scanning from `start` takes quadratic time on a long run of flag
    emoji. A flag is a pair of code points, so the stretch must not begin in the middle of a pair.
    """
    first = max(start, near - _MAX_GRAPHEME_LENGTH)
    first -= len(_LAST_FLAG_HALVES.match(text, start, first).group()) % 2
    last = min(limit, near + _MAX_GRAPHEME_LENGTH)
    ends = (first + match.end() for match in _GRAPHEME.finditer(text[first : last + 1]))
    return [end for end in ends if end <= last]
