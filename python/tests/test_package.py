"""The package's stubs, docstrings and imports."""

import ast
import doctest
import inspect
from pathlib import Path
from types import ModuleType

import pytest
from support import run, script

import sparsewire as sw
from sparsewire import _native


def stub_signature(function: ast.FunctionDef) -> list[str]:
    arguments = function.args
    names = [it.arg for it in (*arguments.posonlyargs, *arguments.args)]
    names += [f"*{it.arg}" for it in arguments.kwonlyargs]
    return [name for name in names if name not in ("self", "cls")]


def real_signature(function: object) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    names = ["*" * (it.kind is it.KEYWORD_ONLY) + it.name for it in parameters]
    return [name for name in names if name != "self"]


def check_stub(body: list[ast.stmt], real: object) -> None:
    nodes = [node for node in body if isinstance(node, ast.ClassDef | ast.FunctionDef)]
    public = {name for name in vars(real) if not name.startswith("_")}
    assert {node.name for node in nodes if not node.name.startswith("_")} == public
    for node in nodes:
        member = real if node.name == "__new__" else getattr(real, node.name)
        if isinstance(node, ast.ClassDef):
            check_stub(node.body, member)
        elif callable(member) and (member is real or node.name in public):
            assert stub_signature(node) == real_signature(member), node.name


def test_the_stub_matches_the_native_module() -> None:
    check_stub(ast.parse(Path(sw.__file__).with_name("_native.pyi").read_text()).body, _native)


def test_everything_public_has_a_docstring() -> None:
    things = [getattr(sw, name) for name in sw.__all__ if name != "__version__"]
    things += [getattr(sw.transport, name) for name in sw.transport.__all__]
    classes = [thing for thing in things if isinstance(thing, type)]
    things += [getattr(it, name) for it in classes for name in vars(it) if name[0] != "_"]
    assert [thing for thing in things if not thing.__doc__] == []


@pytest.mark.parametrize("module", [sw, sw.optim, sw.kvstore, sw.pipeline, sw.transport])
def test_docstring_examples_run(module: ModuleType) -> None:
    results = doctest.testmod(module)
    assert (results.failed, bool(results.attempted)) == (0, True)


def test_torch_is_imported_only_on_demand() -> None:
    code = """
        assert "torch" not in sys.modules
        sys.modules["torch"] = None
        sw.torch
    """
    assert "sparsewire.torch needs PyTorch" in run(*script(code), status=1).stderr
