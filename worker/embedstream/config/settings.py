"""Declares every setting. Flags, variables, TOML keys and docs/settings.md are all derived from here.

Each dataclass below is a group of settings, and its docstring is the group's title in `--help`. A command
reads only the groups that it lists in cli/commands.py. A help text must make sense alone, since `--help` and
the reference page show it without its neighbours' context.
"""

import re
from dataclasses import dataclass, field, fields
from typing import Any, Literal, TypeVar
from urllib.parse import unquote

from embedstream.config.urls import split_url
from embedstream.config.validation import find_errors
from embedstream.errors import SettingsError

T = TypeVar("T")

DEFAULT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TRACE_HEADERS = ("traceparent", "tracestate", "baggage")
_STORE_KINDS = {"postgresql": "postgres", "postgres": "postgres", "qdrant": "qdrant", "qdrants": "qdrant"}
_STORE_KINDS |= {"redis": "redis", "rediss": "redis"}


class ImplicitDefault(str):
    """Marks a default value, so that we can tell it from the same value given by the user."""


@dataclass(frozen=True)
class SettingInfo:
    """A setting's names, help text and limits."""

    meaning: str  # the help text
    names: tuple[str, ...] = ()  # the flag's names, if they are not just the field's name
    default: str = ""  # the default as `--help` shows it, if the value itself would not be clear
    secret: bool = False  # A secret is never shown, and can also be read from a file with --NAME-file.
    minimum: float | None = None
    maximum: float | None = None


def setting(value: T, meaning: str, **about: Any) -> T:
    details = SettingInfo(meaning, **about)
    return field(default=value, repr=not details.secret, metadata={"about": details})


@dataclass(frozen=True, kw_only=True)
class BrokerSettings:
    """Broker"""

    broker: str = setting(
        "",
        "URL of the broker: kafka://HOSTS, redis[s]://... or redis[s]+sentinel://HOSTS/NAME[/DB], where "
        "HOSTS is a comma-separated list of host:port",
        default="required",
        secret=True,
    )
    input: str = setting("texts", "Topic or stream to read texts from")
    output: str = setting("vectors", "Topic or stream to publish vectors to")
    dead_letter: str = setting(
        "", "Topic or stream for messages that cannot be embedded", default="<output>.dlq"
    )
    group: str = setting(
        "",
        "Consumer group of the workers. A new group starts at the oldest message",
        default="embedstream.<output>",
    )


@dataclass(frozen=True, kw_only=True)
class SecuritySettings:
    """Security and client options"""

    security_protocol: Literal["PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL"] = setting(
        "PLAINTEXT", "Kafka: whether connections use TLS, SASL, both or neither"
    )
    sasl_mechanism: Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER", "AWS_MSK_IAM"] = (
        setting("PLAIN", "Kafka: SASL mechanism to log in with")
    )
    username: str | None = setting(
        None,
        "User name for the broker: Kafka's SASL user, or a Redis ACL user",
        names=("sasl-username", "user"),
    )
    password: str | None = setting(
        None, "Password for the broker", names=("sasl-password", "pass"), secret=True
    )
    oauth_token_url: str | None = setting(
        None, "Kafka with OAUTHBEARER: URL of the token endpoint, for the client credentials grant"
    )
    oauth_client_id: str | None = setting(None, "Client id to send to --oauth-token-url")
    oauth_client_secret: str | None = setting(None, "Client secret to send to --oauth-token-url", secret=True)
    oauth_scope: str | None = setting(None, "Scope to request from --oauth-token-url")
    oauth_token_file: str | None = setting(
        None, "Kafka with OAUTHBEARER: file that holds a token, which another program keeps up to date"
    )
    ssl_ca_location: str | None = setting(
        None,
        "PEM file of the certificate authorities to trust for the broker's TLS",
        names=("ssl-ca-location", "cacert"),
        default="the system's",
    )
    ssl_certificate_location: str | None = setting(
        None, "PEM file of the client certificate, for mutual TLS", names=("ssl-certificate-location", "cert")
    )
    ssl_key_location: str | None = setting(
        None, "PEM file of the client certificate's private key", names=("ssl-key-location", "key")
    )
    ssl_key_password: str | None = setting(
        None, "Password of the private key in --ssl-key-location", secret=True
    )
    group_instance_id: str | None = setting(
        None, "Kafka: group.instance.id, for static membership. Each worker needs a different id"
    )
    kafka_option: tuple[str, ...] = setting((), "Kafka: an additional client option, as NAME=VALUE")

    @property
    def tls_files(self) -> tuple[str | None, str | None, str | None]:
        return self.ssl_ca_location, self.ssl_certificate_location, self.ssl_key_location


@dataclass(frozen=True, kw_only=True)
class RegistrySettings:
    """Schema Registry"""

    schema_registry: str = setting(
        "",
        "URL of the Schema Registry, for input in Avro, Protobuf or JSON Schema",
        default="none",
        secret=True,
    )
    schema_registry_user: str | None = setting(None, "User name or API key for the Schema Registry")
    schema_registry_password: str | None = setting(
        None, "Password or API secret for the Schema Registry", secret=True
    )
    schema_registry_ca_location: str | None = setting(
        None,
        "PEM file of certificate authorities to trust for the Schema Registry, in addition to the system's",
        default="--ssl-ca-location",
    )


@dataclass(frozen=True, kw_only=True)
class ModelSettings:
    """Model"""

    model: str = setting(
        ImplicitDefault(DEFAULT_MODEL),
        "Embedding model: a Hugging Face Hub id, or a local folder",
        names=("model", "model-id"),
    )
    revision: str | None = setting(None, "Branch, tag or commit of the model on the Hub", default="main")
    backend: Literal["auto", "native", "torch", "onnx"] = setting(
        "auto",
        "Runtime that computes the vectors. On a CPU, auto picks native if that supports the model. "
        "Otherwise auto picks onnx for a model that has only ONNX weights, and torch for any other model",
    )
    onnx_file: str | None = setting(
        None, "Path of the ONNX graph to run, within the model's files", default="the float32 graph"
    )
    trust_remote_code: bool = setting(False, "Allow Python code that comes with the model to run")
    device: str = setting(
        "auto", "Device to run the model on: cpu, cuda or cuda:N. auto picks cuda if a GPU is available"
    )
    dtype: Literal["auto", "float32", "bfloat16", "float16", "int16", "int8"] = setting(
        "auto",
        "Data type that the model computes in. On a CPU, auto picks int16 if int16 is faster than float32 "
        "and gives nearly the same vectors",
    )
    pooling: str | None = setting(
        None,
        "How token vectors are combined into a text's vector: mean, cls, last-token, max, mean-sqrt-len "
        "or weighted-mean",
        default="the model's",
    )
    normalize: bool | None = setting(None, "Scale each vector to length 1", default="the model's")
    prompt_name: str | None = setting(
        None,
        "Name of a prompt in the model's configuration, to put before each text whose message has no "
        "prompt_name",
        default="the model's",
    )
    prompt: str | None = setting(None, "Prompt to put before each text whose message has no prompt_name")
    query_prompt: str | None = setting(
        None,
        "Prompt to put before a search query, and before a text whose prompt_name is query. The worker "
        "saves it in the manifest, so `search` and `serve` use it by default",
        default="the worker's, or else the model's",
    )
    dimensions: int | None = setting(
        None,
        "Keep only the first N dimensions of each vector. A normalized vector is normalized again",
        default="all",
        minimum=1,
    )
    max_tokens: int | None = setting(
        None,
        "Maximum length of a text, in tokens. --overlong says what happens to a longer text",
        default="the model's",
        minimum=1,
    )
    overlong: Literal["truncate", "reject", "chunk"] = setting(
        "truncate",
        "What to do with a text that exceeds --max-tokens: truncate it, dead-letter it, or split it "
        "into chunks that each get a vector",
    )
    chunk_tokens: int | None = setting(
        None,
        "Maximum length of a chunk, in tokens, including the prompt and special tokens",
        default="the model's limit",
        minimum=1,
    )
    chunk_overlap: int = setting(
        0, "Maximum number of tokens that a chunk repeats from the previous chunk", minimum=0
    )
    max_batch_tokens: int | None = setting(
        None,
        "Maximum number of tokens in one forward pass, including padding",
        default="by device",
        minimum=1,
    )
    cores: int | None = setting(
        None, "Number of CPU cores to use", default="the container's quota", minimum=1
    )
    cache_dir: str | None = setting(
        None,
        "Folder in which to cache tokenizers, checksums, and the reference vectors that a backend is "
        "compared with at start-up",
        default="embedstream/ in the hub's cache",
    )
    # This is not a setting. It limits GPU memory, and the supervisor sets it for processes that share a GPU.
    gpu_bytes: int | None = None


@dataclass(frozen=True, kw_only=True)
class FieldSettings:
    """Fields"""

    text_field: tuple[str, ...] = setting(
        ("text",),
        "Field that holds the text, as a dotted path or a column name. The texts of several fields are "
        "joined",
    )
    id_field: str = setting(
        ImplicitDefault("id"),
        "Field that holds the document's id, as a dotted path or a column name. If this is not set, a "
        "Debezium event takes its id from its key",
    )
    metadata_field: tuple[str, ...] = setting(
        ("metadata",),
        "Field to copy to the result's metadata, as a dotted path or a column name. With several "
        "fields, the metadata is a map from each field's path to its value",
    )

    # Users cannot set this field. worker/startup.py sets it if the results already on the output took their
    # ids from the keys of Debezium's events. The worker then keeps using the keys, even with --id-field.
    keep_ids_from_keys: bool = False

    @property
    def id_field_is_given(self) -> bool:
        return not isinstance(self.id_field, ImplicitDefault)


@dataclass(frozen=True, kw_only=True)
class OptionalFieldSettings:
    """Fields that a message may have"""

    chunk_prefix_field: str = setting(
        "",
        "Field, such as a title, whose text the model reads before each chunk, as a dotted path or a "
        "column name",
        default="none",
    )
    delete_when: tuple[str, ...] = setting(
        (),
        "Treat a message as a delete if it matches PATH=VALUE or PATH!=VALUE. VALUE is parsed as JSON if "
        "possible, and is otherwise a string",
    )


@dataclass(frozen=True, kw_only=True)
class TextSettings:
    """Texts"""

    markup: Literal["none", "html", "markdown", "auto"] = setting(
        "none",
        "Markup to strip, so that only the visible text is embedded. auto detects the markup of each "
        "field from its content",
    )
    include_text: bool = setting(False, "Include the text in every result. Chunks always include their text")


@dataclass(frozen=True, kw_only=True)
class TableSettings:
    """Tables"""

    no_header: bool = setting(
        False,
        "Read an input file as a table with no header row. Fields are then named by column number, from 1",
    )


@dataclass(frozen=True, kw_only=True)
class MessageSettings:
    """Messages and documents"""

    input_format: Literal["auto", "json", "msgpack", "text", "debezium"] = setting(
        "auto", "Format of the input messages. auto detects JSON, MessagePack and plain text"
    )
    key_format: Literal["auto", "string", "json", "integer", "joined"] = setting(
        "auto",
        "Format of the input messages' keys. integer means big-endian, in 4 or 8 bytes. joined means that if "
        "the key is a map, the document's id is the map's values, separated by colons",
    )
    after_truncate: tuple[str, ...] = setting(
        (),
        "Debezium: ignore a TRUNCATE and the table's earlier change events. The worker prints the value when "
        "it stops at a TRUNCATE",
        default="none",
    )
    output_format: Literal["json", "msgpack"] = setting(
        "json", "Format of the results. MessagePack is smaller and faster than JSON"
    )
    pass_header: tuple[str, ...] = setting(
        TRACE_HEADERS,
        "Header to copy from each input message to its results. On Redis, a header is a field of the entry",
    )
    skip_unchanged: bool = setting(
        False, "If an update would not change a document's results, commit it without embedding or publishing"
    )
    track_documents: bool = setting(
        False,
        "Keep each document's state in the broker. --overlong chunk, --input-format debezium and "
        "--skip-unchanged turn this on",
    )


@dataclass(frozen=True, kw_only=True)
class StoreSettings:
    """Store"""

    store: str = setting(
        "",
        "URL of the vector store: postgresql://..., qdrant://host:port, qdrants://..., qdrant:///folder "
        "or redis://...",
        default="none",
        secret=True,
    )
    collection: str = setting(
        "",
        "Name of the PostgreSQL table, Qdrant collection or Redis vector set that holds the vectors. "
        "For the output articles.vectors, the default is articles_vectors",
        default="<output>, with _ for what is not a letter or digit",
    )

    @property
    def store_kind(self) -> str | None:
        return _STORE_KINDS.get(self.store.partition("://")[0]) if "://" in self.store else None

    @property
    def store_address(self) -> str:
        """The store's URL without credentials, which is the only form that may be shown."""
        return split_url(self.store).address


@dataclass(frozen=True, kw_only=True)
class SinkSettings:
    """Sink"""

    allow_incomplete: bool = setting(
        False,
        "Go on even if some results were removed from the output before the sink read them. Rows may then "
        "be missing or outdated. For `switch`: accept a collection that lacks documents or is behind",
    )
    trim_output: bool = setting(
        False, "Redis: remove output entries once every sink and every other consumer group has read them"
    )


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    """Server"""

    host: str = setting("127.0.0.1", "Address that `serve` listens on")
    port: int = setting(8080, "Port that `serve` listens on", minimum=1, maximum=65535)
    api_key: str | None = setting(None, "Bearer token that requests to `serve` must carry", secret=True)
    allow_host: tuple[str, ...] = setting(
        (),
        "Host name to accept in the Host and Origin headers when there is no --api-key. localhost is "
        "always accepted, and * accepts any name",
    )


@dataclass(frozen=True, kw_only=True)
class ProcessSettings:
    """Workers and sinks"""

    session_timeout: float = setting(
        30, "Seconds that a worker or sink may be unresponsive before another takes over its work", minimum=1
    )
    drain: bool = setting(False, "Exit once every message that was waiting at start-up has been committed")
    metrics_port: int | None = setting(
        None, "Port on which to serve /metrics, /healthz and /readyz", default="off", minimum=1, maximum=65535
    )
    metrics_host: str = setting("0.0.0.0", "Address on which --metrics-port listens")


@dataclass(frozen=True, kw_only=True)
class WorkerSettings:
    """Worker"""

    processes: int = setting(
        1,
        "Number of worker processes to start and supervise. They divide the cores and GPUs among them",
        minimum=1,
        maximum=256,
    )
    delivery: Literal["auto", "at-least-once", "exactly-once"] = setting(
        "auto",
        "Delivery guarantee on Kafka. auto means exactly-once if documents are tracked, and otherwise "
        "at-least-once. Redis is always exactly-once",
    )
    shutdown_timeout: float = setting(
        25,
        "Seconds allowed for finishing the messages in flight after SIGTERM. Unfinished messages stay "
        "uncommitted",
        minimum=0,
    )
    forward_timeout: float = setting(
        300, "Seconds after which a forward pass counts as hung, and the worker exits", minimum=0.1
    )
    trim: bool = setting(False, "Redis: remove input entries once every consumer group has acknowledged them")
    allow_mixed_output: bool = setting(
        False,
        "Publish even if the output was written with different settings, such as another model, prompt, "
        "chunking, id field, input or --after-truncate",
    )
    max_in_flight: int = setting(
        8192, "Maximum number of messages that are fetched but not yet committed", minimum=1
    )
    max_in_flight_bytes: int = setting(
        64 << 20, "Maximum size of the messages in flight and their results, in bytes", minimum=1
    )
    vector_cache: str = setting(
        "auto",
        "Where to keep vectors, so that unchanged text is not embedded again: none, memory, a folder or "
        "a redis[s]:// URL. The value auto means memory if documents are tracked, and otherwise none",
        secret=True,
    )
    vector_cache_bytes: int | None = setting(
        None,
        "Maximum size of the vector cache, in bytes",
        default="64 MiB in memory, and 512 MiB in a folder or Redis",
        minimum=1 << 20,
    )


@dataclass(frozen=True, kw_only=True)
class LogSettings:
    """Logs"""

    log_level: Literal["debug", "info", "warning", "error"] = setting(
        "info", "Lowest level of log message to show"
    )
    log_format: Literal["auto", "text", "json"] = setting(
        "auto", "Format of the log. auto means text on a terminal, and otherwise JSON"
    )


@dataclass(frozen=True, kw_only=True)
class Settings(
    BrokerSettings,
    SecuritySettings,
    RegistrySettings,
    ModelSettings,
    FieldSettings,
    OptionalFieldSettings,
    TextSettings,
    TableSettings,
    MessageSettings,
    WorkerSettings,
    ProcessSettings,
    StoreSettings,
    SinkSettings,
    ServerSettings,
    LogSettings,
):
    """All settings, validated, and with the defaults that depend on other settings filled in."""

    def __post_init__(self) -> None:
        tracked = self.skip_unchanged or self.overlong == "chunk" or self.input_format == "debezium"
        object.__setattr__(self, "track_documents", self.track_documents or tracked)
        object.__setattr__(self, "dead_letter", self.dead_letter or f"{self.output}.dlq")
        object.__setattr__(self, "group", self.group or f"embedstream.{self.output}")
        object.__setattr__(self, "collection", self.collection or re.sub(r"\W", "_", self.output))
        if error := next(find_errors(self), None):
            raise SettingsError(error)

    def part(self, kind: type[T]) -> T:
        """Returns an instance of the dataclass `kind`, with each field copied from these settings."""
        return kind(**{each.name: getattr(self, each.name) for each in fields(kind)})  # type: ignore[arg-type]

    @property
    def secrets(self) -> list[str | None]:
        """Every value that must be hidden in logs and error messages."""
        url = split_url(self.broker)
        in_url = [url.password, *(value for name, value in url.options if name not in ("db", "username"))]
        in_url += split_url(self.store).secrets + split_url(self.schema_registry).secrets
        in_url += split_url(self.vector_cache).secrets
        given = [
            self.password,
            self.ssl_key_password,
            self.oauth_client_secret,
            self.schema_registry_password,
        ]
        return [*given, self.api_key, *in_url, *map(unquote, in_url)]

    @property
    def broker_kind(self) -> Literal["kafka", "redis"]:
        return "kafka" if self.broker.startswith("kafka://") else "redis"

    @property
    def broker_address(self) -> str:
        """The broker's URL without credentials, which is the only form that may be shown."""
        return split_url(self.broker).address

    @property
    def vector_cache_kind(self) -> str:
        """One of none, memory, folder and redis."""
        if self.vector_cache == "auto":
            return "memory" if self.track_documents else "none"
        if self.vector_cache in ("none", "memory"):
            return self.vector_cache
        return "redis" if "://" in self.vector_cache else "folder"

    @property
    def exactly_once(self) -> bool:
        if self.broker_kind == "redis":
            return True
        return self.track_documents if self.delivery == "auto" else self.delivery == "exactly-once"


GROUPS: tuple[type, ...] = Settings.__bases__
