"""Small tokenizers of each family, built from a word list so that they are the same on every run."""

import string

_WORD_LIST = (
    "import the a an and of to in is it for on with that this as at by from be are was not or text number "
    "message document query passage word sentence one two three quick brown fox dog cat hello world stream "
    "vector model search what how why first second last new old short long"
)
WORDS = _WORD_LIST.split()
CHARACTERS = string.ascii_lowercase + string.digits + string.punctuation + "éßпривет你好世界"


def word_piece(lower_case=True):
    from transformers import BertTokenizer

    characters = CHARACTERS + ("" if lower_case else string.ascii_uppercase)
    pieces = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        *characters,
        *(f"##{c}" for c in characters),
        *WORDS,
    ]
    return BertTokenizer(vocab=_numbered(pieces), do_lower_case=lower_case)


def roberta_bpe():
    from transformers import RobertaTokenizer

    pieces, merges = _byte_level()
    return RobertaTokenizer(
        vocab=_numbered(["<s>", "<pad>", "</s>", "<unk>", *pieces, "<mask>"]), merges=merges
    )


def qwen_bpe():
    """Appends <|endoftext|>, which is also its padding, and declares left padding."""
    from tokenizers.processors import TemplateProcessing
    from transformers import Qwen2Tokenizer

    pieces, merges = _byte_level()
    vocabulary = _numbered([*pieces, "<|endoftext|>"])
    tokenizer = Qwen2Tokenizer(vocab=vocabulary, merges=merges, padding_side="left")
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        single="$A <|endoftext|>", special_tokens=[("<|endoftext|>", vocabulary["<|endoftext|>"])]
    )
    return tokenizer


def unigram():
    from transformers import XLMRobertaTokenizer

    pieces = [(piece, 0.0) for piece in ("<s>", "<pad>", "</s>", "<unk>")]
    pieces += [(piece, -6.0) for piece in ("▁", *CHARACTERS, *string.ascii_uppercase)]
    pieces += [(f"▁{word}", -4.0) for word in WORDS] + [("aaa", -7.0), ("<mask>", 0.0)]
    return XLMRobertaTokenizer(vocab=pieces)


def gemma_bpe():
    from transformers import GemmaTokenizer

    pieces, merges = _merged([*(f"▁{word}" for word in WORDS), "import"])
    specials = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>"]
    vocabulary = _numbered(
        [*specials, *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *CHARACTERS, *pieces]
    )
    return GemmaTokenizer(vocab=vocabulary, merges=merges, add_bos_token=True, add_eos_token=True)


def _byte_level():
    from tokenizers.pre_tokenizers import ByteLevel

    pieces, merges = _merged([*(f"Ġ{word}" for word in WORDS), "import"])
    return [*sorted(ByteLevel.alphabet()), *pieces], merges


def _merged(words):
    """The merges that spell each word from left to right, and the pieces that they make."""
    merges = list(dict.fromkeys((word[:end], word[end]) for word in words for end in range(1, len(word))))
    return [left + right for left, right in merges], merges


def _numbered(pieces):
    return {piece: index for index, piece in enumerate(dict.fromkeys(pieces))}
