"""Repositories as others publish them, and the cache of what is made from a source."""

import gc
import json
import shutil

import huggingface_hub
import numpy as np
import pytest
import requests
from safetensors.numpy import save_file
from tokenizers import normalizers

import bankml
from bankml import BankmlError
from bankml.architectures.config import weight_shapes
from bankml.architectures.llama import LLAMA
from bankml.gate.raw_gguf import F32
from bankml.gguf import open_model, resolve_source
from bankml.hub import download, resolving, sources
from bankml.hub.hf_config import checkpoint_config
from bankml.hub.imported import models_folder
from support.engine import TINY, edited
from support.gguf_files import VOCABULARY, byte_level_tokenizer, edit_json, write_shards
from support.hub import file_source, sha256

CONFIG = {
    "model_type": "llama",
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-5,
}
SHARD = "model-00001-of-00001.safetensors"


@pytest.fixture(scope="module")
def tiny():
    return resolve_source(TINY, progress=False)


@pytest.fixture(autouse=True)
def own_folders(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("BANKML_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("BANKML_MODELS", str(tmp_path / "models"))
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with file_source({}) as source:
        constants = huggingface_hub.constants
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, source.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", source.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        yield source


def write_weights(folder, seed=0):
    shapes, rng = weight_shapes(checkpoint_config(folder / "config.json")), np.random.default_rng(seed)
    tensors = {
        LLAMA.checkpoint_name(name): rng.random(shape, np.float32) - 0.5 for name, shape in shapes.items()
    }
    save_file(tensors, folder / "model.safetensors")
    return list(tensors)


@pytest.fixture
def checkpoint(tmp_path):
    """Its weights are there both whole and as a shard."""
    (folder := tmp_path / "ck").mkdir()
    (folder / "config.json").write_text(json.dumps(CONFIG))
    byte_level_tokenizer().save(str(folder / "tokenizer.json"))
    index = {"weight_map": dict.fromkeys(write_weights(folder), SHARD)}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    shutil.copy(folder / "model.safetensors", folder / SHARD)
    return folder


def publish(hub, paths):
    hub.files |= {path.name: path.read_bytes() for path in paths}


def loaded(source):
    return resolve_source(source, progress=False)


def pulled(source):
    return bankml.pull(source, progress=False).path


each_route = pytest.mark.parametrize("fetch", [loaded, pulled])


@pytest.mark.slow
def test_a_repository_of_gguf_files_loads_and_then_needs_no_network(hub, tiny):
    hub.files |= {"N-Q4_K_M.gguf": tiny.read_bytes(), "N-Q8_0.gguf": b"other", "config.json": b"{}"}
    assert bankml.load("owner/N-GGUF:Q4_K_M", threads=1).name == open_model(tiny).name
    assert set(hub.fetched) == {"N-Q4_K_M.gguf"}
    hub.listed.clear()
    assert (loaded("hf.co/owner/N-GGUF:q4_k_m").read_bytes(), hub.listed) == (tiny.read_bytes(), [])


@pytest.mark.parametrize("tag", ["Q8_0", "UD-Q4_K_XL", "big/N-Q8_0.gguf"])
def test_any_tag_or_file_name_is_a_source(hub, tiny, tag):
    hub.files |= dict.fromkeys(["big/N-Q8_0.gguf", "N-UD-Q4_K_XL.gguf"], tiny.read_bytes())
    assert tag.rpartition("/")[2] in loaded(f"owner/N-GGUF:{tag}").name
    with pytest.raises(BankmlError, match=r"its choices are: 'N-UD-Q4_K_XL\.gguf'"):
        loaded("owner/N-GGUF:Q4_0")


def test_wrong_bytes_are_not_loaded_then_or_later(hub, tiny):
    hub.files["N-Q4_K_M.gguf"], hub.faults = tiny.read_bytes(), ["wrong end"]
    with pytest.raises(BankmlError, match="not the published"):
        loaded("owner/N-GGUF:Q4_K_M")
    assert loaded("owner/N-GGUF:Q4_K_M").read_bytes() == tiny.read_bytes()


@each_route
@pytest.mark.parametrize("tag", ["model", "model-00001-of-00002.gguf"])
def test_a_gguf_file_and_its_shards_are_not_both_fetched(hub, tiny, tmp_path, fetch, tag):
    shards = write_shards(tmp_path, [[(name, (4,), F32)] for name in "ab"])
    publish(hub, shards)
    hub.files["model.gguf"] = tiny.read_bytes()
    names = {"model.gguf"} if tag == "model" else {shard.name for shard in shards}
    assert {path.name for path in open_model(fetch(f"owner/repo:{tag}")).paths} == set(hub.fetched) == names


@each_route
def test_a_missing_shard_is_found_before_any_download(hub, fetch):
    hub.files["m-Q4_K_M-00001-of-00002.gguf"] = b"first"
    with pytest.raises(BankmlError, match="1 of the 2 shards"):
        fetch("owner/repo:Q4_K_M")
    assert hub.fetched == []


@each_route
@pytest.mark.parametrize("weights", ["model.safetensors", SHARD])
def test_a_checkpoints_weights_are_fetched_once(hub, checkpoint, fetch, weights):
    if weights == SHARD:
        (checkpoint / "model.safetensors").rename(checkpoint / "model.fp16.safetensors")
    publish(hub, checkpoint.iterdir())
    assert open_model(fetch("owner/repo:Q8_0")).architecture == "llama"
    assert [name for name in hub.fetched if name.endswith(".safetensors")] == [weights]


def lowercase(folder):
    tokenizer = byte_level_tokenizer()
    tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.save(str(folder / "tokenizer.json"))


@each_route
@pytest.mark.parametrize(
    ("spoil", "format", "cause"),
    [
        (lambda folder: edit_json(folder / "config.json", model_type="gpt2"), "Q8_0", "model_type is 'gpt2'"),
        (lowercase, "Q8_0", "not recognised"),
        (lambda folder: (folder / "tokenizer.json").unlink(), "Q8_0", "tokenizer.json"),
        (lambda folder: None, "Q4_K_Z", "cannot write a model as 'Q4_K_Z'"),
    ],
)
def test_a_checkpoint_is_refused_before_its_weights_are_fetched(hub, checkpoint, fetch, spoil, format, cause):
    spoil(checkpoint)
    publish(hub, checkpoint.iterdir())
    with pytest.raises(BankmlError, match=cause):
        fetch(f"owner/repo:{format}")
    assert not [name for name in hub.fetched if name.endswith(".safetensors")]


@each_route
def test_a_gguf_file_is_refused_by_its_header_before_the_rest_is_fetched(
    hub, tiny, tmp_path, monkeypatch, fetch
):
    path = edited(tiny, tmp_path / "N-Q2_0.gguf", {"prism.hadamard.version": 1})
    publish(hub, [path])
    sizes, save = [], download._digest
    monkeypatch.setattr(download, "_digest", lambda path, remote: sizes.append(path) or save(path, remote))
    with pytest.raises(BankmlError, match=r"hadamard\.block_size' is missing"):
        fetch("owner/repo:Q2_0")
    assert (sizes, list(tmp_path.glob("cache/**/*.gguf")), list(models_folder().rglob("*.partial"))) == (
        [],
        [],
        [],
    )


def test_offline_a_fetched_checkpoint_still_converts(hub, checkpoint, monkeypatch):
    publish(hub, checkpoint.iterdir())
    loaded("owner/repo")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert open_model(loaded("owner/repo:F16")).tensors["output.weight"].format.name == "F16"
    for source in "owner/absent", "owner/absent:Q4_K_M":
        with pytest.raises(BankmlError, match="'owner/absent' is not a local path"):
            loaded(source)


def test_a_checkpoint_with_wrong_bytes_is_refused_and_a_cut_one_resumes(hub, checkpoint, monkeypatch):
    monkeypatch.setattr(download, "_FIRST_PAUSE_SECONDS", 0)
    publish(hub, checkpoint.iterdir())
    hub.faults = [None] * 3 + ["wrong end"]
    with pytest.raises(BankmlError, match=r"model\.safetensors has the hash"):
        loaded("owner/repo")
    hub.faults = ["cut, ignores Range"] * 20
    with pytest.raises(BankmlError, match="again to resume"):
        loaded("owner/repo")
    hub.faults, hub.starts = [], []
    assert open_model(loaded("owner/repo")).architecture == "llama"
    assert (len(hub.starts), hub.starts[0] > 0) == (1, True)


@each_route
def test_shards_may_have_any_name(hub, checkpoint, fetch):
    (checkpoint / "model.safetensors").unlink()
    (checkpoint / SHARD).rename(checkpoint / "weights.00.safetensors")
    index = checkpoint / "model.safetensors.index.json"
    index.write_text(index.read_text().replace(SHARD, "weights.00.safetensors"))
    publish(hub, checkpoint.iterdir())
    assert open_model(fetch("owner/repo")).architecture == "llama"


@pytest.mark.parametrize("offline", [False, True])
def test_a_checkpoint_in_hugging_faces_cache_is_not_fetched_again(hub, checkpoint, monkeypatch, offline):
    publish(hub, checkpoint.iterdir())
    theirs = huggingface_hub.snapshot_download("owner/repo")
    hub.fetched.clear()
    with monkeypatch.context() as patch:
        patch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", offline)
        assert (open_model(loaded("owner/repo")).architecture, hub.fetched) == ("llama", [])
    shutil.rmtree(theirs)
    assert open_model(loaded("owner/repo:F16")).architecture == "llama"


def test_the_store_of_ollamas_linux_service_is_found(tiny, tmp_path, monkeypatch):
    monkeypatch.delenv("OLLAMA_MODELS")
    stores = [tmp_path / place.lstrip("~/") for place in resolving._OLLAMA_STORES]
    monkeypatch.setattr(resolving, "_OLLAMA_STORES", stores)
    store, digest = tmp_path / "usr/share/ollama/.ollama/models", sha256(tiny.read_bytes())
    manifest = store / "manifests/registry.ollama.ai/library/tiny/latest"
    for folder in manifest.parent, store / "blobs", tmp_path / ".ollama/models/manifests":
        folder.mkdir(parents=True)
    layer = {"mediaType": "application/vnd.ollama.image.model", "digest": f"sha256:{digest}"}
    manifest.write_text(json.dumps({"layers": [layer]}))
    assert shutil.copy(tiny, store / f"blobs/sha256-{digest}") == pulled("ollama:tiny")


def test_only_what_a_conversion_reads_makes_it_outdated(checkpoint, monkeypatch):
    first = loaded(checkpoint)
    (checkpoint / "README.md").write_text("Mine")
    assert loaded(checkpoint) == first
    (checkpoint / "generation_config.json").write_text('{"top_k": 20}')
    assert open_model(second := loaded(checkpoint)).metadata["general.sampling.top_k"] == 20
    monkeypatch.setattr(sources, "CONVERTER_VERSION", sources.CONVERTER_VERSION + 1)
    assert [loaded(checkpoint)] == list(first.parent.iterdir()) != [second]


@pytest.mark.slow
@pytest.mark.parametrize(
    "change", [lambda ck: (ck / "README.md").write_text("Mine"), lambda ck: write_weights(ck, 1)]
)
def test_a_conversion_that_is_served_is_not_deleted(checkpoint, change):
    def ask(**options):
        body = {"model": server.model, "prompt": "mill", "raw": True, "stream": False}
        return requests.post(
            f"{server.url}/api/generate", json=body | options | {"options": {"num_predict": 1}}
        )

    with bankml.serve(f"{checkpoint}:Q8_0", port=0, threads=1) as server:
        assert ask(keep_alive=0).status_code == 200
        change(checkpoint)
        loaded(f"{checkpoint}:Q8_0")
        assert ask().status_code == 200


@pytest.mark.slow
def test_an_outdated_conversion_is_deleted_once_no_engine_has_it(checkpoint):
    engine, first = bankml.load(checkpoint, threads=1), loaded(checkpoint)
    write_weights(checkpoint, 1)
    second = loaded(checkpoint)
    assert first.exists()
    del engine
    gc.collect()
    assert [loaded(checkpoint)] == list(first.parent.iterdir()) == [second]
