"""Walks an ONNX graph, working out its constants and translating the rest."""

from collections import defaultdict
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

from lface_tf.backbones.translation import arithmetic, shapes, weighted  # noqa: F401
from lface_tf.backbones.translation.values import OPERATORS, Node, Unsupported, Value
from lface_tf.errors import LfaceError, some_of

# Worked out once where every input is known: weights and the arithmetic of shapes.
_CONSTANT = {
    *OPERATORS, "CastLike", "Constant", "ConstantOfShape", "DequantizeLinear", "Equal", "Floor",
    "QuantizeLinear", "Range", "ReduceProd", "Size",
}  # fmt: skip


class Untranslatable(LfaceError):
    """A graph that cannot become Keras layers. `obstacles` names what is in the way."""

    def __init__(self, obstacles: list[str]) -> None:
        super().__init__(f"These have no translation to Keras: {some_of(obstacles, 12)}.")
        self.obstacles = obstacles


class Translation:
    """The graph applied to `image`.

    A layer is named after its node's operator and place. Checkpoints store weights by those
    names, so they must not change.

    Attributes:
        halved: the tensor whose halves are added, if the graph stacks a second view under the
            batch as an export with `mirror` does. Only the first view is translated.
    """

    def __init__(self, model: onnx.ModelProto, image: Value) -> None:
        graph, self.halved = model.graph, ""
        self._input = graph.input[0].name
        self._opsets = {entry.domain: entry.version for entry in model.opset_import}
        # A name holds an array, a Value, or the set of obstacles that it depends on.
        self._values: dict[str, Any] = {t.name: numpy_helper.to_array(t) for t in graph.initializer}
        self._values |= {"": None, self._input: image}
        self._parents: dict[str, list[str]] = {}
        self._readers: dict[str, list[onnx.NodeProto]] = defaultdict(list)
        for node in graph.node:
            for name in node.input:
                self._readers[name].append(node)
        for place, node in enumerate(graph.node):
            if node.output[0] not in self._values:
                self._visit(place, node)

    def value(self, name: str) -> Value:
        found = self._values[name]
        if not isinstance(found, Value):
            raise Untranslatable(sorted(found) if isinstance(found, set) else ["a constant output"])
        return found

    def last_map(self, output: str) -> str:
        """The last tensor with several positions that all of `output` is computed from."""
        for name in reversed(self._parents):
            value = self._values[name]
            if len(value.axes) == 4 and value.tensor.shape[1] > 1 and self._divides(name, output):
                return name
        return self._input

    def _divides(self, cut: str, output: str) -> bool:
        waiting, seen = [output], {output}
        while waiting and self._input not in seen:
            if (name := waiting.pop()) != cut:
                new = set(self._parents[name]) - seen
                seen |= new
                waiting += new
        return self._input not in seen

    def _visit(self, place: int, node: onnx.NodeProto) -> None:
        kind, names, outputs = node.op_type, list(node.input), list(node.output)
        attributes = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
        first = self._values.get(names[0]) if names else None
        if isinstance(first, Value) and kind in ("Concat", "Split") and not attributes.get("axis"):
            self.halved = names[0]
            self._keep(outputs, [first] * len(outputs), names[:1])
            return
        inputs = [self._values.get(name, {"a node out of order"}) for name in names]
        obstacles = set().union(*(value for value in inputs if isinstance(value, set)))
        is_constant = not obstacles and not any(isinstance(value, Value) for value in inputs)
        if kind not in (_CONSTANT if is_constant or obstacles else OPERATORS):
            obstacles.add(kind)
        try:
            if obstacles:
                results: list[Any] = [obstacles] * len(outputs)
            elif is_constant:
                feeds = {name: self._values[name] for name in names if name}
                found = ReferenceEvaluator(_alone(node, feeds), opsets=self._opsets).run(
                    None, feeds
                )
                results = [np.asarray(result) for result in found]
            else:
                slope = self._fused_slope(node, outputs) if kind == "BatchNormalization" else None
                described = Node(f"{kind.lower()}_{place}", attributes, len(outputs), slope)
                found = OPERATORS[kind](described, *inputs)
                results = found if isinstance(found, list) else [found]
        except Unsupported as use:
            results = [{f"{kind} {use}"}] * len(outputs)
        except (ValueError, TypeError, IndexError, RuntimeError):  # Keras or NumPy refused it.
            results = [{f"{kind} as node {place} uses it"}] * len(outputs)
        self._keep(outputs, results, names)

    def _keep(self, outputs: list[str], results: list[Any], inputs: list[str]) -> None:
        parents = [name for name in inputs if isinstance(self._values.get(name), Value)]
        for name, result in zip(outputs, results, strict=False):
            self._values[name] = result
            if isinstance(result, Value):
                self._parents[name] = parents

    def _fused_slope(self, node: onnx.NodeProto, outputs: list[str]) -> np.ndarray | None:
        """Takes over a PRelu that alone reads this node, and its output with it."""
        readers = self._readers[node.output[0]]
        if [reader.op_type for reader in readers] != ["PRelu"]:
            return None
        x, slope = self._values[node.input[0]], self._values.get(readers[0].input[1])
        slopes = weighted.channel_slopes(x, slope) if isinstance(slope, np.ndarray) else None
        if slopes is not None:
            outputs[0] = readers[0].output[0]
        return slopes


def _alone(node: onnx.NodeProto, feeds: dict[str, np.ndarray]) -> onnx.GraphProto:
    inputs, outputs = (
        [onnx.helper.make_empty_tensor_value_info(name) for name in names]
        for names in (feeds, node.output)
    )
    return onnx.helper.make_graph([node], "constant", inputs, outputs)
