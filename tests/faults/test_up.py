"""Under faults, copies of `embedstream up` keep the store equal to its source."""

import pytest

from tests.faults import commands
from tests.faults.harness import every_fault
from tests.faults.pipeline_run import GROWTH_FAULTS, PipelineRun
from tests.faults.test_pipeline import SCALE


class UpRun(PipelineRun):
    """The pool runs `up`, so there are no separate sinks, and a fault on a worker also hits its sink."""

    def __init__(self, *arguments, seed):
        super().__init__(*arguments, tracked=True, seed=seed)

    def _start_new_collection(self):
        self.view = self.store.view("rows")
        self.pool.command, self.pool.flags = "up", [*self.pool.flags, *self.view.flags]

    def _writer(self, besides=None):
        self._let_work_flow()


@pytest.mark.parametrize("faulty_store", ["postgres"], indirect=True)
@pytest.mark.parametrize("faulty_broker", ["redis", "kafka"], indirect=True)
def test_the_store_ends_equal_to_the_source(faulty_broker, faulty_store, names, tiny_model, embed, seed):
    run = UpRun(faulty_broker, faulty_store, names, tiny_model, embed, seed=seed)
    with run.running(["kill", "cut"], 2):
        assert run.faults == {"kill": 1, "cut": 1}
        assert run.comparisons == 1
        assert run.used_the_cache


@pytest.mark.long
@pytest.mark.timeout(600 + 600 * SCALE)
@pytest.mark.parametrize("faulty_store", ["postgres", "vector_set", "qdrant"], indirect=True)
@pytest.mark.parametrize("faulty_broker", ["redis", "kafka"], indirect=True)
def test_the_store_ends_equal_to_the_source_after_every_fault(
    faulty_broker, faulty_store, names, tiny_model, embed, seed
):
    run = UpRun(faulty_broker, faulty_store, names, tiny_model, embed, seed=seed)
    fault_mix = [*every_fault(faulty_broker), "kill", "hang_store"]
    fault_mix += ["restart_store"] * bool(faulty_store.restart)
    fault_mix += GROWTH_FAULTS * (faulty_broker.outside.kind == "kafka")
    with run.running(fault_mix, round(3 * SCALE * len(fault_mix))):
        assert run.faults.keys() == set(fault_mix)
        assert commands.verify(*run.verify_flags) == {}
        print(f"\n{run}")
