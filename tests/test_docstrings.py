"""Runs the examples in the package's docstrings, and checks that `help` explains every public name."""

import ast
import doctest
import enum
import importlib.util
import inspect
import re
import shutil
from pathlib import Path
from typing import Unpack, get_args, get_origin

import numpy as np
import pytest

import anyrec
from tests.example_files import make_what_the_pages_name

pytestmark = pytest.mark.slow

PACKAGE = Path(anyrec.__file__).parent
MODULES = {path: ast.parse(path.read_text()) for path in sorted(PACKAGE.rglob("*.py"))}
TAKE_FIELD_NAMES = {"anyrec.Dataset.with_columns", "anyrec.Dataset.with_roles", "anyrec.Dataset.filter", "anyrec.zip"}


def docstrings(node, name):
    yield name, ast.get_docstring(node) or ""
    for child in node.body:
        if isinstance(child, ast.ClassDef | ast.FunctionDef):
            yield from docstrings(child, f"{name}.{child.name}")


def examples():
    for path, tree in MODULES.items():
        module = ".".join(path.relative_to(PACKAGE).with_suffix("").parts)
        for name, text in docstrings(tree, module):
            if ">>>" in text:
                yield pytest.param(path, text, id=name)


@pytest.fixture(scope="module")
def example_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ANYREC_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.chdir(folder)
        make_what_the_pages_name()
    return folder


@pytest.mark.parametrize(("path", "text"), list(examples()))
def test_an_example_runs(path, text, example_files, tmp_path, monkeypatch):
    if "torch" in text or "import torch" in path.read_text():
        pytest.importorskip("torch")
    monkeypatch.chdir(shutil.copytree(example_files, tmp_path / "files"))
    names = {"__name__": "example", "anyrec": anyrec, "np": np, "ds": anyrec.open("train.lmdb")}
    example = doctest.DocTestParser().get_doctest(text, names, path.name, str(path), None)
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    report = []
    assert not runner.run(example, out=report.append).failed, "".join(report)


def test_every_module_has_a_docstring():
    assert [str(path.relative_to(PACKAGE)) for path, tree in MODULES.items() if not ast.get_docstring(tree)] == []


def public_objects(module):
    """Yields each function and class that a module exports, and those of the modules that it exports."""
    names = getattr(module, "__all__", [])
    if module.__name__ == "anyrec.dropin" and importlib.util.find_spec("torch"):
        names = [*names, "load_data", "LazyMultiHDF5Dataset"]
    for name in names:
        value = getattr(module, name)
        if inspect.ismodule(value):
            yield from public_objects(value)
        else:
            yield f"{module.__name__}.{name}", value


def own_docstring(value):
    """A dataclass or named tuple without one is given its signature, which explains nothing."""
    text = value.__doc__ or ""
    return "" if text.startswith(f"{value.__name__}(") else text


def constructor_of(kind):
    for base in kind.__mro__:
        if base.__module__.startswith("anyrec") and not issubclass(kind, enum.Enum):
            for name in ("__init__", "__new__"):
                if name in vars(base):
                    return getattr(base, name)
    return None


def faults_of_signature(name, function, text):
    for parameter in inspect.signature(function).parameters.values():
        if parameter.name in ("self", "cls", "_cls"):
            continue
        keywords = [parameter.name]
        if get_origin(parameter.annotation) is Unpack:
            keywords += get_args(parameter.annotation)[0].__annotations__
            if "with which `anyrec.convert` writes" in text:
                text += anyrec.convert.__doc__
        elif parameter.kind is parameter.VAR_KEYWORD and name not in TAKE_FIELD_NAMES:
            yield f"{name} hides its options in **{parameter.name}"
        for keyword in keywords:
            if not re.search(rf"(?m)^\s+\**{keyword}:|`{keyword}`", text):
                yield f"{name} does not explain `{keyword}`"


def faults_of_members(name, kind):
    """A member may have its docstring from the one that it overrides."""
    for member_name, member in inspect.getmembers(kind):
        function = getattr(member, "fget", None) or getattr(member, "func", member)
        is_ours = inspect.isroutine(function) and (getattr(function, "__module__", None) or "").startswith("anyrec")
        if member_name.startswith("_") or not is_ours:
            continue
        versions = [getattr(base, member_name) for base in kind.__mro__ if member_name in vars(base)]
        text = "\n".join(version.__doc__ or "" for version in versions)
        if not text.strip():
            yield f"{name}.{member_name} has no docstring"
        else:
            yield from faults_of_signature(f"{name}.{member_name}", function, text)


def faults_of(name, value):
    text = own_docstring(value)
    if not text:
        yield f"{name} has no docstring"
    if inspect.isclass(value) and issubclass(value, Exception):
        return
    if ">>>" not in text:
        yield f"{name} has no example"
    function = value
    if inspect.isclass(value):
        yield from faults_of_members(name, value)
        function = constructor_of(value)
    if function:
        yield from faults_of_signature(name, function, text)


@pytest.mark.parametrize("module", ["anyrec", "anyrec.torch", "anyrec.dropin"])
def test_public_names_explain_their_parameters_and_have_examples(module):
    if module == "anyrec.torch":
        pytest.importorskip("torch")
    objects = public_objects(importlib.import_module(module))
    faults = [fault for name, value in objects for fault in faults_of(name, value)]
    assert not faults, "\n".join(faults)
