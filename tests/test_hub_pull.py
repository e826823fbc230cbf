"""`bankml pull` and `bankml models`."""

import json
import shutil
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest

import bankml
from bankml import BankmlError
from bankml.gate.raw_gguf import F32
from bankml.gguf import open_model, resolve_source
from bankml.hub import download, hugging_face, importing
from bankml.hub.imported import find_imported, imported_names, models_folder
from support.gguf_files import write_shards
from support.history import SAMPLES, command
from support.hub import COMMIT, file_source, sha256


@pytest.fixture(autouse=True)
def own_folders(tmp_path, monkeypatch):
    monkeypatch.setenv("BANKML_MODELS", str(tmp_path / "models"))
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    monkeypatch.setattr(download, "_FIRST_PAUSE_SECONDS", 0)


@pytest.fixture(scope="module")
def content():
    return resolve_source("synthetic:tiny-qwen3:Q1_0", progress=False).read_bytes()


@pytest.fixture
def source(content):
    with file_source({"Tiny Model.gguf": content}) as running:
        running.pull = partial(bankml.pull, f"{running.url}/Tiny%20Model.gguf", sha256=sha256(content))
        yield running


@pytest.fixture
def hub(source, monkeypatch):
    monkeypatch.setattr(hugging_face, "HfApi", partial(huggingface_hub.HfApi, endpoint=source.url))
    monkeypatch.setattr(hugging_face, "hf_hub_url", partial(huggingface_hub.hf_hub_url, endpoint=source.url))
    source.files.clear()
    return source


def files_kept():
    return sorted(path.name for path in models_folder().rglob("*") if path.is_file() and path.name != "lock")


def test_a_url_is_imported_listed_verified_used_and_removed(source, content, capsys):
    url = source.url.replace("//", "//me:s3cret@") + "/Tiny%20Model.gguf?token=s3cret"
    printed = command(capsys, "pull", url, "--sha256", sha256(content).upper())
    printed += command(capsys, "models", "list", "--json") + command(capsys, "models")
    assert ("licence is not stated" in printed, "s3cret" in printed) == (True, False)
    assert resolve_source("Tiny-Model").read_bytes() == content
    assert files_kept() == ["model.json", "tiny-model.gguf"]
    assert (source.pull().sha256, len(source.starts)) == (sha256(content), 1)
    with pytest.raises(BankmlError, match="already named 'tiny-model'"):
        source.pull(sha256="0" * 64)
    assert "tiny-model: intact" in command(capsys, "models", "verify")
    resolve_source("tiny-model").write_bytes(content[:-1] + b"?")
    assert "has changed" in command(capsys, "models", "verify", "tiny-model", status=1)
    assert "no imported model" in command(capsys, "models", "remove", "..", "tiny-model", status=1)
    assert files_kept() == []


@pytest.mark.parametrize(
    ("faults", "tries"),
    [
        (["cut"] * 3, 4),
        (["cut", 503, 429], 4),
        (["cut", "ignores Range"], 2),
        (["cut", "cut, ignores Range"], 3),
    ],
)
def test_a_source_that_falters_still_gives_the_file(source, content, faults, tries):
    source.faults = list(faults)
    assert source.pull().path.read_bytes() == content
    assert (len(source.starts), source.starts[-1] > 0) == (tries, True)


def test_a_failed_import_leaves_nothing_whole_and_the_next_resumes(source, content, capsys):
    source.faults = ["cut, ignores Range"] * 20
    with pytest.raises(BankmlError, match="again to resume"):
        source.pull()
    assert (imported_names(), files_kept()) == ([], [f"{sha256(content)}.partial"])
    source.faults.clear()
    assert source.pull().path.read_bytes() == content
    assert source.starts[-1] > 0


def test_wrong_bytes_are_never_kept(source, content):
    source.faults = ["wrong"]
    with pytest.raises(BankmlError, match=f"not the published {sha256(content)}"):
        source.pull()
    assert files_kept() == []
    (models_folder() / ".unfinished" / f"{sha256(content)}.partial").write_bytes(b"stale")
    assert source.pull().path.read_bytes() == content


def test_an_interrupt_at_the_last_moment_leaves_no_model_and_costs_no_download(source, monkeypatch, capsys):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(importing, "write_record", interrupt)
        with pytest.raises(KeyboardInterrupt):
            source.pull()
        assert [Path(name).suffix for name in files_kept()] == [".partial"]
        with pytest.raises(KeyboardInterrupt):
            source.pull()
    assert len(source.starts) == 1
    command(capsys, "models", "remove", "--unfinished")
    assert files_kept() == []


def test_the_guard_refuses_a_file_with_the_right_hash(source):
    source.files["page.gguf"] = page = b"<html>Please log in</html>"
    with pytest.raises(BankmlError, match="is refused"):
        bankml.pull(f"{source.url}/page.gguf", sha256=sha256(page))
    assert files_kept() == []


def test_a_full_disk_is_found_before_downloading(hub, content, monkeypatch):
    hub.files["m.gguf"] = content
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=download.SPARE_BYTES + 9))
    with pytest.raises(BankmlError, match="GB is free"):
        bankml.pull("owner/repo")
    assert hub.starts == []


@pytest.mark.parametrize(
    ("wanted", "chosen"),
    [
        (":q2_0", "M-Q2_0.gguf"),
        (":g64", "M-Q2_0_g64.gguf"),
        (":M-PQ2_0.gguf", "M-PQ2_0.gguf"),
        ("/big/M.Q4_K_M.gguf", "big/M.Q4_K_M.gguf"),
        (":F16", "M-F16.gguf"),
        (":Q4_K", None),
        ("", None),
    ],
)
def test_a_gguf_is_chosen_by_file_or_quantisation(hub, content, wanted, chosen):
    names = "M-Q2_0", "M-Q2_0_g64", "M-PQ2_0", "big/M.Q4_K_M", "M-F16", "M-BF16", "mmproj-M-F16"
    hub.files |= {f"{name}.gguf": content for name in names}
    if chosen is None:
        with pytest.raises(BankmlError, match=r"its choices are: 'M-BF16\.gguf'"):
            bankml.pull(f"owner/repo{wanted}")
        return
    model = bankml.pull(f"owner/repo{wanted}")
    assert (model.source, model.revision, model.licence) == (f"owner/repo:{chosen}", COMMIT, "mit")


@pytest.mark.parametrize(
    ("address", "revision"),
    [
        ("hf.co/owner/repo:q4_0", ""),
        ("HuggingFace.co/owner/repo:Q4_0", ""),
        ("https://huggingface.co/owner/repo/blob/main/a%20b/M-Q4_0.gguf", "/revision/main"),
        (
            "https://hf.co/owner/repo/resolve/refs%2Fpr%2F2/a%20b/M-Q4_0.gguf?download=true",
            "/revision/refs/pr/2",
        ),
        ("https://huggingface.co/owner/repo/tree/v1/a%20b/", "/revision/v1"),
    ],
)
def test_an_address_from_the_hubs_pages_is_a_repository(hub, content, address, revision):
    hub.files |= {"a b/M-Q4_0.gguf": content, "M-Q8_0.gguf": b""}
    assert bankml.pull(address).source == "owner/repo:a b/M-Q4_0.gguf"
    assert hub.listed[0] == f"/api/models/owner/repo{revision}"


def test_a_gated_repository_says_so_before_any_download(hub, content):
    hub.files["m.gguf"], hub.gated = content, "manual"
    with pytest.raises(BankmlError, match=r"gated.*HF_TOKEN"):
        bankml.pull("owner/repo")
    assert hub.starts == []
    hub.granted = True
    assert bankml.pull("owner/repo").sha256 == sha256(content)


def test_shards_come_together(hub, tmp_path):
    paths = write_shards(tmp_path, [[(name, (4,), F32)] for name in "abc"])
    hub.files |= {path.name: path.read_bytes() for path in paths}
    model = bankml.pull("owner/repo")
    assert (len(open_model(model.path).paths), model.sha256) == (3, sha256(b"".join(hub.files.values())))


@pytest.mark.slow
def test_the_real_smollm2_is_fetched_checked_and_converted(smollm2, capsys):
    printed = command(capsys, "pull", "SmolLM2-135M")
    model = find_imported("smollm2-135m")
    assert "HuggingFaceTB/SmolLM2-135M-Instruct:Q8_0: the licence is apache-2.0" in printed
    assert (model.sha256, len(model.revision), len(files_kept())) == (open_model(smollm2()).sha256(), 40, 2)
    assert command(capsys, "models", "catalogue").count("not run") == 9


def ollama_store(tmp_path, content, digest=None, more=()):
    blobs = {"model": content, "license": b"Apache License\r\n  Version 2.0", **dict(more)}
    manifest = tmp_path / "ollama/manifests/registry.ollama.ai/library/tiny/Q1"
    for folder in manifest.parent, tmp_path / "ollama/blobs":
        folder.mkdir(parents=True)
    layers = []
    for kind, blob in blobs.items():
        name = (kind == "model" and digest) or sha256(blob)
        layers.append({"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{name}"})
        (tmp_path / f"ollama/blobs/sha256-{name.replace('/', '')}").write_bytes(blob)
    manifest.write_text(json.dumps({"schemaVersion": 2, "layers": layers}))


def test_ollamas_file_is_used_where_it_is_and_never_removed(tmp_path, content, capsys):
    ollama_store(tmp_path, content)
    model = bankml.pull("ollama:tiny:q1")
    assert (model.name, model.licence, files_kept()) == (
        "tiny-q1",
        "Apache License Version 2.0",
        ["model.json"],
    )
    assert resolve_source("tiny-q1") == tmp_path / f"ollama/blobs/sha256-{sha256(content)}"
    command(capsys, "models", "remove", "tiny-q1")
    assert (imported_names(), model.path.read_bytes()) == ([], content)


@pytest.mark.parametrize(
    ("settings", "reference", "cause"),
    [
        ({"digest": "0" * 64}, "tiny:q1", "not the one that Ollama recorded"),
        ({"digest": "../../x"}, "tiny:q1", "is not a sha256"),
        ({"more": {"adapter": b"lora"}}, "tiny:q1", "'adapter'"),
        ({}, "tiny", "there is no tiny:latest"),
        ({}, "../tiny", "not an Ollama model's name"),
    ],
)
def test_a_bad_ollama_model_is_refused(tmp_path, content, settings, reference, cause):
    ollama_store(tmp_path, content, **settings)
    with pytest.raises(BankmlError, match=cause):
        bankml.pull(f"ollama:{reference}")
    assert imported_names() == []


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"sha256": None}, "needs its file's sha256"), ({"name": "../up"}, "a model's name is")],
)
def test_a_bad_request_fetches_nothing(source, options, cause):
    with pytest.raises(BankmlError, match=cause):
        source.pull(**options)
    assert source.starts == []


def test_the_sample_record_opens_and_a_damaged_one_hides_nothing(capsys):
    for name in "sample", "damaged":
        (models_folder() / name).mkdir(parents=True)
    shutil.copy(SAMPLES / "imported-v1.json", models_folder() / "sample/model.json")
    shutil.copy(SAMPLES / "model-v3.gguf", models_folder() / "sample")
    (models_folder() / "damaged/model.json").write_text("{")
    printed = command(capsys, "models", "verify", status=1)
    assert ("sample: intact" in printed, "'damaged' is damaged" in printed) == (True, True)
    command(capsys, "models", "remove", "damaged")
    assert imported_names() == ["sample"]
