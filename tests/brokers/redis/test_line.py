from hypothesis import given
from hypothesis import strategies as st

from embedstream.brokers.redis.entries import to_record
from embedstream.brokers.redis.line import Line, Ticket
from embedstream.messages.records import Kind, Outcome


@given(st.lists(st.sampled_from(["a", "b", "c", None]), max_size=30), st.integers(1, 5), st.randoms())
def test_each_entry_leaves_once_as_soon_as_all_before_it_with_its_id_have(ids, batch_size, random):
    line, tickets = Line(), []
    for number, document_id in enumerate(ids):
        record = to_record("texts", b"%d-0" % number, [], 0)
        record.id = document_id
        tickets.append(Ticket(record.receipt, record, 0))
        line.add(tickets[-1])

    published, dropped, unfinished = [], [], set(tickets)
    for ticket in random.sample(tickets, len(tickets)):
        unfinished.remove(ticket)
        if random.random() < 0.2:
            dropped += line.remove([ticket])
        line.settle(Outcome(ticket.record, Kind.SKIPPED))
        while batch := line.next_batch(batch_size, 1000):
            assert len(batch) <= batch_size
            published += line.remove(batch)
        for waiting in set(line.tickets.values()) - unfinished:
            before = tickets[: tickets.index(waiting)]
            assert waiting.record.id in {other.record.id for other in unfinished.intersection(before)} - {
                None
            }

    assert sorted(published + dropped, key=tickets.index) == tickets
    for document_id in "abc":
        order = [tickets.index(ticket) for ticket in published if ticket.record.id == document_id]
        assert order == sorted(order)
