"""Tokenized work. A piece is one row of a batch: a whole text, or one chunk of a document."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from embedstream.documents.chunker import Chunk
from embedstream.documents.markup import Extract
from embedstream.engine.jobs import Embedding, Job
from embedstream.model import Tokens


@dataclass(slots=True, eq=False)
class Piece:
    job: Job
    tokens: Tokens
    length: int  # in tokens
    start: int  # `start` and `end` are positions in the text, in code points
    end: int
    extracted: Extract | None = None  # the visible text and its outline, if the job has markup
    document: "ChunkedJob | None" = None  # None when the piece is the whole job
    key: bytes = b""  # the key in the vector cache, if the piece may be cached
    is_cached: bool = False  # The piece gets its vector without a forward pass of its own.


@dataclass(slots=True, eq=False)
class ChunkedJob:
    """The progress of a job that may need several chunks. The lock in `Lanes` guards these fields."""

    job: Job
    chunks: Iterator[Chunk]
    characters: int  # the length of the text that is being cut
    extracted: Extract | None  # as in `Piece`
    embeddings: list[Embedding] = field(default_factory=list)
    pending_tokens: int = 0  # the tokens in the chunks that have been cut but not yet embedded
    being_cut: bool = False  # a tokenizer thread is reading `chunks`
    all_cut: bool = False
    ended: bool = False  # finished, failed or discarded

    def expect(self, piece: Piece) -> None:
        self.pending_tokens += piece.length
        self.all_cut = piece.end == self.characters

    def receive(self, embedding: Embedding) -> bool:
        """Adds a chunk's embedding. After the last chunk, sorts `embeddings` by position and returns True."""
        self.embeddings.append(embedding)
        self.pending_tokens -= embedding.tokens
        if self.all_cut and not self.pending_tokens:
            self.embeddings.sort(key=lambda chunk: chunk.start)
            self.ended = True
        return self.ended
