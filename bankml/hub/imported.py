"""The models that `bankml pull` has imported. Each is a folder with a record, and appears only when whole."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import platformdirs

from bankml import outputs
from bankml.errors import BankmlError
from bankml.files import read_text
from bankml.outputs import Kind, Output, text_in
from bankml.parsing import dump_json, parse_versioned

RECORD_FILE = "model.json"
_MAX_RECORD_BYTES = 2**20
_NAME = re.compile(r"[a-z0-9][a-z0-9._-]{0,99}")
_SHARD_NUMBER = re.compile(r"-\d{5}(?=-of-\d{5}\.gguf$)", re.IGNORECASE)
_RECORD_START = '{\n  "version": 1,\n  "name": "'


def _is_record(path: Path) -> bool:
    """Even one that was cut short, so that a damaged model can be removed."""
    return _RECORD_START.startswith(text_in(path, len(_RECORD_START))) or bool(_record_in(path.parent))


RECORD = Kind("model record", _is_record)


@dataclass(frozen=True)
class ImportedModel:
    """`file` is in the model's folder, unless it is absolute. `sha256` is of its shards end to end."""

    version: Literal[1]
    name: str
    file: str
    sha256: str
    nbytes: int
    source: str
    revision: str | None
    licence: str | None
    imported: str

    @property
    def path(self) -> Path:
        return models_folder() / self.name / self.file


def models_folder() -> Path:
    folder = os.environ.get("BANKML_MODELS") or platformdirs.user_data_path("bankml") / "models"
    return Path(folder).expanduser().absolute()


def name_from(text: str) -> str:
    return re.sub(r"[^a-z0-9._-]+", "-", text.lower().removesuffix(".gguf")).strip("._-")[:100] or "model"


def checked_name(name: str) -> str:
    if not _NAME.fullmatch(name.lower()):
        raise BankmlError(f"a model's name is up to 100 letters, digits, dots and dashes, not {name!r:.120}")
    return name.lower()


def imported_names() -> list[str]:
    records = models_folder().glob(f"*/{RECORD_FILE}")
    return sorted(path.parent.name for path in records if _NAME.fullmatch(path.parent.name))


def find_imported(name: str) -> ImportedModel | None:
    """Anything but a plain name is never looked for on disk."""
    if not _NAME.fullmatch(name := name.lower()):
        return None
    if not os.path.lexists(path := models_folder() / name / RECORD_FILE):
        return None
    record = _read_record(path)
    if record.name != name:
        raise BankmlError(f"the folder {name!r} holds the record of {record.name!r:.120}; rename it back")
    return record


def write_record(folder: Path, record: ImportedModel) -> None:
    outputs.write({Output(folder / RECORD_FILE, RECORD): dump_json(record, indent=2)})


def own_files(folder: Path) -> list[Path]:
    """The model's file or shards in a folder, as its record names them. Without a whole record, none."""
    if not (record := _record_in(folder)):
        return []
    name = _SHARD_NUMBER.sub("-*", record.file)
    return sorted(path for path in folder.iterdir() if _SHARD_NUMBER.sub("-*", path.name) == name)


def _record_in(folder: Path) -> ImportedModel | None:
    try:
        return _read_record(folder / RECORD_FILE)
    except BankmlError:
        return None


def _read_record(path: Path) -> ImportedModel:
    text, origin = read_text(path, _MAX_RECORD_BYTES), f"the record of {path.parent.name!r}"
    return parse_versioned(ImportedModel, text, origin, "model record", newest=1)
