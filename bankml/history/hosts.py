"""Which host this is, and the lock that lets one measurement run on it at a time."""

import os
import socket
import tempfile
from pathlib import Path

from filelock import BaseFileLock, FileLock

_LOCK_NAME = "bankml-measuring.lock"


def host_name() -> str:
    """Containers on one machine each have a name of their own, unless BANKML_HOST gives them the same."""
    return os.environ.get("BANKML_HOST") or socket.gethostname()


def host_lock() -> BaseFileLock:
    """The system frees it when its holder dies. Not under TMPDIR, which differs between users and jobs."""
    folder = Path("/tmp" if os.name == "posix" else tempfile.gettempdir())
    return FileLock(os.environ.get("BANKML_LOCK") or folder / _LOCK_NAME, mode=0o666)
