"""The entries that this worker holds, and which of them may be published next. No I/O and no clock.

Entries with one id form a chain, oldest first. Only the finished front of a chain may be published, so
one id keeps its order and no id waits for another. A record's id is known once it, or any record
fetched after it, is settled; that is when it joins its chain.
"""

import bisect
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass

from embedstream.brokers.redis.entries import Position, position
from embedstream.messages.records import Outcome, Record

ChainKey = str | bytes  # the record's id, or the entry id of one that has none


@dataclass(slots=True, eq=False)
class Ticket:
    entry_id: bytes
    record: Record
    touched: float  # when Redis last heard that we are working on it
    outcome: Outcome | None = None
    chain: ChainKey | None = None
    publishing: bool = False


def result_bytes(outcome: Outcome) -> int:
    size = outcome.record.size if outcome.fault else 0
    for output_id, data in outcome.outputs:
        size += len(output_id) + (len(data) if data else len(output_id))
    for name, value in outcome.headers:
        size += len(outcome.outputs) * (len(name) + len(value or b""))
    return size


class Line:
    def __init__(self) -> None:
        self.tickets: dict[bytes, Ticket] = {}
        self.held: dict[bytes, Ticket] = {}  # finished, but waiting on older entries elsewhere
        self._unchained: OrderedDict[bytes, Ticket] = OrderedDict()
        self._chains: dict[ChainKey, list[Ticket]] = {}
        self._stirred: OrderedDict[ChainKey, None] = OrderedDict()  # chains that may have a finished front

    def holds(self, ticket: Ticket) -> bool:
        return self.tickets.get(ticket.entry_id) is ticket

    def knows_id_of(self, entry_id: bytes) -> bool:
        return entry_id in self.tickets and entry_id not in self._unchained

    def add(self, ticket: Ticket) -> None:
        self.tickets[ticket.entry_id] = self._unchained[ticket.entry_id] = ticket

    def settle(self, outcome: Outcome) -> None:
        ticket = self.tickets.get(outcome.record.receipt)
        if ticket is None or ticket.record is not outcome.record:
            return
        while ticket.chain is None:
            self._join_chain(self._unchained.popitem(last=False)[1])
        ticket.outcome = outcome
        self._stirred[ticket.chain] = None

    def next_batch(self, max_count: int, max_bytes: int) -> list[Ticket]:
        """Each must then be removed or put back, before the next batch is asked for."""
        batch: list[Ticket] = []
        size = 0
        while self._stirred:
            key, _ = self._stirred.popitem(last=False)
            for ticket in self._chains.get(key, ()):
                if ticket.outcome is None or ticket.entry_id in self.held:
                    break
                size += result_bytes(ticket.outcome)
                if batch and (len(batch) == max_count or size > max_bytes):
                    self._stirred[key] = None
                    self._stirred.move_to_end(key, last=False)
                    return batch
                ticket.publishing = True
                batch.append(ticket)
        return batch

    def put_back(self, ticket: Ticket) -> None:
        ticket.publishing = False
        if ticket.chain is not None:
            self._stirred[ticket.chain] = None

    def hold(self, ticket: Ticket) -> None:
        self.held[ticket.entry_id] = ticket

    def let_go_before(self, barrier: Position | None) -> None:
        for entry_id in [found for found in self.held if barrier is None or position(found) < barrier]:
            self.put_back(self.held.pop(entry_id))

    def held_up(self, after: Position = (0, 0)) -> list[Ticket]:
        """The held tickets newer than `after`, and those that wait behind them."""
        found: dict[Ticket, None] = {}
        for entry_id, ticket in self.held.items():
            if position(entry_id) > after and ticket.chain is not None:
                chain = self._chains[ticket.chain]
                found.update(dict.fromkeys(chain[chain.index(ticket) :]))
        return list(found)

    def remove(self, tickets: Iterable[Ticket]) -> list[Ticket]:
        """Returns those that were still here."""
        removed = []
        for ticket in tickets:
            if self.tickets.get(ticket.entry_id) is not ticket:
                continue
            removed.append(ticket)
            del self.tickets[ticket.entry_id]
            self.held.pop(ticket.entry_id, None)
            if ticket.chain is None:
                del self._unchained[ticket.entry_id]
            elif len(chain := self._chains[ticket.chain]) == 1:
                del self._chains[ticket.chain]
            else:
                chain.remove(ticket)
                self._stirred[ticket.chain] = None
        return removed

    def _join_chain(self, ticket: Ticket) -> None:
        ticket.chain = ticket.entry_id if ticket.record.id is None else ticket.record.id
        chain = self._chains.get(ticket.chain)
        if chain is None:
            self._chains[ticket.chain] = [ticket]
        else:
            # An entry that was taken over arrives after newer ones.
            bisect.insort(chain, ticket, key=lambda other: position(other.entry_id))
