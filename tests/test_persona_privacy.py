"""What a default publish tells of the files that it withholds, and what becomes of a backup."""

import hashlib
import hmac
import json
import shutil
import sqlite3
from contextlib import closing

import pytest

from bankml import BankmlError
from bankml.cli import main
from bankml.persona import Persona, deploy, load_token, mint, publish, restore, verify_proof
from bankml.persona.devnet import devnet
from bankml.persona.records import canonical, keccak256
from support.history import command
from support.persona import DATA, SAMPLES, contents, require_anvil

NOTE = "Oil is low.\n"  # as in the sample


def sha256(text):
    return hashlib.sha256(text.encode()).hexdigest()


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store.sqlite"


@pytest.fixture
def old(tmp_path):
    return Persona(shutil.copytree(SAMPLES / "persona-v1", tmp_path / "old"))


@pytest.fixture
def silent(old):
    """Of version 1, with a note and no exchange: whoever guesses the note can work out every byte of it."""
    first = json.loads(line := (old.folder / "generations.jsonl").read_bytes().split(b"\n")[0])
    files = first["files"] | {"notes.md": sha256(NOTE)}
    second = canonical(first | {"generation": 1, "parent": keccak256(line), "files": files})
    (old.folder / "generations.jsonl").write_bytes(line + b"\n" + second + b"\n")
    (old.folder / "history.jsonl").write_bytes(b"")
    return old


@pytest.fixture
def new(tmp_path):
    (persona := Persona.create(tmp_path / "new", DATA / "persona.json")).note(NOTE)
    return persona


def assert_hidden(store, *secrets):
    assert [secret for secret in secrets if secret.encode() in store.read_bytes()] == []


@pytest.mark.parametrize("made", ["new", "old", "silent"])
def test_no_guess_at_a_note_a_file_or_an_earlier_card_can_be_confirmed(made, request, store, tmp_path):
    persona = request.getfixturevalue(made)
    guesses = [sha256(NOTE), sha256("4711"), sha256("The code is 4711."), sha256(f"{NOTE}\nLater.\n")]
    guesses += [persona.root] * (made != "new")
    before = contents(persona.folder)
    assert restore("Keeper", tmp_path / "0", store, root=publish(persona, store)).card == persona.card
    assert contents(persona.folder) == before
    assert_hidden(store, *guesses)
    persona.note("Later.")
    assert restore("Keeper", tmp_path / "1", store, root=publish(persona, store)).root == persona.root
    assert_hidden(store, *guesses)
    for name, text in ("pin.txt", "4711"), ("system.md", "The code is 4711."), ("system.md", "Be brief."):
        guesses.append(persona.manifest.card)
        (persona.folder / name).write_text(text)
        persona.commit()
    copy = restore("Keeper", tmp_path / "2", store, root=publish(persona, store))
    assert_hidden(store, *guesses)
    assert {"notes.md", "pin.txt"} <= set(copy.verify(persona.root).withheld)
    (copy.folder / "system.md").write_text("Be rude.")
    assert copy.verify().problems == ("system.md was altered",)


def test_nothing_that_is_published_or_was_backed_up_is_the_key_to_a_later_note(new, store):
    known = (new.folder / "generations.salts").read_text().split()
    new.note("Later.")
    publish(new, store)
    known += [new.manifest.seal, new.manifest.parent]
    salt = (new.folder / "generations.salts").read_text().split()[-1]

    def digest(key):
        return hmac.new(key.encode(), sha256(new.notes).encode(), "sha256").hexdigest()

    assert new.manifest.files["notes.md"] == digest(salt)
    assert_hidden(store, salt, *map(digest, known))


def test_a_version_1_folder_keeps_its_roots_and_proofs_when_it_is_salted(old, store, tmp_path):
    root, proof = old.root, SAMPLES / "persona-proof-v1.json"
    publish(old, store)
    copy = restore("Keeper", tmp_path / "copy", store, history_root=old.history_root)
    assert (old.commit(), old.commit()) == (["its digests were salted"], [])
    assert verify_proof(proof, copy.history_root) == verify_proof(old.prove(1), old.history_root)
    assert old.verify(root).problems == (
        "the expected root is that of generation 3, and not that of the newest generation",
    )
    assert publish(old, store) == old.root
    log = old.folder / "generations.jsonl"
    log.write_text(log.read_text().replace(sha256(NOTE), sha256("forged")))
    assert "generation 4 does not follow" in old.verify().problems[0]


def test_a_version_1_folder_with_nothing_to_guess_keeps_its_root(old, store, tmp_path):
    log = old.folder / "generations.jsonl"
    log.write_text("".join(log.read_text().splitlines(keepends=True)[:-1]))
    (old.folder / "notes.md").write_text("")
    assert restore("Keeper", tmp_path / "copy", store, root=publish(old, store)).root == old.root


def test_a_publish_replaces_the_unsalted_digests_that_an_earlier_release_sent(old, tmp_path):
    store = shutil.copy(SAMPLES / "persona-store-v1.sqlite", tmp_path / "store.sqlite")
    with closing(sqlite3.connect(store)) as connection, connection:
        connection.execute("DELETE FROM bankml_persona_files WHERE name IN ('history.jsonl', 'notes.md')")
        connection.execute("INSERT INTO bankml_persona_files VALUES ('Keeper', '.withheld', x'')")
    copy = restore("Keeper", tmp_path / "copy", store, root=old.root)
    publish(copy, store)
    assert_hidden(store, sha256(NOTE))


def test_a_copy_that_lacks_only_the_salts_can_go_on(tmp_path, store):
    publish(Persona.create(tmp_path / "fresh", DATA / "persona.json"), store)
    (copy := restore("Keeper", tmp_path / "copy", store)).note(NOTE)
    publish(copy, store, with_history=True)
    assert restore("Keeper", tmp_path / "again", store).notes == NOTE


@pytest.mark.parametrize(("salts", "named"), [(b"", "lacks the salt of"), (b"0\n1\n", "of no generation")])
def test_damage_to_the_salts_is_named(new, salts, named):
    path = new.folder / "generations.salts"
    path.write_bytes(salts and path.read_bytes() + salts)
    assert named in new.verify().problems[0]
    with pytest.raises(BankmlError, match="damaged"):
        new.commit()


def test_a_backup_is_kept_unless_the_user_asks(old, tmp_path, capsys, caplog):
    store, backup = shutil.copy(SAMPLES / "persona-store-v1.sqlite", tmp_path / "s"), contents(old.folder)
    for turn in "same", "later", "latest":
        command(capsys, "persona", "publish", old.folder, "--store", store)
        assert contents(restore("Keeper", tmp_path / turn, store).folder) == backup
        root = old.root
        old.note("A secret.")
    assert ("keeps its backup" in caplog.text, root in caplog.text) == (True, True)
    assert restore("Keeper", tmp_path / "public", store, root=root).verify().withheld
    assert_hidden(store, "A secret.")
    command(capsys, "persona", "publish", old.folder, "--store", store, "--with-history")
    assert contents(restore("Keeper", tmp_path / "whole", store).folder) == contents(old.folder)
    command(capsys, "persona", "publish", old.folder, "--store", store, "--drop-history")
    assert restore("Keeper", tmp_path / "bare", store).verify().withheld == ("history.jsonl", "notes.md")
    assert_hidden(store, "A secret.", NOTE)


def test_no_option_named_private_sends_the_private_files(new, store):
    with pytest.raises(SystemExit):
        main(["persona", "publish", str(new.folder), "--private", "--store", str(store)])
    with pytest.raises(TypeError, match="private"):
        publish(new, store, private=True)
    assert not store.exists()


@pytest.mark.slow
def test_a_token_gives_no_note_away_and_an_early_one_is_checked_against_the_backup(silent, store):
    require_anvil()
    with devnet() as rpc:
        contract = deploy(rpc).contract
        with pytest.raises(BankmlError, match="persona commit"):
            mint(silent, rpc, contract)
        silent.commit()
        mint(silent, rpc, contract)
        publish(silent, store, with_history=True)
        (silent.folder / "system.md").write_text("Someone else.")
        silent.commit()
        publish(silent, store)
        assert load_token(1, rpc, contract, name="Keeper", store=store).minted_generation == 2
        publish(silent, store, drop_history=True)
        with pytest.raises(BankmlError, match="earlier ones were withheld"):
            load_token(1, rpc, contract, name="Keeper", store=store)
