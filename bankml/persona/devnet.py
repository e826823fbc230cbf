"""A throwaway anvil devnet, for the gate and for trying things."""

import os
import re
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from bankml.errors import BankmlError
from bankml.persona.chain import DEVNET_CHAIN_ID

_START_SECONDS = 60


def find_anvil() -> str:
    if not (program := shutil.which(os.environ.get("BANKML_ANVIL") or "anvil")):
        raise BankmlError("Foundry's anvil is not on PATH, or where BANKML_ANVIL says")
    return program


@contextmanager
def devnet(chain_id: int = DEVNET_CHAIN_ID) -> Iterator[str]:
    """Yields its URL, on a free port of loopback."""
    with (
        tempfile.TemporaryDirectory(prefix="bankml-anvil-") as folder,
        (path := Path(folder, "log")).open("wb") as log,
    ):
        options = "--host", "127.0.0.1", "--port", "0", "--chain-id", str(chain_id), "--cache-path", folder
        # A session of its own, since npm's anvil is a script that starts the real one.
        process = subprocess.Popen(
            [find_anvil(), *options], stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
        )
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not (found := re.search(r"Listening on (\S+)\n", said := path.read_text(errors="replace"))):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise BankmlError(f"anvil did not start: {said[-300:]}")
                time.sleep(0.05)
            yield f"http://{found[1]}"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
