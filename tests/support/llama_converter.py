"""The pinned llama.cpp's convert_hf_to_gguf.py, run in this process, which has already imported torch."""

import logging
import sys
from contextlib import contextmanager
from importlib import import_module

import pytest

from support.families import pinned_models

_PACKAGES = "gguf", "conversion", "convert_hf_to_gguf"
_its_modules = {}


def _take_modules():
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.split(".")[0] in _PACKAGES}


@contextmanager
def _its_imports():
    """It needs its own `gguf`, which is newer than the installed one."""
    source, ours = pinned_models().parent, _take_modules()
    sys.modules.update(_its_modules)
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sys, "path", [str(source), str(source / "gguf-py"), *sys.path])
            patch.setattr(sys, "dont_write_bytecode", True)
            patch.setattr(logging, "basicConfig", lambda **_: None)
            yield patch
    finally:
        _its_modules.update(_take_modules())
        sys.modules.update(ours)


def llama_convert(folder, out, *options, format="f16"):
    with _its_imports() as patch:
        script = import_module("convert_hf_to_gguf")
        settings = script.ModelBase.load_hparams(folder, False)
        family = script.get_model_class(script.get_model_architecture(settings, script.ModelType.TEXT))
        # It knows tokenizers only by the hashes of trained ones.
        patch.setattr(family, "set_vocab", family._set_vocab_gpt2)
        patch.setattr(family, "get_vocab_base_pre", lambda *_: "qwen2")
        patch.setattr(family, "no_mtp", False)  # an option sets it on the class
        patch.setattr(sys, "argv", ["", str(folder), "--outfile", str(out), "--outtype", format, *options])
        script.main()
    return out
