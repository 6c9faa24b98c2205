"""The graph of an export, and its signatures."""

from collections.abc import Callable, Mapping
from typing import Any

import keras
import onnx
import tensorflow as tf

from lface_tf.faces import quality
from lface_tf.faces.served import decode_image, kept_whole, resize, served_finder, without_box
from lface_tf.formats import images as status
from lface_tf.models.gate import Gate
from lface_tf.models.model import LoadedModel
from lface_tf.models.translate import translate_detector
from lface_tf.serving.folding import convolves_with_variables, folded, folded_graph

# MERGED: What a request must be. A server does not hold it to its signature's shape, so the graph does.


MAX_IMAGES = 4096


def checked_files(name: str, files: tf.Tensor) -> tf.Tensor:
    few = tf.debugging.Assert(
        tf.size(files) <= MAX_IMAGES, [f"A request may have {MAX_IMAGES} images at most."]
    )
    with tf.control_dependencies([few]):
        return _shaped(files, [], f"{name} must be a list of files, of shape [N].")


def checked_pixels(pixels: tf.Tensor, size: int) -> tf.Tensor:
    wanted = f"pixels must be {size} px crops, of shape [N, {size}, {size}, 3]."
    return _shaped(pixels, [size, size, 3], wanted)


def _shaped(values: tf.Tensor, row: list[int], wanted: str) -> tf.Tensor:
    """`values` as (N, *row). No rows at all may have any shape, since JSON cannot say it."""
    shape = tf.raw_ops.Shape(input=values)  # tf.shape would believe the signature.
    sides = tf.pad(shape, [[0, len(row) + 2]], constant_values=-1)
    fits = tf.reduce_all(sides[1 : len(row) + 2] == [*row, -1]) & (sides[0] > 0)
    check = tf.debugging.Assert(fits | (sides[0] == 0), [f"{wanted} Its shape is", shape], 8)
    with tf.control_dependencies([check]):
        return tf.reshape(values, [-1, *row])


# MERGED: From crops to embeddings and templates, as a graph that every format of export holds.


Tensors = dict[str, tf.Tensor]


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
        side, resized = model.appearance.info.spec.image_size, pixels
        if side != model.info.spec.image_size:
            resized = tf.map_fn(lambda crop: resize(crop, side), pixels)
        features = appearance.describe(resized)[1]
    vectors, offsets = tf.identity(embeddings), tf.zeros(tf.shape(pixels)[:1])
    if calibration:
        vectors, offsets = calibration.cohort.apply(keras.ops, cohort, embeddings, features)
    return {"embedding": embeddings, "vector": vectors, "offset": offsets}


# MERGED: The graph of an export, and its signatures.


# Files are decoded one at a time and embedded this many at a time, which bounds the memory.
_CHUNK = 32
_FILES, _FLAG = tf.TensorSpec([None], tf.string), tf.TensorSpec((), tf.bool)


def serving_module(model: LoadedModel) -> tuple[tf.Module, dict[str, Any]]:
    """What to save, and its signatures by name."""
    module, size = tf.Module(), model.info.spec.image_size
    module.embedder, crop = folded_graph(model), tf.TensorSpec((size, size, 3), tf.uint8)
    module.appearance = folded_graph(model.appearance) if model.appearance else None
    cohort = model.calibration.cohort.arrays() if model.calibration else {}
    module.cohort = {name: tf.Variable(rows, trainable=False) for name, rows in cohort.items()}
    parts = module.embedder, module.appearance, module.cohort
    embed = _in_chunks(lambda pixels: {"embedding": module.embedder.embed(pixels)}, crop)
    describe = _in_chunks(lambda pixels: templates_of(pixels, model, *parts), crop)

    read, judge = _reader(model), _judge(model.gate if model.info.quality_gate else None)

    def embedding(files: tf.Tensor) -> Tensors:
        """It has one output, since REST clients get a bare list only then."""
        faces = read(files, True)
        made = embed(faces["crop"])["embedding"]
        return {"embedding": tf.where((judge(faces, made) == status.OK)[:, None], made, 0.0)}

    @tf.function(input_signature=[_FILES, _FLAG], autograph=False)
    def outcomes(files: tf.Tensor, takes_crops: tf.Tensor) -> Tensors:
        faces = read(files, takes_crops)
        made = describe(faces["crop"]) | {"box": faces["box"]}
        said = judge(faces, made["embedding"])
        ok = said == status.OK
        offsets = tf.where(ok, made.pop("offset"), status.NO_MATCH)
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
        "serving_default": _of_files(embedding),
        "embed_pixels": _of_pixels(embed, size),
        "template": _of_files(template),
        "verify": _verifier(template, model.info.threshold),
    }
    if model.detector:
        signatures["embed_photos"] = _of_files(photos)
        signatures["verify_photos"] = _verifier(photos, model.info.threshold)
    return module, signatures


def _reader(model: LoadedModel) -> Any:
    """A function from files and `served_finder`'s flag to its outputs, with a row for each file."""
    spec = model.info.spec

    def as_crop(encoded: tf.Tensor, takes_crops: tf.Tensor) -> Tensors:
        # A model that was trained on aligned faces makes nonsense of a photo that is only resized.
        crop = decode_image(encoded, spec.image_size, stretch=spec.alignment == "none")
        return without_box(status.OK, crop)

    if model.detector:
        detector = folded(translate_detector(onnx.load_model_from_string(model.detector)))
        find = served_finder(detector, spec.image_size)
    else:
        find = kept_whole(tf.TensorSpec((), tf.string), _FLAG)(as_crop)
    gives = find.get_concrete_function().structured_outputs
    gives = tf.nest.map_structure(tf.TensorSpec.from_tensor, gives)

    @kept_whole(_FILES, _FLAG)
    def read(files: tf.Tensor, takes_crops: tf.Tensor) -> Tensors:
        with tf.device("CPU"):  # Only the finished crops then cross to a GPU.
            return _each(lambda encoded: find(encoded, takes_crops), files, gives)

    return read


def _judge(gate: Gate | None) -> Any:
    """A function from `_reader`'s faces and their embeddings to each file's status."""

    @kept_whole()
    def judge(faces: Tensors, embeddings: tf.Tensor) -> tf.Tensor:
        said = faces["status"]
        if gate:
            poor = faces["empty"] | _is_refused(gate, embeddings, faces["shortfalls"])
            said = tf.where(poor & (said == status.OK), status.LOW_QUALITY, said)
        return tf.where(faces["several_faces"], status.SEVERAL_FACES, said)

    return judge


def _of_files(work: Callable[[tf.Tensor], Tensors]) -> Any:
    def run(image_bytes: tf.Tensor) -> Tensors:
        return work(checked_files("image_bytes", image_bytes))

    return tf.function(run, [tf.TensorSpec([None], tf.string, "image_bytes")], autograph=False)


def _of_pixels(work: Callable[[tf.Tensor], Tensors], size: int) -> Any:
    def run(pixels: tf.Tensor) -> Tensors:
        return work(checked_pixels(pixels, size))

    signature = [tf.TensorSpec((None, size, size, 3), tf.uint8, "pixels")]
    return tf.function(run, signature, autograph=False)


def _each(work: Callable[[tf.Tensor], Any], files: tf.Tensor, gives: Any) -> Any:
    return tf.map_fn(work, files, fn_output_signature=gives, parallel_iterations=1)


def _in_chunks(work: Callable[[tf.Tensor], Tensors], crop: tf.TensorSpec) -> Any:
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


def _is_refused(gate: Gate, embeddings: tf.Tensor, shortfalls: tf.Tensor) -> tf.Tensor:
    poor = tf.reduce_any(shortfalls & [fault not in gate.waived for fault in quality.LEAST], 1)
    for place in gate.places.values():
        poor |= place.holds(keras.ops, embeddings)
    return poor


def _verifier(template: Callable[[tf.Tensor], Tensors], threshold: float | None) -> Any:
    signature = [tf.TensorSpec([None], tf.string, name) for name in ("image_a", "image_b")]

    @tf.function(input_signature=signature, autograph=False)
    def verify(image_a: tf.Tensor, image_b: tf.Tensor) -> Tensors:
        image_a, image_b = checked_files("image_a", image_a), checked_files("image_b", image_b)
        tf.debugging.assert_equal(
            tf.size(image_a), tf.size(image_b), "image_a and image_b must be equally many."
        )
        both = template(tf.concat([image_a, image_b], 0))
        a, b = tf.split(both["vector"], 2)
        score = tf.reduce_sum(a * b, 1) - tf.add(*tf.split(both["offset"], 2)) / 2
        outputs = dict(zip(("status_a", "status_b"), tf.split(both["status"], 2), strict=True))
        ok = tf.logical_and(*tf.split(both["status"] == status.OK, 2))
        score = tf.where(ok, score, -status.NO_MATCH)
        if threshold is not None:
            limit = tf.fill(tf.shape(score), tf.constant(threshold, tf.float32))
            outputs |= {"threshold": limit, "match": ok & (score > limit)}
        return outputs | {"score": score}

    return verify
