"""The models that may be served, and the one that is loaded. Only the worker loads and unloads."""

import gc
import math
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bankml.engine import Engine, load
from bankml.errors import BankmlError, log
from bankml.gguf import ModelFile, open_model
from bankml.hub.cache import Hold
from bankml.hub.imported import checked_name, find_imported, imported_names, name_from
from bankml.hub.sources import resolve_source
from bankml.model.choice import overrides_of
from bankml.server.errors import RefusalError


@dataclass(frozen=True)
class Served:
    name: str
    path: Path
    sha256: str
    nbytes: int
    licence: str | None = None

    @property
    def modified(self) -> float:
        return self.path.stat().st_mtime if self.path.exists() else 0


@dataclass(frozen=True)
class Loaded:
    served: Served
    engine: Engine
    file: ModelFile  # opened later than the engine's, if the same bytes have been written again since


class Registry:
    def __init__(
        self, model: str | os.PathLike[str] | Engine, name: str | None, loading: dict[str, Any]
    ) -> None:
        self._spoilt = dict[Served, object]()
        imported = find_imported(model) if isinstance(model, str) and not Path(model).exists() else None
        # A twin shares the weights and has a prompt cache of its own.
        self._given = model.with_kernels() if isinstance(model, Engine) else None
        engine = self._given or load(resolve_source(model), **loading)  # type: ignore[arg-type]
        file = engine.file
        # A kernel's file is run now, and never for a request.
        self._loading: dict[str, Any] = loading | {"kernels": overrides_of(loading["kernels"], {})}
        self._hold = Hold(file.path)  # the file is served for as long as this lives, loaded or not
        if file.has_changed() or (imported and file.sha256() != imported.sha256):
            raise BankmlError(f"{file.path} has changed since it was {'imported' if imported else 'loaded'}")
        self.first_name = checked_name(name or (imported.name if imported else name_from(engine.name)))
        nbytes, licence = file.nbytes, imported and imported.licence
        self._first = Served(self.first_name, file.path.absolute(), file.sha256(), nbytes, licence or None)
        self.loaded: Loaded | None = Loaded(self._first, engine, file)
        self.expires = math.inf  # by the wall clock

    def models(self) -> Iterator[Served]:
        for name in dict.fromkeys([self.first_name, *imported_names()]):
            with suppress(BankmlError):
                if (found := self.find(name)) not in self._spoilt:
                    yield found

    def find(self, name: str | None) -> Served:
        """By name only. No name means the one that is loaded."""
        if not name:
            return loaded.served if (loaded := self.loaded) else self._first
        if (plain := name.lower().removesuffix(":latest")) == self.first_name:
            return self._first
        if record := find_imported(plain):
            return Served(record.name, record.path, record.sha256, record.nbytes, record.licence)
        message = (
            f"the model {name!r:.120} is not found; this server has {self.first_name!r}, and imported ones"
        )
        raise RefusalError(404, message, "model_not_found", "model")

    def ready(self, served: Served) -> None:
        """The old model is let go only once the new one has loaded."""
        if self.loaded and self.loaded.served == served:
            if not self.loaded.file.has_changed():
                return
            self.unload()
        file = self._verified(served)
        try:
            given = self._given if served == self._first else None
            engine = given or load(served.path, **self._loading)
        except (BankmlError, MemoryError) as error:
            cause = str(error).replace(str(served.path), served.name)
            raise RefusalError(500, f"{served.name!r} failed to load: {cause}", "load_failed") from error
        engine.file.trust_sha256(file)
        self.unload()
        self.loaded = Loaded(served, engine, file)

    def keep_for(self, seconds: float) -> None:
        self.expires = time.time() + seconds
        if not seconds:
            self.unload()

    def unload(self) -> None:
        if self.loaded:
            self.loaded.engine.reset()
        self.loaded, self.expires = None, math.inf
        gc.collect()

    def _verified(self, served: Served) -> ModelFile:
        try:
            file = open_model(served.path)
            # A file that was found wrong is not hashed again until it changes.
            if self._spoilt.get(served) != file.stamps and file.sha256() == served.sha256:
                self._spoilt.pop(served, None)
                return file
            self._spoilt[served] = file.stamps
        except BankmlError as error:
            log.warning("%s", error)
            self._spoilt[served] = None
        raise changed(served)


def changed(served: Served) -> RefusalError:
    message = f"the file of {served.name!r} has changed on disk, so it is no longer served"
    return RefusalError(410, message, "model_changed", "model")
