"""Chooses anchors: positions in a long text at which a chunk always ends, whatever came before.

Each chunk is filled from where the previous chunk ended. So without anchors, a few inserted words could shift
every later chunk, and the vector cache would hold none of the shifted chunks. An anchor is chosen by the text
around it, as in content-defined chunking. It therefore stays in place when the text is edited elsewhere, and
the shift ends there.

The candidates are ranked first by kind (heading, paragraph, sentence, line, word), and then by a hash of
the characters around them. In that order, we accept each candidate that keeps a minimum spacing from the
anchors accepted so far, and from both ends of the text. Anchors thus lie one to two spacings apart. A text
that is shorter than two spacings has none.
"""

import re
import zlib
from bisect import bisect
from collections.abc import Iterable, Iterator
from itertools import islice, pairwise

from embedstream.documents.boundaries import KINDS, SENTENCE, ends_of
from embedstream.documents.outline import Outline

# The minimum spacing, in full chunks. A smaller spacing confines an edit to fewer chunks, but gives more
# chunks in all, since the chunk before an anchor is seldom full.
SPACING_CHUNKS = 2.5
_CHARACTERS_PER_TOKEN, _CJK_CHARACTERS_PER_TOKEN = 4.5, 1.5
_CJK = re.compile("[\u3040-\u30ff\u4e00-\u9fff\uac00-\ud7af]")
_HASHED_CHARACTERS = 24  # on each side of a candidate
# To bound memory, we work on a window of this many spacings at a time. The anchors in the window's last
# quarter could depend on where the window ends, so the next window chooses them again.
_WINDOW_SPACINGS = 48
_MAX_CANDIDATES = 1 << 16  # of one kind, between two anchors
_MAX_MEAN_REPEATS = 100  # Text that repeats more than this is filler, and we stop reading it.


def find_anchors(text: str, end: int, tokens: int, outline: Outline | None) -> Iterator[int]:
    """Yields the anchors before `end` in order. `tokens` is how many new tokens a full chunk holds."""
    start, outline = 0, outline or Outline()
    window = int(_WINDOW_SPACINGS * SPACING_CHUNKS * tokens * _CHARACTERS_PER_TOKEN)
    while start < end:
        stop = min(start + window, end)
        settled = end if stop == end else stop - window // 4
        spacing = int(SPACING_CHUNKS * tokens * _characters_per_token(text[start:stop]))
        anchors = [start, stop]
        _accept(anchors, text, outline.section_starts(start, stop), spacing)
        for kind in KINDS:
            for left, right in list(pairwise(anchors)):
                ends = ends_of(kind, text, left + spacing, right - spacing)
                # Only a very long code block or table row may be split, and code has no sentences.
                unsplit = len(text) if kind is SENTENCE else 2 * spacing
                _accept(anchors, text, (at for at in ends if outline.may_end_at(at, unsplit)), spacing)
        kept = [at for at in anchors[1:-1] if at <= settled]
        yield from kept
        start = end if stop == end else max([settled - 2 * spacing, *kept])


def _accept(anchors: list[int], text: str, candidates: Iterable[int], spacing: int) -> None:
    """Inserts the best candidates that keep the spacing into `anchors`, which is sorted."""
    positions: dict[int, int] = {}
    for count, at in enumerate(islice(candidates, _MAX_CANDIDATES)):
        # Repeated text does not identify a position. It gets the position 0, which is never accepted.
        hashed = _hash_around(text, at)
        positions[hashed] = 0 if hashed in positions else at
        if count > _MAX_MEAN_REPEATS * len(positions):
            break
    for _, at in sorted(positions.items()):
        index = bisect(anchors, at, 1, len(anchors) - 1)
        if anchors[index - 1] + spacing <= at <= anchors[index] - spacing:
            anchors.insert(index, at)


def _hash_around(text: str, at: int) -> int:
    around = text[max(0, at - _HASHED_CHARACTERS) : at + _HASHED_CHARACTERS]
    return zlib.crc32(around.encode(errors="replace"))


def _characters_per_token(text: str) -> float:
    """Returns one of two rough figures. An exact figure would move every anchor after the smallest edit."""
    is_cjk = len(text.encode(errors="replace")) > 2 * len(text) and _CJK.search(text)
    return _CJK_CHARACTERS_PER_TOKEN if is_cjk else _CHARACTERS_PER_TOKEN
