"""Real reports, as an earlier release wrote them but without their pictures.

`full` has every section, with `fast` and `exact`. `peer` is a whole model beside a peer. `gate` is a gate's.
"""

import json
import tarfile
from functools import cache

from support.history import SAMPLES


@cache
def _files():
    with tarfile.open(SAMPLES / "reports-v1.tar.xz") as archive:
        return {member.name: archive.extractfile(member).read() for member in archive}


def stored_run(name):
    return json.loads(_files()[f"{name}/run.json"])


def unpack(folder):
    for name, content in _files().items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder
