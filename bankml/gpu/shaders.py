"""The WGSL sources. WGSL has no generics, so they are templates over the format and the driver."""

import hashlib
from importlib.resources import files

from jinja2 import Environment, PackageLoader, StrictUndefined

from bankml.gpu.layout import TILE_ROWS
from bankml_kernels.formats.record import Coded

_TEMPLATES = Environment(loader=PackageLoader("bankml", "gpu"), undefined=StrictUndefined, trim_blocks=True)


def source(name: str, **variables: object) -> str:
    return _TEMPLATES.get_template(name).render(variables)


def matvec_source(format: Coded, exact: bool, fused: bool) -> str:
    shape = {"bits": format.bits, "spans": format.spans, "step": format.step, "tile_rows": TILE_ROWS}
    return source("matvec.wgsl.jinja", exact=exact, fused=fused, **shape)


def shader_sha256() -> str:
    names = sorted(entry.name for entry in files(__package__).iterdir() if ".wgsl" in entry.name)
    return hashlib.sha256(b"\0".join((files(__package__) / name).read_bytes() for name in names)).hexdigest()
