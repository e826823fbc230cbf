"""The author and score stages. The gate's train rows compare them with mindXtrain."""

import csv
import io
import json

import pytest

import bankml
from bankml import BankmlError
from bankml.cli import main
from bankml.persona import author, probe, score, score_file
from support.persona import DATA, TINY, keeper

CARD = DATA / "persona.json"
PAIRS = [("Hi, you", 'Say "no"\nthen; stop'), ("=1+1", "灯台\u2028é"), ("007", "NA")]


def delimited(rows, **options):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | options).writerows(rows)
    return text.getvalue()


def jsonl(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


RECORDS = [{"user": user, "assistant": assistant} for user, assistant in PAIRS]
TURNS = [{"role": role, "content": text} for record in RECORDS for role, text in record.items()]
FORMS = {
    "plain.csv": delimited([("user", "assistant"), *PAIRS]),
    "EXCEL.CSV": "sep=;\n"
    + delimited([(" User", "ASSISTANT ", ""), ("", "", ""), *PAIRS, ()], delimiter=";"),
    "titled.tsv": "My chats\n\n"
    + delimited([("n", "Answer", "Question"), *((1, a, q) for q, a in PAIRS)], delimiter="\t"),
    "quoted.csv": delimited(
        [("prompt", "response"), PAIRS[0], ("prompt", "response"), *PAIRS[1:]], quoting=csv.QUOTE_ALL
    ),
    "plain.jsonl": "\n" + jsonl(RECORDS).replace("}\n", "}\n \n"),
    "array.json": json.dumps([{key.title(): text for key, text in r.items()} for r in RECORDS], indent=2),
    "chat.jsonl": jsonl([{"messages": [{"role": "system", "content": "Old"}, *TURNS]}]).strip(),
}


def test_the_rows_that_mindxtrain_gave_for_our_cases():
    assert bankml.run_gate(only=["train_script", "train_imprint"], progress=False).passed


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize(("newline", "encoding"), [("\n", "utf-8"), ("\r\n", "utf-8-sig"), ("\r", "utf-8")])
def test_exchanges_as_people_save_them_give_one_script(tmp_path, name, newline, encoding):
    (path := tmp_path / name).write_text(FORMS[name], encoding, newline=newline)
    assert author(CARD, path) == author(CARD, PAIRS)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", b"Hi,Hello\n", "no header row"),
        ("a.csv", b"user,assistant\n", "no exchanges"),
        ("a.csv", b"user,assistant\nHi,Well, hello\n", "line 2 has more cells"),
        ("a.csv", b'user,assistant\na,"b\nc"\nHi,"Hello\nBye,Bye\n', "line 4 has a stray or unclosed quote"),
        ("a.csv", b"user,assistant\n\nHi\n", "line 3: assistant is empty"),
        ("a.csv", b"user,User,assistant\na,b,c\n", "two columns"),
        ("a.csv", b"prompt,question,answer\na,b,c\n", "both 'prompt' and 'question'"),
        ("a.csv", "user,assistant\né,b".encode("cp1252"), "not UTF-8"),
        ("a.csv", "user,assistant\na,b".encode("utf-16"), "not UTF-8"),
        ("a.xlsx", b"PK", "must end in"),
        ("a.jsonl", b'{"user": "a", "assistant": "b"}\n{"user": "a"', "line 2"),
        ("a.jsonl", b'\n{"user": "a"}', "line 2 has no 'assistant'"),
        ("a.jsonl", b'{"user": "a", "assistant": ["b"]}', "must be a str"),
        ("a.jsonl", b'{"user": "a", "assistant": "\\ud800"}', "surrogate"),
        ("a.jsonl", b'{"messages": [{"role": "user", "content": "a"}]}', "alternate"),
        ("a.jsonl", b"7", "must be an object"),
        pytest.param("a.jsonl", b"[" * 10**5, "not JSON", id="deep"),
    ],
)
def test_a_file_that_is_unclear_is_refused_and_the_old_script_stays(tmp_path, name, content, cause):
    (path := tmp_path / name).write_bytes(content)
    (out := tmp_path / "script").write_text("old")
    with pytest.raises(BankmlError, match=cause):
        author(CARD, path, out)
    assert out.read_text() == "old"


def test_a_history_its_file_and_its_script_give_the_same_script(tmp_path, capsys):
    persona, out = keeper(tmp_path / "p"), tmp_path / "script.jsonl"
    assert main(["persona", "author", str(persona.folder), str(out), "--no-voice"]) == 0
    assert "3 rows. Suggested: 24 epochs" in capsys.readouterr().out
    for source in persona.folder / "history.jsonl", out:
        assert author(CARD, source, voice=False).jsonl == out.read_bytes()
    assert (author(persona).rows, author(CARD).rows) == (6, 3)


def test_saved_answers_are_scored(tmp_path):
    (path := tmp_path / "answers.csv").write_text(
        "Inquiry;Before;After\nWho?;a model;the keeper\nWhy?;;the end\n"
    )
    report = score_file({"voice": "the keeper"}, path)
    assert (report.before_voice, report.after_voice, report.shift, report.imprinted) == (0, 0.6667, 1, True)
    assert (
        main(["persona", "score", str(CARD), "--answers", str(path), "--out", str(tmp_path / "r.json")]) == 0
    )
    assert json.loads((tmp_path / "r.json").read_text())["before"] == ["a model", ""]
    path.write_text(path.read_text() + "End of report\n")
    with pytest.raises(BankmlError, match="line 4 has no answer"):
        score_file(CARD, path)
    with pytest.raises(BankmlError, match="list of texts"):
        score(CARD, "one answer", "another")


def test_probing_finds_a_shift_only_between_different_models():
    engine, other = bankml.load(TINY, threads=1), bankml.load("synthetic:tiny-qwen3:Q1_0", threads=1)
    same, moved = probe(CARD, engine, engine), probe(CARD, engine, other, ["Who?"])
    assert (same.before, same.shift, same.imprinted) == (same.after, 0, False)
    assert "Describe Keeper in one sentence." in same.inquiries
    assert moved.shift > 0.5
