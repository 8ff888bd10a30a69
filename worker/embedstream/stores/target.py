"""Decides which model embeds a collection's queries: the reader's own, or the one the collection records.

The reader is `embedstream search` or the server.

| --collection | --model   | The model settings                                           |
|--------------|-----------|--------------------------------------------------------------|
| no record    | any       | the reader's                                                 |
| plain name   | given     | the reader's                                                 |
| plain name   | not given | the record's, except for those that the reader gives         |
| alias        | any       | the record's, since the reader's may describe an older model |

The device, the dtype, the cores and the cache folder are always the reader's. In every case the caller must
still check the loaded model with `check_checkpoint`.

A model's own code runs only if the reader gives both --trust-remote-code and that model as --model. The
reader's --revision is then used too, because a record could name a commit that holds other code.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

from embedstream.config.parts import ReaderSettings
from embedstream.config.settings import ImplicitDefault, ModelSettings
from embedstream.engine.jobs import EngineInfo
from embedstream.errors import EmbedstreamError, ModelError
from embedstream.messages.manifest import Manifest, abbreviate, is_abbreviated
from embedstream.messages.model_record import ModelRecord
from embedstream.stores.base import Checkpoint

T = TypeVar("T")
_DEFAULT_METADATA_FIELDS = ("metadata",)
_RECORDED_SETTINGS = ("revision", "pooling", "normalize", "dimensions", "max_tokens", "onnx_file", "prompt")


def model_is_given(settings: ModelSettings) -> bool:
    return not isinstance(settings.model, ImplicitDefault)


@dataclass(frozen=True)
class Target:
    """The collection that a reader's --collection names at one moment."""

    reader: ReaderSettings
    collection: str
    store_name: str  # describes the collection in errors
    checkpoint: Checkpoint

    @property
    def is_alias(self) -> bool:
        return self.collection != self.reader.store.collection

    @cached_property
    def manifest(self) -> Manifest | None:
        return Manifest.decode(self.checkpoint.manifest) if self.checkpoint.manifest else None

    @cached_property
    def _record(self) -> ModelRecord | None:
        encoded = self.manifest.model_record if self.manifest else ""
        return ModelRecord.decode(encoded, self.store_name) if encoded else None

    @property
    def uses_record(self) -> bool:
        return (self.is_alias or not model_is_given(self.reader.model)) and self._record is not None

    @property
    def metadata_fields(self) -> tuple[str, ...]:
        given = self.reader.metadata_field
        if not (self.uses_record and self._record) or (
            given != _DEFAULT_METADATA_FIELDS and not self.is_alias
        ):
            return given
        return () if self._record.metadata_field is None else (self._record.metadata_field,)

    def model(self) -> ModelSettings:
        """Returns the settings with which to load the model."""
        given, record = self.reader.model, self._record
        if record is None or not self.uses_record:
            return given
        values: dict[str, Any] = {name: getattr(record, name) for name in _RECORDED_SETTINGS}
        values |= {"model": record.model, "trust_remote_code": False, "prompt_name": None}
        prompt = self.manifest.prompt if self.manifest else None
        if record.prompt is None and prompt is not None and not is_abbreviated(prompt):
            values["prompt"] = prompt
        if record.onnx:
            values |= {"backend": "onnx", "dtype": "auto"}  # A graph runs only in its own dtype.
        elif given.backend == "onnx":
            values["backend"] = "auto"
        if self.is_alias:
            values["query_prompt"] = None
        else:
            values |= {name: value for name in _RECORDED_SETTINGS if (value := vars(given)[name]) is not None}
            if given.prompt_name is not None:
                values |= {"prompt_name": given.prompt_name, "prompt": None}
        if model_is_given(given) and given.trust_remote_code and _is_same_source(given.model, record):
            values |= {"model": given.model, "revision": given.revision, "trust_remote_code": True}
        return replace(given, **values)

    def lacks_prompt(self, info: EngineInfo) -> bool:
        """Whether the loaded model lacks the documents' prompt, because the prompt was too long to record."""
        is_chosen = self.reader.model.prompt is not None or self.reader.model.prompt_name is not None
        if not (self.uses_record and self.manifest) or (is_chosen and not self.is_alias):
            return False
        return abbreviate(info.prompt) != self.manifest.prompt

    def load(self, model: ModelSettings, loader: Callable[[ModelSettings], T]) -> T:
        """Calls `loader`. If the record chose the model, an error says so."""
        if not (self.uses_record and self._record):
            return loader(model)
        if self._record.revision is None and not _is_model_folder(self._record.model):
            raise ModelError(
                f"The model of {self.store_name} is the folder {self._record.model!r}, and this machine "
                "has no model there.\nCopy or link the model to that path. Or give your copy as --model, "
                f"with the worker's other model settings and --collection {self.collection}."
            )
        try:
            return loader(model)
        except EmbedstreamError as error:
            text = f"Cannot load {self._record.model!r}, which is the model of {self.store_name}. {error}"
            if "--trust-remote-code" in text:
                text += "\nThat flag applies only to the model that you name with --model and --revision."
            raise type(error)(text) from None


def _is_same_source(model: str, record: ModelRecord) -> bool:
    return (model if record.revision else os.path.abspath(os.path.expanduser(model))) == record.model


def _is_model_folder(path: str) -> bool:
    return any(os.path.isfile(os.path.join(path, name)) for name in ("config.json", "modules.json"))
