"""Holds one caller's submitted work until a lane takes it. A caller is, for example, a stream.

Jobs wait here untokenized and in order, until the batcher has capacity for more tokens. A tokenizer thread
then takes a group of jobs (`next_group`), and hands back the tokenized pieces (`add`). A piece is a whole
text, or one chunk of a document.

A long document could yield thousands of chunks, and would hold up every job behind it. So long documents wait
in a queue of their own, and are cut into chunks round-robin: in each turn, one document adds a few chunks to
the batcher (`next_turn` and `end_turn`). A later job waits only for those few chunks.

Several threads may tokenize at once. Each thread takes an equal share of the tokens that we want to add to
the batcher. Only one thread at a time cuts a given document.

This module does no I/O, and has no clock and no lock. `Lanes` holds its lock around every call.
"""

from collections import deque
from collections.abc import Callable, Sequence
from itertools import islice

from embedstream.engine.batcher import Batcher
from embedstream.engine.jobs import Embedding, Finished, Job
from embedstream.engine.pieces import ChunkedJob, Piece
from embedstream.errors import BadMessage

# The most texts in one call to the tokenizer. A larger group would keep idle lanes waiting.
MAX_GROUP_TEXTS = 512
MAX_GROUP_CHARACTERS = 1 << 20
CHARACTERS_PER_TOKEN = 4
# Only this many long documents take turns, and the others wait. If more documents shared the turns, the
# oldest document would finish later. That would delay commits, because a worker cannot commit past a
# partition's oldest unfinished record.
MAX_ACTIVE_DOCUMENTS = 8


class Backlog:
    def __init__(self, batcher: Batcher[Piece], lanes: int, max_piece_tokens: int, tokenizers: int) -> None:
        self.batcher = batcher
        self.lanes_may_tokenize = True  # False if tokenizing is followed by a wait for an external cache
        self._lanes = lanes
        self._tokenizers = tokenizers
        self._max_piece_tokens = max_piece_tokens
        self._jobs: deque[Job] = deque()
        self._long_documents: deque[ChunkedJob] = deque()

    @property
    def can_tokenize(self) -> bool:
        """Whether `next_group` or `next_turn` has work for a tokenizer thread."""
        return bool((self._jobs or self._chunk_tokens_wanted()) and self.batcher.free_tokens)

    @property
    def holds_lone_job(self) -> bool:
        """Whether the only waiting work is a single untokenized job, which a lane may tokenize."""
        return len(self._jobs) == 1 and self.lanes_may_tokenize and not (self.batcher or self._long_documents)

    def submit(self, jobs: Sequence[Job]) -> None:
        self._jobs.extend(jobs)

    def next_group(self) -> list[Job]:
        """Removes and returns the oldest jobs: about as many as the batcher has capacity for."""
        characters = (
            min(self.batcher.free_tokens * CHARACTERS_PER_TOKEN, MAX_GROUP_CHARACTERS) // self._tokenizers
        )
        group: list[Job] = []
        for _ in range(min(-(-len(self._jobs) // self._tokenizers), MAX_GROUP_TEXTS)):
            group.append(job := self._jobs.popleft())
            characters -= len(job.text)
            if characters <= 0:
                break
        return group

    def next_turn(self) -> tuple[ChunkedJob, int] | None:
        """Returns the long document to cut next, and how many tokens to take from it."""
        if not (wanted := self._chunk_tokens_wanted()):
            return None
        document = next(each for each in self._long_documents if not each.being_cut)
        document.being_cut = True
        self._long_documents.remove(document)
        self._long_documents.insert(MAX_ACTIVE_DOCUMENTS - 1, document)
        return document, wanted // self._tokenizers

    def add(self, pieces: list[Piece], long_documents: Sequence[ChunkedJob] = ()) -> None:
        self._long_documents.extend(long_documents)
        for piece in pieces:
            if piece.document:
                piece.document.expect(piece)
        self.batcher.add([piece for piece in pieces if not piece.is_cached])

    def end_turn(self, document: ChunkedJob, pieces: list[Piece] | BadMessage) -> list[Finished]:
        """Adds the chunks that were cut in one turn to the batcher.

        If cutting failed, `pieces` is the error, and the document's job is returned with that error as its
        result. Otherwise the returned list is empty.
        """
        document.being_cut = False
        if document.ended:
            return []
        if isinstance(pieces, BadMessage):
            return self._fail(document, pieces)
        self.add(pieces)
        if document.all_cut:
            self._long_documents.remove(document)
        return []

    def record_chunk(self, document: ChunkedJob, chunk: Embedding | BadMessage) -> list[Finished]:
        """Records one chunk's result. If the document is now complete or has failed, returns its job."""
        if document.ended:
            return []
        if isinstance(chunk, BadMessage):
            return self._fail(document, chunk)
        return [(document.job, document.embeddings)] if document.receive(chunk) else []

    def discard(self, unwanted: Callable[[Job], bool]) -> None:
        self._jobs = deque(job for job in self._jobs if not unwanted(job))
        for document in self._long_documents:
            document.ended = unwanted(document.job)
        self._long_documents = deque(document for document in self._long_documents if not document.ended)
        self.batcher.discard(lambda piece: unwanted(piece.job))

    def _fail(self, document: ChunkedJob, error: BadMessage) -> list[Finished]:
        document.ended = True
        if not document.all_cut:
            self._long_documents.remove(document)
        self.batcher.discard(lambda piece: piece.document is document)
        return [(document.job, error)]

    def _chunk_tokens_wanted(self) -> int:
        """Returns how many tokens' worth of chunks to cut from the long documents now, or 0 for none.

        A chunk is pending from when it is cut until it is embedded. Once the pending chunks have fallen to
        two batches for each lane, we cut enough chunks to have three batches for each lane again.
        """
        active = list(islice(self._long_documents, MAX_ACTIVE_DOCUMENTS))
        if all(document.being_cut for document in active):
            return 0
        one_round = self._lanes * max(self.batcher.budget, self._max_piece_tokens)
        pending = sum(document.pending_tokens for document in active)
        return 3 * one_round - pending if pending <= 2 * one_round else 0
