"""Which host this is, and the lock that lets one measurement run on it at a time."""

import os
import socket

from filelock import BaseFileLock, FileLock

_LOCK = "/tmp/bankml-measuring.lock"


def host_name() -> str:
    """Containers on one machine each have a name of their own, unless BANKML_HOST gives them the same."""
    return os.environ.get("BANKML_HOST") or socket.gethostname()


def host_lock() -> BaseFileLock:
    """The system frees it when its holder dies. Not under TMPDIR, which differs between users and jobs."""
    return FileLock(os.environ.get("BANKML_LOCK") or _LOCK, mode=0o666)
