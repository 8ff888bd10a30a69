"""A real PgBouncer on loopback, in transaction mode."""

import contextlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import psycopg

from tests.support.kafka_cluster import require
from tests.support.worker import free_port, wait_until


@contextlib.contextmanager
def pooled(server, url):
    """Yields a URL that reaches the same database as `url`, through the pooler."""
    require(program := shutil.which("pgbouncer") or "/usr/sbin/pgbouncer")
    port = free_port()
    url = url.replace(f":{server.port}/", f":{port}/")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        (config := Path(folder, "pgbouncer.ini")).write_text(
            f"[databases]\n* = host=127.0.0.1 port={server.port} user=postgres\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            "auth_type = any\npool_mode = transaction\n"
        )
        as_user = ["--user", "nobody"] if os.geteuid() == 0 else []  # PgBouncer refuses to run as root.
        with subprocess.Popen([program, "--quiet", *as_user, config]) as process:

            def answers():
                assert process.poll() is None, "PgBouncer did not start"
                with contextlib.suppress(psycopg.OperationalError):
                    return server.run("SELECT 1", url)

            try:
                wait_until(answers)
                yield url
            finally:
                process.kill()
