"""Every public name has an example, and every example in the package runs.

An example has `lf` and `np`, and a folder of its own with `photos/p000/p000_0001.jpg` and so on
(16 people, 6 photos each), `prepared/` and a finished `run/`.
"""

import ast
import doctest
import importlib
import inspect
import shutil

import numpy as np
import pytest
from samples import ROOT

import lface_tf as lf

WITH_EXAMPLES = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for path in sorted((ROOT / "lface_tf").rglob("*.py"))
    if ">>> " in path.read_text(encoding="utf-8")
]


@pytest.mark.parametrize("name", lf.__all__)
def test_a_public_name_has_an_example(name):
    assert ">>> " in getattr(lf, name).__doc__


def test_editors_see_every_public_name_and_its_arguments():
    source = ast.parse((ROOT / "lface_tf/__init__.py").read_text())
    imports = [node for node in ast.walk(source) if isinstance(node, ast.ImportFrom)]
    typed = {name.asname: node.module for node in imports for name in node.names if name.asname}
    assert typed == {name: f"lface_tf.{module}" for name, module in lf._MODULES.items()}
    assert inspect.signature(lf.train).parameters["epochs"].default == 20


@pytest.mark.slow
@pytest.mark.parametrize("module", WITH_EXAMPLES)
def test_the_examples_run(module, photos, prepared, trained, tmp_path, monkeypatch):
    found = doctest.DocTestFinder().find(
        importlib.import_module(module), extraglobs={"lf": lf, "np": np}
    )
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    for test in (test for test in found if test.examples):
        folder = tmp_path / test.name
        for name, source in (("photos", photos), ("prepared", prepared), ("run", trained)):
            shutil.copytree(source, folder / name)
        monkeypatch.chdir(folder)
        assert runner.run(test).failed == 0
    assert runner.tries
