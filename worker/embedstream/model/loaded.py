"""`Model` combines a model's configuration and tokenizer with the user's settings.

Creating a Model reads only small files, so most mistakes are reported before a long download. The weights are
downloaded when a backend asks for them.
"""

import logging
import math
import operator
import os
import posixpath
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from embedstream.config.prompts import LiteralPrompt
from embedstream.config.settings import ModelSettings
from embedstream.errors import BadMessage, ModelError, Reason, SettingsError
from embedstream.model.architecture import read_architecture
from embedstream.model.cache import Cache, hub_cache
from embedstream.model.computation import summarize_computation
from embedstream.model.fingerprint import fingerprint, graph_digest, tensors_digest
from embedstream.model.head import POOLING_MODES, Head, Step
from embedstream.model.hub import find_files
from embedstream.model.json_files import read_json
from embedstream.model.layout import read_layout, read_steps, refuse_multi_vector
from embedstream.model.onnx_files import OnnxFiles, choose_graph, fetch_graph
from embedstream.model.tokenizer import Tokenizer
from embedstream.model.tokenizer_source import Caller, TokenizerFiles
from embedstream.model.weights import FLOAT_TYPES, Tensor, find_weights_file, read_tensors, shards_of

log = logging.getLogger(__name__)

_QUERY = "query"
_POOLING_NAMES = ("cls", "max", "mean", "mean-sqrt-len", "weighted-mean", "last-token")
_POOLING_FLAGS = dict(zip(_POOLING_NAMES, POOLING_MODES, strict=True))


class Model:
    def __init__(self, settings: ModelSettings, call: Caller = operator.call) -> None:
        self.name = str(settings.model)
        self.cache_dir = Path(settings.cache_dir or hub_cache() / "embedstream").expanduser()
        self._settings = settings
        self.cache = Cache(self.cache_dir)
        self._asked_modes = _pooling_modes(settings.pooling)
        self._files = files = find_files(settings, self.cache)
        # Another process gets the same files from a hub id and its commit, or from a folder's absolute path.
        self.source = self.name if files.download else os.path.abspath(files.root)
        self.revision = files.root.name if files.download else None
        self._layout = layout = read_layout(files)

        config_name = posixpath.join(layout.folder, "config.json")
        if config_name not in files:
            raise ModelError(
                f"{files.root / config_name} is missing, so {self.name} is not a transformers model.\n"
                "Give --model the folder or hub id that holds config.json, the tokenizer and the weights."
            )
        self.config: dict[str, Any] = read_json(files, config_name, dict, plain_utf8=True)
        if not layout.modes:
            refuse_multi_vector(files, self.config)
        self.architecture = read_architecture(files.root / config_name, self.config)
        self.computation = summarize_computation(self.config)

        self._weights_file = find_weights_file(files, layout.folder)
        self.has_torch_weights = self._weights_file is not None
        self.onnx_files = tuple(sorted(name for name in files.names if name.endswith(".onnx")))
        if not self.has_torch_weights and not self.onnx_files:
            raise self._no_weights_error()

        vocab_size = self.architecture.vocabulary_size
        tokenizer_files = TokenizerFiles(
            files, layout.folder, layout.lower_case, vocab_size, settings.trust_remote_code
        )
        self._tokenizer_source = tokenizer_files.load(self.cache, call)
        tokenizer_files.warn_of_ignored_options(self._tokenizer_source)
        self.max_tokens = self._choose_max_tokens()
        self.tokenizer = Tokenizer(self._tokenizer_source, self.max_tokens)
        self._default_prompt = self._choose_default_prompt()
        self._prompts = dict(layout.prompts)
        self._leaves_room: dict[str, bool] = {}  # by prompt, so that each prompt is measured only once
        self.use_query_prompt(settings.query_prompt)
        if settings.query_prompt is not None and self._is_too_long(settings.query_prompt):
            raise SettingsError(
                f"--query-prompt leaves no room for a query in {self.max_tokens} tokens.\n"
                "Raise --max-tokens, or shorten the prompt."
            )

        self.modules_after_pooling = [kind for kind, _ in layout.after_pooling]
        self.has_pooling = bool(self._asked_modes or layout.modes)
        self._head = self._build_head() if self.has_pooling else None

    def prompt_for(self, prompt_name: str | None) -> str:
        if prompt_name is None:
            return self._default_prompt
        prompt = str(prompt_name) if type(prompt_name) is LiteralPrompt else self._prompts.get(prompt_name)
        if prompt is None:
            known = ", ".join(self._prompts)
            raise BadMessage(Reason.UNKNOWN_PROMPT, f"no prompt {prompt_name[:80]!r}; the model has: {known}")
        if self._is_too_long(prompt):
            detail = f"the prompt {prompt_name[:80]!r} leaves no room for a text in {self.max_tokens} tokens"
            raise BadMessage(Reason.TOO_LONG, detail)
        return prompt

    @property
    def query_prompt(self) -> str:
        return self._prompts[_QUERY]

    def use_query_prompt(self, prompt: str | None) -> None:
        """Replaces the prompt named "query". None restores the model's own prompt."""
        self._prompts[_QUERY] = self._layout.prompts[_QUERY] if prompt is None else prompt

    def _is_too_long(self, prompt: str) -> bool:
        if prompt not in self._leaves_room:
            self._leaves_room[prompt] = self.tokenizer.tokens_left_after(prompt) >= 1
        return not self._leaves_room[prompt]

    @property
    def head(self) -> Head:
        """The head: the pooling and the later steps, which together turn hidden states into vectors.

        Pooling is never guessed: this raises ModelError if neither the model nor --pooling specifies it.
        """
        if self._head is None and "1_Pooling/config.json" in self._files:
            raise ModelError(
                f"{self._files.root / 'modules.json'} is missing, so the modules after pooling are unknown.\n"
                "Restore it, or set --pooling to match 1_Pooling/config.json, and add --normalize if needed."
            )
        if self._head is None:
            raise ModelError(
                f"{self.name} does not say how to pool its tokens: it has no modules.json with a Pooling.\n"
                f"Look up the pooling in the model card, and set the flag: likely --pooling "
                f"{self.architecture.likely_pooling}.\nAdd --normalize if its vectors should have length 1."
            )
        return self._head

    @property
    def listed_head(self) -> Head:
        """The head with the modules that modules.json lists, without --normalize or --dimensions applied."""
        width = self.head.pooled_width
        return replace(self.head, steps=tuple(read_steps(self._files, self._layout, width)))

    def truncates_to_at_most(self, width: int) -> bool:
        """Returns whether vectors are truncated to `width` dimensions or fewer."""
        return (self._settings.dimensions or self._layout.truncate_dim or math.inf) <= width

    def head_after_graph(self, sample: NDArray[Any], missing: Sequence[Step] = ()) -> Head:
        """Returns the head for an ONNX graph that outputs pooled sentence vectors.

        `missing` holds the modules that the graph leaves out. `sample` holds a few of the graph's vectors, in
        the shape [texts, width]. Their lengths tell us whether the graph normalizes its output.
        """
        width = sample.shape[1]
        normalized = np.allclose(np.linalg.norm(sample.astype(np.float32), axis=1), 1, atol=2e-3)
        if not normalized or any(step.weights for step in missing):
            return Head((), width, self._apply_flags(list(missing), width))
        if self._settings.normalize is False:
            raise SettingsError(
                f"--no-normalize cannot be followed: the ONNX graph of {self.name} normalizes its output.\n"
                "Leave it out, or give --pooling to pool the graph's token output instead."
            )
        if self.has_pooling and [step.kind for step in self.head.steps[-1:]] != ["normalize"]:
            log.warning(
                "The ONNX graph of %s gives vectors of length 1, and the modules in modules.json do not. "
                "Give --normalize to accept that.",
                self.name,
            )
        return Head((), width, self._apply_flags([Step("normalize", width)], width))

    def fetch_torch(self) -> Path:
        """Downloads and checks the weights, and returns the folder for transformers to load."""
        published = self.weights_digest
        if self._hash_weights() != published:
            raise ModelError(
                f"The weights of {self.name} have changed since the start, and so would the vectors.\n"
                "Restart, so that the new weights get their own fingerprint."
            )
        return self._files.root / self._layout.folder

    def read_weights(self) -> list[tuple[str, Tensor]]:
        """Returns every tensor with its name, after checking that the files still match the fingerprint."""
        self.fetch_torch()
        return [named for shard in self._shards() for named in read_tensors(self._files, shard).items()]

    def fetch_onnx(self) -> OnnxFiles:
        """Downloads and checks an ONNX graph and its external data files.

        --onnx-file names the graph. The default is the model's float32 graph.
        """
        return fetch_graph(self._files, choose_graph(self.name, self.onnx_files, self._settings.onnx_file))

    @cached_property
    def weights_digest(self) -> str:
        """The hash of the weights. The first access to this property downloads and checks the weights."""
        return self._hash_weights()

    def trained_dtypes(self) -> set[str]:
        """Returns the dtype that config.json names, and the dtypes in which the weights are stored."""
        stored = {tensor.dtype for tensor in read_tensors(self._files, self._shards()[0]).values()}
        named = {name for name, code in FLOAT_TYPES.items() if code in stored}
        return named | {self.architecture.trained_dtype or "float32"}

    def fingerprint(self, graph: OnnxFiles | None = None, head: Head | None = None) -> str:
        """Returns the model's fingerprint.

        If an ONNX `graph` is given, its files are hashed in place of the weights. If `head` is given, it is
        hashed in place of the model's own head.
        """
        head = head or self.head
        weights = graph_digest(graph, self.cache) if graph else self.weights_digest
        return fingerprint(weights, self._tokenizer_source.digest, head)

    def _hash_weights(self) -> str:
        return tensors_digest(self._files, self._shards(), self.cache)

    def _shards(self) -> list[str]:
        if self._weights_file is None:
            raise self._no_weights_error()
        return shards_of(self._files, self._weights_file)

    def _no_weights_error(self) -> ModelError:
        if self.onnx_files:
            return ModelError(
                f"{self.name} has only ONNX weights, and these settings need model.safetensors.\n"
                "Give --backend onnx, or give --model the model that it was exported from."
            )
        name = posixpath.join(self._layout.folder, "model.safetensors")
        cause = "is missing, and there is no shard index, pickle or ONNX file either"
        return self._files.damaged(name, cause)

    def _choose_max_tokens(self) -> int:
        asked, declared = self._settings.max_tokens, self._layout.max_tokens
        model_limit = self.architecture.max_tokens
        if model_limit and declared and self.architecture.rotary:
            model_limit = max(model_limit, declared)
        if asked and model_limit and asked > model_limit:
            raise SettingsError(
                f"--max-tokens is {asked}, and {self.name} can take {model_limit}. Lower --max-tokens."
            )
        wanted = asked or declared or self._tokenizer_source.max_tokens
        limits = [limit for limit in (wanted, model_limit) if limit]
        if not limits:
            raise ModelError(f"{self.name} does not declare its maximum input length.\nGive --max-tokens.")
        return min(limits)

    def _choose_default_prompt(self) -> str:
        prompts = self._layout.prompts
        name = self._settings.prompt_name
        if name is not None and name not in prompts:
            raise SettingsError(
                f"--prompt-name is {name!r}, and {self.name} has only: {', '.join(prompts)}.\n"
                "Give one of these names, or give the prompt's text as --prompt."
            )
        # --query-prompt applies here only if --prompt-name is "query". It never replaces the model's default
        # prompt, because a change to the queries' prompt would then change the documents' vectors.
        prompt = self._settings.query_prompt if name == _QUERY else self._settings.prompt
        name = self._layout.default_prompt_name if name is None else name
        if prompt is None:
            prompt = "" if name is None else prompts[name]
        if (tokens_left := self.tokenizer.tokens_left_after(prompt)) < 1:
            raise SettingsError(
                f"The prompt and the special tokens take {self.max_tokens - tokens_left} tokens, which "
                f"leaves no room for a text in {self.max_tokens}.\nRaise --max-tokens, or shorten the prompt."
            )
        return prompt

    def _build_head(self) -> Head:
        modes = self._asked_modes or self._layout.modes
        token_width = self._layout.token_width or self.architecture.width
        if token_width is None:
            raise ModelError(
                f"config.json of {self.name} gives no hidden_size.\nAdd it to a copy of the model."
            )
        width = token_width * len(modes)
        steps = self._apply_flags(read_steps(self._files, self._layout, width), width)
        return Head(modes, width, steps, self._layout.include_prompt)

    def _apply_flags(self, steps: list[Step], pooled_width: int) -> tuple[Step, ...]:
        """Applies --normalize and --dimensions to the steps.

        If a flag asks for what the model does anyway, the steps stay the same, and so does the fingerprint.
        """
        normalize, dimensions = self._settings.normalize, self._settings.dimensions
        width = steps[-1].width if steps else pooled_width
        if dimensions and dimensions > width:
            raise SettingsError(
                f"--dimensions is {dimensions}, and {self.name} gives {width}. Lower --dimensions."
            )
        while normalize is False and steps and steps[-1].kind == "normalize":
            steps.pop()
        normalized = bool(steps) and steps[-1].kind == "normalize"
        kept = min(width, dimensions or self._layout.truncate_dim or width)
        # Cutting dimensions off a normalized vector leaves it with a length below 1. So we cut first and
        # normalize last in two cases: with --normalize, and with --dimensions on a model that normalizes. In
        # every other case the cut comes last. In particular, if only the model's own truncate_dim asks for
        # the cut, the shortened vectors are not normalized again, which matches sentence-transformers.
        if normalize or (normalized and dimensions):
            steps = steps[:-1] if normalized else steps
            return (*steps, *([Step("cut", kept)] if kept < width else []), Step("normalize", kept))
        return (*steps, *([Step("cut", kept)] if kept < width else []))


def _pooling_modes(flag: str | None) -> tuple[str, ...]:
    if flag is None:
        return ()
    modes = tuple(_POOLING_FLAGS.get(n.replace("_", "-"), n) for n in map(str.strip, flag.split(",")))
    if not set(modes) <= set(POOLING_MODES):
        raise SettingsError(f"--pooling is {flag!r}. Give one of: {', '.join(_POOLING_FLAGS)}.")
    return modes
