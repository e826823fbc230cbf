"""The models that `bankml pull` has imported. Each is a folder with a record, and appears only when whole."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import platformdirs
from pydantic import TypeAdapter

from bankml.errors import BankmlError
from bankml.files import atomic_write, read_text
from bankml.parsing import parse_versioned

RECORD_FILE = "model.json"
_MAX_RECORD_BYTES = 2**20
_NAME = re.compile(r"[a-z0-9][a-z0-9._-]{0,99}")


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
    text = read_text(path, _MAX_RECORD_BYTES)
    record = parse_versioned(ImportedModel, text, f"the record of {name!r}", "model record", newest=1)
    if record.name != name:
        raise BankmlError(f"the folder {name!r} holds the record of {record.name!r:.120}; rename it back")
    return record


def write_record(folder: Path, record: ImportedModel) -> None:
    with atomic_write(folder / RECORD_FILE) as file:
        file.write(TypeAdapter(ImportedModel).dump_json(record, indent=2) + b"\n")
