"""`run --processes` as its users see it: real processes, on both brokers."""

import functools
import json
import os
import signal
import sys
import time
from pathlib import Path

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.faults.checker import message_of
from tests.faults.launcher import GAUGE
from tests.faults.worker_pool import LAUNCHER, ROOT
from tests.support.outside import Message
from tests.support.redis_server import RedisOutside, RedisServer
from tests.support.terminal import on_terminal
from tests.support.worker import EMBEDSTREAM, wait_until

SLOW_WORKER = Path(__file__).parents[2] / "end_to_end" / "slow_worker.py"
long = pytest.mark.long
on_both = pytest.mark.parametrize("outside", ["redis", pytest.param("kafka", marks=long)], indirect=True)
on_redis = pytest.mark.parametrize("outside", ["redis"], indirect=True)
on_kafka = pytest.mark.parametrize("outside", ["kafka"], indirect=True)


@pytest.fixture
def flags(names, tiny_model):
    return ["--model", tiny_model, *names.flags, "--processes", 2, "--cores", 2, "--session-timeout", 3]


@pytest.fixture
def run(outside, names, flags, start_worker):
    outside.create(names.input, partitions=4)
    return functools.partial(start_worker, "--broker", outside.url, *flags, launcher=EMBEDSTREAM)


def numbered(start, stop):
    return [Message(str(n).encode(), f"text {n}".encode()) for n in range(start, stop)]


def patched(*statements, program="import embedstream.__main__"):
    """A launcher, which children run too."""
    imports = "from embedstream.worker.supervisor import parent, process"
    return sys.executable, "-c", "; ".join([imports, *statements, program])


def children(worker):
    """Returns the PID of the latest child in each slot."""
    return {event["process"]: event["pid"] for event in worker.events("spawned")}


def ready(worker):
    worker.until(lambda: worker.get("/readyz")[0] == 200)
    return children(worker)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def embedded(worker, **labels):
    return worker.metric("embedstream_messages_total", outcome="embedded", **labels)


def scrape(worker):
    families = text_string_to_metric_families(worker.get("/metrics")[1])
    return {(one.type, each.name, str(each.labels)): each.value for one in families for each in one.samples}


def block_a_forward_pass(worker, outside, names, gate):
    (gate / "hold-forward").touch()
    outside.send(names.input, numbered(0, 40))
    worker.until((gate / "held-forward").exists)


@on_both
def test_two_share_the_work_and_one_that_is_killed_is_replaced_with_nothing_lost(outside, names, run):
    worker, sent = run(metrics=True), 0
    first = ready(worker)
    assert {event["process"]: event["lanes"] for event in worker.events("started")} == {1: 1, 2: 1}
    began, before = worker.metric("process_start_time_seconds"), {}

    def feed():
        nonlocal sent, before
        outside.send(names.input, numbered(sent, sent + 10))
        sent += 10
        now = {series: value for series, value in scrape(worker).items() if series[0] != "gauge"}
        assert [series for series, value in before.items() if now[series] < value] == []
        before = now

    worker.until(lambda: feed() or embedded(worker))
    worker.until(lambda: embedded(worker) == sent)
    os.kill(first[2], signal.SIGKILL)
    worker.until(lambda: feed() or worker.get("/readyz")[1].startswith("process 2: "))
    assert (worker.get("/healthz")[0], worker.metric("embedstream_ready")) == (200, 0)
    worker.until(lambda: feed() or worker.get("/readyz")[0] == 200)
    assert children(worker)[1] == first[1]
    assert worker.metric("process_start_time_seconds") > began

    until = time.monotonic() + 1
    worker.until(lambda: feed() or time.monotonic() > until)
    worker.until(lambda: embedded(worker) == sent and not worker.metric("embedstream_lag_messages"))
    assert worker.terminate() == 0
    assert sorted(int(message.key) for message in outside.read(names.output)) == list(range(sent))
    assert sorted(event["process"] for event in worker.events("stopped") if event["embedded"]) == [1, 2]
    assert all(json.loads(line)["message"] for line in worker.log.splitlines())


@long
@on_redis
def test_the_whole_has_one_worker_s_series_and_the_group_s_lag(outside, names, run, tmp_path):
    options = {"metrics": True, "launcher": (sys.executable, SLOW_WORKER, tmp_path)}
    whole = run("--max-in-flight", 5, **options)
    single = run("--processes", 1, "--group", "other", "--output", f"{names.output}-other", **options)
    pids = [whole.process.pid, *ready(whole).values()]
    assert (ready(single), psutil.Process(single.process.pid).children()) == ({}, [])
    assert "process" not in single.started()
    assert scrape(whole).keys() == scrape(single).keys()
    assert whole.metric("embedstream_role_info") == whole.metric("embedstream_role_info", role="worker") == 1
    resident = sum(psutil.Process(pid).memory_info().rss for pid in pids)
    assert whole.metric("process_resident_memory_bytes") == pytest.approx(resident, rel=0.1)

    block_a_forward_pass(whole, outside, names, tmp_path)
    whole.until(lambda: whole.metric("embedstream_in_flight_messages") == 10)
    whole.until(lambda: whole.metric("embedstream_lag_messages") == 40)
    time.sleep(1)  # both have measured it by now
    assert [whole.metric(f"embedstream_{name}") for name in ("lag_messages", "ready", "model_info")] == [
        40,
        1,
        1,
    ]


@on_redis
def test_children_hold_no_secret_in_sight_and_do_not_outlive_a_killed_parent(outside, names, run):
    outside.client.execute_command("ACL", "SETUSER", names.input, "on", ">hunter22", "~*", "+@all")
    worker = run("--user", names.input, "--pass", "hunter22", metrics=True)
    pids = ready(worker)
    for child in map(psutil.Process, pids.values()):
        assert "hunter22" not in str([child.cmdline(), child.environ()])
    mapped = " ".join(each.path for each in psutil.Process(worker.process.pid).memory_maps())
    assert [name for name in ("numpy", "torch", "tokenizers", "libcuda") if name in mapped] == []

    os.kill(pids[1], signal.SIGSTOP)
    worker.kill()
    wait_until(lambda: all(map(is_gone, pids.values())), timeout=10)


@on_redis
def test_a_drain_waits_for_all_and_does_not_fail_for_one_that_met_only_bad_messages(
    outside, names, run, tmp_path
):
    (tmp_path / "hold-tokenize").touch()
    outside.send(names.input, [Message(b"good", b"a text"), *[Message(b"%d" % n, b"{") for n in range(3)]])
    worker = run("--drain", "--max-in-flight", 1, launcher=(sys.executable, SLOW_WORKER, tmp_path))
    worker.until(lambda: len(outside.read(names.dead_letter)) == 3)
    assert worker.events("stopped") == []
    (tmp_path / "hold-tokenize").unlink()
    assert worker.wait() == 0, worker.log
    counts = {each["process"]: (each["embedded"], each["dead_letter"]) for each in worker.events("stopped")}
    assert counts == {1: (1, 0), 2: (0, 3)}
    assert all(map(is_gone, children(worker).values()))


@long
@on_both
def test_a_drain_commits_everything_and_fails_if_all_were_dead_letters(outside, names, run):
    outside.send(names.input, numbered(0, 3000))
    assert run("--drain", "--max-in-flight", 20).wait() == 0
    assert (outside.uncommitted(names.input, names.group), len(outside.read(names.output))) == (0, 3000)

    outside.send(names.input, [Message(b"x", b"{")])
    worker = run("--drain")
    assert worker.wait() == 1
    assert worker.log.count("Every message became a dead letter") == 1


@on_redis
@pytest.mark.parametrize(
    ("wrong", "status", "said"),
    [(["--model", "./absent"], 2, "absent"), (["--user", "nobody", "--pass", "hunter22"], 1, "password")],
)
def test_what_stops_one_worker_at_its_start_is_tried_once_and_said_once(run, wrong, status, said):
    worker = run(*wrong)
    assert worker.wait() == status
    assert len(worker.events("spawned")) == worker.log.count("error: ") == 1
    assert said in worker.log.partition("error: ")[2]
    assert "hunter22" not in worker.log


@long
@on_redis
def test_status_2_from_a_later_child_stops_them_all(run, tiny_model, tmp_path):
    (model := tmp_path / "model").symlink_to(tiny_model)
    worker = run("--model", model, metrics=True)
    pids = ready(worker)
    model.unlink()
    os.kill(pids[2], signal.SIGKILL)
    assert worker.wait() == 2
    assert [event["process"] for event in worker.events("stopped")] == [1]


@long
@on_redis
def test_a_permission_that_is_taken_away_ends_the_parent_with_its_cause(outside, names, run):
    outside.client.execute_command("ACL", "SETUSER", names.input, "on", ">hunter22", "~*", "+@all")
    worker = run("--user", names.input, "--pass", "hunter22", metrics=True)
    ready(worker)
    outside.client.execute_command("ACL", "SETUSER", names.input, "-xadd")
    outside.send(names.input, numbered(0, 5))
    assert worker.wait() == 1
    assert "XADD" in worker.log.partition("error: Restarting does not help")[2].upper()
    assert [event["seconds"] for event in worker.events("restarting") if event["process"] == 1] == [0.5, 1]
    assert (outside.uncommitted(names.input, names.group), outside.read(names.dead_letter)) == (5, [])


@long
def test_a_child_that_dies_in_an_outage_does_not_take_the_others_with_it(names, flags, start_worker):
    with RedisServer() as server:
        worker = start_worker("--broker", server.url, *flags, metrics=True)
        pids = ready(worker)
        server.kill()
        worker.until(lambda: worker.get("/readyz") == (503, "process 1: waiting for the broker\n"))
        os.kill(pids[2], signal.SIGKILL)
        worker.until(lambda: len(worker.events("restarting")) == 5)
        assert worker.get("/healthz")[0] == 200
        server.start()
        assert ready(worker)[1] == pids[1]
        RedisOutside(server.url).send(names.input, numbered(0, 3))
        worker.until(lambda: embedded(worker) == 3)


@long
@on_both
def test_the_crashes_that_find_a_poison_message_all_happen_under_the_parent(outside, names, run, tmp_path):
    (gauge := tmp_path / "gauge").write_bytes(bytes(GAUGE.size))
    messages = [message_of(number, "1 " * 110 if number == 17 else None) for number in range(40)]
    outside.send(names.input, messages)
    env = {"FAULT_POISON_TOKENS": "100", "FAULT_GAUGE": str(gauge), "PYTHONPATH": str(ROOT)}
    worker = run("--drain", "--delivery", "exactly-once", launcher=LAUNCHER, env=env)
    assert worker.wait(240) == 0, worker.log

    [dead] = outside.read(names.dead_letter)
    assert (dead.header(b"dlq.reason"), dead.value) == (b"crashed_worker", messages[17].value)
    assert len(outside.read(names.output)) == 39
    assert 4 <= len(worker.events("restarting")) <= 6


@on_redis
def test_a_signal_to_the_whole_job_counts_once_and_a_second_stops_at_once(outside, names, run, tmp_path):
    """Ctrl-C at a terminal, and systemd's stop, reach the children as well as the parent."""
    in_own_group = ("import os", "os.getenv('_EMBEDSTREAM_CHILD') or os.setpgid(0, 0)")
    slowly = f"import runpy; runpy.run_path({str(SLOW_WORKER)!r})"
    worker = run(metrics=True, launcher=(*patched(*in_own_group, program=slowly), tmp_path))
    assert {os.getpgid(pid) for pid in ready(worker).values()} == {worker.process.pid}
    block_a_forward_pass(worker, outside, names, tmp_path)
    os.killpg(worker.process.pid, signal.SIGINT)
    worker.until(lambda: worker.get("/readyz") == (503, "stopping\n"))
    time.sleep(1)
    assert worker.process.poll() is None
    assert not any(event["uncommitted"] for event in worker.events("stopped"))

    worker.process.send_signal(signal.SIGTERM)
    assert worker.wait(15) == 0
    assert any(event["uncommitted"] for event in worker.events("stopped"))
    assert (worker.events("restarting"), outside.uncommitted(names.input, names.group)) == ([], 40)


@long
@on_both
def test_sigterm_lets_every_child_finish_what_it_holds(outside, names, run, tmp_path):
    worker = run(metrics=True, launcher=(sys.executable, SLOW_WORKER, tmp_path))
    ready(worker)
    block_a_forward_pass(worker, outside, names, tmp_path)
    worker.process.send_signal(signal.SIGTERM)
    worker.until(lambda: "Finishing" in worker.log)
    (tmp_path / "hold-forward").unlink()
    assert worker.wait() == 0
    assert [event["uncommitted"] for event in worker.events("stopped")] == [0, 0]
    assert outside.read(names.output)


@long
@on_redis
def test_ctrl_c_amid_a_child_s_imports_ends_cleanly(outside, flags):
    with on_terminal("run", "--broker", outside.url, *flags) as (process, shown):
        wait_until(lambda: "Process 1 of 2" in shown())
        for each in [*psutil.Process(process.pid).children(), process]:
            each.send_signal(signal.SIGINT)
        assert process.wait(60) == 0
        assert "[process 1] Stopped after" in shown()
        assert "Traceback" not in shown()


@long
@on_redis
def test_a_frozen_child_fails_the_probes_and_is_replaced(run):
    worker = run(metrics=True, launcher=patched("process.SILENT_SECONDS = 7", "parent.STUCK_SECONDS = 2"))
    pids = ready(worker)
    os.kill(pids[2], signal.SIGSTOP)
    for route in ("/readyz", "/healthz"):
        assert worker.get("/healthz")[0] == 200
        worker.until(lambda route=route: worker.get(route) == (503, "process 2: it does not answer\n"))
    now = ready(worker)
    assert (now[1], is_gone(pids[2])) == (pids[1], True)


@long
@on_redis
def test_a_stuck_pipeline_is_replaced(outside, names, run, tmp_path):
    slowly = patched(
        "parent.STUCK_SECONDS = 2", program=f"import runpy; runpy.run_path({str(SLOW_WORKER)!r})"
    )
    worker = run("--forward-timeout", 2, metrics=True, launcher=(*slowly, tmp_path))
    ready(worker)
    (tmp_path / "hold-tokenize").touch()
    outside.send(names.input, numbered(0, 20))
    worker.until(lambda: worker.get("/healthz")[1].endswith(": the pipeline is stuck\n"))
    worker.until(lambda: "was killed, since the pipeline is stuck" in worker.log)
    (tmp_path / "hold-tokenize").unlink()
    worker.until(lambda: embedded(worker) == 20)


@long
@on_redis
def test_a_job_that_was_suspended_as_a_whole_loses_no_child(run):
    worker = run(metrics=True, launcher=patched("process.SILENT_SECONDS = 4", "parent.STUCK_SECONDS = 0"))
    pids = [worker.process.pid, *ready(worker).values()]
    for number, seconds in ((signal.SIGSTOP, 6), (signal.SIGCONT, 2)):
        for pid in pids:
            os.kill(pid, number)
        time.sleep(seconds)
    assert list(ready(worker).values()) == pids[1:]


@long
@on_redis
def test_a_child_that_will_not_stop_is_killed(run):
    worker = run("--shutdown-timeout", 1, metrics=True)
    pids = ready(worker)
    os.kill(pids[1], signal.SIGSTOP)
    assert worker.terminate() == 1
    assert "error: Process 1 was killed, since it did not stop in time" in worker.log
    assert all(map(is_gone, pids.values()))


@long
@on_redis
def test_a_child_that_is_signalled_alone_does_not_end_a_drain(outside, names, run, tmp_path):
    (tmp_path / "hold-tokenize").touch()
    outside.send(names.input, numbered(0, 50))
    worker = run(
        "--drain", "--shutdown-timeout", 1, metrics=True, launcher=(sys.executable, SLOW_WORKER, tmp_path)
    )
    os.kill(ready(worker)[1], signal.SIGTERM)
    worker.until(lambda: worker.events("restarting"))
    (tmp_path / "hold-tokenize").unlink()
    assert worker.wait() == 0
    assert len(outside.read(names.output)) == 50


@long
@on_kafka
def test_static_members_have_a_name_each_and_keep_their_partitions_over_a_restart(outside, names, run):
    def members():
        group = outside.admin.describe_consumer_groups([names.group])[names.group].result()
        held = {each.group_instance_id: each.assignment.topic_partitions for each in group.members}
        return {name: sorted(each.partition for each in partitions) for name, partitions in held.items()}

    worker = run("--group-instance-id", "pod-0", "--session-timeout", 30, metrics=True)
    pids = ready(worker)
    worker.until(lambda: [len(partitions) for partitions in members().values()] == [2, 2])
    before = members()
    assert before.keys() == {"pod-0.1", "pod-0.2"}
    os.kill(pids[2], signal.SIGKILL)
    worker.until(lambda: len(worker.events("started")) == 3)
    outside.send(names.input, numbered(0, 40))
    worker.until(lambda: embedded(worker) == 40)
    assert members() == before


@long
@on_kafka
def test_those_beyond_the_cores_and_the_partitions_are_warned_of_and_a_drain_still_ends(outside, names, run):
    outside.send(names.input, numbered(0, 40))
    worker = run("--processes", 5, metrics=True)
    worker.until(lambda: "Standing by" in worker.log and embedded(worker) == 40)
    ready(worker)
    assert "--processes is 5, with only 2 cores" in worker.log
    assert [event["lanes"] for event in worker.events("started")] == [1] * 5
    assert worker.terminate() == 0
    outside.send(names.input, numbered(40, 80))
    assert run("--processes", 5, "--drain").wait() == 0
    assert outside.uncommitted(names.input, names.group) == 0


@long
def test_streams_on_two_brokers_share_the_processes_of_a_file_that_is_read_once(
    redis_outside, kafka_outside, names, tiny_model, start_worker, tmp_path
):
    streams = {f"{names.input}-{each.kind}": each for each in (redis_outside, kafka_outside)}
    tables = [
        f'[[stream]]\nbroker = "{each.url}"\ninput = "{name}"\noutput = "{name}.out"\n'
        for name, each in streams.items()
    ]
    (config := tmp_path / "w.toml").write_text(f"processes = 2\nsession-timeout = 3\n{''.join(tables)}")
    for name, each in streams.items():
        each.create(name, 2)
    worker = start_worker("--config", config, "--model", tiny_model, metrics=True)
    pids = ready(worker)
    config.unlink()
    os.kill(pids[1], signal.SIGKILL)
    worker.until(lambda: len(worker.events("started")) == 6)
    for count, (name, each) in enumerate(streams.items(), 3):
        each.send(name, numbered(0, count))
    worker.until(lambda: [embedded(worker, stream=name) for name in streams] == [3, 4])
    assert {(event["process"], event["stream"]) for event in worker.events("started")} == {
        (number, name) for number in (1, 2) for name in streams
    }
    assert all("stream" in labels for _, name, labels in scrape(worker) if name.endswith("_messages"))


@long
@on_redis
def test_on_an_empty_cache_the_first_prepares_the_model_for_all(outside, names, run, tmp_path):
    worker = run("--processes", 3, "--backend", "native", "--cache-dir", tmp_path, metrics=True)
    helpers = set()

    def note_helpers():
        for child in psutil.Process(worker.process.pid).children():
            helpers.update([child.pid] * bool(child.children()))

    worker.until(lambda: children(worker))
    worker.until(lambda: note_helpers() or worker.get("/readyz")[0] == 200, timeout=280)
    assert helpers == {children(worker)[1]}  # only it had a process of its own import torch
    assert "damaged" not in worker.log
    assert {event["backend"] for event in worker.events("started")} == {"native"}


@long
@on_redis
def test_as_a_container_s_first_process_it_reaps_what_a_dead_child_leaves(run, tmp_path):
    adopting = patched("import ctypes", "ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)")  # PR_SET_CHILD_SUBREAPER
    worker = run("--cache-dir", tmp_path, launcher=adopting)
    first = psutil.Process(worker.until(lambda: children(worker))[1])
    helper = worker.until(first.children)[0]  # which imports torch, since the cache is empty
    first.kill()
    worker.until(lambda: not psutil.pid_exists(helper.pid) and len(worker.events("spawned")) == 2, timeout=60)
    assert worker.terminate() == 0


@long
@on_redis
def test_each_child_sees_its_own_gpu_and_knows_its_part_of_it(run, install_gpus, tmp_path):
    install_gpus("GPU-a=16,GPU-b=24,GPU-c=80", visible="GPU-c,GPU-a")
    (launcher := tmp_path / "launcher.py").write_text(
        "import dataclasses, logging\n"
        "from embedstream import backends\n"
        "from embedstream.engine.driver import gpu_sizes\n"
        "def load(settings, load=backends.load_backend):\n"
        "    found = {'event': 'gpu', 'sizes': gpu_sizes(), 'limit': settings.gpu_bytes}\n"
        "    logging.warning('gpu', extra={'fields': found})\n"
        "    return load(dataclasses.replace(settings, device='cpu'))\n"
        "backends.load_backend = load\n"
        "import embedstream.__main__\n"
    )
    worker = run("--processes", 3, "--device", "cuda", metrics=True, launcher=(sys.executable, launcher))
    ready(worker)
    assert {event["process"]: (event["sizes"], event["limit"]) for event in worker.events("gpu")} == {
        1: ([80 << 30], 39 << 30),
        2: ([16 << 30], None),
        3: ([80 << 30], 39 << 30),
    }


@long
@on_redis
@pytest.mark.parametrize("how", ["script", "call"])
def test_children_start_however_the_parent_was_started(outside, names, flags, start_worker, how):
    outside.send(names.input, numbered(0, 3))
    words = [*map(str, ["--broker", outside.url, *flags, "--drain"])]
    if how == "script":
        worker = start_worker(*words, launcher=[Path(EMBEDSTREAM[0]).with_name("embedstream")])
    else:
        script = f"from embedstream.cli.main import main; main({['run', *words]})"
        worker = start_worker(launcher=(sys.executable, "-c", script))
    assert worker.wait() == 0, worker.log
    assert len(outside.read(names.output)) == 3
