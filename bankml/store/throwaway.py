"""A throwaway PostgreSQL cluster that listens on a Unix socket only, for the gate and the tests."""

import os
import pwd
import secrets
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from bankml.errors import BankmlError

_USER = "bankml"


def find_programs() -> Path:
    named = shutil.which("initdb", path=os.environ.get("BANKML_POSTGRES_BIN"))
    debians = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    if not (named or debians):
        raise BankmlError(
            "PostgreSQL's programs are not on PATH, or in the folder that BANKML_POSTGRES_BIN names"
        )
    return Path(named or debians[-1]).resolve().parent


@contextmanager
def cluster() -> Iterator[str]:
    """Yields the URL of its database."""
    with tempfile.TemporaryDirectory(prefix="bankml-pg-") as name:
        folder, programs, password = Path(name), find_programs(), secrets.token_hex(16)
        (folder / "password").write_text(password)
        account: dict[str, Any] = {}
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root
            nobody = pwd.getpwnam("nobody")
            account = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            for path in (folder, folder / "password"):
                os.chown(path, nobody.pw_uid, nobody.pw_gid)
            if subprocess.run(["test", "-x", programs / "initdb"], **account).returncode:
                # It is installed under a folder that only root can enter.
                programs = (
                    shutil.copytree(programs.parent, folder / "installed", symlinks=True) / programs.name
                )

        def run(program: str, *options: str) -> None:
            command = [str(programs / program), "--pgdata", str(folder / "data"), *options]
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True, **account)
            if done.returncode:
                log = (folder / "log").read_text() if (folder / "log").exists() else ""
                raise BankmlError(f"{program} failed: {(done.stdout + done.stderr + log)[-1000:]}")

        login = ["--username", _USER, "--pwfile", "password", "--auth", "scram-sha-256"]
        run("initdb", *login, "--encoding", "UTF8", "--no-locale", "--no-sync")
        settings = f"-c listen_addresses='' -c fsync=off -p 5432 -k '{folder}'"
        run("pg_ctl", "start", "--wait", "--timeout", "300", "--log", "log", "--options", settings)
        try:
            yield f"postgresql://{_USER}:{password}@/postgres?host={folder}&port=5432"
        finally:
            run("pg_ctl", "stop", "--wait", "--mode", "immediate")
