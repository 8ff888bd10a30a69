"""A record to the message that it holds."""

from collections.abc import Mapping
from typing import Any

from embedstream.errors import BadMessage, Reason
from embedstream.messages import debezium, fields
from embedstream.messages.parse import CONFLUENT_FRAMING, kind_of, malformed, parse, parse_json
from embedstream.messages.records import MAX_MESSAGE_BYTES, REPLAY_SOURCE, Record
from embedstream.messages.types import Delete, Document, Ignore, Message
from embedstream.settings import Settings

__all__ = ["Decoder", "Delete", "Document", "Ignore"]

_ENTRY_BOOLEANS = {b"true": True, b"1": True, b"false": False, b"0": False, b"": False}


class Decoder:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._events = debezium.ChangeEvents(settings) if settings.input_format == "debezium" else None
        self._text_heads = {
            head.encode() for name in settings.text_field for head in (name, name.partition(".")[0])
        }

    def decode(self, record: Record) -> Message:
        """Sets `record.id` as soon as it can be told, even when BadMessage follows."""
        key, value, entry = record.key, record.value, None
        if record.is_entry:
            key, value, entry = self._open_entry(record)
        if self._events is None:
            record.id = _key_id(key)
        else:
            record.id = self._events.key_id(key)
        size = record.size if value is None else len(value)
        if size > MAX_MESSAGE_BYTES:
            raise BadMessage(
                Reason.TOO_LARGE, f"The message has {size:,} bytes; the limit is {MAX_MESSAGE_BYTES:,}."
            )
        if value and record.headers and record.header(b"__value_schema_id") and not value.startswith(b"{"):
            raise malformed(CONFLUENT_FRAMING)

        if self._events is not None:
            return self._read_event(self._events, record, value)
        content: Mapping[Any, Any] | str
        if entry is not None:
            content = _entry_map(entry)
        elif value is None:
            content = {"deleted": True}
        else:
            content = parse(value, self._settings.input_format)

        if not isinstance(content, str):
            record.id = self._own_id(content) or record.id
        if record.id is None and key:
            raise malformed("The key is not UTF-8, so it cannot serve as the id. Put an id in the message.")
        named = record.id is not None
        if record.id is None:
            record.id = (record.header(REPLAY_SOURCE) or b"").decode(errors="replace") or record.source
        if isinstance(content, str):
            return self._unless_blank(Document(record.id, content), named)
        return self._read(content, record.id, named)

    def read_map(self, mapping: Mapping[Any, Any], fallback_id: str) -> Document | Delete:
        own_id = self._own_id(mapping)
        return self._read(mapping, own_id or fallback_id, own_id is not None)

    def _open_entry(self, record: Record) -> tuple[bytes | None, bytes | None, dict[bytes, Any] | None]:
        """A Redis entry's key and value, if it stands for a Kafka record; else its fields."""
        entry = dict(record.headers)
        if self._events is None:
            if b"data" in entry and self._text_heads.isdisjoint(entry):
                return entry.get(b"id"), entry[b"data"], None
            return entry.get(b"id"), None, entry
        if b"data" in entry:
            return entry.get(b"id"), entry[b"data"], None
        if b"value" in entry:  # Debezium Server's extended form, which writes "default" for null
            key, value = entry.get(b"key"), entry[b"value"]
            return None if key == b"default" else key, None if value == b"default" else value, None
        raise malformed("The entry has no field 'data' or 'value' to hold a change event.")

    def _read_event(self, events: debezium.ChangeEvents, record: Record, value: bytes | None) -> Message:
        message = events.read(record.id, value)
        if not isinstance(message, Ignore):
            record.id = message.id
        if isinstance(message, Document) and not message.partial:
            return self._unless_blank(message, named=True)
        return message

    def _own_id(self, mapping: Mapping[Any, Any]) -> str | None:
        return fields.read_id(fields.find(mapping, self._settings.id_field), self._settings.id_field)

    def _read(self, mapping: Mapping[Any, Any], document_id: str, named: bool) -> Document | Delete:
        deleted = mapping.get("deleted")
        if deleted is True:
            if not named:
                raise malformed("The message is a delete, but has no id and no key.")
            return Delete(document_id)
        if deleted:
            raise malformed(f"The field 'deleted' is {kind_of(deleted)}. Give true or false.")
        prompt_name = mapping.get("prompt_name")
        if prompt_name is not None and not isinstance(prompt_name, str):
            raise malformed(f"The field 'prompt_name' is {kind_of(prompt_name)}. Give a string.")

        text_names, metadata_names = self._settings.text_field, self._settings.metadata_field
        texts = [fields.find(mapping, name) for name in text_names]
        metadata = [fields.find(mapping, name) for name in metadata_names]
        if debezium.PLACEHOLDER in texts or debezium.PLACEHOLDER in metadata:  # from a flattened event
            raise debezium.unavailable_column()
        text = texts[0] if len(texts) == 1 and type(texts[0]) is str else fields.join_text(texts, text_names)
        document = Document(
            document_id, text, prompt_name or None, fields.gather_metadata(metadata, metadata_names)
        )
        return self._unless_blank(document, named)

    def _unless_blank(self, document: Document, named: bool) -> Document | Delete:
        if not fields.is_blank(document.text):
            return document
        if named and self._settings.track_documents:
            return Delete(document.id)
        raise BadMessage(Reason.EMPTY_TEXT, "The text is null, empty or only white space.")


def _key_id(key: bytes | None) -> str | None:
    try:
        return key.decode() if key else None
    except UnicodeDecodeError:
        return None


def _entry_map(entry: dict[bytes, Any]) -> dict[str, Any]:
    """What is not UTF-8 stays bytes, and is a fault only if it is used."""
    mapping: dict[str, Any] = {}
    for name, value in entry.items():
        try:
            mapping[name.decode()] = value.decode()
        except UnicodeDecodeError:
            mapping[name.decode(errors="replace")] = value
    if b"deleted" in entry:
        mapping["deleted"] = _ENTRY_BOOLEANS.get(entry[b"deleted"].lower(), mapping["deleted"])
    if b"metadata" in entry:
        try:
            mapping["metadata"] = parse_json(entry[b"metadata"] or b"null")
        except BadMessage as error:
            raise BadMessage(error.reason, error.detail.replace("message", "field 'metadata'", 1)) from None
    return mapping
