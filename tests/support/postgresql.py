"""A real PostgreSQL server of the tests' own, on a socket in a temporary folder."""

import contextlib
import os
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import psycopg
import pytest

PASSWORD = "s3cret-of-the-tests"


class PostgresServer:
    def __init__(self, folder):
        self.folder = folder

    def url(self, user="admin", database="postgres"):
        return f"postgresql://{user}@/{database}?host={self.folder}&port=5432"

    def connect(self, database="postgres"):
        return psycopg.connect(self.url(database=database), password=PASSWORD, autocommit=True)

    def create(self, database, script):
        with self.connect() as connection:
            connection.execute(f"CREATE DATABASE {database}")
        with self.connect(database) as connection:
            connection.execute(script)


def _find_programs():
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), key=lambda path: float(path.parts[-3]))
    if not (initdb := debian[-1] if debian else shutil.which("initdb")):
        assert not os.environ.get("CI"), "CI must install PostgreSQL's server"
        pytest.skip("needs PostgreSQL's server programs")
    return Path(initdb).parent


@contextlib.contextmanager
def running():
    programs = _find_programs()
    # Not pytest's folder: a socket's path must be short, and the server refuses to run as root.
    with tempfile.TemporaryDirectory(prefix="etude-pg-") as name:
        folder, user = Path(name), "nobody" if os.getuid() == 0 else None
        (folder / "password").write_text(PASSWORD)
        for path in (folder, folder / "password") if user else ():
            shutil.chown(path, user)
        quietly = {"user": user, "cwd": folder, "stdout": subprocess.DEVNULL}
        options = [
            "-U",
            "admin",
            "-A",
            "scram-sha-256",
            "--pwfile=password",
            "-E",
            "UTF8",
            "--locale=C",
            "-N",
        ]
        subprocess.run([programs / "initdb", "data", *options], check=True, **quietly)
        settings = ["--listen_addresses=", "--port=5432", "--fsync=off", "--TimeZone=Europe/Paris"]
        command = [programs / "postgres", "-D", "data", "-k", folder, *settings]
        with (folder / "log").open("w") as log, subprocess.Popen(command, stderr=log, **quietly) as process:
            try:
                while subprocess.run([programs / "pg_isready", "-q", "-h", folder, "-p", "5432"]).returncode:
                    assert process.poll() is None, (folder / "log").read_text()
                    time.sleep(0.05)
                yield PostgresServer(folder)
            finally:
                process.send_signal(signal.SIGQUIT)
