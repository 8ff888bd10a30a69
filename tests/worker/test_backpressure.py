import pytest

from embedstream.engine.jobs import EngineInfo
from embedstream.worker.backpressure import WINDOW_SECONDS, Backpressure

INFO = EngineInfo(
    "model", "9f", 384, 512, "native", "cpu", "int16", lanes=2, max_batch_tokens=256, missing=""
)


def seconds_held(backpressure, characters_per_second, lengths, now=0.0):
    """Simulates an engine of this speed. Returns the seconds of work that it held before each batch."""
    held, seen, lengths = [], [], list(lengths)
    while lengths:
        fetch_limit, taken = backpressure.fetch_bytes, []
        while fetch_limit > 0 and lengths:
            taken.append(lengths.pop(0))
            fetch_limit -= taken[-1]
        costs = backpressure.costs(taken)
        backpressure.add(sum(costs), now)
        held += zip(taken, costs, strict=True)
        seen.append(sum(length for length, _ in held) / characters_per_second)
        batch = [held.pop(0) for _ in held[: 1 + len(held) // 6]]
        now += sum(length for length, _ in batch) / characters_per_second
        backpressure.remove(sum(cost for _, cost in batch), now, finished=True)
    backpressure.remove(backpressure.held, now, finished=False)
    return seen


@pytest.mark.parametrize("speed", [5_000, 100_000, 2_000_000])
def test_the_engine_holds_about_two_seconds_of_work_at_any_speed(speed):
    seen = seconds_held(Backpressure(INFO, chunked=False), speed, [400] * (speed // 25))
    assert max(seen) < 1.2 * WINDOW_SECONDS
    assert min(seen[len(seen) // 2 : -1]) > 0.6 * WINDOW_SECONDS


def test_a_very_slow_model_holds_a_few_texts_for_each_lane():
    assert max(seconds_held(Backpressure(INFO, chunked=False), 200, [2000] * 50)) == 4 * 2000 / 200


def test_long_texts_after_short_ones_do_not_fill_the_same_count():
    seen = seconds_held(Backpressure(INFO, chunked=False), 50_000, [20] * 20_000 + [2000] * 2000)
    assert max(seen) < 2 * WINDOW_SECONDS


def test_a_quiet_input_does_not_shrink_the_window():
    backpressure = Backpressure(INFO, chunked=False)
    seconds_held(backpressure, 100_000, [400] * 3000)
    assert seconds_held(backpressure, 100_000, [400] * 3000, now=3600)[0] > 0.9 * WINDOW_SECONDS


def test_a_long_document_leaves_capacity_for_others():
    backpressure = Backpressure(INFO, chunked=True)
    backpressure.add(sum(backpressure.costs([8 << 20] * 3)), 0)
    assert backpressure.fetch_bytes > 0


def test_cache_hits_do_not_widen_the_window():
    """Otherwise new texts that follow many hits would give the engine minutes of work."""
    backpressure = Backpressure(INFO, chunked=True)
    for second in range(20):
        backpressure.add(1_000_000, second)
        backpressure.remove(1_000_000, second + 1, finished=True, cached=990_000)
    assert backpressure.window == pytest.approx(10_000 * WINDOW_SECONDS, abs=1)
