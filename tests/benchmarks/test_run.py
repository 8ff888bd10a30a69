"""The benchmark's own arithmetic. Nothing here times anything."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import charts, profile, report, throughput
from benchmarks.corpus import deal, read_corpus
from benchmarks.names import INT8, LIMIT, REDIS
from benchmarks.peers import KINDS, REFERENCE, Peer


@given(st.lists(st.text(max_size=30), min_size=5, unique=True), st.integers(1, 5), st.integers(1, 20))
def test_rounds_share_no_text_and_keep_the_arrival_order(texts, rounds, most):
    parts = deal(texts, rounds, most)
    size = min(most, len(texts) // rounds)
    assert [len(part) for part in parts] == [size] * rounds
    assert len({text for part in parts for text in part}) == size * rounds
    assert all(part == sorted(part, key=texts.index) for part in parts)


@pytest.mark.parametrize("best", [1, 4, 8, 32])
def test_a_peer_finds_its_best_size_whatever_the_last_workload_liked(best):
    peer = SimpleNamespace(kind=KINDS[REFERENCE], size=128)
    peer.embed = lambda texts: (abs(min(peer.size, len(texts)) - best), None)
    Peer.tune(peer, ["text"] * 48)
    assert peer.size == best


def test_the_generated_corpus_repeats_no_text():
    assert all(len(set(texts)) == len(texts) >= 240 for texts in read_corpus(None).values())


@pytest.mark.parametrize("factor", [1.01, np.nan])
def test_a_contender_with_a_wrong_vector_stops_the_run(factor):
    right = np.eye(3)
    with pytest.raises(SystemExit, match="fastembed"):
        throughput._check({REFERENCE: right, REDIS: right, "fastembed": right * [1, 1, factor]})


def test_the_report_holds_medians_against_the_fastest_peer_and_says_what_is_missed(tmp_path):
    rates = {REDIS: [130, 900, 120], INT8: [300] * 3, REFERENCE: [50] * 3, "fastembed": [100] * 3}
    run = {
        "rates": rates | {LIMIT: [150] * 3},
        "texts": 4,
        "mean_tokens": 9,
        "product_rates": [1e11],
        "sizes": {},
        "padding": 0.04,
        "errors": {REDIS: 1e-6},
        "int8": {"mean": 0.998, "worst": 0.99, "alone": 1},
    }
    found = {"models": {"a/b": {"mixed": run}}, "library": "NumPy", "versions": {"fastembed": "1"}}
    results = {"machine": "this", "corpus": "these", "model": "a/b", "throughput": found}
    page = tmp_path / "page.md"
    page.write_text("before\n<!-- results -->\nstale\n<!-- /results -->\nafter\n")
    report.put_in_docs(report.markdown(results), charts.draw(results, tmp_path), page)

    text = page.read_text()
    assert "(fastembed) | 1.30x | 1.4x | **no** |" in text
    assert "| 3.00x | 2.5x | yes |" in text
    assert "| 4.0% | under 3% | **no** |" in text
    assert "stale" not in text
    assert text.endswith("(images/throughput.png)\n<!-- /results -->\nafter\n")
    assert (tmp_path / "images/throughput.png").exists()


def test_the_profile_counts_each_operator_once_and_leaves_none_out():
    spent = {"Gemm": 50, "MatMul": 25, "Attention": 20, "Reshape": 5}
    events = [{"cat": "Node", "dur": time, "args": {"op_name": name}} for name, time in spent.items()]
    shares = profile.operator_shares([*events, {"cat": "Session", "dur": 100}])
    text = report.markdown(
        {"machine": "", "corpus": "", "model": "", "profile": {"int8": {"threads": {}, "operators": shares}}}
    )
    assert "| products with weights | 75% |\n| attention | 20% |" in text
    assert "| scaling activations | 0% |\n| other operators | 5% |" in text
