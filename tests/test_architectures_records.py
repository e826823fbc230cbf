"""An architecture is found by being in its folder, and may not take another's place."""

import sys

import pytest

from bankml import architectures


@pytest.fixture
def model_types_with(tmp_path, monkeypatch):
    def found(fields):
        record = f"Architecture(rope_pairing='halves', {fields})"
        (tmp_path / "mine.py").write_text(f"from bankml.architectures import Architecture\nMINE = {record}\n")
        monkeypatch.setattr(architectures, "__path__", [*architectures.__path__, str(tmp_path)])
        return architectures.found_records()[1]

    yield found
    del sys.modules["bankml.architectures.mine"], architectures.mine


def test_a_new_file_is_enough(model_types_with):
    assert model_types_with("name='mine'").keys() == {*architectures.MODEL_TYPES, "mine"}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ("name='qwen2', model_types=('mine',)", "qwen2.py and mine.py share the name 'qwen2'"),
        ("name='mine', model_types=('llama',)", "llama.py and mine.py share the model type 'llama'"),
    ],
)
def test_a_copy_that_keeps_a_name_is_refused(model_types_with, fields, message):
    with pytest.raises(ValueError, match=message):
        model_types_with(fields)
