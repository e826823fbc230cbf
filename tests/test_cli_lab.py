"""What `bankml lab` gives JupyterLab."""

import os

import pytest

from bankml.cli import main


@pytest.mark.parametrize(
    ("words", "folder", "options"),
    [
        ("--allow-root", "bankml-lab", "--allow-root"),
        ("--allow-root mine", "mine", "--allow-root"),
        ("--ip 127.0.0.1 --port 9", "bankml-lab", "--port=9 --ip 127.0.0.1"),
        (
            "--port-retries=0 mine -y --ServerApp.base_url /a",
            "mine",
            "--port-retries=0 -y --ServerApp.base_url /a",
        ),
        ("--no-browser -- -mine", "-mine", "--no-browser"),
    ],
)
def test_unknown_options_reach_jupyterlab(tmp_path, monkeypatch, words, folder, options):
    started = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "execv", lambda _, command: started.extend(command))
    main(["lab", *words.split()])
    assert started[1:] == ["-m", "jupyterlab", str(tmp_path / folder), *options.split()]
    assert [path.name for path in tmp_path.iterdir()] == [folder]


def test_an_option_that_nothing_would_read_is_refused(tmp_path, capsys):
    assert main(["lab", str(tmp_path), "--copy-only", "--allow-root"]) == 1
    assert "--allow-root would be for JupyterLab" in capsys.readouterr().err
    with pytest.raises(SystemExit):
        main(["inspect", "a.gguf", "--allow-root"])
