"""Parses and validates the bodies of requests. This module does no I/O.

An error message never quotes the texts that the client wants embedded.

The server accepts the request formats of OpenAI and of TEI, which is Hugging Face's Text Embeddings
Inference.
"""

from dataclasses import dataclass, replace
from typing import Any

from embedstream.errors import BadMessage, SettingsError
from embedstream.messages.fields import is_blank
from embedstream.messages.parse import parse_json
from embedstream.stores.conditions import MetadataFilter
from embedstream.stores.search import DEFAULT_TOP, QUERY_PROMPT, check_bounds

MAX_BODY_BYTES = 8 << 20
MAX_TEXTS = 2048  # the same limit as OpenAI's
_SEARCH_FIELDS = ("query", "top", "where", "prompt_name", "collection")


class RequestError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class EmbedRequest:
    """The texts to embed, and the request's options."""

    texts: list[str]
    prompt_name: str | None
    truncate: bool | None = None  # With None, --overlong decides.
    dimensions: int | None = None
    normalize: bool | None = None  # only on TEI's routes
    as_base64: bool = False  # only on OpenAI's routes
    model: str | None = None  # only on OpenAI's routes


@dataclass(frozen=True, kw_only=True)
class SearchRequest(EmbedRequest):
    top: int
    where: dict[str, Any]  # the value that each path must have
    collection: str | None


def parse_body(body: bytes) -> dict[str, Any]:
    # We reject gzip and binary data ourselves. `parse_json` would reject them too, but with advice that is
    # meant for a broker's messages and would mislead an HTTP client.
    if body.startswith(b"\x1f\x8b"):
        raise RequestError(400, "The body is compressed with gzip. Send it with no Content-Encoding.")
    if body.startswith((b"\0", b"Obj\x01")):
        raise RequestError(400, "The body is binary data. Send JSON in UTF-8.")
    try:
        parsed = parse_json(body)
    except BadMessage as error:
        raise RequestError(400, error.detail.replace("message", "body", 1)) from None
    if not isinstance(parsed, dict):
        raise RequestError(400, "The body must be a JSON map.")
    return parsed


def read_openai(fields: dict[str, Any]) -> EmbedRequest:
    if (encoding := optional(fields, "encoding_format", str)) not in (None, "float", "base64"):
        raise RequestError(400, "encoding_format must be float or base64.")
    model = name if isinstance(name := fields.get("model"), str) else None
    return replace(_read_texts(fields, "input"), as_base64=encoding == "base64", model=model)


def read_tei(fields: dict[str, Any]) -> EmbedRequest:
    return replace(_read_texts(fields, "inputs"), normalize=optional(fields, "normalize", bool))


def _read_texts(fields: dict[str, Any], name: str) -> EmbedRequest:
    """Reads the fields that OpenAI's and TEI's requests share. `name` is the field that holds the texts."""
    texts = fields.get(name)
    texts = [texts] if isinstance(texts, str) else texts
    if not isinstance(texts, list) or not texts:
        raise RequestError(400, f"{name} must be a string, or a list of at least one string.")
    if isinstance(texts[0], int | list):
        raise RequestError(
            400,
            f"{name} must be text: token ids from another tokenizer mean nothing to this model. "
            "In LangChain, set check_embedding_ctx_length=False.",
        )
    if len(texts) > MAX_TEXTS:
        raise RequestError(413, f"{name} has {len(texts):,} texts, and the limit is {MAX_TEXTS:,}.")
    for index, text in enumerate(texts):
        if not isinstance(text, str) or is_blank(text):
            raise RequestError(400, f"{name}[{index}] must be a string that is not blank.")
    if (optional(fields, "truncation_direction", str) or "right").lower() != "right":
        raise RequestError(
            400, "truncation_direction cannot be chosen: texts are truncated as in the worker."
        )
    options = (("prompt_name", str), ("truncate", bool), ("dimensions", int))
    return EmbedRequest(texts, *(optional(fields, *option) for option in options))


def read_search(fields: dict[str, Any]) -> SearchRequest:
    # We refuse unknown fields. If a client wrote `filter` instead of `where`, and we ignored that field, the
    # client would get unfiltered results without noticing.
    if unknown := fields.keys() - set(_SEARCH_FIELDS):
        raise RequestError(400, f"{min(unknown)[:40]!r} is not one of these: {', '.join(_SEARCH_FIELDS)}.")
    if is_blank(query := optional(fields, "query", str) or ""):
        raise RequestError(400, "query must be a string that is not blank.")
    top, where = optional(fields, "top", int), optional(fields, "where", dict) or {}
    try:
        check_bounds(top := DEFAULT_TOP if top is None else top, len(where))
        for path, value in where.items():
            MetadataFilter.of(path, value)
    except SettingsError as error:
        raise RequestError(400, str(error)) from None
    prompt_name = optional(fields, "prompt_name", str) or QUERY_PROMPT
    return SearchRequest(
        [query], prompt_name, top=top, where=where, collection=optional(fields, "collection", str)
    )


def optional(fields: dict[str, Any], name: str, kind: type) -> Any:
    """Returns the field's value, or None if it is missing.

    If the value is not of type `kind`, this raises a RequestError with status 400.
    """
    value = fields.get(name)
    if value is not None and (not isinstance(value, kind) or isinstance(value, bool) != (kind is bool)):
        kinds = {str: "a string", int: "an integer", bool: "true or false", dict: "a map"}
        raise RequestError(400, f"{name} must be {kinds[kind]}.")
    return value
