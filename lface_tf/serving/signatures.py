"""The graph of an export, and its signatures."""

from collections.abc import Callable
from typing import Any

import keras
import onnx
import tensorflow as tf

from lface_tf.backbones.translation import translate_detector
from lface_tf.faces import quality
from lface_tf.faces.decoding import decode_image, kept_whole
from lface_tf.faces.served import served_finder
from lface_tf.formats import status
from lface_tf.recognition.gate import Gate
from lface_tf.recognition.model import LoadedModel
from lface_tf.serving.folding import convolves_with_variables, folded, folded_graph
from lface_tf.serving.requests import checked_files, checked_pixels
from lface_tf.serving.templates import Tensors, templates_of

# Files are decoded one at a time and embedded this many at a time, which bounds the memory.
_CHUNK = 32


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

    @kept_whole(tf.TensorSpec([None], tf.string))
    def crops(files: tf.Tensor) -> tf.Tensor:
        with tf.device("CPU"):  # Only the finished crops then cross to a GPU.
            return _each(lambda encoded: decode_image(encoded, size), files, crop)

    def template(files: tf.Tensor) -> Tensors:
        made = describe(crops(files))
        return {"vector": made["vector"], "offset": made["offset"]}

    signatures = {
        "serving_default": _of_files(lambda files: embed(crops(files))),
        "embed_pixels": _of_pixels(embed, size),
        "template": _of_files(template),
        "verify": _verifier(template, model.info.threshold),
    }
    if model.detector:
        detector = folded(translate_detector(onnx.load_model_from_string(model.detector)))
        gate = model.gate if model.info.quality_gate else None
        photos = _photo_embedder(served_finder(detector, size), describe, gate)
        signatures["embed_photos"] = _of_files(photos)
        signatures["verify_photos"] = _verifier(photos, model.info.threshold)
    return module, signatures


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


def _photo_embedder(find: Any, describe: Any, gate: Gate | None) -> Any:
    gives = find.get_concrete_function().structured_outputs
    gives = tf.nest.map_structure(tf.TensorSpec.from_tensor, gives)

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string)], autograph=False)
    def embed_photos(image_bytes: tf.Tensor) -> Tensors:
        faces = _each(find, image_bytes, gives)
        made = describe(faces["crop"])
        said = faces["status"]
        if gate:
            poor = _is_refused(gate, made["embedding"], faces["shortfalls"])
            said = tf.where(poor & (said == status.OK), status.LOW_QUALITY, said)
        ok = said == status.OK
        offsets = tf.where(ok, made.pop("offset"), status.NO_MATCH)
        made["box"] = faces["box"]
        kept = {name: tf.where(ok[:, None], rows, 0.0) for name, rows in made.items()}
        return kept | {"offset": offsets, "status": said, "several_faces": faces["several_faces"]}

    return embed_photos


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
        outputs, ok = {}, tf.constant(True)
        if "status" in both:
            outputs["status_a"], outputs["status_b"] = tf.split(both["status"], 2)
            ok = tf.logical_and(*tf.split(both["status"] == status.OK, 2))
            score = tf.where(ok, score, -status.NO_MATCH)
        if threshold is not None:
            limit = tf.fill(tf.shape(score), tf.constant(threshold, tf.float32))
            outputs |= {"threshold": limit, "match": ok & (score > limit)}
        return outputs | {"score": score}

    return verify
