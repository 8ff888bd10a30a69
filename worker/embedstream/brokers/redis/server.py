"""A throwaway Redis or Valkey on a free loopback port, for the demo, tests and benchmarks."""

import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from embedstream.errors import BrokerError

PROGRAMS = ("redis-server", "valkey-server")
_START_SECONDS = 60
_PORT_ATTEMPTS = 5
_INSTALLERS = (
    ("apt-get", "sudo apt-get install redis-server"),
    ("dnf", "sudo dnf install valkey"),
    ("brew", "brew install valkey"),
    ("pacman", "sudo pacman -S valkey"),
    ("apk", "sudo apk add valkey"),
    ("micromamba", "micromamba install -c conda-forge valkey-server"),
)
# Its standard input ends when this process does, however that happens.
_WATCHDOG = 'read -r _; kill -9 "$1"; rm -rf "$2"'


def find_program() -> str:
    # An environment's own programs are not on PATH unless it has been activated.
    for folder in (None, str(Path(sys.executable).parent)):
        for name in PROGRAMS:
            if found := shutil.which(name, path=folder):
                return found
    commands = (command for installer, command in _INSTALLERS if shutil.which(installer))
    command = next(commands, "conda install -c conda-forge valkey-server")
    raise BrokerError(f"Neither redis-server nor valkey-server is on PATH. Install one with:\n  {command}")


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


class PrivateRedis:
    """`with PrivateRedis() as server:` gives `server.url`. It leaves no process and no file behind.

    `config` holds lines of redis.conf, which win over ours; `{port}` in one stands for the port.
    """

    def __init__(self, config: Sequence[str] = (), *, program: str | None = None) -> None:
        self.program = program or find_program()
        self.config = list(config)
        self.port = 0
        self.folder: Path | None = None
        self._server: subprocess.Popen[bytes] | None = None
        self._watchdog: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def url(self) -> str:
        return f"redis://127.0.0.1:{self.port}"

    @property
    def pid(self) -> int | None:
        return self._server.pid if self._server else None

    def start(self) -> None:
        """Return once it accepts commands. After `kill`, the port and the files are the same."""
        keep_port = self.port != 0
        try:
            for _ in range(_PORT_ATTEMPTS):
                self.port = self.port if keep_port else free_port()
                if self._launch():
                    return
                self.kill()
                log = self._read_log()
                if "already in use" not in log:  # else someone took the port after we had probed it
                    break
                time.sleep(0.2)
            last_lines = "\n".join(log.strip().splitlines()[-4:])
            raise BrokerError(f"{self.program} did not start. Its last words:\n{last_lines}")
        except BaseException:
            self.stop()
            raise

    def kill(self) -> None:
        """End the process as a crash would, and keep its files."""
        for process in (self._watchdog, self._server):
            if process is not None:
                process.kill()
                process.communicate()
        self._watchdog = self._server = None

    def stop(self) -> None:
        self.kill()
        if self.folder is not None:
            shutil.rmtree(self.folder, ignore_errors=True)
            self.folder = None

    def _read_log(self) -> str:
        return (self.folder / "log").read_text(errors="replace") if self.folder else ""

    def _launch(self) -> bool:
        """Whether the server came up."""
        self.folder = self.folder or Path(tempfile.mkdtemp(prefix="embedstream-redis-"))
        lines = ["bind 127.0.0.1", "port {port}", 'save ""', *self.config]
        config, log = self.folder / "redis.conf", self.folder / "log"
        config.write_text("\n".join(lines).replace("{port}", str(self.port)) + "\n")
        # Sessions of their own, so that Ctrl-C reaches the clients first.
        with log.open("wb") as sink:
            try:
                self._server = subprocess.Popen(
                    [self.program, str(config)],
                    cwd=self.folder,
                    stdin=subprocess.DEVNULL,
                    stdout=sink,
                    stderr=sink,
                    start_new_session=True,
                )
            except OSError as error:
                raise BrokerError(f"{self.program} cannot be run: {error.strerror}.") from None
        self._watchdog = subprocess.Popen(
            ["/bin/sh", "-c", _WATCHDOG, "watchdog", str(self._server.pid), str(self.folder)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        # The log, unlike a PING, needs no password or certificate and cannot be another server's.
        deadline = time.monotonic() + _START_SECONDS
        while self._server.poll() is None and time.monotonic() < deadline:
            if "ready to accept connections" in self._read_log().lower():
                return True
            time.sleep(0.01)
        return False
