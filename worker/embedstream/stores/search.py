"""The checks around a search, shared by `embedstream search` and the server's /search route."""

from embedstream.config.prompts import LiteralPrompt
from embedstream.config.settings import ModelSettings
from embedstream.engine.jobs import EngineInfo
from embedstream.errors import SettingsError, StoreError
from embedstream.messages.manifest import Manifest
from embedstream.stores.base import Checkpoint, Store

DEFAULT_TOP, MAX_TOP = 10, 1000
MAX_FILTERS = 32
QUERY_PROMPT = "query"  # Every model has a prompt with this name, though for many it is empty.
_SAME_MODEL_FIX = (
    "Give this command the same --model and other model settings as the worker, or the same --config."
)


class CollectionNotCreated(StoreError):
    """No sink has created the collection yet."""


def require_checkpoint(store: Store) -> Checkpoint:
    if (checkpoint := store.checkpoint()) is None:
        raise CollectionNotCreated(
            f"No sink has filled {store.name}. Run `embedstream sink`, or check --collection."
        )
    return checkpoint


def refuse_other_fingerprint(store: Store, fingerprint: str) -> None:
    _check_fingerprint(require_checkpoint(store), store.name, fingerprint)


def check_checkpoint(checkpoint: Checkpoint, store: str, model: EngineInfo) -> Manifest | None:
    """Raises SettingsError unless the collection's vectors come from the same model as the query's.

    `store` is the collection's name, for errors. Returns the manifest that the sink has copied into the
    collection, if there is one.

    Call this for every search, because a user may replace a collection while the server runs. The collection
    that takes over the name may hold another model's vectors.
    """
    _check_fingerprint(checkpoint, store, model.fingerprint)
    manifest = Manifest.decode(checkpoint.manifest) if checkpoint.manifest else None
    if manifest and (difference := manifest.computation_difference(model.computation)):
        raise SettingsError(
            f"The vectors in {store} were computed with {difference}, so they cannot be compared.\n"
            f"{_SAME_MODEL_FIX}"
        )
    return manifest


def _check_fingerprint(checkpoint: Checkpoint, store: str, fingerprint: str) -> None:
    if checkpoint.fingerprint != fingerprint:
        raise SettingsError(
            f"The fingerprint of {store} is {checkpoint.fingerprint}, but this model's is "
            f"{fingerprint}, so their vectors cannot be compared.\n{_SAME_MODEL_FIX}"
        )


class QueryPrompt:
    """Chooses the prompt for queries: --query-prompt, or else the worker's, or else the model's own."""

    def __init__(self, settings: ModelSettings, info: EngineInfo) -> None:
        self.current = self._given = settings.query_prompt
        self._info = info
        self._documents_have_prompt = bool(info.prompt)

    def follow(self, manifest: Manifest | None) -> None:
        if manifest and manifest.prompt is not None:
            self._documents_have_prompt = bool(manifest.prompt)
        if self._given is None:
            self.current = manifest.query_prompt if manifest else None

    def resolve(self, prompt_name: str | None) -> str | None:
        """Returns the prompt name to give to the engine.

        We pass the query prompt as text, since collections with different prompts may share one model.
        """
        if prompt_name != QUERY_PROMPT:
            return prompt_name
        return LiteralPrompt(self._info.query_prompt if self.current is None else self.current)

    @property
    def is_missing(self) -> bool:
        """Whether documents have a prompt and queries have none, although no one has asked for that."""
        return self._documents_have_prompt and self.current is None and not self._info.query_prompt


def check_bounds(top: int, filters: int) -> None:
    if not 1 <= top <= MAX_TOP:
        raise SettingsError(f"top is {top}, but must be from 1 to {MAX_TOP:,}.")
    if filters > MAX_FILTERS:
        raise SettingsError(f"A search takes at most {MAX_FILTERS} filters.")
