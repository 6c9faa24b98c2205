"""Reads a network's file, ONNX or `.keras`, as data that cannot be trusted."""

from __future__ import annotations

import codecs
import functools
import importlib.machinery
import importlib.util
import json
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError

from lface_tf.errors import LfaceError, some_of

if TYPE_CHECKING:
    import onnx

# IResNet-200, the largest public face network, takes 0.45 GiB. A graph cannot pass 2 GiB.
MAX_BYTES = 1536 * 2**20
_STANDARD = ("", "ai.onnx")
# How the files start that users mistake for an ONNX model, and what each one is.
_OTHER_FILES = {
    b"version https://git-lfs": "a Git LFS pointer, not the model. Run `git lfs pull`",
    b"PK\x03\x04": "a zip archive, such as a PyTorch checkpoint. Use torch.onnx.export on it",
    b"\x80": "a pickle, such as a PyTorch checkpoint. Use torch.onnx.export on it",
    b"\x89HDF": "an HDF5 file. If it holds a Keras model, load that and save it as .keras",
    b"<": "a web page, not the model. Download the file itself",
    b"{": "JSON, such as a server's error, and not the model",
}
# Gives the file that a model names, by a path that starts at the model's folder.
Beside = Callable[[PurePosixPath], Path]
MAX_KERAS_BYTES = 4 * 2**30
_CONFIG, _MAX_CONFIG_BYTES = "config.json", 64 * 2**20


def _schema() -> Any:
    """ONNX's own message classes, loaded without the rest of the `onnx` package.

    That package imports ml_dtypes, whose 0.7.0 takes as long to start as all the rest of
    `lface verify`.
    """
    package: Any = importlib.util.find_spec("onnx")
    spec: Any = importlib.machinery.PathFinder.find_spec(
        "onnx_ml_pb2", package.submodule_search_locations
    )
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


proto = _schema()


def read_onnx(path: Path, beside: Beside | None = None) -> onnx.ModelProto:
    """The model with its weights inside it, and with no input but those that need feeding.

    Weights in other files come from `beside`, or else from the model's folder.
    """
    _check_size(path, path.stat().st_size)
    content = path.read_bytes()
    for start, what in _OTHER_FILES.items():
        if content.removeprefix(codecs.BOM_UTF8).lstrip().startswith(start):
            raise LfaceError(f"{path} is {what}.")
    try:
        model = proto.ModelProto.FromString(content)
    except DecodeError:
        model = proto.ModelProto()
    if not (model.graph.node and model.graph.output and model.opset_import):
        raise LfaceError(f"{path} is not an ONNX model, or is cut short.")
    if model.functions:
        from onnx import inliner

        model = inliner.inline_local_functions(model)
    graphs = list(_graphs(model.graph))
    nodes = [node for graph in graphs for node in graph.node]
    if custom := sorted({f"{n.domain}.{n.op_type}" for n in nodes if n.domain not in _STANDARD}):
        raise LfaceError(f"{path} has custom operators, which are never run: {some_of(custom)}.")
    _load_external(path, graphs, len(content), beside or functools.partial(_in_folder, path.parent))
    needed = {name for node in nodes for name in node.input}
    needed -= {tensor.name for tensor in model.graph.initializer}
    inputs = [value for value in model.graph.input if value.name in needed]
    del model.graph.input[:], model.graph.value_info[:]
    model.graph.input.extend(inputs)
    model.ir_version = max(model.ir_version, 4)  # Before it, weights had to be inputs too.
    if len(inputs) != 1:
        raise LfaceError(
            f"{path} must take images and nothing else. Its inputs are: "
            f"{some_of([value.name for value in inputs]) or 'none'}."
        )
    return model


def shape_of(value: onnx.ValueInfoProto) -> list[int | None]:
    return [d.dim_value if d.dim_value > 0 else None for d in value.type.tensor_type.shape.dim]


def _check_size(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise LfaceError(f"{path} is larger than {MAX_BYTES >> 20:,} MiB, the limit for a model.")


def _graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        for inner in [*attribute.graphs, *[attribute.g] * attribute.HasField("g")]:
            yield from _graphs(inner)


def _tensors(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    attributes = [attribute for node in graph.node for attribute in node.attribute]
    yield from graph.initializer
    sparse = list(graph.sparse_initializer)
    for attribute in attributes:
        yield from (attribute.t, *attribute.tensors)
        sparse += [attribute.sparse_tensor, *attribute.sparse_tensors]
    yield from (part for tensor in sparse for part in (tensor.values, tensor.indices))


def _in_folder(folder: Path, name: PurePosixPath) -> Path:
    if not (folder / name).resolve().is_relative_to(folder.resolve()):
        raise ValueError(f"'{name}' is a link to outside its folder")
    return folder / name


def _load_external(path: Path, graphs: list[onnx.GraphProto], size: int, beside: Beside) -> None:
    tensors = (tensor for graph in graphs for tensor in _tensors(graph))
    for tensor in (one for one in tensors if one.data_location == proto.TensorProto.EXTERNAL):
        from onnx import external_data_helper

        try:
            stored = external_data_helper.ExternalDataInfo(tensor)
            name, offset = PurePosixPath(stored.location), stored.offset or 0
            if name.is_absolute() or ".." in name.parts:
                raise ValueError(f"'{name}' is outside its folder")
            place = beside(name)
            left = place.stat().st_size - offset
            length = stored.length or left
            if not 0 < length <= left:
                raise ValueError(f"'{name}' is cut short")
            size += length
            if size <= MAX_BYTES:
                tensor.raw_data = np.fromfile(place, np.uint8, length, offset=offset).tobytes()
        except (ValueError, OSError) as error:
            cause = str(error).rstrip(".")
            raise LfaceError(f"{path} keeps weights in another file: {cause}.") from None
        _check_size(path, size)
        tensor.data_location = proto.TensorProto.DEFAULT
        del tensor.external_data[:]


def is_keras_archive(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return _CONFIG in archive.namelist()
    except zipfile.BadZipFile:
        return False


def needed_objects(path: Path) -> set[NeededObject]:
    """What the network is made of. Its optimiser, losses and metrics are left out."""
    waiting, found = [_config(path)], set()
    while waiting:
        item = waiting.pop()
        if isinstance(item, list):
            waiting += item
        elif isinstance(item, dict):
            waiting += [value for key, value in item.items() if key != "compile_config"]
            if "class_name" in item:
                found.add(_needed(item))
    return found


class NeededObject(NamedTuple):
    """A class or a function that a file names, and that Keras must find to load it."""

    name: str
    module: str
    registered_name: str


def _needed(item: dict[str, Any]) -> NeededObject:
    module = str(item.get("module") or "")
    if item["class_name"] == "function":  # Keras keeps a function's name where its settings go.
        return NeededObject(str(item.get("config")), module, str(item.get("config")))
    return NeededObject(str(item["class_name"]), module, str(item.get("registered_name") or ""))


def _config(path: Path) -> Any:
    try:
        with zipfile.ZipFile(path) as archive:
            unpacked = sum(member.file_size for member in archive.infolist())
            fits = (
                unpacked <= MAX_KERAS_BYTES
                and archive.getinfo(_CONFIG).file_size <= _MAX_CONFIG_BYTES
            )
            config = json.loads(archive.read(_CONFIG)) if fits else None
    except Exception:  # Each decompressor, and the parser, has errors of its own.
        raise LfaceError(f"{path} is not a .keras file, or is cut short.") from None
    if not fits:
        raise LfaceError(
            f"{path} is past the limits for a model: {MAX_KERAS_BYTES >> 30} GiB, of which "
            f"{_MAX_CONFIG_BYTES >> 20} MiB may describe its layers."
        )
    return config
