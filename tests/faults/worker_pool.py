"""A pool of worker processes that replaces each worker that exits, as an orchestrator would."""

import os
import signal
import sys
import tempfile
import threading
from pathlib import Path

from tests.faults.launcher import GAUGE
from tests.support.worker import Worker, free_port

ROOT = Path(__file__).parents[2]
LAUNCHER = (sys.executable, "-m", "tests.faults.launcher")


def never_started(worker):
    """A process that starts while the broker is unavailable is right to report that and exit."""
    return worker.process.returncode == 1 and not worker.events("started") and "Traceback" not in worker.log


class WatchedWorker(Worker):
    """A worker that runs through `launcher.py`, and so reports its progress in a gauge file."""

    def __init__(self, flags, env, command="run"):
        self._gauge = tempfile.NamedTemporaryFile(buffering=0)  # noqa: SIM115
        self._gauge.write(bytes(GAUGE.size))
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        ours = {"FAULT_GAUGE": self._gauge.name, "PYTHONPATH": path}
        port = ["--port", free_port()] if command == "up" else []
        super().__init__(*flags, *port, env=env | ours, launcher=LAUNCHER, command=command)
        self.under_fault = False  # whether a fault has picked this worker and is not yet over
        self.expected_status = None

    @property
    def work(self):
        """The number of messages in flight, and the number committed so far."""
        return GAUGE.unpack(Path(self._gauge.name).read_bytes())

    def end(self, number):
        self.expected_status = 0 if number == signal.SIGTERM else -number
        self.process.send_signal(number)


class WorkerPool:
    """Keeps `size` workers running.

    `unexpected_exits` holds the log of each worker that exited unasked, or with the wrong status.
    """

    def __init__(self, flags, size=2, env=None, command="run"):
        self.size, self.command = size, command
        self.workers, self.ended, self.unexpected_exits = [], [], []
        self.flags, self._env = flags, env or {}
        self._lock = threading.Lock()
        self._over = threading.Event()
        self._supervisor = threading.Thread(target=self._supervise)

    def __enter__(self):
        self._supervisor.start()
        return self

    def __exit__(self, *_):
        self._over.set()
        self._supervisor.join()
        for worker in self.workers:
            worker.kill()

    @property
    def committed(self):
        with self._lock:
            return sum(worker.work[1] for worker in self.workers + self.ended)

    @property
    def in_flight(self):
        return sum(worker.work[0] for worker in list(self.workers))

    def logs(self):
        recent = [*self.ended[-2:], *self.workers]
        return "\n".join(f"--- {each.process.pid}, {each.work}\n{each.log[-3000:]}" for each in recent)

    def choose(self, random):
        """Picks a busy worker that has committed before and is under no other fault, or returns None."""
        with self._lock:
            busy = [worker for worker in self.workers if not worker.under_fault and all(worker.work)]
            if not busy:
                return None
            worker = random.choice(busy)
            worker.under_fault = True
            return worker

    def stop_all(self):
        """Stops every worker. A worker that is still starting is killed, as it may lack a signal handler."""
        with self._lock:
            self.size = 0
            for worker in self.workers:
                if worker.expected_status is None:
                    worker.end(signal.SIGTERM if worker.events("started") else signal.SIGKILL)

    def _supervise(self):
        while not self._over.wait(0.05):
            with self._lock:
                for worker in [each for each in self.workers if each.process.poll() is not None]:
                    self.workers.remove(worker)
                    self.ended.append(worker)
                    self._check_exit(worker)
                while len(self.workers) < self.size:
                    self.workers.append(WatchedWorker(self.flags, self._env, self.command))

    def _check_exit(self, worker):
        status = worker.process.returncode
        if status != worker.expected_status and not never_started(worker):
            self.unexpected_exits.append(f"A worker ended with status {status}:\n{worker.log[-4000:]}")
