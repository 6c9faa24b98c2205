"""The SavedModel of an export: its signatures, and the requests that warm a server up."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import keras
import onnx
import tensorflow as tf
from tensorflow.core.protobuf import config_pb2, saved_model_pb2

from lface_tf.faces import pixel_checks
from lface_tf.faces.served import decode_image, kept_whole, resize, served_finder, without_box
from lface_tf.formats import images
from lface_tf.formats.archives import field, framed, map_entry
from lface_tf.metrics.templates import NO_MATCH
from lface_tf.models.model import LoadedModel
from lface_tf.models.quality_gate import Gate
from lface_tf.models.translate import translate_detector
from lface_tf.serving.folding import convolves_with_variables, folded, folded_graph
from lface_tf.storage import atomic_file

MAX_IMAGES = 4096
WARMUP = Path("assets.extra/tf_serving_warmup_requests")
# Files are decoded one at a time and embedded this many at a time, which bounds the memory.
_CHUNK = 32
_FILES, _FLAG = tf.TensorSpec([None], tf.string), tf.TensorSpec((), tf.bool)
_KEPT_WHOLE, _SKIPPED_IN_THE_LIBRARY = "_noinline", "_tf_data_function"
Tensors = dict[str, tf.Tensor]


def save(model: LoadedModel, version: Path) -> None:
    module, signatures = serving_module(model)
    tf.saved_model.save(module, str(version), signatures)
    _spare_whole_functions(version)


def serving_module(model: LoadedModel) -> tuple[tf.Module, dict[str, Any]]:
    """What to save, and its signatures by name."""
    module, size = tf.Module(), model.info.image_size
    module.embedder, crop = folded_graph(model), tf.TensorSpec((size, size, 3), tf.uint8)
    module.appearance = folded_graph(model.appearance) if model.appearance else None
    cohort = model.calibration.cohort.arrays() if model.calibration else {}
    module.cohort = {name: tf.Variable(rows, trainable=False) for name, rows in cohort.items()}
    parts = module.embedder, module.appearance, module.cohort
    embed = _in_chunks(lambda pixels: {"embedding": module.embedder.embed(pixels)}, crop)
    describe = _in_chunks(lambda pixels: templates_of(pixels, model, *parts), crop)

    read, judge = _reader(model), _judge(model.gate if model.info.quality_gate else None)

    def embedding(faces: Tensors) -> Tensors:
        """A face that is refused gets zeros. REST gives a bare list only for a lone output."""
        made = embed(faces["crop"])["embedding"]
        return {"embedding": tf.where((judge(faces, made) == images.OK)[:, None], made, 0.0)}

    @tf.function(input_signature=[_FILES, _FLAG], autograph=False)
    def outcomes(files: tf.Tensor, takes_crops: tf.Tensor) -> Tensors:
        faces = read(files, takes_crops)
        made = describe(faces["crop"]) | {"box": faces["box"]}
        said = judge(faces, made["embedding"])
        ok = said == images.OK
        offsets = tf.where(ok, made.pop("offset"), NO_MATCH)
        return {name: tf.where(ok[:, None], rows, 0.0) for name, rows in made.items()} | {
            "offset": offsets,
            "fingerprint": tf.fill(tf.shape(files), model.template_fingerprint),
            "status": said,
            "several_faces": faces["several_faces"],
        }

    def template(files: tf.Tensor) -> Tensors:
        made = outcomes(files, True)
        return {name: made[name] for name in ("vector", "offset", "fingerprint", "status")}

    def photos(files: tf.Tensor) -> Tensors:
        return outcomes(files, False)

    signatures = {
        "serving_default": _of_files(lambda files: embedding(read(files, True))),
        "embed_pixels": _of_pixels(lambda pixels: embedding(_as_faces(pixels)), size),
        "template": _of_files(template),
        "verify": _verifier(template, model.info.threshold),
    }
    if model.detector:
        signatures["embed_photos"] = _of_files(photos)
        signatures["verify_photos"] = _verifier(photos, model.info.threshold)
    return module, signatures


def templates_of(
    pixels: tf.Tensor, model: LoadedModel, embedder: Any, appearance: Any, cohort: Mapping[str, Any]
) -> Tensors:
    """`embedding`, `vector` and `offset` of uint8 crops.

    `embedder`, `appearance` and `cohort` are the graphs and the arrays that the export holds for
    the model, for its second model and for its calibration.
    """
    calibration = model.calibration
    if calibration and calibration.needs_features and not model.appearance:
        embeddings, features = embedder.describe(pixels)
    else:
        embeddings, features = embedder.embed(pixels), None
    if model.appearance:
        side, resized = model.appearance.info.image_size, pixels
        if side != model.info.image_size:
            resized = tf.map_fn(lambda crop: resize(crop, side), pixels)
        features = appearance.describe(resized)[1]
    vectors, offsets = tf.identity(embeddings), tf.zeros(tf.shape(pixels)[:1])
    if calibration:
        vectors, offsets = calibration.cohort.apply(keras.ops, cohort, embeddings, features)
    return {"embedding": embeddings, "vector": vectors, "offset": offsets}


def _verifier(template: Callable[[tf.Tensor], Tensors], threshold: float | None) -> Any:
    """The signature that scores pairs of files, and decides if there is a threshold."""
    signature = [tf.TensorSpec([None], tf.string, name) for name in ("image_a", "image_b")]

    @tf.function(input_signature=signature, autograph=False)
    def verify(image_a: tf.Tensor, image_b: tf.Tensor) -> Tensors:
        image_a, image_b = _checked_files("image_a", image_a), _checked_files("image_b", image_b)
        tf.debugging.assert_equal(
            tf.size(image_a), tf.size(image_b), "image_a and image_b must be equally many."
        )
        both = template(tf.concat([image_a, image_b], 0))
        a, b = tf.split(both["vector"], 2)
        score = tf.reduce_sum(a * b, 1) - tf.add(*tf.split(both["offset"], 2)) / 2
        outputs = dict(zip(("status_a", "status_b"), tf.split(both["status"], 2), strict=True))
        ok = tf.logical_and(*tf.split(both["status"] == images.OK, 2))
        score = tf.where(ok, score, -NO_MATCH)
        if threshold is not None:
            limit = tf.fill(tf.shape(score), tf.constant(threshold, tf.float32))
            outputs |= {"threshold": limit, "match": ok & (score > limit)}
        return outputs | {"score": score}

    return verify


def _reader(model: LoadedModel) -> Any:
    """A function from files and `served_finder`'s flag to its outputs, with a row for each file."""
    info = model.info

    def as_crop(encoded: tf.Tensor, takes_crops: tf.Tensor) -> Tensors:
        # A model that was trained on aligned faces makes nonsense of a photo that is only resized.
        crop = decode_image(encoded, info.image_size, stretch=info.alignment == "none")
        return without_box(images.OK, crop)

    if model.detector:
        detector = folded(translate_detector(onnx.load_model_from_string(model.detector)))
        find = served_finder(detector, info.image_size)
    else:
        find = kept_whole(tf.TensorSpec((), tf.string), _FLAG)(as_crop)
    gives = find.get_concrete_function().structured_outputs
    gives = tf.nest.map_structure(tf.TensorSpec.from_tensor, gives)

    @kept_whole(_FILES, _FLAG)
    def read(files: tf.Tensor, takes_crops: tf.Tensor) -> Tensors:
        with tf.device("CPU"):  # Only the finished crops then cross to a GPU.
            return tf.map_fn(
                lambda encoded: find(encoded, takes_crops),
                files,
                fn_output_signature=gives,
                parallel_iterations=1,
            )

    return read


@kept_whole()
def _as_faces(crops: tf.Tensor) -> Tensors:
    """What `_reader` would give for files that hold these crops."""
    one = tf.function(lambda crop: without_box(images.OK, crop), autograph=False)
    traced = one.get_concrete_function(tf.TensorSpec(crops.shape[1:], crops.dtype))
    gives = tf.nest.map_structure(tf.TensorSpec.from_tensor, traced.structured_outputs)
    return dict(tf.map_fn(traced, crops, fn_output_signature=gives))


def _judge(gate: Gate | None) -> Any:
    """A function from `_reader`'s faces and their embeddings to each file's status."""

    @kept_whole()
    def judge(faces: Tensors, embeddings: tf.Tensor) -> tf.Tensor:
        said = faces["status"]
        if gate:
            counted = [fault not in gate.waived for fault in pixel_checks.LEAST]
            poor_pixels = faces["empty"] | tf.reduce_any(faces["defects"] & counted, 1)
            poor = is_refused(gate, embeddings, poor_pixels)
            said = tf.where(poor & (said == images.OK), images.LOW_QUALITY, said)
        return tf.where(faces["several_faces"], images.SEVERAL_FACES, said)

    return judge


def is_refused(gate: Gate, embeddings: tf.Tensor, poor_pixels: tf.Tensor) -> tf.Tensor:
    """Marks the faces whose pixels are poor, and those that lie in one of the gate's regions."""
    poor = poor_pixels
    for region in gate.regions.values():
        poor |= region.contains(keras.ops, embeddings)
    return poor


def _in_chunks(work: Callable[[tf.Tensor], Tensors], crop: tf.TensorSpec) -> Any:
    """A function that applies `work` to any number of crops, at most `_CHUNK` at a time."""
    signature = [tf.TensorSpec((None, *crop.shape), crop.dtype)]
    once = tf.function(work, input_signature=signature, autograph=False)
    # oneDNN's convolution of no images has the wrong shape, and that of one may be very slow.
    fewest = 2 if convolves_with_variables(once) else 1

    @tf.function(input_signature=signature, autograph=False)
    def run(pixels: tf.Tensor) -> Tensors:
        asked = tf.shape(pixels)[0]
        count = tf.maximum(asked, fewest)
        pixels = tf.pad(pixels, [[0, count - asked], [0, 0], [0, 0], [0, 0]])
        chunks = -(-count // _CHUNK)
        parts = {
            name: tf.TensorArray(out.dtype, chunks, infer_shape=False, element_shape=out.shape)
            for name, out in once.get_concrete_function().structured_outputs.items()
        }

        def step(chunk: tf.Tensor, parts: dict[str, Any]) -> tuple[tf.Tensor, dict[str, Any]]:
            made = once(pixels[chunk * count // chunks : (chunk + 1) * count // chunks])
            return chunk + 1, {name: parts[name].write(chunk, made[name]) for name in parts}

        loop = tf.while_loop(
            lambda chunk, _: chunk < chunks, step, (0, parts), parallel_iterations=1
        )
        return {name: part.concat()[:asked] for name, part in loop[1].items()}

    return run


def _of_files(work: Callable[[tf.Tensor], Tensors]) -> Any:
    def run(image_bytes: tf.Tensor) -> Tensors:
        return work(_checked_files("image_bytes", image_bytes))

    return tf.function(run, [tf.TensorSpec([None], tf.string, "image_bytes")], autograph=False)


def _of_pixels(work: Callable[[tf.Tensor], Tensors], size: int) -> Any:
    def run(pixels: tf.Tensor) -> Tensors:
        wanted = f"pixels must be {size} px crops, of shape [N, {size}, {size}, 3]."
        return work(_shaped(pixels, [size, size, 3], wanted))

    signature = [tf.TensorSpec((None, size, size, 3), tf.uint8, "pixels")]
    return tf.function(run, signature, autograph=False)


def _checked_files(name: str, files: tf.Tensor) -> tf.Tensor:
    few = tf.debugging.Assert(
        tf.size(files) <= MAX_IMAGES, [f"A request may have {MAX_IMAGES} images at most."]
    )
    with tf.control_dependencies([few]):
        return _shaped(files, [], f"{name} must be a list of files, of shape [N].")


def _shaped(values: tf.Tensor, row: list[int], wanted: str) -> tf.Tensor:
    """Asserts that `values` is (N, *row), since a server does not check a request's shape.

    An empty request may have any shape, because JSON cannot state one for it.
    """
    shape = tf.raw_ops.Shape(input=values)  # tf.shape would believe the signature.
    sides = tf.pad(shape, [[0, len(row) + 2]], constant_values=-1)
    fits = tf.reduce_all(sides[1 : len(row) + 2] == [*row, -1]) & (sides[0] > 0)
    check = tf.debugging.Assert(fits | (sides[0] == 0), [f"{wanted} Its shape is", shape], 8)
    with tf.control_dependencies([check]):
        return tf.reshape(values, [-1, *row])


def _spare_whole_functions(version: Path) -> None:
    """Keeps a server's optimiser, Grappler, out of the `kept_whole` functions and all they call.

    It would go through each of them twice for every signature, which takes longer than all the rest
    of a start, and makes them no faster. The mark is the private one by which Grappler knows
    tf.data's functions, and leaves them alone.
    """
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


def write_warmup(version: Path, requests: Mapping[str, Mapping[str, Any]]) -> None:
    """Writes the requests, by signature, that TF Serving replays before it takes traffic.

    They are `PredictionLog` messages. Writing their four fields here spares every user the
    tensorflow-serving-api package, which ties the TensorFlow version. A test parses them with it.
    """
    with atomic_file(version / WARMUP) as file:
        for signature, inputs in requests.items():
            request = field(1, field(3, signature.encode()))  # model_spec.signature_name
            for name, value in inputs.items():
                tensor = tf.make_tensor_proto(value)
                request += map_entry(2, name, tensor.SerializeToString())
            file.write(framed(field(6, field(1, request))))  # predict_log.request
