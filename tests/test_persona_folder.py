"""A persona's folder: its history, generations, proofs and search, and what a crash or a forger leaves."""

import errno
import io
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import pairwise

import pytest

import bankml
from bankml import BankmlError
from bankml.cli import main
from bankml.lab import Chat
from bankml.persona import Persona, verify_proof
from bankml.persona import folder as disk
from bankml.persona.records import canonical, keccak256
from support.persona import DATA, SAMPLES, TINY, contents, keeper


@pytest.fixture(scope="module")
def engine():
    return bankml.load(TINY, threads=1, context=512)


@pytest.fixture
def persona(tmp_path):
    return keeper(tmp_path / "keeper")


def edit_lines(path, change):
    path.write_bytes(b"".join(change(path.read_bytes().splitlines(keepends=True))))


def test_each_change_is_a_generation_linked_to_its_parent(persona):
    persona.note("A note.")
    (persona.folder / "art").mkdir()
    (persona.folder / "art" / "face.png").write_bytes(b"\x89PNG")
    (persona.folder / "system.md").write_bytes("Be terse.\r\nAlways.\r\n".encode("utf-8-sig"))
    (persona.folder / ".DS_Store").touch()
    assert persona.verify().problems == ("art/face.png was added", "system.md was altered")
    with pytest.raises(BankmlError, match="bankml persona commit"):
        persona.search("one")
    assert len(persona.commit()) == 2
    assert persona.commit() == []
    assert persona.card.system_prompt == "Be terse.\nAlways."
    lines = (persona.folder / "generations.jsonl").read_bytes().splitlines()
    assert [json.loads(line)["parent"] for line in lines] == [None, *map(keccak256, lines[:-1])]
    assert (len(lines), persona.root) == (6, keccak256(lines[-1]))
    assert Persona(persona.folder).verify(f" 0X{persona.root.upper()}")
    assert "generation 4" in persona.verify(keccak256(lines[4])).problems[0]


def test_a_stored_receipt_still_verifies(persona):
    history = persona.history
    for each in history:
        messages = [{"role": "system", "content": persona.card.system_prompt}]
        for told in history[slice(*each.context)]:
            messages += (
                {"role": "user", "content": told.user},
                {"role": "assistant", "content": told.assistant},
            )
        assert bankml.verify_receipt(
            each.receipt, [*messages, {"role": "user", "content": each.user}], each.assistant
        )
    assert [each.context for each in history] == [(0, 0), (0, 1), (0, 2)]


@pytest.mark.parametrize(
    ("name", "change", "named"),
    [
        ("history.jsonl", lambda a: [a[0], a[1].replace(b"two", b"TWO"), a[2]], "exchange 1 was altered"),
        ("history.jsonl", lambda a: [a[0], a[2]], "exchange 1 was removed"),
        ("history.jsonl", lambda a: a[:2], "exchange 2 was removed"),
        ("history.jsonl", lambda a: a[::-1], "reordered"),
        ("history.jsonl", lambda a: [*a, a[2].replace(b"three", b"four")], "exchange 3 was added"),
        ("history.jsonl", lambda a: [*a[:2], a[2][:-1]], "exchange 2 was removed"),
        ("generations.jsonl", lambda a: [a[0], *a[2:]], "does not follow"),
        ("generations.jsonl", lambda a: a[1:], "does not start"),
        ("generations.jsonl", lambda a: a[:-1], "exchange 2 was added"),
        ("generations.jsonl", lambda a: [*a[:-1], b" " + a[-1]], "generation 3 was altered"),
        ("generations.jsonl", lambda a: [*a, b'{"version": 3}\n'], "upgrade bankml"),
        ("generations.jsonl", lambda a: [b"[" * 10**5 + b"\n"], "damaged"),
        ("generations.jsonl", lambda a: [], "missing or empty"),
    ],
)
def test_damage_to_a_log_is_named_and_cannot_be_committed(persona, name, change, named, capsys):
    edit_lines(persona.folder / name, change)
    before = contents(persona.folder)
    assert main(["persona", "verify", str(persona.folder)]) == 4
    assert named in capsys.readouterr().out
    for attempt in persona.commit, lambda: persona.note("more"):
        with pytest.raises(BankmlError, match="damaged"):
            attempt()
    assert contents(persona.folder) == before


def test_no_bit_of_the_newest_manifest_can_change_unseen(persona):
    path = persona.folder / "generations.jsonl"
    log = path.read_bytes()
    for at in range(log.rindex(b"\n", 0, -1), len(log)):
        path.write_bytes(log[:at] + bytes([log[at] ^ 1]) + log[at + 1 :])
        assert not persona.verify(), at


def test_a_later_generation_cannot_rewrite_the_history(persona, tmp_path):
    forged = keeper(tmp_path / "forged", ["1", "2", "3"])
    manifest = replace(forged.manifest, generation=4, parent=persona.root)
    shutil.copy(forged.folder / "history.jsonl", persona.folder)
    edit_lines(persona.folder / "generations.jsonl", lambda a: [*a, canonical(manifest) + b"\n"])
    assert "generation 4 rewrites the history" in persona.verify().problems


def test_a_write_cut_at_any_point_loses_only_that_exchange(persona, engine, monkeypatch):
    append = disk.append
    for log in "history.jsonl", "generations.jsonl":
        for kept in 0, 0.5, 1:

            def full(path, after, line, log=log, kept=kept):
                append(path, after, line)
                if path.name == log:
                    os.truncate(path, after + int(kept * len(line)) + (kept == 1 and log == "history.jsonl"))
                    raise OSError(errno.ENOSPC, "No space left on device")

            before = persona.history
            with monkeypatch.context() as patch, pytest.raises(BankmlError, match="No space"):  # noqa: PT012
                patch.setattr(disk, "append", full)
                persona.chat(engine, "lost", max_tokens=1)
            assert persona.verify()
            assert Persona(persona.folder).history == before
            persona.chat(engine, "kept", max_tokens=1)
            assert persona.verify()
    assert [each.user for each in persona.history][3:] == ["kept"] * 6


def test_a_torn_line_is_named_and_then_dropped(persona, engine):
    edit_lines(persona.folder / "history.jsonl", lambda a: [*a, a[0][:40]])
    assert persona.verify().problems == ("history.jsonl ends in an unfinished line",)
    persona.chat(engine, "next", max_tokens=1)
    assert persona.verify()
    assert len(persona.history) == 4


@pytest.mark.slow
def test_a_killed_writer_keeps_all_that_it_acknowledged(persona):
    script = (
        "import sys, bankml, bankml.persona as p; me = p.Persona(sys.argv[1]);"
        f"reply = me.chat(bankml.load({TINY!r}, threads=1), 'hi', max_tokens=1)\n"
        "while True: me._record('again', reply, (0, 0)); print(me.manifest.exchanges, flush=True)"
    )
    for wait in 5, 23, 60:
        with subprocess.Popen(
            [sys.executable, "-c", script, persona.folder], stdout=subprocess.PIPE
        ) as writer:
            acknowledged = [int(writer.stdout.readline()) for _ in range(wait)]
            writer.kill()
        assert persona.verify()
        assert len(persona.history) >= acknowledged[-1]


def test_writers_take_turns(persona, engine):
    reply = engine.chat([{"role": "user", "content": "hi"}], max_tokens=1)
    writers = [Persona(persona.folder) for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda turn: writers[turn % 4]._record(str(turn), reply, (0, 0)), range(40)))
    assert persona.verify()
    assert [each.number for each in persona.history] == list(range(43))


def test_the_window_moves_in_steps_and_keeps_the_cache(tmp_path, engine):
    persona = keeper(tmp_path / "p", [])
    usages = [persona.chat(engine, f"dasu {turn}", max_tokens=4, seed=turn).usage for turn in range(70)]
    starts = [each.context[0] for each in persona.history]
    assert 2 <= len(set(starts)) - 1 <= 14
    for (old, old_start), (new, new_start) in pairwise(zip(usages, starts, strict=True)):
        assert new.prompt_tokens <= 512 - 4
        assert new_start != old_start or new.cached_tokens >= old.prompt_tokens
    with pytest.raises(BankmlError, match="the prompt has"):
        persona.chat(engine, "long " * 600)
    for again in persona, Persona(persona.folder):
        again.chat(engine, "a", max_tokens=1)
        first, end = persona.history[-1].context
        assert starts[-1] <= first < end - 2


def test_the_command_and_the_panel_add_to_one_history(persona, engine, monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", io.StringIO("four\n/reset\nfive\n"))
    assert main(["chat", TINY, "--persona", str(persona.folder), "--max-tokens", "2"]) == 0
    panel = Chat(engine, persona=persona, namespace={}, max_tokens=2)
    panel.send("six")
    panel.wait()
    told = [(each.user, each.context) for each in persona.history[3:]]
    assert told == [("four", (0, 3)), ("five", (4, 4)), ("six", (4, 5))]
    assert main(["chat", TINY, "--persona", str(persona.folder), "--system", "Other"]) == 1
    assert "one or the other" in capsys.readouterr().err


def test_a_proof_shows_one_exchange_and_needs_the_right_root(persona, tmp_path, capsys):
    assert main(["persona", "prove", str(persona.folder), "1"]) == 0
    text, root = capsys.readouterr().out, persona.history_root
    assert ('"two"' in text, '"one"' in text, '"three"' in text) == (True, False, False)
    (path := tmp_path / "proof.json").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert verify_proof(path, root) == persona.history[1]
    proof = json.loads(text)
    for change in (
        {"path": proof["path"][::-1]},
        {"path": []},
        {"rule": [0, 0, 0]},
        {"exchanges": 1},
        {"exchange": proof["exchange"] | {"number": 0}},
        {"exchange": proof["exchange"] | {"extra": 1}},
    ):
        with pytest.raises(BankmlError, match="does not put"):
            verify_proof(proof | change, root)
    assert main(["persona", "verify-proof", str(path), persona.root]) == 1
    for number in -1, 3, "1":
        with pytest.raises(BankmlError, match="no exchange"):
            persona.prove(number)


def test_search_ranks_and_takes_any_text(tmp_path):
    persona = keeper(
        tmp_path / "p", ["fog and ships and gulls and rain", "Fog, fog, FOG", "café at 灯台の光", "x", "y"]
    )
    persona.note("The ships came home.")
    persona.note("Oil is low.")

    def found(query):
        return [(hit.kind, hit.number) for hit in persona.search(query)]

    assert found("fog") == [("exchange", 1), ("exchange", 0)]
    assert found("ship") == [("note", 0), ("exchange", 0)]
    assert found("CAFE") == found("cafe\u0301") == found("灯台") == [("exchange", 2)]
    assert found('oil" OR text:* NEAR( -\0') == [("note", 1)]
    assert found("") == found("?!") == found("absent") == []
    assert found("z " * 990 + "oil") == [("note", 1)]


def test_what_is_not_a_persona_is_refused_and_nothing_is_overwritten(persona, tmp_path):
    before = contents(persona.folder)
    for folder, described, cause in (
        (persona.folder, {}, "not empty"),
        (tmp_path / "a", {"Name": "Keeper"}, "write 'Name' as 'name'"),
        (tmp_path / "a", {"name": "\ud800"}, "surrogate"),
        (tmp_path / "a", DATA / "exchanges.csv", "not valid JSON"),
        (tmp_path / "a", tmp_path / "absent.json", "cannot read"),
        (tmp_path / "a", tmp_path, "not a persona's folder"),
    ):
        with pytest.raises(BankmlError, match=cause):
            Persona.create(folder, described)
    assert (contents(persona.folder), list(tmp_path.iterdir())) == (before, [persona.folder])
    (persona.folder / "link").symlink_to(DATA / "persona.json")
    with pytest.raises(BankmlError, match="plain files only"):
        persona.commit()


def test_the_version_1_samples_open():
    persona = Persona(SAMPLES / "persona-v1")
    assert persona.verify()
    assert verify_proof(SAMPLES / "persona-proof-v1.json", persona.history_root) == persona.history[1]
    assert (persona.card.name, persona.notes) == ("Keeper", "Oil is low.\n")


def test_the_version_2_sample_opens():
    persona = Persona(SAMPLES / "persona-v2")
    assert persona.verify()
    assert (len(persona.history), persona.notes.split()[-1]) == (2, "trimmed.")
    assert (SAMPLES / "persona-v2/generations.salts").stat().st_size


@pytest.mark.slow
def test_the_core_never_imports_personas_and_names_the_extra():
    script = (
        "import sys, bankml, bankml.lab, bankml.cli.chat, bankml.cli.gate;"
        "[getattr(home, name) for home in (bankml, bankml.lab) for name in home.__all__];"
        "assert not {'bankml.persona', 'web3', 'pymerkle', 'wgpu'} & set(sys.modules);"
        "sys.modules['web3'] = None; bankml.cli.main(['persona', 'show', '.'])"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert '"bankml[persona]"' in done.stderr
