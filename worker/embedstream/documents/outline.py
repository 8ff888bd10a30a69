"""Locates the headings, code blocks and table rows of an extracted text, so that chunks respect them.

- A chunk does not end between a heading and the text below it, unless only headings fit in the chunk.
- A code block or a table row is cut only if it is too large for a chunk of its own. The headings directly
  above it count toward its size.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter
from typing import NamedTuple

from embedstream.documents.boundaries import best_end, min_preferred_end

_START = attrgetter("start")


@dataclass(slots=True)
class Span:
    """A range of text that should stay in one chunk.

    Headings run from `start` to `body`, and a code block or a table row runs from `body` to `end`. Either
    part may be empty, and each part includes the white space after it.
    """

    start: int
    body: int
    end: int


class Heading(NamedTuple):
    start: int
    path: tuple[str, ...]  # the enclosing headings, followed by this heading's own text


@dataclass(slots=True)
class Outline:
    """The structure of a text. Each list is in the order of the text, and spans do not overlap."""

    spans: list[Span] = field(default_factory=list)
    sections: list[Span] = field(default_factory=list)  # the spans that have a heading
    headings: list[Heading] = field(default_factory=list)

    def headings_of(self, start: int, end: int) -> list[str]:
        """Returns the headings of a chunk's section and of its parent sections.

        Headings at the very start of the chunk count too.
        """
        if span := self._span_cut_at(start + 1):
            start = max(start, min(span.body, end) - 1)
        index = bisect_right(self.headings, start, key=_START)
        return list(self.headings[index - 1].path) if index else []

    def best_end(
        self, text: str, start: int, after: int, limit: int, fits: Callable[[int, int], bool]
    ) -> int:
        """Works like `boundaries.best_end`. `fits` says whether a span would fit in a chunk of its own."""
        cut = self._span_cut_at(limit)
        if cut and cut.start > after and (limit <= cut.body or fits(cut.start, cut.end)):
            limit, cut = cut.start, None
        elif cut and limit <= cut.body:
            return best_end(text, start, after, limit)
        index = bisect_right(self.sections, limit, key=_START)
        if index and self.sections[index - 1].start > min_preferred_end(after, limit):
            return self.sections[index - 1].start
        if not cut and self._starts_a_span(limit):
            return limit
        return best_end(
            text, start, after, limit, partial(self._adjust_boundary, text, cut), by_lines=bool(cut)
        )

    def overlap_start(self, wanted: int, end: int) -> int:
        """Returns where the next chunk starts, given that the previous chunk ends at `end`.

        `wanted` is the start that would give the full overlap. We move that start forward past any span, so
        that the overlap never repeats a part of a span. If a span begins exactly at `end`, the next chunk
        gets no overlap, so that the span has the whole chunk to fit in.
        """
        if self._starts_a_span(end):
            return end
        index = bisect_left(self.spans, end, key=_START)
        return max(wanted, min(self.spans[index - 1].end, end)) if index else wanted

    def section_starts(self, start: int, end: int) -> list[int]:
        first, last = (bisect_left(self.sections, at, key=_START) for at in (start, end))
        return [section.start for section in self.sections[first:last]]

    def may_end_at(self, at: int, max_unsplit: int) -> bool:
        """Returns whether a chunk may end at `at`. No span of up to `max_unsplit` characters is split."""
        span = self._span_cut_at(at)
        return span is None or (span.end - span.body > max_unsplit and at > span.body + max_unsplit // 4)

    def _starts_a_span(self, at: int) -> bool:
        index = bisect_left(self.spans, at, key=_START)
        return index < len(self.spans) and self.spans[index].start == at

    def _span_cut_at(self, at: int) -> Span | None:
        """Returns the span that a chunk would split by ending at this position, if any."""
        index = bisect_left(self.spans, at, key=_START)
        span = self.spans[index - 1] if index else None
        return span if span and (at < span.end or at == span.body) else None

    def _adjust_boundary(self, text: str, too_large: Span | None, at: int) -> int | None:
        span = self._span_cut_at(at)
        if span is None or (span is too_large and at > span.body and not _is_indent(text, span.body, at)):
            return at
        return span.start if _is_indent(text, span.start, at) else None


def _is_indent(text: str, start: int, end: int) -> bool:
    return text[start].isspace() and text[start:end].isspace()
