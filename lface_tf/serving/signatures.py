"""The graph of an export, and its signatures."""

from typing import Any

import tensorflow as tf

from lface_tf.calibration import Cohort
from lface_tf.faces.decoding import decode_image
from lface_tf.recognition.model import LoadedModel


def serving_module(model: LoadedModel) -> tuple[tf.Module, dict[str, Any]]:
    """What to save, and its signatures by name."""
    module = tf.Module()
    module.embedder = model.embedder
    module.templates = _TemplateGraph(model.calibration.cohort if model.calibration else None)
    size, threshold = model.info.spec.image_size, model.info.threshold
    crop = tf.TensorSpec((size, size, 3), tf.uint8)

    def strings(name: str) -> tf.TensorSpec:
        return tf.TensorSpec([None], tf.string, name)

    @tf.function(input_signature=[strings("image_bytes")])
    def embed_bytes(image_bytes: tf.Tensor) -> dict[str, tf.Tensor]:
        pixels = tf.map_fn(
            lambda encoded: decode_image(encoded, size), image_bytes, fn_output_signature=crop
        )
        return embed_pixels(pixels)

    @tf.function(input_signature=[tf.TensorSpec((None, *crop.shape), tf.uint8, "pixels")])
    def embed_pixels(pixels: tf.Tensor) -> dict[str, tf.Tensor]:
        return {"embedding": module.embedder.embed(pixels)}

    @tf.function(input_signature=[strings("image_bytes")])
    def template(image_bytes: tf.Tensor) -> dict[str, tf.Tensor]:
        return module.templates(embed_bytes(image_bytes)["embedding"])

    @tf.function(input_signature=[strings("image_a"), strings("image_b")])
    def verify(image_a: tf.Tensor, image_b: tf.Tensor) -> dict[str, tf.Tensor]:
        tf.debugging.assert_equal(
            tf.size(image_a), tf.size(image_b), "image_a and image_b must be equally many."
        )
        both = template(tf.concat([image_a, image_b], 0))
        a, b = tf.split(both["vector"], 2)
        score = tf.reduce_sum(a * b, 1) - tf.add(*tf.split(both["offset"], 2)) / 2
        if threshold is None:
            return {"score": score}
        limit = tf.fill(tf.shape(score), tf.constant(threshold, tf.float32))
        return {"score": score, "threshold": limit, "match": score > limit}

    return module, {
        "serving_default": embed_bytes,
        "embed_pixels": embed_pixels,
        "template": template,
        "verify": verify,
    }


class _TemplateGraph(tf.Module):
    """`Cohort.templates` in a graph. With no cohort, the embedding and a zero offset."""

    def __init__(self, cohort: Cohort | None) -> None:
        super().__init__()
        self._method = cohort.method if cohort else None
        if cohort:
            self.cohort = tf.Variable(cohort.embeddings, trainable=False)
            self.recentred = tf.Variable(cohort.recentred, trainable=False)

    def __call__(self, vectors: tf.Tensor) -> dict[str, tf.Tensor]:
        method, offsets = self._method, tf.zeros(tf.shape(vectors)[:1])
        if not method:
            return {"vector": vectors, "offset": offsets}
        cosines = tf.matmul(vectors, self.cohort, transpose_b=True)
        if method.isolation:
            nearest, wide = (_mean_of_largest(cosines, n) for n in (method.nearest, method.wide))
            offsets = method.isolation * (nearest - wide)
        if method.recentre and method.neighbours:
            largest, rows = tf.math.top_k(cosines, method.neighbours + 1)
            weights = largest - largest[:, -1:]
            weights /= tf.maximum(tf.reduce_sum(weights, 1, keepdims=True), 1e-12)
            centres = tf.einsum("nk,nkd->nd", weights, tf.gather(self.cohort, rows))
            vectors = tf.math.l2_normalize(vectors - method.recentre * centres, axis=1)
        if method.offset:
            cosines = tf.matmul(vectors, self.recentred, transpose_b=True)
            offsets += method.offset * _mean_of_largest(cosines, method.nearest)
        return {"vector": vectors, "offset": offsets}


def _mean_of_largest(values: tf.Tensor, count: int) -> tf.Tensor:
    return tf.reduce_mean(tf.math.top_k(values, count, sorted=False)[0], 1)
