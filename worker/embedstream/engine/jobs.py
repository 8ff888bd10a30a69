"""What goes into the engine, and what comes out."""

from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from embedstream.errors import BadMessage

Vectors = NDArray[np.float32]


@dataclass(slots=True, eq=False)
class Job:
    """One text to embed. The engine never changes a job.

    To get its own data back with the result, a caller can add fields in a subclass.
    """

    text: str = ""
    prompt_name: str | None = None
    prefix: str = ""  # text, such as a title, that goes between the prompt and each chunk
    markup: str = "none"  # With any value other than "none", the engine embeds only the visible text.
    # If `text` was made by joining several fields of a message, these are the original fields, each of which
    # may hold markup.
    parts: tuple[str, ...] = ()

    @property
    def is_query(self) -> bool:
        """Whether the text is a search query. The vector cache never holds a query's vector."""
        return self.prompt_name == "query"


@dataclass(slots=True)
class Embedding:
    """A checked vector of a whole text, or of the chunk from `start` to `end` (in code points)."""

    vector: Vectors  # [dimensions], contiguous
    tokens: int
    truncated: bool = False
    start: int = 0
    end: int = 0
    # The next two fields are set only for a job with markup.
    headings: list[str] | None = None  # the headings above the chunk, the outermost first
    # The whole visible text. If it is set, `start` and `end` are positions in this text.
    extracted_text: str | None = None
    is_cached: bool = False  # The vector came from the cache, and cost no forward pass.


class NoVisibleText(BadMessage):
    """The result of a job whose text is blank once its markup is removed."""


# The result of a job: one embedding, one embedding per chunk, or the reason why the text was rejected.
Embeddings = list[Embedding] | BadMessage
Finished = tuple[Job, Embeddings]
J = TypeVar("J", bound=Job)
Delivery = list[tuple[J, Embeddings]] | BaseException  # finished jobs, or why the engine has stopped


@dataclass(frozen=True)
class EngineInfo:
    model: str
    fingerprint: str
    dimensions: int
    max_tokens: int
    backend: str
    device: str
    dtype: str
    lanes: int
    max_batch_tokens: int
    missing: str  # advice on what to install to run the model faster, or an empty string
    computation: str = ""  # see model/computation.py
    prompt: str = ""  # the prompt for a job that has no `prompt_name`
    query_prompt: str = ""  # the prompt named "query", as it was when the model was loaded
    source: str = ""  # the model's hub id, or the absolute path of its folder
    revision: str | None = None  # the commit of a model from the hub
