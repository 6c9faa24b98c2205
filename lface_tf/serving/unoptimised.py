"""Keeps a server's optimiser, Grappler, out of the functions that decode photos and find faces.

It would go through each of them twice for every signature, which takes longer than all the rest of
a start, and makes them no faster. The mark is the private one by which Grappler knows tf.data's
functions, and leaves them alone.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tensorflow.core.protobuf import config_pb2, saved_model_pb2

_KEPT_WHOLE, _SKIPPED_IN_THE_LIBRARY = "_noinline", "_tf_data_function"


def spare_whole_functions(version: Path) -> None:
    """Marks the SavedModel's functions that are `kept_whole`, and all that they call."""
    file = version / "saved_model.pb"
    saved = saved_model_pb2.SavedModel.FromString(file.read_bytes())
    library = {f.signature.name: f for f in saved.meta_graphs[0].graph_def.library.function}
    whole = {name for name, function in library.items() if _KEPT_WHOLE in function.attr}
    waiting = list(whole)
    while waiting:
        function = library[waiting.pop()]
        if _SKIPPED_IN_THE_LIBRARY not in function.attr:
            function.attr[_SKIPPED_IN_THE_LIBRARY].b = True
            waiting += [name for node in function.node_def for name in _called_by(node)]
    for node in (node for function in library.values() for node in function.node_def):
        if "config_proto" in node.attr and whole.intersection(_called_by(node)):
            config = config_pb2.ConfigProto.FromString(node.attr["config_proto"].s)
            config.graph_options.rewrite_options.disable_meta_optimizer = True
            node.attr["config_proto"].s = config.SerializeToString()
    file.write_bytes(saved.SerializeToString())
    (version / "fingerprint.pb").unlink(missing_ok=True)  # It is optional, and no longer true.


def _called_by(node: Any) -> Iterator[str]:
    for value in node.attr.values():
        yield from (function.name for function in (value.func, *value.list.func) if function.name)
