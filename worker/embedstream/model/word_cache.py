"""Caches the token ids of words, so that the tokenizers library only has to tokenize new words.

Most words of natural text repeat, and a dict lookup is much faster than the library. The cache is used only
if two conditions hold. First, word_rules.py must show that a text's ids are the concatenation of its words'
ids. Second, the cache must give the same ids as the library on the probe texts below. The cache therefore
never changes an id.

A new word costs more to tokenize alone than within its text, so the cache would slow down text that rarely
repeats. To prevent that, the cache keeps a credit balance. A known word earns 1 credit. A new word costs 1
credit if it is "plain" (see WordRule). Any other new word must go through all of the library's steps, and
costs 2. While the balance is negative, texts bypass the cache. Each such text earns a little credit, so that
the cache is tried again from time to time.
"""

import threading
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

from embedstream.model.word_rules import WordRule, word_rule

# Calls the tokenizers library, and returns each text's ids. The flag says whether to add special tokens.
Library = Callable[[Sequence[str], bool], list[list[int]]]
_Table = dict[str, tuple[int, ...]]

_MAX_BYTES = 16 << 20
_ENTRY_BYTES = 120  # an entry's overhead: a tuple, and a slot in a dict that has just grown
_ID_BYTES = 40
_MAX_WORD = 64  # a longer word is unlikely to repeat
# New words go to the library in groups of this size. That bounds memory, since the library's result for a
# word is many times larger than the word.
_WORDS_AT_A_TIME = 1024

# The credit balance never rises above _MAX_CREDIT. While texts bypass the cache, they earn 1 credit for every
# _CHARACTERS_TO_A_CREDIT characters.
_MAX_CREDIT = 4000
_CHARACTERS_TO_A_CREDIT = 256

_PROBES = (
    "",
    " ",
    "The quick brown Fox, JUMPING over 1234567 unbelievably lazy dogs; it's done.",
    " I'LL pay $5.00 (or 10%) for a_b@c.d/e?f=g&h #1 {x} [y] <z> ~`^*+|\\ \"we're\" 'sure'! ",
    "two  spaces   three\tand \ta\n line \n\n break \r\n no\xa0 break \u3000 wide\x85 \u2028 end\n",
    "Café naïve Straße ﬁn ΟΔΟΣ Σ ΣΑΣ İ Привет 你好 世界。 한국어 हिन्दी ทำ ำ مرحبا 🙂 👩\u200d👧 🇫 🇷",
    "a \u0301b \u0301\u0323 e \u200d \u0600 1 \x00 x\x1fx \x01y \u200b \ufffd ▁ ▁a Ġ ##s ¨",
    f"{'x' * 101} {'x' * 24}",
)
_ADDED_TOKEN_PROBE = "{0} a {0} b{0}c  {0}\n {0}{0} d {0}"
_FLAGS = attrgetter("lstrip", "rstrip", "single_word", "normalized", "special")


class WordCache:
    """Several threads may call `ids` at once.

    They read the table of known words without a lock. That is safe because no word is ever removed from a
    table: when the table is full, we replace it with a new dict instead of clearing it.
    """

    def __init__(self, rule: WordRule, library: Library, specials_before: int) -> None:
        self.rule = rule
        self._library = library
        [specials] = library([""], True)
        self._before, self._after = specials[:specials_before], specials[specials_before:]
        self._lock = threading.Lock()  # held to change the fields below
        self._known: _Table = {}
        self._bytes = 0
        self._credit = float(_MAX_CREDIT)

    def ids(self, texts: Sequence[str]) -> list[list[int]]:
        """Returns the same ids as the library, special tokens included."""
        if self._credit < 0:
            self._add_credit(sum(map(len, texts)) / _CHARACTERS_TO_A_CREDIT)
            return self._library(texts, True)
        known, before, after = self._known, self._before, self._after
        plain_ids = self.rule.plain_ids
        new: _Table = {}
        others: set[str] = set()  # new words that are not plain, which go to the library in one call
        batch, unfinished, count = [], [], 0
        for words in map(self.rule.words, texts):
            count += len(words)
            ids, finished = before.copy(), True
            for word in words:
                try:
                    ids += known[word]
                except KeyError:
                    if (found := new.get(word) or plain_ids(word)) is None:
                        others.add(word)
                        finished = False
                    else:
                        new[word] = found
                        ids += found
            ids += after
            batch.append(ids)
            if not finished:
                unfinished.append((ids, words))
        self._add_credit(count - 2 * len(new) - 3 * len(others))
        if others:
            new |= self._tokenize_words(list(others))
            for ids, words in unfinished:
                ids[:] = before
                for word in words:
                    ids += new[word] if word in new else known[word]
                ids += after
            for word in others:
                if len(word) > _MAX_WORD:
                    del new[word]
        if new:
            self._store(new)
        return batch

    def _tokenize_words(self, words: list[str]) -> _Table:
        answers: _Table = {}
        for start in range(0, len(words), _WORDS_AT_A_TIME):
            some = words[start : start + _WORDS_AT_A_TIME]
            answers.update(zip(some, map(tuple, self._library(some, False)), strict=True))
        return answers

    def _store(self, new: _Table) -> None:
        size = sum(map(str.__sizeof__, new)) + _ID_BYTES * sum(map(len, new.values()))
        size += _ENTRY_BYTES * len(new)
        if size > _MAX_BYTES:
            return
        with self._lock:
            # When the table is full, start with an empty table. The common words will soon be cached again.
            if self._bytes + size > _MAX_BYTES:
                self._known, self._bytes = {}, 0
            self._known.update(new)
            self._bytes += size

    def _add_credit(self, credit: float) -> None:
        with self._lock:
            self._credit = min(self._credit + credit, _MAX_CREDIT)


def checked_word_cache(tokenizer: Any, library: Library, specials_before: int) -> WordCache | None:
    """Returns a word cache for the tokenizer, or None if a cache cannot be used.

    The tokenizer must have a WordRule, and the cache must give the library's ids on the probe texts.
    """
    try:
        if not (rule := word_rule(tokenizer)):
            return None
        added = [token for _, token in sorted(tokenizer.get_added_tokens_decoder().items())]
        one_of_each_kind = {_FLAGS(token): token.content for token in added}.values()
        probes = [*_PROBES, *map(_ADDED_TOKEN_PROBE.format, one_of_each_kind)]
        cache = WordCache(rule, library, specials_before)
        return cache if cache.ids(probes) == library(probes, True) else None
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException:  # a tokenizer may raise or panic on a probe, and still serve ordinary texts
        return None
