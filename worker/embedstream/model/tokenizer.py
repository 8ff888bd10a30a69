"""Turns texts into token ids with the tokenizers library. No call affects the result of another call.

A text can be far longer than the model's limit, and tokenizing all of it only to truncate the ids would be
slow. So only an excerpt is tokenized: the start of the text, or its end if the model truncates on the left.
Cutting a text can change the tokens near the cut, so an excerpt must yield _SPARE_TOKENS more tokens than are
kept. If it yields too few, a longer excerpt is tried. A text that yields very few tokens for its length, such
as one padded with white space, is condensed: long runs that add no token are skipped.

An excerpt has a maximum size, which bounds the work for any text. A text that was not read to its end is
marked as truncated.
"""

import operator
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import starmap
from typing import Any

import regex
import tokenizers

from embedstream.model.token_starts import Spans, TokenStarts
from embedstream.model.tokenizer_source import TokenizerSource
from embedstream.model.word_cache import checked_word_cache

# How many tokens an excerpt must yield beyond those that are kept. WordPiece turns a word of more than 100
# characters into one unknown token, but if the excerpt cuts that word short, the remaining part can yield up
# to 100 tokens. _SPARE_TOKENS exceeds 100, so those wrong tokens are never among the tokens that are kept.
_SPARE_TOKENS = 128
_CHARACTERS_PER_TOKEN = 6
# If a text needs more characters than this for each token, it is mostly filler such as white space, and we
# condense it.
_SPARSE_CHARACTERS_PER_TOKEN = 32
_MAX_CHARACTERS_PER_TOKEN = 128
_MAX_CHARACTERS = 1 << 19  # the longest excerpt, unless the model's token limit is very high
_MAX_WORD = 1 << 14  # the most characters that are added to an excerpt to avoid cutting a word
# When we condense a text, we examine this many characters at a time. A block is longer than the longest word
# that WordPiece splits into tokens.
_BLOCK = 256
_WORD_END = re.compile(r"[ \n]")
_LAST_WORD_END = regex.compile(r"(?r)(?<=\S) ")
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(slots=True)
class Tokens:
    ids: list[int]  # prompt and special tokens included; no padding
    prompt_tokens: int = 0  # leading tokens that pooling skips if `include_prompt` is off
    truncated: bool = False
    has_special_token: bool = False  # the text itself contains a special token, such as `<s>` in HTML


class Tokenizer:
    """Safe to call from several threads. The GIL is released while the library runs."""

    def __init__(self, source: TokenizerSource, max_tokens: int) -> None:
        self.max_tokens = max_tokens
        self.special_tokens = source.specials_before + source.specials_after  # added to every text
        self._source = source
        self._tokenizer = source.build()
        self._cuts_within_words = isinstance(self._tokenizer.model, tokenizers.models.WordPiece)
        self._prompt_lengths = {"": 0}
        specials = list(filter(None, map(self._tokenizer.id_to_token, source.special_ids)))
        self._special_token = re.compile("|".join(map(re.escape, specials)) or "(?!)")
        self._special_first_characters = {special[0] for special in specials}
        # The word cache holds a reference to `_library_ids`. We use a partial, because a bound method would
        # create a reference cycle between the tokenizer and the cache.
        self._library_ids = partial(_library_ids, self._tokenizer)
        self._word_cache = checked_word_cache(self._tokenizer, self._library_ids, source.specials_before)
        spans = partial(_library_spans, self._tokenizer)
        self._starts = TokenStarts(self._word_cache.rule, spans) if self._word_cache else None

    def encode(
        self, texts: Sequence[str], prompts: Sequence[str], prefixes: Sequence[str] = ()
    ) -> list[Tokens]:
        """Tokenizes each prompt + prefix + text, and truncates the result to `max_tokens`.

        A prompt is an instruction to the model, such as "query: ". A prefix belongs to one document, and is
        typically its title. Pooling may skip the tokens of a prompt, but a prefix counts as part of the text,
        and is always pooled. We cache the token count of each prompt, but not of each prefix, since every
        document has a different prefix.
        """
        if any(prefixes):
            texts = [prefix + text for prefix, text in zip(prefixes, texts, strict=True)]
        # Most batches hold only short, ordinary texts, so each special case is first ruled out for the whole
        # batch at once.
        characters = (self.max_tokens + _SPARE_TOKENS) * _CHARACTERS_PER_TOKEN
        any_cut = max(map(len, texts), default=0) > characters
        excerpts = [self._excerpt(text, characters) for text in texts] if any_cut else texts
        if any(prompts):
            batch = self._ids(list(starmap(operator.add, zip(prompts, excerpts, strict=True))))
        else:
            batch = self._ids(excerpts)
        lengths = {prompt: self._prompt_length(prompt) for prompt in set(prompts)}
        encoded = list(starmap(Tokens, zip(batch, map(lengths.get, prompts), strict=True)))
        if any(map("".join(excerpts).__contains__, self._special_first_characters)):
            for tokens, found in zip(encoded, map(self._special_token.search, excerpts), strict=True):
                tokens.has_special_token = found is not None
        if any_cut:
            for tokens, text, excerpt, prompt in zip(encoded, texts, excerpts, prompts, strict=True):
                if len(excerpt) < len(text):
                    self._extend_excerpt(tokens, text, excerpt, prompt)
        if any_cut or max(map(len, batch), default=0) > self.max_tokens:
            for tokens in encoded:
                if len(tokens.ids) > self.max_tokens:
                    tokens.ids, tokens.truncated = self._truncate(tokens.ids), True
        return encoded

    def token_starts(self, text: str) -> list[int]:
        """Returns where each token starts, in code points, without special tokens or truncation."""
        if self._starts:
            return self._starts.of(text)
        return [start for start, _ in _library_spans(self._tokenizer, [text])[0]]

    def tokens_left_after(self, prompt: str) -> int:
        """Returns how many tokens of a text fit beside this prompt and the special tokens."""
        return self.max_tokens - len(self._ids([prompt])[0])

    def _extend_excerpt(self, tokens: Tokens, text: str, excerpt: str, prompt: str) -> None:
        """Tokenizes longer and longer excerpts of the text, and updates `tokens` in place.

        It stops when an excerpt yields _SPARE_TOKENS more tokens than are kept, covers the whole text, or
        reaches the maximum size.
        """
        wanted = self.max_tokens + _SPARE_TOKENS
        max_characters = max(_MAX_CHARACTERS, wanted * _MAX_CHARACTERS_PER_TOKEN)
        whole = False
        while not whole and len(tokens.ids) < wanted + tokens.prompt_tokens and len(excerpt) < max_characters:
            characters = min(4 * len(excerpt), max_characters)
            if characters <= wanted * _SPARSE_CHARACTERS_PER_TOKEN:
                excerpt = self._excerpt(text, characters)
                whole = len(excerpt) == len(text)
            else:
                excerpt, whole = self._condensed(text, characters + _MAX_WORD)
            [tokens.ids] = self._ids([prompt + excerpt])
            tokens.has_special_token = bool(self._special_token.search(excerpt))
        tokens.truncated = not whole

    def _ids(self, texts: Sequence[str]) -> list[list[int]]:
        return self._word_cache.ids(texts) if self._word_cache else self._library_ids(texts, True)

    def _excerpt(self, text: str, characters: int) -> str:
        if len(text) <= characters:
            return text
        left = self._source.truncates_left
        if not self._cuts_within_words:
            # With Unigram and BPE, cutting off one end of a word can change the tokens at its other end,
            # however long the word is. So we extend the excerpt to the next word boundary, by at most
            # _MAX_WORD characters.
            if left:
                cut = len(text) - characters
                end = _LAST_WORD_END.search(text, max(0, cut - _MAX_WORD), cut)
                characters = len(text) - end.start() if end else characters + _MAX_WORD
            else:
                found = _WORD_END.search(text, characters, characters + _MAX_WORD)
                characters = found.start() if found else characters + _MAX_WORD
        return _part(text, 0, characters, left)

    def _condensed(self, text: str, characters: int) -> tuple[str, bool]:
        """Returns an excerpt without most of the text's filler, and whether the whole text was read.

        Filler is a long run of characters that adds no token: white space, characters that the normalizer
        drops, or the rest of a word that becomes one unknown token. What counts as filler depends on the
        tokenizer, so we read the text in blocks and test each block. A block is filler if two copies of it
        give the same ids as one copy. We keep such a block in the excerpt, and then skip ahead to the first
        character that does not occur in the block.
        """
        left = self._source.truncates_left
        blocks: list[str] = []
        at = 0
        while at < len(text) and len(blocks) * _BLOCK < characters:
            blocks.append(block := _part(text, at, _BLOCK, left))
            at += len(block)
            once, twice = self._ids([block, block * 2])
            if once == twice:
                at += run_length(text, at, block, left)
        return "".join(reversed(blocks) if left else blocks), at == len(text)

    def _truncate(self, ids: list[int]) -> list[int]:
        source = self._source
        front = source.specials_before if source.truncates_left else self.max_tokens - source.specials_after
        return ids[:front] + ids[len(ids) - (self.max_tokens - front) :]

    def _prompt_length(self, prompt: str) -> int:
        """Returns how many tokens at the start of an encoded text belong to the prompt.

        As in sentence-transformers, the count includes the opening special token, such as [CLS], but not the
        closing special token, such as [SEP].
        """
        if (length := self._prompt_lengths.get(prompt)) is None:
            [ids] = self._ids([prompt])
            closed = bool(ids) and ids[-1] in self._source.special_ids
            length = self._prompt_lengths[prompt] = len(ids) - closed
        return length


def _library_ids(tokenizer: Any, texts: Sequence[str], specials: bool) -> list[list[int]]:
    encodings = _call(tokenizer.encode_batch_fast, list(texts), add_special_tokens=specials)
    return [encoding.ids for encoding in encodings]


def _library_spans(tokenizer: Any, texts: Sequence[str]) -> list[Spans]:
    return [each.offsets for each in _call(tokenizer.encode_batch, list(texts), add_special_tokens=False)]


def _call(method: Any, texts: list[str], **options: bool) -> Any:
    try:
        return method(texts, **options)
    except (TypeError, UnicodeEncodeError):  # a lone surrogate must not fail the whole batch
        return method([_SURROGATE.sub("\ufffd", text) for text in texts], **options)


def run_length(text: str, at: int, like: str, from_end: bool = False) -> int:
    """Returns how many consecutive characters, starting at index `at`, all occur in `like`."""
    characters, length = "".join(set(like)), 0
    while part := _part(text, at + length, _MAX_WORD, from_end):
        rest = part.rstrip(characters) if from_end else part.lstrip(characters)
        length += len(part) - len(rest)
        if rest:
            break
    return length


def _part(text: str, at: int, length: int, from_end: bool) -> str:
    if from_end:
        return text[max(0, len(text) - at - length) : len(text) - at]
    return text[at : at + length]
