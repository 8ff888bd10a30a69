"""Shortens a chunk prefix: the text, such as a title, that the model reads before each chunk."""

from embedstream.documents.boundaries import best_end
from embedstream.model.tokenizer import Tokenizer

MAX_PREFIX_CHARACTERS = 1 << 14
_SEPARATOR = "\n\n"  # the same separator as between text fields


def fit_prefix(tokenizer: Tokenizer, prefix: str, prompt: str, tokens: int) -> str:
    """Returns the prefix followed by a separator, or "" if nothing of the prefix is left.

    `tokens` is the model's input budget for one chunk. The prefix is cut so that it takes at most half of
    what remains of that budget after the prompt and the special tokens.
    """
    prefix = prefix[:MAX_PREFIX_CHARACTERS].strip()
    bare, whole = tokenizer.encode(["", prefix + _SEPARATOR], [prompt] * 2)
    allowed = (tokens - len(bare.ids)) // 2
    while prefix and (whole.truncated or len(whole.ids) - len(bare.ids) > allowed):
        starts = tokenizer.token_starts(prefix)
        # The separator can take tokens too, so a prefix of `allowed` tokens may still be too long. Each
        # further pass of the loop then drops at least one more token.
        kept = min(allowed, len(starts) - 1)
        limit = min(starts[kept], len(prefix) - 1) if kept > 0 else 0
        prefix = prefix[: best_end(prefix, 0, 0, limit)].rstrip() if limit else ""
        [whole] = tokenizer.encode([prefix + _SEPARATOR], [prompt])
    return prefix and prefix + _SEPARATOR
