"""Finds where a text's tokens start, word by word, for the chunker.

The tokenizers library takes longer to give offsets than all the other steps of chunking together. So we
remember, for each word, how many tokens start at each of its characters.

A byte-level tokenizer may report a token's start one space earlier or later in a word alone than in a whole
text. That is harmless, because the chunker tokenizes each chunk again to see whether it fits. But equal texts
must get equal chunks, so unlike the word cache, this cache is never bypassed.
"""

from collections.abc import Callable, Sequence

import numpy as np

from embedstream.model.word_rules import WordRule

Spans = list[tuple[int, int]]
_MAX_WORDS = 50_000
_MAX_WORD_LENGTH = 32  # a longer word is unlikely to repeat
_WORDS_AT_A_TIME = 1024


class TokenStarts:
    """Several threads may call `of` at once. A full table is replaced, so they need no lock."""

    def __init__(self, rule: WordRule, library: Callable[[Sequence[str]], list[Spans]]) -> None:
        self._words, self._library = rule.words, library
        # Some rules drop the space between two words, and no token starts at such a space.
        self._separator = bytes(len("a b") - len("".join(rule.words("a b"))))
        self._known: dict[str, bytes] = {}

    def of(self, text: str) -> list[int]:
        words, known = self._words(text), self._known
        try:
            counts = self._separator.join(map(known.__getitem__, words))
        except KeyError:
            new = self._count([word for word in set(words) if word not in known])
            counts = self._separator.join([new[word] if word in new else known[word] for word in words])
            if len(self._known) > _MAX_WORDS:
                self._known = {}
            self._known.update({word: each for word, each in new.items() if len(word) <= _MAX_WORD_LENGTH})
        starts: list[int] = np.arange(len(counts)).repeat(np.frombuffer(counts, np.uint8)).tolist()
        return starts

    def _count(self, words: list[str]) -> dict[str, bytes]:
        found = {}
        for first in range(0, len(words), _WORDS_AT_A_TIME):
            some = words[first : first + _WORDS_AT_A_TIME]
            for word, spans in zip(some, self._library(some), strict=True):
                counts, last = bytearray(len(word)), len(word) - 1
                for start, _ in spans if word else ():
                    at = min(start, last)
                    counts[at] += counts[at] < 255
                found[word] = bytes(counts)
        return found
