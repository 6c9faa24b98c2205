"""Where a model's gate comes from: its folder, the user's cache, or a survey of a few seconds."""

import contextlib
import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from lface_tf.errors import LfaceError
from lface_tf.recognition.engine import Engine
from lface_tf.recognition.gate import Gate
from lface_tf.recognition.metadata import ModelInfo

_log = logging.getLogger(__name__)
# A change to the survey takes a new number, so that no cache is stale.
_GATES = "gates-1"
# A shortfall is waived if this share of a model's training photos have it.
_USUAL = 0.1


class GateSource:
    """It does nothing until the gate is first needed.

    Args:
        stored: the files that may hold the gate. With None, the model has no folder and no cache.
        own_crops: for a trained model, it gives some of the training faces, if they can be found.
    """

    def __init__(
        self,
        stored: Sequence[Path] | None = None,
        own_crops: Callable[[], np.ndarray | None] | None = None,
    ) -> None:
        self._stored = None if stored is None else [path.absolute() for path in stored]
        self._own_crops, self._gates = own_crops, dict[str, Gate]()

    def gate_of(self, info: ModelInfo, engine: Engine) -> Gate:
        if info.fingerprint not in self._gates:
            self._gates[info.fingerprint] = self._fetch(info, engine)
        return self._gates[info.fingerprint]

    def _fetch(self, info: ModelInfo, engine: Engine) -> Gate:
        if self._stored is None:
            return self._find(info, engine)
        cached = _cache() / _GATES / f"{info.fingerprint.encode().hex()}.npz"
        for file in (*self._stored, cached):
            # One that is missing or damaged can be made again.
            with contextlib.suppress(OSError, LfaceError, LookupError, TypeError):
                if gate := Gate.load(file, info.fingerprint):
                    return gate
        gate = self._find(info, engine)
        try:
            gate.save(cached, info.fingerprint)
        except OSError as error:
            _log.info("The quality gate cannot be cached (%s). Set LFACE_CACHE to a folder.", error)
        return gate

    def _find(self, info: ModelInfo, engine: Engine) -> Gate:
        from lface_tf.recognition import survey

        def embed(crops: np.ndarray) -> np.ndarray:
            return engine.describe(crops)[0]

        found = survey.Survey.of(embed, info.spec.image_size)
        gate = survey.find_gate(found)
        if not (gate.places and self._own_crops):
            return gate
        crops = self._own_crops()
        if crops is None:
            return survey.find_lenient_gate(found)
        return Gate(survey.admitting(gate, embed(crops)).places, _usual_shortfalls(crops))


def _cache() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    return Path(os.environ.get("LFACE_CACHE") or Path(caches, "lface"))


def _usual_shortfalls(crops: np.ndarray) -> tuple[str, ...]:
    from lface_tf.faces import quality
    from lface_tf.faces.bundled import resized
    from lface_tf.faces.offline import NUMPY

    measures = np.array(
        [quality.measure(NUMPY, crop, np.float32(1)) for crop in resized(crops, 112)]
    )
    shares = dict(zip(quality.LEAST, quality.shortfalls(measures).mean(axis=0), strict=True))
    shares["too small"] = shares["blurred"]  # A crop does not say how small its face was.
    return tuple(fault for fault, share in shares.items() if share >= _USUAL)
