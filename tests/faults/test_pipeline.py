"""Through every kind of fault, the store ends equal to its source, and `verify` finds each damaged row."""

import os
from random import Random

import pytest

from tests.faults import commands
from tests.faults.forgetful_run import COMPACTION_FAULTS, FORGETFUL_FAULTS, ForgetfulRun
from tests.faults.harness import NETWORK_FAULTS, WORKER_FAULTS
from tests.faults.pipeline_run import GROWTH_FAULTS, SINK_FAULTS

# The number of faults in a run. Each pair runs tracked and untracked, which makes 1,008 faults in all. The
# counts differ because Kafka, and a sink for Qdrant, take longer to start again.
FAULTS = {
    ("kafka", "qdrant"): 50,
    ("kafka", "postgres"): 75,
    ("kafka", "vector_set"): 75,
    ("redis", "qdrant"): 60,
    ("redis", "postgres"): 122,
    ("redis", "vector_set"): 122,
}
SCALE = float(os.environ.get("FAULT_SCALE", "1"))
RUNS = [
    # Each run has its own xdist group, so that the runs spread over the processes.
    pytest.param(broker, store, mode, marks=pytest.mark.xdist_group(f"pipeline-{broker}-{store}-{mode}"))
    for broker, store in FAULTS
    for mode in ("tracked", "untracked")
]


def every_pipeline_fault(run):
    """Returns up to 47 faults, which include every kind that applies to the run's broker and store."""
    quick = [*WORKER_FAULTS, *NETWORK_FAULTS, *SINK_FAULTS, "kill", "cut"]
    on_kafka = [*GROWTH_FAULTS, *COMPACTION_FAULTS * run.tracked] * (run.broker.outside.kind == "kafka")
    slow = ["hang", "restart", *["restart_store"] * bool(run.store.restart)]
    return [*quick * 2, *slow, *on_kafka, *FORGETFUL_FAULTS, "empty_store", "restore_store"]


def damage(run, random):
    """Damages rows behind the sinks' back, and returns what `verify` must report."""
    store, view, rows = run.store, run.view, run.view.rows()
    *deleted, copied, text, metadata, vector = random.sample(sorted(rows), 6)
    # The output has never had the first of these ids. Its last word on the second id was a delete.
    added = ["stray", min(run.source.history.keys() - run.source.documents.keys()) + "#0" * run.tracked]
    for name in deleted:
        store.delete(view, name)
    for name in added:
        store.copy(view, copied, name)
    store.edit(view, text, "text", "Another text")
    store.edit(view, metadata, "metadata", {"n": -1})
    other = max(rows.values(), key=lambda row: abs(row["vector"] - rows[vector]["vector"]).max())
    store.edit(view, vector, "vector", other["vector"].tolist())
    found = {
        "missing": sorted(deleted),
        "extra": sorted(added),
        "differing": sorted([text, metadata, vector]),
    }
    seen = run.oracle.differences(run.source.documents, view.rows())
    assert seen == {"missing": found["missing"], "stale": found["extra"], "wrong": found["differing"]}
    return found


def check_verify(run):
    assert commands.verify(*run.verify_flags) == {}
    if not run.output_is_complete:
        run.backfill()
        run.compare()
    damaged = damage(run, Random(run.seed))
    assert commands.verify(*run.verify_flags, status=1) == damaged
    commands.run("verify", *run.verify_flags, "--repair")
    assert run.oracle.differences(run.source.documents, run.view.rows()) == {}
    assert commands.verify(*run.verify_flags) == {}

    # An output that has lost its start is no evidence against any row.
    run.broker.trim(run.names.output)
    commands.run("verify", *run.verify_flags, "--repair")
    assert run.oracle.differences(run.source.documents, run.view.rows()) == {}
    print(f"\n{run}\nverify found and repaired all {sum(map(len, damaged.values()))} damaged rows")


@pytest.mark.parametrize(("faulty_broker", "faulty_store"), [("redis", "postgres")], indirect=True)
def test_the_store_ends_equal_to_the_source(faulty_broker, faulty_store, names, tiny_model, embed, seed):
    run = ForgetfulRun(faulty_broker, faulty_store, names, tiny_model, embed, tracked=True, seed=seed)
    fault_mix = ["kill", "cut", *SINK_FAULTS, "restart_store", "empty_store", "restore_store"]
    with run.running(fault_mix, len(fault_mix)):
        assert run.faults.keys() == set(fault_mix)
        assert run.used_the_cache
        check_verify(run)


@pytest.mark.long
@pytest.mark.timeout(600 + 1200 * SCALE)
@pytest.mark.parametrize(
    ("faulty_broker", "faulty_store", "mode"), RUNS, indirect=["faulty_broker", "faulty_store"]
)
def test_the_store_ends_equal_to_the_source_after_every_fault(
    faulty_broker, faulty_store, mode, names, tiny_model, embed, seed, request
):
    faults = round(SCALE * FAULTS[faulty_broker.outside.kind, request.node.callspec.params["faulty_store"]])
    own_seed = f"{seed}-{request.node.callspec.id}"  # so that each run has its own order of faults
    run = ForgetfulRun(
        faulty_broker, faulty_store, names, tiny_model, embed, tracked=mode == "tracked", seed=own_seed
    )
    with run.running(every_pipeline_fault(run), faults):
        assert run.faults.total() >= faults
        check_verify(run)
