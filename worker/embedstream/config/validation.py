"""Finds the mistakes in a complete set of settings. options.py has already checked each value's type."""

import json
import re
from collections.abc import Iterator
from typing import Any

from embedstream.config.urls import find_mistake

# Kafka accepts 4,096 bytes of metadata in a commit by default, and the rest of the manifest must fit too.
MAX_QUERY_PROMPT_BYTES = 1000
# A value of --after-truncate: the table, the time, the log and the position in it (messages/truncates.py).
TRUNCATE_FORM = re.compile(r"(.*)@([0-9]{1,19})@(.+)/([0-9]{1,30}(?:-[0-9]{1,30})*)", re.DOTALL)
_CACHE_WORD_OR_URL = re.compile(r"(auto|none|memory)\Z|rediss?://.")
# These values of --vector-cache are probably a mistyped keyword or URL, and must not create a folder.
_NOT_A_FOLDER = re.compile(
    r"(?i)\A(auto|none|memory|redis|on|off|yes|no|true|false|0|1|)\Z|\A[^/]*[:@]|://|\0"
)


def find_errors(settings: Any) -> Iterator[str]:
    """`settings` is a `Settings`. That class calls this function, so this module cannot import it."""
    if settings.broker and not re.match(r"(kafka|rediss?(\+sentinel)?)://.", settings.broker):
        yield (
            "--broker must look like kafka://host:port, redis://host:port, rediss://host:port or "
            "redis+sentinel://host:port/NAME."
        )
    if settings.schema_registry and not re.match(r"https?://.", settings.schema_registry):
        yield "--schema-registry must start with http:// or https://."
    if settings.store and not settings.store_kind:
        yield "--store must start with postgresql://, qdrant://, qdrants://, redis:// or rediss://."
    if _NOT_A_FOLDER.search(cache := settings.vector_cache) and not _CACHE_WORD_OR_URL.match(cache):
        yield (
            "--vector-cache must be auto, none, memory, a folder, or a URL that starts with redis:// or "
            "rediss://. If you mean a folder, start its path with / or ./ to make that clear."
        )
    if settings.api_key == "":
        yield "--api-key is empty. Give a key, or leave it out."
    if settings.api_key and (
        settings.api_key != settings.api_key.strip() or not settings.api_key.isprintable()
    ):
        yield (
            "--api-key begins or ends with white space, or holds a line break or another invisible "
            "character. No request could match it. Remove that character from the key or its file."
        )
    cache_url = ["vector_cache"] if "://" in settings.vector_cache else []
    for name in ("broker", "store", "schema_registry", "oauth_token_url", *cache_url):
        if mistake := find_mistake(getattr(settings, name) or ""):
            flag = name.replace("_", "-")
            yield f"--{flag} {mistake} The URL is not shown, since it may hold a password."
    if not settings.input or not settings.output:
        yield "--input and --output cannot be empty."
    if len({settings.input, settings.output, settings.dead_letter}) < 3:
        yield "--input, --output and --dead-letter must differ, or the worker would read what it writes."
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", settings.device):
        yield f"--device is {settings.device!r}. Give auto, cpu, cuda or cuda:N."
    if settings.prompt is not None and settings.prompt_name is not None:
        yield "--prompt and --prompt-name are both set. Give only one of them."
    if (query_prompt := settings.query_prompt) and not _is_short_text(query_prompt):
        yield (
            f"--query-prompt must be UTF-8 text of at most {MAX_QUERY_PROMPT_BYTES:,} bytes, since the "
            "worker records it in every commit. A client can start each query with a longer instruction."
        )
    if settings.after_truncate and settings.input_format != "debezium":
        yield "--after-truncate needs --input-format debezium."
    for value in settings.after_truncate:
        if not TRUNCATE_FORM.fullmatch(value):
            yield (
                f"--after-truncate is {value!r}. Give the value that the worker printed when it stopped, "
                "which has the form TABLE@TIME@POSITION."
            )
    if settings.overlong != "chunk" and (settings.chunk_tokens or settings.chunk_overlap):
        yield "--chunk-tokens and --chunk-overlap need --overlong chunk."
    if settings.onnx_file and settings.backend == "torch":
        yield "--onnx-file cannot be used with --backend torch."
    if settings.trim and settings.broker_kind == "kafka":
        yield "--trim is for Redis. On Kafka, set the input topic's retention instead."
    if settings.trim_output and settings.broker_kind == "kafka":
        yield "--trim-output is for Redis. On Kafka, set the output topic's retention instead."
    if not settings.text_field:
        yield "--text-field needs at least one field."
    not_equal: dict[str, str] = {}  # for each path, the value that follows !=
    for condition in settings.delete_when:
        before, equals, value = condition.partition("=")
        path = before.removesuffix("!").strip()
        if not (equals and path) or path.endswith(("<", ">", "!")) or value.startswith("="):
            yield f"--delete-when is {condition!r}. Give PATH=VALUE or PATH!=VALUE, as in status=hidden."
        elif before.endswith("!") and not_equal.setdefault(path, value.strip()) != value.strip():
            yield (
                f"--delete-when has two != for {path!r}. Every message would match at least one of them, "
                f"and become a delete. Give {path}=VALUE for each value that should delete."
            )


def _is_short_text(prompt: str) -> bool:
    """Counts the bytes as the manifest stores them, in which a character such as a line break takes two."""
    try:
        return len(json.dumps(prompt, ensure_ascii=False).encode()) - len('""') <= MAX_QUERY_PROMPT_BYTES
    except UnicodeEncodeError:
        return False
