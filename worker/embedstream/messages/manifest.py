"""The manifest, which says what an output holds and whether a worker's results may be added to it.

The broker stores the manifest apart from the results, which may expire. The sink copies the manifest into the
collection. On Kafka the manifest is a part of every offset commit, so we shorten long values with a hash (see
`abbreviate`).
"""

import hashlib
import re
from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Any

import orjson

from embedstream.errors import BrokerError, EmbedstreamError, SettingsError
from embedstream.messages.results import decode_result

# The advice for an input that has lost messages. Sending the current documents to the same input is not
# enough. The input may have lost a document's delete but kept an old version of that document, and sending
# the current documents would not remove that old version.
REBUILD = "send every document to a new --input, and fill a new --output and --collection from it"
BACKFILL_NEEDS_INPUT = f"If the input has lost messages, {REBUILD}."
NEW_OUTPUT_FIX = f"Give a new --output, and a new --group if you set one. {BACKFILL_NEEDS_INPUT}"
LOST_INPUT_CURE = f"Send the lost changes again, including the deletes. If you cannot list them, {REBUILD}."
NO_QUERY_PROMPT = (
    "Documents use a prompt, but no query prompt is set, so searches may rank worse. Set --query-prompt, "
    "such as 'query: ' for e5, or '' if the model needs none."
)
_MAX_VALUE_BYTES = 80

# The values of `Manifest.incomplete` and of `Manifest.lost_input`. They are stored, so they must not change.
OUTPUT_REPLACED = "output_replaced"  # The group had finished part of the input before the output was created.
PARTIAL_BACKFILL = "partial_backfill"  # A backfill's input had lost messages that were once embedded.
FORWARDED_LOST = "forwarded_lost"  # Kafka: the forwarding topic lost messages that may have been waiting.
INPUT_TRIMMED, INPUT_DELETED = "input_trimmed", "input_deleted"


def abbreviate(text: str) -> str:
    """Returns a short text unchanged, and otherwise its start and its hash."""
    data = text.encode(errors="backslashreplace")
    if len(data) <= _MAX_VALUE_BYTES:
        return data.decode()
    return f"{data[:40].decode(errors='ignore')}...{hashlib.sha256(data).hexdigest()[:16]}"


def is_abbreviated(value: str) -> bool:
    return bool(re.search(r"\.\.\.[0-9a-f]{16}\Z", value))


@dataclass(frozen=True)
class Manifest:
    """The field names are stored as JSON keys, so they must not change.

    None means that the value is unknown, because an earlier release did not record it.
    """

    fingerprint: str
    chunked: bool
    input: str | None = None
    group: str | None = None
    dead_letter: str | None = None
    tracked: bool | None = None  # whether the worker tracks documents
    model: str | None = None  # The name is only shown to users. The fingerprint identifies the model.
    computation: str | None = None  # see model/computation.py
    # How `search` and the server load the model (see model_record.py). Workers never compare this field.
    model_record: str = ""
    # The prompt that is used when a message does not name a prompt. The value is abbreviated.
    prompt: str | None = None
    query_prompt: str | None = None  # None means the model's own prompt for queries.
    # The field that names a document, abbreviated. It is empty if change events are named by their keys.
    id_field: str | None = None
    key_format: str | None = None
    after_truncate: str = ""  # the values of --after-truncate, abbreviated
    # True if an earlier release filled the output without recording its prompt. `prompt` is then only an
    # assumption.
    prompt_is_adopted: bool = False
    # True if the output has results whose versions were never recorded. Either an earlier release published
    # those results, or they were published before document tracking was turned on.
    has_unversioned_results: bool = False
    # The number of messages that had already been removed from the input when this output was started.
    # This field is set only if no worker had ever embedded the removed messages. A later backfill that lacks
    # only these messages is as complete as this output.
    input_start: int = 0
    turn: int = 0  # Kafka: orders the groups that have published this input (see brokers/kafka/groups.py).

    # The broker adapter fills in or updates the remaining fields when it stores the manifest.
    # Kafka: the number of partitions over which the output's keys are spread. This number never changes, so a
    # key stays in its partition when the topic gains partitions.
    partitions: int | None = None
    # Why the output lacks documents, although none of its own records has been removed: OUTPUT_REPLACED,
    # PARTIAL_BACKFILL or FORWARDED_LOST. A sink refuses such an output.
    incomplete: str = ""
    # How input was lost before a worker had processed it: INPUT_TRIMMED or INPUT_DELETED. The output then
    # lacks those changes, and no backfill can restore them. `verify` reports the loss, but a sink does not
    # stop.
    lost_input: str = ""

    @classmethod
    def of_result(cls, data: bytes) -> "Manifest":
        """Infers the manifest from a result. Raises EmbedstreamError if the data is not a result of ours."""
        result = decode_result(data)
        if not isinstance(fingerprint := result.get("fingerprint"), str):
            raise EmbedstreamError("The output's latest message has no fingerprint.")
        return cls(fingerprint[:64], "chunk" in result)

    @classmethod
    def decode(cls, encoded: str) -> "Manifest":
        """Reads what `encode` wrote, or the oldest format (a fingerprint, then flags such as +chunks)."""
        if not encoded.startswith("{"):
            fingerprint, *flags = encoded.split("+")
            return cls(fingerprint[:64], "chunks" in flags, id_field="id" if "id" in flags else None)
        try:
            values = orjson.loads(encoded)
            if unknown := sorted(values.keys() - _FIELD_TYPES.keys()):
                raise SettingsError(
                    f"The output's manifest has the field {unknown[0][:64]!r}, which this release does not "
                    "know. Upgrade embedstream."
                )
            if not all(isinstance(value, _FIELD_TYPES[name]) for name, value in values.items()):
                raise TypeError
            return cls(**values)
        except (ValueError, TypeError):
            raise SettingsError(f"The output's manifest is damaged.\n{NEW_OUTPUT_FIX}") from None

    def encode(self) -> str:
        """Returns the manifest as JSON, without the fields that have their default values."""
        values = {
            each.name: value for each in fields(self) if (value := vars(self)[each.name]) != each.default
        }
        return orjson.dumps(values).decode()

    def conflict_with(self, stored: "Manifest") -> str | None:
        """Returns why our results must not be added to an output with the `stored` manifest, or None.

        The first line gives the cause, and the second gives the fix. This method does not check the
        settings that decide which documents the output holds and which ids they have. Two manifests are
        not enough for that check, so worker/startup.py does it.
        """
        if stored.fingerprint != self.fingerprint:
            origin = f" (from {stored.model})" if stored.model else ""
            return (
                f"The output's vectors have the fingerprint {stored.fingerprint}{origin}, and ours is "
                f"{self.fingerprint}: they cannot be compared.\n{NEW_OUTPUT_FIX}"
            )
        if stored.chunked != self.chunked:
            theirs, ours = ("whole texts", "chunks") if self.chunked else ("chunks", "whole texts")
            return f"The output holds {theirs}, and these settings give {ours}.\n{NEW_OUTPUT_FIX}"
        if difference := stored.computation_difference(self.computation):
            return (
                f"The output's vectors were computed with {difference}: they cannot be compared.\n"
                f"Restore config.json, or pin --revision. To change the model: {NEW_OUTPUT_FIX}"
            )
        if None not in (stored.prompt, self.prompt) and stored.prompt != self.prompt:
            if stored.prompt_is_adopted:
                return (
                    f"The output has been used with the prompt {stored.prompt!r} since an upgrade, and these "
                    f"settings give {self.prompt!r}. The prompt before the upgrade was not recorded.\n"
                    f"If that prompt was {self.prompt!r}, give --allow-mixed-output once, and resend every "
                    f"document that was embedded since the upgrade. To change the prompt: {NEW_OUTPUT_FIX}"
                )
            return (
                f"The output's documents were embedded with the prompt {stored.prompt!r}, and these settings "
                f"give {self.prompt!r}.\nSet --prompt or --prompt-name as before. To change the prompt: "
                f"{NEW_OUTPUT_FIX}"
            )
        if stored.tracked and self.tracked is False:
            return (
                "The output's documents are tracked, and these settings do not track them, so the stored "
                "state would become wrong.\nGive --track-documents, and also --include-text if `up` "
                "filled the output. To stop tracking: " + NEW_OUTPUT_FIX
            )
        return None

    def computation_difference(self, computation: str | None) -> str | None:
        """Returns a phrase that says how a model's `computation` differs from this manifest's, or None."""
        stored, given = (
            dict(setting.partition("=")[::2] for setting in (each or "").split())
            for each in (self.computation, computation)
        )
        if not (names := [name for name in stored if given.get(name, stored[name]) != stored[name]]):
            return None
        before, now = (" and ".join(f"{name}={each[name]}" for name in names) for each in (stored, given))
        return f"{before}, and this model's config.json gives {now}"


_FIELD_TYPES: dict[str, Any] = {each.name: each.type for each in fields(Manifest)}


def why_incomplete(output: str, manifest: Manifest) -> str | None:
    """Returns a clause that says why the manifest calls its output incomplete, or None if it does not."""
    source, group = (
        manifest.input or "its input",
        f"the group {manifest.group}" if manifest.group else "a group",
    )
    if manifest.incomplete == PARTIAL_BACKFILL:
        return f"{output} was filled from {source} after that input had lost messages that were once embedded"
    if manifest.incomplete == FORWARDED_LOST:
        return (
            f"{output}.forward expired or was deleted, so {output} may lack messages that were waiting there"
        )
    if manifest.incomplete:
        return f"{output} was created after {group} had finished part of {source}, and lacks those results"
    return None


def incomplete_cure(manifest: Manifest) -> str:
    """Returns a sentence that says how to complete the index of an output that is marked incomplete."""
    if manifest.incomplete == PARTIAL_BACKFILL:
        return (
            "Send every document again, and the delete of every deleted document, and then run the sink once "
            f"with --allow-incomplete. If you cannot list the deleted documents, {REBUILD}."
        )
    return f"To fill the output, run the workers with a new --group. {BACKFILL_NEEDS_INPUT}"


def why_input_was_lost(manifest: Manifest) -> str | None:
    """Returns a clause that says how input was lost before it was processed, or None if none was."""
    if not manifest.lost_input:
        return None
    source = manifest.input or "the input"
    if manifest.lost_input == INPUT_DELETED:
        return f"{source} was deleted, possibly with messages that no worker had processed"
    return f"messages of {source} were trimmed or expired before a worker had processed them"


def lost_state_error(output: str) -> BrokerError:
    return BrokerError(
        f"{output} holds chunks, but the document state is lost, so deletes and updates would leave old "
        f"chunks behind.\n{NEW_OUTPUT_FIX}"
    )


def worst_loss(losses: Iterable[str]) -> str:
    """Returns the value of `lost_input` to keep.

    INPUT_DELETED takes priority, because no backfill can be complete once the input has been deleted.
    """
    return min(filter(None, losses), key=lambda each: each != INPUT_DELETED, default="")


def incomplete_warning(output: str, manifest: Manifest) -> str:
    return f"A sink will refuse this output: {why_incomplete(output, manifest)}. {incomplete_cure(manifest)}"


def lost_input_warning(output: str, manifest: Manifest) -> str:
    return (
        f"{output} may lack changes, because {why_input_was_lost(manifest)}. {LOST_INPUT_CURE} "
        "`verify` reports the loss for as long as this output is used."
    )
