"""When a first fill counts as over."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from embedstream.messages.records import Record
from embedstream.sink.first_fill import MAX_FILL_SECONDS, MAX_REST_SECONDS, FirstFill
from embedstream.sink.order import changes_of
from tests.support.results import result


def end_of_fill(rate_at, delay_at, is_caught_up=True, is_standby=False):
    """Plays a page each second while the rate is not zero, and returns the second at which the fill ends."""
    backlog = FirstFill(0)
    for now in range(10_000):
        if rate_at(now):
            backlog.note_growth(now)
            backlog.note_page(now, rate_at(now), delay_at(now))
        if backlog.is_over(now, is_caught_up, is_standby):
            return now
    return None


@pytest.mark.parametrize(
    ("rate_at", "delay_at", "wanted"),
    [
        pytest.param(lambda now: 100 * (now <= 2), lambda now: 0, 3, id="a few documents"),
        pytest.param(lambda now: 300 * (now <= 600), lambda now: now, 630, id="the workers have a backlog"),
        pytest.param(
            lambda now: 300 * (now <= 600 and not 100 < now < 108), lambda now: now, 630, id="a rebalance"
        ),
        pytest.param(lambda now: 50, lambda now: 0.5, 15, id="a live stream"),
        pytest.param(lambda now: 300, lambda now: max(0, 100 - now), 120, id="a backlog, then a live stream"),
        pytest.param(lambda now: 5000, lambda now: 0.5, 300, id="a fast stream"),
        pytest.param(lambda now: 2, lambda now: 1e6, 15, id="a trickle with old timestamps"),
        pytest.param(lambda now: 300, lambda now: now, 3600, id="the workers never catch up"),
    ],
)
def test_a_fill_ends_with_the_workers_backlog(rate_at, delay_at, wanted):
    assert end_of_fill(rate_at, delay_at) == wanted


@settings(max_examples=20)
@given(st.lists(st.tuples(st.integers(-10, 9000), st.floats(-10, 1e6)), min_size=1, max_size=40))
def test_every_fill_ends_but_not_before_the_sink_has_caught_up(pages):
    def rate_at(now):
        return pages[now % len(pages)][0]

    def delay_at(now):
        return pages[now % len(pages)][1]

    assert end_of_fill(rate_at, delay_at) <= end_of_fill(rate_at, delay_at, False) == MAX_FILL_SECONDS


def test_a_standby_builds_only_after_the_active_sink_should_have():
    assert 900 + MAX_REST_SECONDS < end_of_fill(lambda now: now <= 900, lambda now: 0, is_standby=True) < 1000


def test_a_page_s_delay_is_the_time_from_its_input_to_its_results():
    value = result("a").value.replace(b"{", b'{"timestamp":1000,', 1)
    assert changes_of([Record("out/0/0", b"a", value, (), 8000, 8000)]).delay_seconds == 7
