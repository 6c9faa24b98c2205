"""`lface evaluate` and `lf.evaluate`: they read the files, embed the photos and start the audit.

Every file is read before any photo is embedded, so that a mistake in one is found at once.
"""

import dataclasses
import hashlib
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from lface_tf.audit.benchmarks import (
    Benchmark,
    BenchmarkRow,
    benchmark_paths,
    benchmarks_csv,
    benchmarks_text,
    read_benchmarks,
)
from lface_tf.audit.dataset import REFUSED, AuditSet, ImagePairs
from lface_tf.audit.duplicates import read_thumbnails
from lface_tf.audit.provenance import (
    content_digest,
    shell_command,
)
from lface_tf.audit.report import terminal_text
from lface_tf.audit.result import AuditedModel, Evaluation, audit_provenance, run_audit
from lface_tf.audit.settings import DEFAULT_FMR, EvaluateConfig
from lface_tf.audit.stored import BENCHMARKS, METRICS, REPORT
from lface_tf.audit.verdict import check_sample_size
from lface_tf.calibration.calibration import Calibration
from lface_tf.data.prepared import shuffled
from lface_tf.errors import STATUS, LfaceError, some_of
from lface_tf.faces.crops import SourceImage
from lface_tf.formats.archives import read_bin
from lface_tf.formats.attributes import read_attributes
from lface_tf.formats.embeddings import read_embeddings
from lface_tf.formats.folders import NOBODY, PathIndex, people_of, person_of
from lface_tf.formats.image_lists import select_subset
from lface_tf.formats.images import BadImage
from lface_tf.formats.lines import line_error
from lface_tf.formats.protocols import PairList, default_folds, read_pairs, read_scores
from lface_tf.options import PathLike, check_inputs, command
from lface_tf.storage import replacing_files, write_text
from lface_tf.text import printable

if TYPE_CHECKING:
    from lface_tf.models.embed import ImageSet


def evaluate_command(config: EvaluateConfig) -> int:
    """`lface evaluate`."""
    result = evaluate(**vars(config))
    if rows := result if isinstance(result, list) else result.benchmarks:
        print(benchmarks_text(rows))
        print(printable(f"Table: {Path(config.output, BENCHMARKS)}"))
    if isinstance(result, list):
        return 0
    summary, warnings = terminal_text(result)
    print(summary)
    print(printable(f"Report: {Path(config.output, REPORT)}, with every figure in {METRICS}"))
    if warnings:
        print(warnings, file=sys.stderr)
    return STATUS[result.verdict]


@command(EvaluateConfig)
def evaluate(config: EvaluateConfig) -> Evaluation | list[BenchmarkRow]:
    """Audits a model, its embeddings or its scores, and writes the report to `output`.

    It takes `lface evaluate`'s flags. For arrays in memory there is `lf.audit`. With `benchmarks`
    and no other test set, there is no audit, and it returns the rows of benchmarks.csv.

    >>> result = lf.evaluate(model="run", images="photos", fmr=0.05, bootstrap=0, output="audit")
    >>> result.name, result.people, result.genuine
    ('run', 16, 240)
    """
    check_inputs(config, benchmark_paths(config.benchmarks), "`benchmarks`")
    benchmarks = read_benchmarks(config.benchmarks)
    for benchmark in benchmarks if config.model else ():
        benchmark.check_images()
    if not config.has_audit:
        rows = _score_benchmarks(benchmarks, config)
        with replacing_files(Path(config.output), "evaluation") as draft:
            write_text(draft / BENCHMARKS, benchmarks_csv(rows))
        return rows
    result = audit_files(config)
    if benchmarks:
        result = dataclasses.replace(result, benchmarks=_score_benchmarks(benchmarks, config))
    result.save(config.output)
    return result


def audit_files(config: EvaluateConfig) -> Evaluation:
    """Audits the photos, embeddings or scores that the settings name. It writes nothing."""
    columns = [name.strip() for name in config.groups.split(",") if name.strip()]
    labels = LabelFiles(config.subset, config.attributes, columns, config.person_depth)
    photos = None
    if config.scores:
        audited = AuditedModel(Path(config.scores).stem)
        dataset = labels.scored_pairs(Path(config.scores), config.score_column, config.distances)
        check_sample_size(config.limits, dataset)
    else:
        audited, faces, calibration, pairs = _open_inputs(config)
        dataset = _label_and_embed(faces, pairs, labels, calibration, config)
        photos = _files_digest(faces.origin, dataset.roster.images) if config.model else None
    provenance = audit_provenance(shell_command("evaluate", config), config, dataset, photos)
    result = run_audit(dataset, audited, config, provenance)
    if config.show_faces:
        result = dataclasses.replace(result, sheets=_draw_sheets(result, config))
    return result


def _score_benchmarks(benchmarks: list[Benchmark], config: EvaluateConfig) -> list[BenchmarkRow]:
    """They are scored by plain cosines, as papers score them, even if the model is calibrated."""
    from lface_tf.models.model import load_model

    fmr = config.fmr or DEFAULT_FMR
    if config.embeddings:
        stored = read_embeddings(Path(config.embeddings))
        return [row for benchmark in benchmarks for row in benchmark.score_stored(stored, fmr)]
    model = load_model(config.model)
    size = model.info.spec.image_size
    return [row for benchmark in benchmarks for row in benchmark.score(model.embed_raw, size, fmr)]


def _label_and_embed(
    faces: "ImageSet",
    pairs: PairList | None,
    labels: "LabelFiles",
    calibration: Calibration | None,
    config: EvaluateConfig,
) -> AuditSet:
    """Chooses and labels the images, and only then embeds them."""
    origin = faces.origin
    if pairs:
        dataset = labels.listed_pairs(pairs, faces.paths, origin)
        if not config.skip_missing:
            _refuse_failed_images(pairs, dataset, dataset.left_out, origin)
    else:
        cap, seed = config.max_per_person, config.seed
        dataset = labels.all_pairs(faces.paths, origin, cap, seed, config.enrolled)
    check_sample_size(config.limits, dataset)
    embedded = faces.embed([path for path in dataset.paths if path not in dataset.left_out])
    if pairs and not config.skip_missing:
        failures = embedded.failures.items()
        unread = {path: why.reason for path, why in failures if why.status not in REFUSED}
        _refuse_failed_images(pairs, dataset, unread, origin)
    thumbnails = read_thumbnails(origin, embedded.paths) if origin.is_dir() else None
    dataset = dataset.with_embeddings(embedded, calibration, thumbnails)
    if not dataset.scored.any():
        raise LfaceError("No pair is left to evaluate.")
    return dataset


def _draw_sheets(result: Evaluation, config: EvaluateConfig) -> list[bytes]:
    """A JPEG of some faces of each found group."""
    from lface_tf.audit.page import draw_sheet
    from lface_tf.models.model import load_model

    if not result.lookalikes.groups:
        return []
    model, folder = None, _images_folder(config.images, config.pairs)
    if config.model and not config.landmarks:
        model = load_model(config.model).with_settings(detector=config.detector, quality_gate=False)
    return [
        draw_sheet(folder, model, config.align, group.sample) for group in result.lookalikes.groups
    ]


def _files_digest(origin: Path, paths: Iterable[str]) -> str:
    """A digest of the photos' bytes. The name of an image in a .bin is already such a digest."""

    def content(path: str) -> bytes | str:
        try:
            return SourceImage(path, "", origin).read()
        except BadImage:
            return path

    return content_digest(map(content, paths) if origin.is_dir() else paths)


def _open_inputs(
    config: EvaluateConfig,
) -> tuple[AuditedModel, "ImageSet", Calibration | None, PairList | None]:
    """Nothing is embedded yet, and the files are read before the model is loaded."""
    # These load ONNX Runtime, which `lf.audit` does without.
    from lface_tf.models.embed import face_set, photo_set, stored_set
    from lface_tf.models.model import load_model

    is_bin = str(config.pairs).lower().endswith(".bin")
    pairs = read_pairs(Path(config.pairs)) if config.pairs and not is_bin else None
    if config.embeddings:
        if is_bin:
            raise LfaceError("A .bin holds images, so it needs `model`, not `embeddings`.")
        file = Path(config.embeddings)
        calibration = Calibration.load(config.calibration) if config.calibration else None
        return (
            AuditedModel.of_embeddings(file.stem, calibration),
            stored_set(file),
            calibration,
            pairs,
        )
    if is_bin:
        if config.images or config.landmarks or config.align == "detect":
            raise LfaceError(
                "A .bin holds its own aligned images; drop `images`, `landmarks`, `align`."
            )
        packed, pairs = _unpack(Path(config.pairs))
    else:
        folder = _images_folder(config.images, config.pairs)
    settings = config.decisions()
    del settings["threshold"]  # The model keeps its own, so that the report has both.
    model = load_model(config.model).with_settings(**settings)
    if is_bin:
        faces = face_set(model, Path(config.pairs), packed, "none")
    else:
        faces = photo_set(model, folder, config)
    return AuditedModel.of_model(Path(config.model), model.info), faces, model.calibration, pairs


def _images_folder(images: PathLike, pairs: PathLike) -> Path:
    """RFW's and CFP's folders hold their own images."""
    if images:
        return Path(images)
    for folder in (Path(pairs, "Data/Images"), Path(pairs, "data")):
        if pairs and folder.is_dir():
            return folder
    raise LfaceError("`model` needs `images`, a folder of <person>/<photo>.")


def _unpack(path: Path) -> tuple[list[SourceImage], PairList]:
    """Images are named by their content, so that one that recurs is embedded once."""
    images, same = read_bin(path)
    names = [f"image-{hashlib.sha256(image).hexdigest()[:12]}" for image in images]
    faces = [
        SourceImage(n, "", path, content=image) for n, image in zip(names, images, strict=True)
    ]
    return faces, PairList(names[::2], names[1::2], same, [(path, n + 1) for n in range(len(same))])


# The files that say which images and pairs are audited, whose they are, and their groups.


@dataclasses.dataclass(frozen=True)
class LabelFiles:
    """The files that narrow and label the images.

    Attributes:
        groups: the attributes' columns to use. With none, all are used.
    """

    subset: PathLike
    attributes: PathLike
    groups: list[str]
    person_depth: int

    def all_pairs(
        self, available: list[str], origin: Path, cap: int, seed: int, enrolled: PathLike
    ) -> AuditSet:
        """The chosen images among `available`, with at most `cap` of each person, if given."""
        if self.groups and not self.attributes:
            raise LfaceError("`groups` has no effect without `attributes`.")
        people = dict(zip(available, people_of(available, self.person_depth, origin), strict=True))
        chosen = self._subset(available)
        wanted = [path for path in chosen if people[path]]
        if not wanted:
            raise LfaceError(f"{origin} has no paths of the form <person>/<file>.")
        if cap:
            by_person = defaultdict(list)
            for path in shuffled(wanted, seed):
                by_person[people[path]].append(path)
            wanted = sorted(path for paths in by_person.values() for path in paths[:cap])
        images = self._labelled(people, wanted, {p: NOBODY for p in chosen if not people[p]})
        gallery = _enrolled(wanted, Path(enrolled), available) if enrolled else None
        return dataclasses.replace(images, enrolled=gallery)

    def listed_pairs(self, pairs: PairList, available: list[str], origin: Path) -> AuditSet:
        """The pairs whose images are chosen or missing, and those images."""
        index, found = PathIndex(available), dict[str, str]()
        for name in dict.fromkeys(pairs.first + pairs.second):
            row = index.find(name)
            found[name] = name if row is None else available[row]
        missing = dict.fromkeys(sorted(set(found.values()) - set(available)), "missing")
        allowed = {*self._subset(available), *missing}
        sides = [[found[name] for name in side] for side in (pairs.first, pairs.second)]
        kept = np.flatnonzero([a in allowed and b in allowed for a, b in zip(*sides, strict=True)])
        if not len(kept):
            raise LfaceError("No pair is left to evaluate.")
        wanted = sorted({side[row] for side in sides for row in kept})
        rows = {path: row for row, path in enumerate(wanted)}
        ends = np.array([[rows[side[row]] for row in kept] for side in sides])
        # The pairs themselves say who is who where the folders do not, so no layout is refused.
        paths, depth = [*available, *missing], self.person_depth
        people = people_of(paths, depth, origin) if depth else [*map(person_of, paths)]
        images = self._labelled(dict(zip(paths, people, strict=True)), wanted, missing)
        return dataclasses.replace(images, pairs=self._image_pairs(pairs, kept, ends))

    def scored_pairs(self, file: Path, column: str, distances: bool) -> AuditSet:
        """The pairs of a scores file. Distances get a minus sign, so that higher is more alike."""
        pairs, scores = read_scores(file, column)
        if pairs.first:
            dataset = self.listed_pairs(pairs, sorted({*pairs.first, *pairs.second}), file)
        elif self.attributes or self.subset or self.person_depth:
            raise LfaceError(
                "`attributes`, `subset` and `person_depth` need path_a and path_b in `scores`."
            )
        else:
            rows = np.arange(len(scores))
            listed = self._image_pairs(pairs, rows, np.stack([rows, rows]))
            dataset = AuditSet([], [], pairs=listed, unscored_genuine=pairs.unscored_genuine)
        assert dataset.pairs
        return dataclasses.replace(
            dataset,
            scores=(-scores if distances else scores)[dataset.pairs.rows],
            distances=distances,
            unscored_lines=[line for _, line in pairs.unscored],
        )

    def _subset(self, available: list[str]) -> list[str]:
        if not self.subset:
            return available
        return [available[row] for row in select_subset(Path(self.subset), available)]

    def _labelled(
        self, people: dict[str, str], wanted: list[str], left_out: dict[str, str]
    ) -> AuditSet:
        """Rows are matched among all the images, so that none lands on a similar path instead."""
        images = AuditSet(wanted, [people[path] for path in wanted], left_out=left_out)
        if not self.attributes:
            return images
        read = read_attributes(Path(self.attributes), [*people], self.groups, [*people.values()])
        places = {path: row for row, path in enumerate(people)}
        rows = [places[path] for path in wanted]
        if not read.described[rows].any():
            raise LfaceError(f"{self.attributes} matches none of the evaluated images.")
        return images.labelled(read, rows)

    def _image_pairs(self, pairs: PairList, kept: np.ndarray, ends: np.ndarray) -> ImagePairs:
        folds = default_folds(pairs.same) if pairs.folds is None else pairs.folds
        groups = {} if self.attributes else self._own_groups(pairs)
        groups = {name: mask[kept] for name, mask in groups.items()}
        return ImagePairs(kept, ends, pairs.same[kept], folds[kept], groups)

    def _own_groups(self, pairs: PairList) -> dict[str, np.ndarray]:
        names = {name.casefold(): name for name in pairs.groups}
        chosen = [name.casefold() for name in self.groups if name.casefold() != "group"]
        if unknown := [name for name in chosen if name not in names]:
            raise LfaceError(
                f"`groups`: the pairs have no group {some_of(unknown)}. They have: "
                f"{some_of(pairs.groups, 30) or 'none, so pass `attributes`'}."
            )
        return {names[key]: pairs.groups[names[key]] for key in chosen or names}


def _enrolled(wanted: list[str], file: Path, available: list[str]) -> np.ndarray:
    """The mask over `wanted` of those that `file` lists."""
    listed = {available[row] for row in select_subset(file, available)}
    if outside := sorted(listed - set(wanted)):
        raise LfaceError(
            f"`enrolled`: {file} lists images that are not evaluated: {some_of(outside)}. "
            "Each must be in a person's folder, and in `subset` if that is given."
        )
    return np.array([path in listed for path in wanted])


def _refuse_failed_images(
    pairs: PairList, dataset: AuditSet, failed: Mapping[str, str], origin: Path
) -> None:
    """Refuses pairs that have one of the `failed` images, at the first such line."""
    listed, paths = dataset.pairs, dataset.paths
    assert listed
    bad = np.array([path in failed for path in paths])[listed.ends]
    if (touched := bad.any(axis=0)).any():
        first = touched.argmax()
        path = paths[listed.ends[bad[:, first].argmax(), first]]
        file, line = pairs.places[listed.rows[first]]
        raise line_error(
            file,
            line,
            f"{path} in {origin}: {failed[path]}. Pairs with such an image: {touched.sum():,}. "
            "`skip_missing` lists them and goes on without them.",
        )
