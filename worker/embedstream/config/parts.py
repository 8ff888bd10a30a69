"""Subsets of the settings, so that each component sees only the settings that it uses.

`Settings.part` fills in these dataclasses by field name. settings.py explains the fields.
"""

from dataclasses import dataclass, field, replace

from embedstream.config.settings import (
    FieldSettings,
    ModelSettings,
    OptionalFieldSettings,
    RegistrySettings,
    SecuritySettings,
    Settings,
    StoreSettings,
    TableSettings,
    TextSettings,
)


@dataclass(frozen=True, kw_only=True)
class ConnectionSettings(SecuritySettings):
    """How to connect and log in to the broker."""

    broker: str = field(repr=False)
    broker_kind: str
    broker_address: str
    session_timeout: float


@dataclass(frozen=True, kw_only=True)
class StreamSettings:
    """What a broker client reads and writes, and with which guarantees."""

    input: str
    output: str
    dead_letter: str
    group: str
    output_format: str
    exactly_once: bool
    track_documents: bool
    skip_unchanged: bool
    allow_mixed_output: bool
    trim: bool
    session_timeout: float


@dataclass(frozen=True, kw_only=True)
class FileSettings(FieldSettings, OptionalFieldSettings, TableSettings):
    """How to turn the rows of a file into messages."""

    markup: str = "none"


@dataclass(frozen=True, kw_only=True)
class InputSettings(FieldSettings, OptionalFieldSettings, TextSettings):
    """How to decode an input message."""

    input_format: str = "auto"
    key_format: str = "auto"
    after_truncate: tuple[str, ...] = ()
    track_documents: bool = False


@dataclass(frozen=True, kw_only=True)
class CatalogSettings(RegistrySettings):
    """How to connect to the Schema Registry and look up the input's schemas."""

    input: str = ""
    ssl_ca_location: str | None = None
    ssl_certificate_location: str | None = None
    ssl_key_location: str | None = None
    ssl_key_password: str | None = field(default=None, repr=False)


@dataclass(frozen=True, kw_only=True)
class PipelineSettings(InputSettings, CatalogSettings):
    """How a worker turns input messages into results."""

    group: str
    output_format: str
    pass_header: tuple[str, ...]
    skip_unchanged: bool
    overlong: str
    chunk_tokens: int | None
    chunk_overlap: int


@dataclass(frozen=True)
class ReaderSettings:
    """How `search` and the server embed queries, and which collection they search."""

    model: ModelSettings
    store: StoreSettings
    metadata_field: tuple[str, ...]
    truncates: bool  # whether the server truncates a long text, if the request does not say


def reader_settings(settings: Settings) -> ReaderSettings:
    store, truncates = settings.part(StoreSettings), settings.overlong != "reject"
    return ReaderSettings(query_model(settings), store, settings.metadata_field, truncates)


@dataclass(frozen=True, kw_only=True)
class CacheSettings:
    """Where the vector cache lives, and how large it may grow."""

    vector_cache: str = field(repr=False)
    vector_cache_kind: str
    vector_cache_bytes: int | None


def query_model(settings: Settings) -> ModelSettings:
    """Returns the worker's model settings without chunking, so that each query gives one vector.

    The fingerprint stays the same.
    """
    return replace(settings.part(ModelSettings), overlong="truncate", chunk_tokens=None, chunk_overlap=0)


def broker_parts(settings: Settings) -> tuple[ConnectionSettings, StreamSettings]:
    return settings.part(ConnectionSettings), settings.part(StreamSettings)
