"""The model record, which holds all that a reader needs to embed a query as the worker would.

The worker puts the record into the output's manifest, and the sink copies the manifest into the collection.
Only `search` and the server read the record. A worker never compares records, so it accepts the same model
under another path.

Anyone who can write to the broker or the store can write a record. So `decode` checks every field, and the
record has no field that could allow a model's own code to run.
"""

import json
import os
import re
from dataclasses import dataclass, fields, replace

from embedstream.errors import SettingsError
from embedstream.messages.manifest import Manifest

# On Kafka, every commit holds the manifest. A manifest of this size fits in a commit's 4,096 bytes of
# metadata even if it cannot be compressed (see `encode_space` in brokers/kafka/provenance.py).
MAX_MANIFEST_BYTES = 2100
_COMMIT = re.compile(r"[0-9a-f]{40}")
_FIX = "Restart the worker and the sink, which then write the record again."


@dataclass(frozen=True)
class ModelRecord:
    """The field names are stored as JSON keys, so they must not change."""

    model: str  # a hub id if there is a revision, and otherwise the absolute path of a folder
    max_tokens: int
    revision: str | None = None  # the commit that the worker loaded
    pooling: str | None = None  # For this setting and the next two, None means the model's default.
    normalize: bool | None = None
    dimensions: int | None = None
    onnx: bool = False  # An ONNX graph has another fingerprint than the model's weights.
    onnx_file: str | None = None
    prompt: str | None = None  # the documents' prompt in full, only if `Manifest.prompt` is abbreviated
    # The worker's --metadata-field, which a filter's path may start with. None if the worker has several.
    metadata_field: str | None = "metadata"

    def encode(self) -> str:
        values = {
            each.name: value for each in fields(self) if (value := vars(self)[each.name]) != each.default
        }
        return json.dumps(
            values, separators=(",", ":")
        )  # unlike orjson, json accepts a path that is not UTF-8

    @classmethod
    def decode(cls, encoded: str, store: str) -> "ModelRecord":
        """`store` is the collection's name, for errors."""
        damaged = SettingsError(f"The record of the model in {store} is damaged.\n{_FIX}")
        try:
            values = json.loads(encoded) if len(encoded) <= MAX_MANIFEST_BYTES else None
            if unknown := values.keys() - {each.name for each in fields(cls)}:  # type: ignore[union-attr]
                raise SettingsError(
                    f"The record of the model in {store} has the field {min(unknown)[:64]!r}, which this "
                    "release does not know. Upgrade embedstream."
                )
            record = cls(**values)  # type: ignore[arg-type]
            (record.prompt or "").encode()  # A tokenizer cannot take a lone surrogate.
        except (ValueError, TypeError, AttributeError, RecursionError):
            raise damaged from None
        if not record._is_valid():
            raise damaged
        return record

    def _is_valid(self) -> bool:
        if not all(isinstance(vars(self)[each.name], each.type) for each in fields(self)):  # type: ignore[arg-type]
            return False
        sizes = [self.max_tokens] if self.dimensions is None else [self.max_tokens, self.dimensions]
        is_pinned = os.path.isabs(self.model) if self.revision is None else _COMMIT.fullmatch(self.revision)
        return bool(is_pinned) and all(type(size) is int and size >= 1 for size in sizes)


def with_record(manifest: Manifest, record: ModelRecord) -> Manifest:
    """Adds the record to the manifest. To make it fit, we may leave out the prompt, or the whole record."""
    for attempt in (record, replace(record, prompt=None)):
        extended = replace(manifest, model_record=attempt.encode())
        if len(extended.encode().encode()) <= MAX_MANIFEST_BYTES:
            return extended
    return manifest
