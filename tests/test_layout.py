"""Two rules of the layout that import-linter cannot state."""

import ast
import graphlib
from collections import Counter

import grimp
from samples import ROOT


def test_no_two_modules_import_each_other_even_inside_a_function():
    graph = grimp.build_graph("lface_tf", exclude_type_checking_imports=True, cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    order = list(graphlib.TopologicalSorter(imports).static_order())
    assert order.index("lface_tf.errors") < order.index("lface_tf.cli")


def test_no_class_name_is_used_twice():
    trees = [ast.parse(path.read_bytes()) for path in (ROOT / "lface_tf").rglob("*.py")]
    nodes = (node for tree in trees for node in ast.walk(tree))
    uses = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert uses["FairClassMargin"] == 1
    assert [name for name, count in uses.items() if count > 1] == []
