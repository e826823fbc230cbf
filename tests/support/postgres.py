"""A throwaway PostgreSQL cluster that listens on a Unix socket only."""

import os
import pwd
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

USER, PASSWORD = "bankml", "throwaway-s3cret"


def programs():
    if folder := os.environ.get("BANKML_POSTGRES_BIN"):
        return Path(folder)
    if initdb := shutil.which("initdb"):
        return Path(initdb).resolve().parent
    for initdb in sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))[-1:]:  # Debian's place
        return initdb.parent
    return pytest.skip("needs PostgreSQL's bin folder, on PATH or in BANKML_POSTGRES_BIN")


@contextmanager
def cluster():
    """Yields the socket's folder. pytest's own is private, and its name too long for a socket."""
    with tempfile.TemporaryDirectory(prefix="bankml-pg-") as name:
        folder, bin, account = Path(name), programs(), {}
        (folder / "password").write_text(PASSWORD)
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root
            nobody = pwd.getpwnam("nobody")
            account = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            for path in (folder, folder / "password"):
                os.chown(path, nobody.pw_uid, nobody.pw_gid)
            if subprocess.run(["test", "-x", bin / "initdb"], **account).returncode:
                # It is installed under a folder that only root can enter.
                bin = shutil.copytree(bin.parent, folder / "installed", symlinks=True) / bin.name

        def run(program, *options):
            command = [bin / program, "--pgdata", folder / "data", *options]
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True, **account)
            log = (folder / "log").read_text() if (folder / "log").exists() else ""
            assert done.returncode == 0, done.stdout + done.stderr + log

        login = ["--username", USER, "--pwfile", "password", "--auth", "scram-sha-256"]
        run("initdb", *login, "--encoding", "UTF8", "--no-locale", "--no-sync")
        settings = f"-c listen_addresses='' -c fsync=off -p 5432 -k {folder}"
        run("pg_ctl", "start", "--wait", "--timeout", "300", "--log", "log", "--options", settings)
        try:
            yield folder
        finally:
            run("pg_ctl", "stop", "--wait", "--mode", "immediate")


def url(folder, database, password=PASSWORD):
    return f"postgresql://{USER}:{password}@/{database}?host={folder}&port=5432"
