"""Cuts a document into chunks, each of which fits the model without truncation.

Chunks are limited in tokens, but should end at natural boundaries in the text. Tokenizing a whole document of
several megabytes at once would take too much memory. Also, a piece of text can need more tokens when it is
tokenized alone than it needs within the document. So the chunker repeats these steps:

1. Tokenize a window of text that is a little larger than a chunk, to find where the tokens run out.
2. Choose the best boundary before that limit (boundaries.py, or outline.py for extracted markup). If an
   anchor comes before the limit, the chunk ends there (anchors.py).
3. Tokenize the candidate exactly as the model will see it, with the prompt, the prefix and the special
   tokens. If it does not fit, lower the limit and go back to step 2.
4. Start the next chunk `--chunk-overlap` tokens before the end of this chunk.

Throughout, `start` is where the current chunk begins, and `covered` is where the previous chunk ended. The
text between the two is the overlap. `capacity` is the number of tokens that are left for the text.

The invariants are:
- The chunks' spans cover the whole document, and both their starts and their ends increase.
- Every chunk has been tokenized in its final form, and fits.
- Only a bounded window is tokenized at a time, so the cost is linear in the document's length.
"""

import re
from bisect import bisect_left
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from embedstream.config.settings import ModelSettings
from embedstream.documents.anchors import find_anchors
from embedstream.documents.boundaries import best_end, best_start, content_end, last_word_start
from embedstream.documents.outline import Outline
from embedstream.errors import BadMessage, Reason, SettingsError
from embedstream.model import Model, Tokens
from embedstream.model.tokenizer import run_length

MIN_TEXT_TOKENS = 4  # A byte-level tokenizer may need this many tokens for one code point.
TYPICAL_CHARACTERS_PER_TOKEN = 5
# WordPiece turns a word of any length into a single unknown token, so a limit on tokens does not limit a
# chunk's characters. We therefore also limit a chunk to this many characters for each token that it may hold.
MAX_CHARACTERS_PER_TOKEN = 64
_CONTENT = re.compile(r"\S")


class Chunk(NamedTuple):
    start: int
    end: int
    tokens: Tokens


class _Context(NamedTuple):
    """The values that stay the same while one document is cut."""

    text: str
    prompt: str
    prefix: str
    outline: Outline | None
    capacity: int  # tokens that are left for the text
    text_end: int


class Chunker:
    def __init__(self, model: Model, settings: ModelSettings) -> None:
        self._tokenizer = model.tokenizer
        self._overlap = settings.chunk_overlap
        self.chunk_tokens = settings.chunk_tokens or model.max_tokens
        self._capacities: dict[str, int] = {}
        if self.chunk_tokens > model.max_tokens:
            raise SettingsError(
                f"--chunk-tokens is {self.chunk_tokens}, but a text can have at most {model.max_tokens} "
                f"tokens with {model.name}. Give {model.max_tokens} or fewer."
            )
        if self._overlap > self.chunk_tokens // 2:
            raise SettingsError(
                f"--chunk-overlap is {self._overlap}, more than half of a chunk's {self.chunk_tokens} "
                f"tokens. Give {self.chunk_tokens // 2} or fewer."
            )
        if problem := self._capacity_problem(model.prompt_for(None)):
            raise SettingsError(problem)

    def chunks(
        self, text: str, prompt: str, prefix: str = "", outline: Outline | None = None
    ) -> Iterator[Chunk]:
        """Yields the chunks in order. `prefix` must come from `fit_prefix`, which leaves tokens for the text.

        Raises BadMessage if the prompt is too long, or if a single code point does not fit in a chunk.
        """
        if problem := self._capacity_problem(prompt):
            raise BadMessage(Reason.TOO_LONG, problem)
        capacity = (
            self.chunk_tokens - len(self._encode(prefix, prompt).ids) if prefix else self._capacity(prompt)
        )
        context = _Context(text, prompt, prefix, outline, capacity, content_end(text))
        # We hold each chunk back until the next chunk is found. If text with no tokens follows the chunk,
        # such as a long run of white space, we can then still extend the chunk's span over that text.
        pending: Chunk | None = None
        start = covered = anchor = 0
        anchors = find_anchors(text, context.text_end, max(1, capacity - self._overlap), outline)
        window_size = capacity * TYPICAL_CHARACTERS_PER_TOKEN
        while covered < len(text):
            token_starts, window_end = self._tokenize_window(text, start, covered, capacity, window_size)
            if start == covered and (not token_starts or token_starts[0] > start + capacity):
                # A long stretch with no tokens needs no vector, so it joins a neighbouring chunk's span.
                start = covered = (
                    token_starts[0] if token_starts else _skip_tokenless(text, start, window_end)
                )
                pending = pending and pending._replace(end=covered)
                continue
            if not token_starts or token_starts[-1] < covered:  # Every token in the window is overlap.
                start = covered
                continue
            while anchor <= covered:
                anchor = next(anchors, len(text))
            chunk = self._fit(context, start, covered, token_starts, window_end, anchor)
            if chunk is None:
                if start == covered:
                    detail = f"The character at {covered} does not fit in a chunk. Raise --chunk-tokens."
                    raise BadMessage(Reason.TOO_LONG, detail)
                start = covered
                continue
            if pending:
                yield pending
            pending = chunk if pending else chunk._replace(start=0)
            used = bisect_left(token_starts, chunk.end)
            window_size = (chunk.end - start) * (capacity + capacity // 4 + 2) // max(used, 1)
            covered = chunk.end
            overlaps = 0 < self._overlap < used
            start = (
                best_start(text, start, token_starts[used - self._overlap], covered) if overlaps else covered
            )
            if outline and overlaps:
                start = outline.overlap_start(start, covered)
        yield pending or Chunk(0, len(text), self._encode(prefix, prompt))

    def _tokenize_window(
        self, text: str, start: int, covered: int, capacity: int, window_size: int
    ) -> tuple[list[int], int]:
        """Tokenizes enough text to overfill a chunk. Returns each token's start, and the window's end."""
        max_window_end = min(len(text), covered + capacity * MAX_CHARACTERS_PER_TOKEN)
        while True:
            window_end = min(max(start + window_size, covered + capacity), max_window_end)
            offsets = self._tokenizer.token_starts(text[start:window_end])
            if len(offsets) > capacity or window_end == max_window_end:
                return [start + first for first in offsets], window_end
            window_size = 2 * (window_end - start)

    def _fit(
        self,
        context: _Context,
        start: int,
        covered: int,
        token_starts: list[int],
        window_end: int,
        anchor: int,
    ) -> Chunk | None:
        """Returns the best chunk that begins at `start` and ends after `covered`, or None if none fits."""
        text, prompt, prefix, outline, capacity, text_end = context
        limit = token_starts[capacity] if len(token_starts) > capacity else window_end
        # A chunk must extend past the overlap. If possible, its new text is more than just white space.
        first_new = max(covered, token_starts[min(bisect_left(token_starts, covered), len(token_starts) - 1)])
        has_anchor = first_new < anchor < len(text) and bool(_CONTENT.search(text, first_new, anchor))
        while True:
            if text_end <= limit < len(text) and token_starts[-1] >= text_end:
                # All remaining words fit, but the trailing white space does not. We end this chunk before the
                # last word, or else the final chunk would hold nothing but white space, such as a line break.
                limit = last_word_start(text, first_new, text_end) or limit
            if has_anchor:
                limit = _limit_before_anchor(context, first_new, limit, anchor)
            limit = max(limit, covered + 1)
            after = min(first_new, limit - 1)
            if limit == len(text) or (has_anchor and limit == anchor):
                end = limit
            elif outline:
                end = outline.best_end(text, start, after, limit, partial(self._fits, context))
            else:
                end = best_end(text, start, after, limit)
            tokens = self._encode(prefix + text[start:end], prompt)
            if not tokens.truncated and len(tokens.ids) <= self.chunk_tokens:
                return Chunk(start, end, tokens)
            if end == covered + 1:
                return None
            # The candidate is too long, since a piece of text can take more tokens alone than it did within
            # the window. We lower the limit by the excess, and try again.
            kept = bisect_left(token_starts, end) - max(1, len(tokens.ids) - self.chunk_tokens)
            limit = token_starts[kept] if kept > 0 and token_starts[kept] > covered else (covered + end) // 2

    def _fits(self, context: _Context, start: int, end: int) -> bool:
        """Returns whether this span would fit in a chunk of its own."""
        if end - start > context.capacity * MAX_CHARACTERS_PER_TOKEN:
            return False
        tokens = self._encode(context.prefix + context.text[start:end], context.prompt)
        return not tokens.truncated and len(tokens.ids) <= self.chunk_tokens

    def _encode(self, text: str, prompt: str) -> Tokens:
        return self._tokenizer.encode([text], [prompt])[0]

    def _capacity(self, prompt: str) -> int:
        """Returns how many tokens the prompt and the special tokens leave for the text.

        The cache stays small, since a model has few prompts.
        """
        if prompt not in self._capacities:
            self._capacities[prompt] = self.chunk_tokens - len(self._encode("", prompt).ids)
        return self._capacities[prompt]

    def _capacity_problem(self, prompt: str) -> str | None:
        capacity, needed = self._capacity(prompt), self._overlap + MIN_TEXT_TOKENS
        if capacity >= needed:
            return None
        taken = self.chunk_tokens - capacity
        return (
            f"The prompt and the special tokens take {taken} of a chunk's {self.chunk_tokens} tokens, and "
            f"the text needs {needed} with --chunk-overlap {self._overlap}. "
            f"Raise --chunk-tokens to {taken + needed} or more, or lower the overlap."
        )


def _limit_before_anchor(context: _Context, after: int, limit: int, anchor: int) -> int:
    """Lowers a chunk's limit, so that the chunk neither passes the anchor nor leaves a scrap before it."""
    if anchor <= limit:
        return anchor
    lowered = min(limit, anchor - (limit - after) // 3)
    may_lower = not context.outline or context.outline.may_end_at(lowered, len(context.text))
    return lowered if may_lower else limit


def _skip_tokenless(text: str, start: int, end: int) -> int:
    """Given a window `text[start:end]` that has no tokens, returns the position at which to continue.

    The tokenizer has dropped every character of this window. If the next window of the same length has only
    those characters, we skip it too, without tokenizing it. We repeat this until a window has some other
    character.
    """
    run = run_length(text, end, text[start:end])
    return end + run - run % (end - start)
