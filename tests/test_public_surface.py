"""What a release keeps. A line of public_surface.txt may be added or gain options, and never goes."""

import argparse
import ast
import dataclasses
import inspect
import pickle
import re
import typing
from importlib import import_module
from pathlib import Path

import nbformat

import bankml
from bankml import BankmlError
from bankml.cli import COMMANDS
from bankml.conformance.draft import Saveable
from bankml.engine import Usage
from bankml.gguf import Tensor
from bankml.server import ollama_routes, openai_routes
from bankml_kernels import simd

PINNED = Path(__file__).with_name("public_surface.txt")
ROOT = Path(__file__).parents[1]
PACKAGES = "bankml", "bankml.lab", "bankml.gpu", "bankml.persona"
# From modules that also hold what is private.
HELPERS = {
    "bankml.gguf": "dequantise format_named open_model quantise read_metadata resolve_source",
    "bankml.text": "ChatTemplate Sampler Sampling TextStream Tokenizer log_probabilities",
    "bankml.reference": "build_info",
    "bankml.reference.ggml": "mul_mat",
    "bankml_kernels.activations": "biased",
    "bankml_kernels.blocks": "read_scale",
    "bankml_kernels.ops": "key_at value_at",
}
MADE_FOR_YOU = "AbRun", "BankmlError", "Engine", "GateResult", "Plan", "Quality", "Run", "Tokenizer"
# Shared between bankml's own modules, or inherited, and promised to nobody.
INTERNAL = re.compile(
    r"Linear\.(fits|with_kernel|padded_rows|nbytes|gpu_share|offload|weights)|OpKernel\.(require|step)|Step\."
    r"|Engine\.(source|file|model|kernel_names|template|chat_ids|prompt_tokens|generate|stream_to)\b"
    r"|Session\.(model|states|pass_of|trace|fill|feed_in_blocks)\b"
    r"|Tokenizer\.(?!encode|decode|from_gguf|token_bytes|size|bos|eos|add_bos|end_of_gen|suppressed)"
    r"|ChatTemplate\.source|Sampler\.sampling|Plot\.set|\w+\.children|Standings\.candidates|Assembly\.lines"
    r"|ModelFile\.(value_types|stamps|has_changed|trust)|Tensor\.release|Activations\."
    r"|Divergence\.(differences|subject)|ImportedModel\.(file|version)|Kernel\.pack\(|Plan\.(ops|options)"
    r"|Cycles\.(?!measured|predicted|bound|table|ports|summary|method)"
)


def signature(function):
    bare = inspect.signature(function).replace(return_annotation=inspect.Signature.empty)
    parameters = [p.replace(annotation=p.empty) for p in bare.parameters.values() if p.name != "self"]
    literal = str | int | float | tuple | type | None
    shown = [p if isinstance(p.default, literal) else p.replace(default=...) for p in parameters]
    return str(bare.replace(parameters=shown)).replace("Ellipsis", "...")


def returned_classes(function):
    waiting = [inspect.signature(function).return_annotation]
    while waiting:
        kind = waiting.pop()
        waiting += typing.get_args(kind)
        if inspect.isclass(kind) and not typing.get_args(kind) and kind.__module__.startswith("bankml"):
            yield kind


def members(kind, returned):
    for base in kind.__mro__:
        for name, member in vars(base).items() if base.__module__.startswith("bankml") else ():
            function = (
                getattr(member, "fget", None) or getattr(member, "func", None) or getattr(kind, name, None)
            )
            is_public = not name.startswith("_") and not INTERNAL.match(f"{kind.__name__}.{name}")
            if is_public and inspect.isroutine(function):
                returned.update(returned_classes(function))
                called = inspect.isroutine(getattr(kind, name)) and not hasattr(member, "func")
                yield f"{kind.__name__}.{name}{signature(function) if called else ''}"
    if dataclasses.is_dataclass(kind):
        fields = [field.name for field in dataclasses.fields(kind) if not field.name.startswith("_")]
    else:
        source = "" if kind is BankmlError else inspect.getsource(kind)
        fields = re.findall(r"self\.([a-z]\w*)(?=(?:, self\.\w+)*(?:: [^=\n]+)? = )", source)
    yield from (f"{kind.__name__}.{name}" for name in fields)


def python_lines():
    classes, described = {Usage, Tensor, Saveable}, set()
    exported = {package: import_module(package).__all__ for package in PACKAGES}
    for module, names in (exported | {module: names.split() for module, names in HELPERS.items()}).items():
        for name in names:
            value = getattr(import_module(module), name)
            takes = "" if name in MADE_FOR_YOU else signature(value)
            yield f"{module}.{name}{takes}"
            classes.update([value] if inspect.isclass(value) else returned_classes(value))
    while waiting := classes - described:
        described |= waiting
        yield from (line for kind in waiting for line in members(kind, classes))
    yield from (f"bankml_kernels.simd.{name}" for name in simd.__all__)


def command_lines(words, parser):
    options = []
    for action in parser._actions[1:]:
        if isinstance(action, argparse._SubParsersAction):
            yield from (
                line for name, own in action.choices.items() for line in command_lines(f"{words} {name}", own)
            )
        else:
            options += action.option_strings or [action.dest.upper()]
    yield " ".join([words, *options])


def surface():
    lines = {line for line in python_lines() if not INTERNAL.match(line)}
    for route in (*openai_routes.router.routes, *ollama_routes.router.routes):
        lines.add(f"{'/'.join(sorted(route.methods))} {route.path}")
    for name in COMMANDS:
        import_module(f"bankml.cli.{name}").add_arguments(parser := argparse.ArgumentParser())
        lines.update(command_lines(f"$ bankml {name}", parser))
    return sorted(lines)


def test_the_public_surface_is_the_pinned_one():
    assert surface() == PINNED.read_text().splitlines()


def test_a_function_that_wraps_its_record_can_be_sent_to_another_process():
    for function in bankml.ab, bankml.evidence, bankml.mix, bankml.quality, bankml.sensitivity:
        assert pickle.loads(pickle.dumps(function)) is function


def examples():
    for page in {ROOT / "README.md", *ROOT.glob("docs/*.md")} - {ROOT / "docs/developing.md"}:
        yield from re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    for notebook in ROOT.glob("notebooks/*.ipynb"):
        yield from (cell.source for cell in nbformat.read(notebook, 4).cells if cell.cell_type == "code")


def test_what_the_manual_and_the_notebooks_import_is_pinned():
    """Users copy them."""
    names = {line.partition("(")[0] for line in PINNED.read_text().splitlines()}
    imported = {
        f"{node.module}.{alias.name}"
        for example in examples()
        for node in ast.walk(ast.parse(example))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("bankml")
        for alias in node.names
    }
    assert "bankml_kernels.simd.load" in imported
    assert imported - names - {*PACKAGES, *HELPERS} == set()
