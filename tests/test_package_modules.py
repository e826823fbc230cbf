"""What `import bankml` alone gives."""

import subprocess
import sys

SCRIPT = """
import pkgutil, sys
import bankml
assert "numba" not in sys.modules
assert callable(bankml.gguf.quantise)
assert callable(bankml.reference.ggml.mul_mat)
for module in pkgutil.iter_modules(bankml.__path__):
    if module.ispkg:
        assert getattr(bankml, module.name) is sys.modules[f"bankml.{module.name}"]
assert not any(hasattr(bankml, name) for name in ("nothing", "a.b", "", "__pycache__"))
"""


def test_every_subpackage_is_an_attribute():
    subprocess.run([sys.executable, "-P", "-c", SCRIPT], check=True)
