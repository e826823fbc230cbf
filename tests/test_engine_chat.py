"""`bankml chat`, through a pipe and on a terminal."""

import io
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import pexpect
import pytest

from bankml.cli import main
from support.engine import TINY

pytestmark = pytest.mark.slow

BANKML = str(Path(sys.executable).with_name("bankml"))
SHORT = ["--threads", "1", "--max-tokens", "8", "--seed", "1"]


@pytest.fixture
def piped(monkeypatch, capsys):
    def run(data, *options):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data), "latin-1", newline="\n"))
        return main(["chat", TINY, *SHORT, *options]), *capsys.readouterr()

    return run


@pytest.mark.parametrize("format", ["F16", "Q8_0", "Q4_0"])
def test_smollm2_holds_a_conversation_across_a_swap(smollm2, format):
    lines = [f"What is the capital of {country}?" for country in ("France", "Italy", "Spain")]
    lines.insert(1, "/kernels swiglu=reference")
    options = ["--temperature", "0", "--max-tokens", "12", "--threads", "2"]
    done = subprocess.run(
        [BANKML, "chat", smollm2(format), *options], input="\n".join(lines), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert 0 <= done.stdout.index("Paris") < done.stdout.index("Rome") < done.stdout.index("Madrid")
    engines = [line for line in done.stderr.splitlines() if "<Engine" in line]
    assert ["swiglu reference" in line for line in engines] == [False, True]
    # New kernels compute the conversation again, and the turn after that reuses it.
    assert [" 0 cached" in line for line in done.stderr.splitlines() if "cached" in line] == [
        True,
        True,
        False,
    ]


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeffcafé\r\n/kernels norm=reference\r\nHello\r\n",
        "café\r/kernels norm=reference\rHello",
        "\n  café \n\n\t\n/Kernels  NORM=Reference\nHello\n/QUIT\nunread\n",
    ],
)
def test_piped_input_as_users_save_it_gives_the_same_replies(piped, saved):
    status, out, _ = piped("café\n/kernels norm=reference\nHello\n".encode())
    assert piped(saved.encode())[:2] == (status, out)
    assert status == 0
    assert out != piped(b"cafe\n/kernels norm=reference\nHello\n")[1]


def test_reset_starts_a_new_conversation(piped):
    once = piped(b"Hello\n")[1]
    assert piped(b"Hello\n/reset\nHello\n")[1] == 2 * once != piped(b"Hello\nHello\n")[1]


@pytest.mark.parametrize(
    ("data", "options", "cause"),
    [
        ("café\n".encode("utf-16"), [], "not UTF-8"),
        ("café\n".encode("cp1252"), [], "not UTF-8"),
        (b"/kernel q8_0=reference\nHello\n", [], "is not a command"),
        (b"/kernels q8_0=quick\nHello\n", [], "no kernel named 'quick'"),
        (b"Hello\n", ["--context", "4"], "in a context of 4"),
        (b"", ["--temperature", "-1"], "temperature must be"),
    ],
)
def test_a_problem_in_a_pipe_ends_the_command_with_its_cause(piped, data, options, cause):
    status, out, err = piped(data, *options)
    assert (status, out) == (1, "")
    assert cause in err


def test_on_a_terminal_mistakes_and_ctrl_c_do_not_end_the_conversation(smollm2):
    arguments = ["chat", str(smollm2("Q8_0")), "--threads", "1", "--temperature", "0", "--context", "512"]
    # A test run that a shell put in the background would pass on an ignored SIGINT.
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with pexpect.spawn(BANKML, arguments, 600, encoding="utf-8", echo=False, preexec_fn=heed) as terminal:
        terminal.sendline("/kernels q8_0=quick")
        terminal.expect("no kernel named 'quick'")
        terminal.expect("\n> ")
        terminal.sendline("Write a very long story about a goose.")
        terminal.expect(r"\w+ \w+ \w+")
        terminal.sendintr()
        assert terminal.expect(["\n> ", "cached"]) == 0
        terminal.sendline("What is the capital of France?")
        terminal.expect("Paris")
        terminal.expect("\n> ")
        terminal.sendeof()
        terminal.expect(pexpect.EOF)
    assert terminal.exitstatus == 0
