"""A real JupyterLab on loopback, started by `bankml lab`, and a Chromium that looks at it."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_notebook
from playwright.sync_api import expect, sync_playwright

PATIENCE_MS = 600_000  # with empty caches on a busy machine, a cell may compile for minutes
KERNELSPEC = {"name": "python3", "display_name": "Python 3", "language": "python"}


@contextmanager
def _server(home):
    token, runtime = secrets.token_hex(16), home / "runtime"
    settings = {
        "IdentityProvider": {"token": token},
        # These would ask other hosts for news, updates and extensions.
        "LabApp": {
            "news_url": None,
            "check_for_updates_class": "jupyterlab.NeverCheckForUpdate",
            "extension_manager": "readonly",
            "expose_app_in_browser": True,
        },
    }
    (home / "jupyter_config.json").write_text(json.dumps(settings))
    folders = {"JUPYTER_CONFIG_DIR": home, "JUPYTER_RUNTIME_DIR": runtime, "JUPYTER_DATA_DIR": home / "data"}
    environment = os.environ | {name: str(path) for name, path in folders.items()}
    command = [Path(sys.executable).with_name("bankml"), "lab", home / "lab", "--no-browser", "--port", "0"]
    command += "--ip", "127.0.0.1", "--allow-root"
    with subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL) as process:
        try:
            # It writes this page after the file that names its port.
            while not any(runtime.glob("jpserver-*-open.html")):
                assert process.poll() is None, "JupyterLab did not start"
                time.sleep(0.1)
            yield json.loads(next(runtime.glob("jpserver-*.json")).read_text())["url"], token
        finally:
            process.terminate()


@contextmanager
def running_notebook(home, name, cells, **page_options):
    """The page, once it has been told to run every cell."""
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        pytest.skip("needs chromium on PATH")
    (home / "lab").mkdir(parents=True)
    notebook = new_notebook(cells=[*map(new_code_cell, cells)], metadata={"kernelspec": KERNELSPEC})
    nbformat.write(notebook, home / "lab" / name)
    expect.set_options(timeout=PATIENCE_MS)
    with _server(home) as (url, token), sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page(**page_options)
        page.set_default_timeout(PATIENCE_MS)
        page.route(lambda address: not address.startswith(url), lambda route: route.abort())
        page.goto(f"{url}lab/tree/{name}?token={token}")
        page.wait_for_function(
            "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status === 'idle'"
        )
        page.evaluate("void jupyterapp.commands.execute('notebook:run-all-cells')")
        yield page
