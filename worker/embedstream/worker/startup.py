"""Decides whether a stream may publish to its output. `run` and `check` both use this module.

`read_output` collects facts from the broker, and `check_output` is a pure function of those facts.
`check_output` builds this worker's manifest, and compares it with the output's newest result and with the
stored manifests. An earlier release may have written the output without recording a setting. Such a setting
is not compared, and the manifest records this worker's value.

A change to --id-field or --key-format is allowed only if every published document keeps its id. renaming.py
checks this by reading the output and the input.

Only one consumer group at a time may publish an input to an output. If a new group has begun to reprocess
the input, the previous group may not resume until the new group has reached the previous group's position. If
the input has lost messages that workers once embedded, a new output is incomplete from its start.

An input can have a gap: it has lost a document's newest version, but still holds an older version. A group
that reprocesses the input could then publish the older version again. That is harmful if the output is in
use. In that case, we allow the reprocessing only if the broker has recorded the newest versions, so that the
worker will skip the older version. brokers/input_history.py holds the facts that these rules need.

Debezium input with `--id-field id` is a special case. The first release ignored that flag and took each
document's id from the key of its change event. Later releases take the id from the column `id`. If the
table's primary key is another column, an upgrade would thus give every document a new id. So if an output is
in use and none of its manifests records an id field, we keep taking ids from the keys. The worker then stops
at any row in which the column `id` differs from the row's key.
"""

import logging
from dataclasses import dataclass, field, replace

import numpy as np

from embedstream.brokers.base import OutputReader
from embedstream.brokers.input_history import InputHistory
from embedstream.config.parts import InputSettings
from embedstream.config.settings import Settings
from embedstream.engine.jobs import Embedding, EngineInfo
from embedstream.errors import EmbedstreamError, SettingsError
from embedstream.messages.debezium import events_are_named_by_key
from embedstream.messages.encode import Encoder
from embedstream.messages.manifest import (
    BACKFILL_NEEDS_INPUT,
    INPUT_DELETED,
    LOST_INPUT_CURE,
    NEW_OUTPUT_FIX,
    NO_QUERY_PROMPT,
    PARTIAL_BACKFILL,
    REBUILD,
    Manifest,
    abbreviate,
    incomplete_cure,
    lost_state_error,
)
from embedstream.messages.model_record import ModelRecord, with_record
from embedstream.messages.types import Document
from embedstream.waiting import in_thread
from embedstream.worker.renaming import find_recent_renaming, find_renaming

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class OutputState:
    max_result_bytes: int
    latest: Manifest | None  # describes the output's newest result
    # The manifests that workers have stored in the broker. The manifests remain even after the results have
    # expired.
    manifests: list[Manifest]
    # Whether the output has ever held a result. This matters only with the settings in
    # `_needs_history`, so with other settings we do not ask the broker. If the output cannot be read, we
    # assume True.
    was_written: bool
    read_error: str  # why the newest result could not be read, if it could not
    # If the new id settings would or might give a published document another id, this says which document.
    renaming: str = ""
    # An earlier release tracked the documents without recording that in the manifest.
    was_tracked: bool = False
    state_is_lost: bool = False  # The output holds chunks, but the documents' chunk counts are gone.
    history: InputHistory = field(default_factory=InputHistory)

    @property
    def is_in_use(self) -> bool:
        """Whether we have evidence that the output has held results."""
        return bool(self.latest or self.manifests or (self.was_written and not self.read_error))


@dataclass(frozen=True)
class StartupPlan:
    settings: Settings  # the given settings, with `keep_ids_from_keys` set if the output needs it
    manifest: Manifest  # the manifest that this worker should store for the output
    has_our_results: bool  # The output's newest result matches that manifest.
    warnings: list[str]


async def read_output(reader: OutputReader, settings: Settings) -> OutputState:
    latest, was_written, read_error = None, True, ""
    try:
        latest = Manifest.of_result(data) if (data := await reader.latest_output()) else None
        was_written = _needs_history(settings) and await reader.output_was_written()
    except EmbedstreamError as error:
        read_error = str(error)
    # The search through other Kafka groups is slow, but it happens only until our group has a manifest.
    manifests = _relevant(await reader.stored_manifests(search=True), latest)
    output = OutputState(await reader.max_result_bytes(), latest, manifests, was_written, read_error)
    output = replace(output, history=await reader.input_history())
    if output.is_in_use and not settings.track_documents and all(each.tracked is None for each in manifests):
        output = replace(output, was_tracked=await reader.has_document_state())
    has_chunks = any(each.chunked for each in ([latest] if latest else manifests))
    if has_chunks and settings.overlong == "chunk" and not output.history.output_is_new:
        output = replace(output, state_is_lost=not await reader.has_document_state())
    if not settings.allow_mixed_output and _ids_may_change(settings := _keep_ids(settings, output), output):
        log.info("The id settings have changed. Checking whether they rename any published document.")
        return replace(output, renaming=await in_thread(lambda: find_renaming(settings)))
    if not settings.allow_mixed_output and latest and all(each.id_field is None for each in manifests):
        return replace(output, renaming=await in_thread(lambda: find_recent_renaming(settings)))
    return output


def check_output(settings: Settings, model: EngineInfo, output: OutputState) -> StartupPlan:
    """Decides how the stream starts, given what the output already holds.

    Raises SettingsError if our results exceed the output's limit on message size, or if they are incompatible
    with the results that the output already holds. Raises BrokerError if the output's document state is lost.
    """
    _check_result_size(settings, model, output.max_result_bytes)
    if output.state_is_lost and not settings.allow_mixed_output:
        raise lost_state_error(settings.output)
    warnings = []
    if output.read_error:
        warnings.append(f"Cannot tell which vectors {settings.output} holds. {output.read_error}")
    # These manifests describe vectors like ours, so what they record still applies.
    alike = [each for each in output.manifests if each.fingerprint == model.fingerprint]
    recorded = next((each.query_prompt for each in alike if each.query_prompt is not None), None)
    query_prompt = recorded if settings.query_prompt is None else settings.query_prompt
    if recorded is not None and query_prompt != recorded:
        warnings.append(f"The query prompt changes from {recorded!r} to {query_prompt!r}, for searches too.")
    if model.prompt and not model.query_prompt and query_prompt is None:
        warnings.append(NO_QUERY_PROMPT)
    if not settings.allow_mixed_output:
        settings = _keep_ids(settings, output)
    elif _keep_ids(settings, output).keep_ids_from_keys or _ids_may_change(settings, output):
        warnings.append(
            f"The documents in {settings.output} may get a second id, since the id settings differ."
        )

    ours = Manifest(
        model.fingerprint,
        settings.overlong == "chunk",
        input=settings.input,
        group=settings.group,
        dead_letter=settings.dead_letter,
        tracked=settings.track_documents,
        model=abbreviate(model.model),
        computation=model.computation or None,
        prompt=abbreviate(model.prompt),
        query_prompt=query_prompt,
        id_field=_id_field(settings),
        key_format=settings.key_format,
        after_truncate=abbreviate(" ".join(sorted(set(settings.after_truncate)))),
        prompt_is_adopted=_is_adopted(abbreviate(model.prompt), output),
        has_unversioned_results=_has_unversioned_results(settings, output),
    )
    ours = with_record(_with_history(ours, output), _model_record(settings, model))
    if not ours.model_record:
        warnings.append(
            "The output's manifest has no room to record the model, because this worker's names, paths and "
            "prompts are too long. So `search` and `serve` need this worker's model settings."
        )
    if output.history.output_is_new and (output.history.removed or output.history.was_deleted):
        warnings.append(_lost_start_warning(ours, output.history))
    for find in (
        _vector_conflict,
        _tracking_conflict,
        _id_conflict,
        _truncate_conflict,
        _group_conflict,
        _gap_conflict,
    ):
        if conflict := find(ours, output):
            if not settings.allow_mixed_output:
                raise SettingsError(conflict)
            cause = conflict.partition("\n")[0]
            warnings.append(
                f"{cause} The worker starts anyway because of --allow-mixed-output. Results that are already "
                "published stay as they are."
            )
    has_our_results = output.latest is not None and not ours.conflict_with(output.latest)
    return StartupPlan(settings, ours, has_our_results, warnings)


def _model_record(settings: Settings, model: EngineInfo) -> ModelRecord:
    is_onnx = model.backend == "onnx"
    return ModelRecord(
        model.source,
        model.max_tokens,
        revision=model.revision,
        pooling=settings.pooling,
        normalize=settings.normalize,
        dimensions=settings.dimensions,
        onnx=is_onnx,
        onnx_file=settings.onnx_file if is_onnx else None,
        prompt=None if abbreviate(model.prompt) == model.prompt else model.prompt,
        metadata_field=settings.metadata_field[0] if len(settings.metadata_field) == 1 else None,
    )


def _is_adopted(prompt: str, output: OutputState) -> bool:
    if recorded := [each for each in output.manifests if each.prompt is not None]:
        return any(each.prompt_is_adopted and each.prompt == prompt for each in recorded)
    return output.is_in_use and not output.history.output_is_new


def _has_unversioned_results(settings: Settings, output: OutputState) -> bool:
    if not output.is_in_use or output.history.output_is_new:
        return False
    if not output.manifests:  # On Kafka, the manifest of an untracked output may simply have expired.
        return settings.track_documents
    tracked = settings.track_documents
    return any(each.has_unversioned_results or each.tracked != tracked for each in output.manifests)


def _with_history(ours: Manifest, output: OutputState) -> Manifest:
    history = output.history
    if history.was_deleted:
        # We set `lost_input` too. Otherwise a later group that reads the whole recreated input would clear
        # `incomplete`.
        return replace(ours, turn=history.turn, incomplete=PARTIAL_BACKFILL, lost_input=INPUT_DELETED)
    if history.removed_were_embedded:
        return replace(ours, turn=history.turn, incomplete=PARTIAL_BACKFILL)
    starts = [each.input_start for each in output.manifests if each.input == ours.input]
    start = history.removed if history.output_is_new else min(starts, default=0)
    return replace(ours, turn=history.turn, input_start=start)


def _lost_start_warning(ours: Manifest, history: InputHistory) -> str:
    loss = "was deleted" if history.was_deleted else f"has lost messages from its start ({history.removed:,})"
    lost = f"{ours.input} {loss}, so the output will lack"
    if ours.incomplete:
        return f"{lost} documents that were once embedded, and a sink will refuse it. {incomplete_cure(ours)}"
    return f"{lost} the changes that only those messages held. {LOST_INPUT_CURE}"


def _gap_conflict(ours: Manifest, output: OutputState) -> str | None:
    history = output.history
    if not history.rereads_past_gap or (history.remembers_versions and not ours.has_unversioned_results):
        return None
    return (
        f"The group {ours.group} would read {ours.input} again. That input has lost messages, and may still "
        "hold older versions of their documents. Old versions and deleted documents could come back.\n"
        f"Give the previous --group again, if it still exists. Or {REBUILD}. If you know that the input "
        "still holds the latest change of every document in it, give --allow-mixed-output once."
    )


def _group_conflict(ours: Manifest, output: OutputState) -> str | None:
    others = sorted(output.history.others, key=lambda each: not each.is_live)
    return next(filter(None, (each.objection for each in others)), None)


def _relevant(manifests: list[Manifest], latest: Manifest | None) -> list[Manifest]:
    """Leaves out the manifests that are known to be outdated.

    Kafka has a manifest for each partition and group. These manifests can differ after an upgrade, or after
    someone has used --allow-mixed-output. A manifest from an earlier release records no prompt, and would
    match any prompt. So if another manifest does record a prompt, we leave out the manifest from the earlier
    release.
    """
    current = [each for each in manifests if not (latest and each.conflict_with(latest))]
    return [each for each in current if each.prompt is not None] or current


def _needs_history(settings: Settings) -> bool:
    return _asks_for_id_column(settings) or settings.key_format == "joined" or bool(settings.after_truncate)


def _id_field(settings: Settings) -> str:
    """Returns the manifest's `id_field`."""
    by_key = settings.input_format == "debezium" and events_are_named_by_key(settings.part(InputSettings))
    return "" if by_key else abbreviate(settings.id_field)


def _asks_for_id_column(settings: Settings) -> bool:
    return settings.input_format == "debezium" and _id_field(settings) == "id"


def _keep_ids(settings: Settings, output: OutputState) -> Settings:
    """Handles the special case of `--id-field id` (see the top of this module)."""
    may_be_in_use = output.is_in_use or output.was_written
    named_by_key = may_be_in_use and not any(each.id_field for each in output.manifests)
    keep = named_by_key and _asks_for_id_column(settings)
    return replace(settings, keep_ids_from_keys=True) if keep else settings


def _ids_may_change(settings: Settings, output: OutputState) -> bool:
    """Returns whether the id settings have changed since our input's documents were published."""
    # A manifest with no key format comes from an earlier release, and no earlier release had the format
    # "joined". So --key-format joined counts as a change from such a manifest.
    formats = {settings.key_format} if settings.key_format == "joined" else {settings.key_format, None}
    if not output.manifests:
        return output.is_in_use and None not in formats
    # An untracked output may have several inputs, each with its own id settings.
    ours = [each for each in output.manifests if each.input in (None, settings.input)]
    same = (each.id_field in (None, _id_field(settings)) and each.key_format in formats for each in ours)
    return bool(ours) and not any(same)


def _check_result_size(settings: Settings, model: EngineInfo, limit: int) -> None:
    """Raises if one result exceeds the limit, since every message would then become a dead letter."""
    vector = np.random.default_rng(0).normal(0, model.dimensions**-0.5, model.dimensions).astype(np.float32)
    encoder = Encoder(settings.output_format, model.model, model.fingerprint, settings.overlong == "chunk")
    ((_, result),) = encoder.encode(
        Document("id", ""), [Embedding(vector, 1)], f"{settings.input}/0/0", 10**12
    )
    if (size := len(result or b"")) > limit:
        raise SettingsError(
            f"{settings.output} accepts results of at most {limit:,} bytes, and a vector of "
            f"{model.dimensions} dimensions needs about {size:,}.\n"
            "Raise the topic's max.message.bytes, or use --output-format msgpack or --dimensions."
        )


def _vector_conflict(ours: Manifest, output: OutputState) -> str | None:
    """Returns why our vectors do not belong in the output, or None if they do.

    If several manifests are stored, it is enough that one of them matches ours.
    """
    conflicts = [ours.conflict_with(each) for each in output.manifests or filter(None, [output.latest])]
    return conflicts[0] if conflicts and all(conflicts) else None


def _tracking_conflict(ours: Manifest, output: OutputState) -> str | None:
    if not output.was_tracked:
        return None
    return (
        "The output has the state of tracked documents, and these settings do not track them, so that state "
        "would become wrong.\nGive --track-documents. If the output's last worker did not track documents "
        f"either, give --allow-mixed-output once. To stop tracking: {NEW_OUTPUT_FIX}"
    )


def _id_conflict(ours: Manifest, output: OutputState) -> str | None:
    if not output.renaming:
        return None
    before = "the earlier --id-field and --key-format"
    for stored in output.manifests:
        if stored.id_field is not None and stored.input in (None, ours.input):
            before = f"--id-field {stored.id_field}" if stored.id_field else "no --id-field"
            before += f" and --key-format {stored.key_format}" if stored.key_format else ""
    return (
        f"The id settings have changed. {output.renaming} Deletes would then miss the old ids.\n"
        f"Give {before} again. If you know that no id changes, give --allow-mixed-output once. To change the "
        f"ids: {NEW_OUTPUT_FIX}"
    )


def _truncate_conflict(ours: Manifest, output: OutputState) -> str | None:
    stored = {each.after_truncate for each in output.manifests} or {""}
    if not output.is_in_use or ours.after_truncate in stored:
        return None
    if not ours.after_truncate:
        return (
            f"The output was filled with --after-truncate {max(stored)}. Without that setting, rows from "
            "before the TRUNCATE could come back.\nGive the same --after-truncate again."
        )
    return (
        "The output was filled without this --after-truncate, so it may hold the truncated rows.\n"
        f"Give a new --output and --collection, and a new --group if you set one. {BACKFILL_NEEDS_INPUT} If "
        "you have deleted those rows from the output yourself, give --allow-mixed-output once."
    )
