"""The manual's pages on the heads. `test_manual.py` runs the Keras programs of layer.md."""

import re
import textwrap

from samples import ROOT


def blocks(page, kind):
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    return re.findall(rf"^```{kind}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def test_the_excerpts_are_from_examples_that_are_tested():
    names = "torch_loop", "jax_loop", "jax_loop", "own_head"
    for excerpt, name in zip(blocks("layer.md", "py"), names, strict=True):
        source = (ROOT / f"examples/{name}.py").read_text(encoding="utf-8")
        assert any(textwrap.indent(excerpt, " " * depth) in source for depth in (0, 4, 8)), excerpt


def test_the_methods_example_prints_what_the_page_says(capsys):
    exec(*blocks("method.md", "python"), {})
    assert [capsys.readouterr().out] == blocks("method.md", "text")
