"""PostgreSQL, and Debezium's connector in Kafka Connect, on loopback."""

import json
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support.kafka_cluster import (
    JVM_FLAGS,
    LOG_FLAGS,
    free_ports,
    require,
    resolve_jars,
    write_properties,
)
from tests.support.worker import wait_until


class Postgres:
    def __init__(self, programs, port):
        self.programs, self.port = programs, port

    def run(self, statement, check=True):
        where = ["-h", "127.0.0.1", "-p", str(self.port), "-U", "postgres"]
        command = [self.programs / "psql", "-X", "-At", "-v", "ON_ERROR_STOP=1", *where]
        done = subprocess.run(command, input=statement, capture_output=True, text=True)
        assert not (check and done.returncode), done.stderr
        return done.stdout

    def rows(self, table):
        return json.loads(self.run(f"SELECT coalesce(json_agg(t), '[]') FROM {table} t"))


@pytest.fixture
def postgres():
    # Debian keeps the server's programs off PATH.
    initdb = shutil.which("initdb") or max(
        map(str, Path("/usr/lib/postgresql").glob("*/bin/initdb")), default="initdb"
    )
    require(initdb)
    database = Postgres(Path(initdb).resolve().parent, free_ports(1)[0])
    user = "postgres" if os.geteuid() == 0 else None  # it refuses to run as root
    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, user)
        as_owner = {"user": user, "cwd": folder, "stdout": subprocess.DEVNULL}
        data = ["-D", f"{folder}/data"]
        subprocess.run(
            [initdb, *data, "-U", "postgres", "-A", "trust", "-E", "UTF8", "--no-locale", "-N"],
            check=True,
            **as_owner,
        )
        listen = ["-h", "127.0.0.1", "-p", str(database.port), "-k", folder]
        server = subprocess.Popen(
            [database.programs / "postgres", *data, *listen, "--wal_level=logical"], **as_owner
        )
        try:
            wait_until(lambda: database.run("SELECT 1", check=False))
            yield database
        finally:
            server.send_signal(signal.SIGQUIT)
            server.wait()


@pytest.fixture
def start_connect(postgres, kafka_cluster, tmp_path):
    """`start_connect(prefix, schemas)` returns once the connector has its snapshot and is streaming."""
    jars, started = resolve_jars(Path(__file__).with_name("connect.pom.xml")), []

    def start(prefix, schemas):
        worker = {
            "bootstrap.servers": kafka_cluster.servers,
            "listeners": f"http://127.0.0.1:{free_ports(1)[0]}",
            "offset.storage.file.filename": tmp_path / "offsets",
            "plugin.discovery": "service_load",
        }
        for side in ("key", "value"):
            worker[f"{side}.converter"] = "org.apache.kafka.connect.json.JsonConverter"
            worker[f"{side}.converter.schemas.enable"] = str(schemas).lower()
        connector = {
            "name": prefix,
            "connector.class": "io.debezium.connector.postgresql.PostgresConnector",
            "plugin.name": "pgoutput",
            "database.hostname": "127.0.0.1",
            "database.port": postgres.port,
            "database.user": "postgres",
            "database.dbname": "postgres",
            "topic.prefix": prefix,
            "table.include.list": "public.articles",
            "skipped.operations": "none",
            "topic.creation.default.partitions": 3,
            "topic.creation.default.replication.factor": 1,
        }
        files = {tmp_path / "connect.properties": worker, tmp_path / "connector.properties": connector}
        for path, properties in files.items():
            write_properties(path, properties)
        main = "org.apache.kafka.connect.cli.ConnectStandalone"
        log = tmp_path / "connect.log"
        with log.open("wb") as file:
            command = ["java", *JVM_FLAGS, *LOG_FLAGS, "-cp", f"{jars}/*", main, *files]
            started.append(subprocess.Popen(command, stdout=file, stderr=file))

        def streaming():
            assert started[-1].poll() is None, log.read_text()
            return postgres.run("SELECT 1 FROM pg_stat_replication WHERE state = 'streaming'")

        wait_until(streaming, explain=log.read_text)

    yield start
    for process in started:
        process.kill()
        process.wait()
