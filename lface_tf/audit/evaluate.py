"""`lface evaluate`, `lf.evaluate` and `lf.audit`: they read the inputs and start the audit.

The command gives files, which are all read before any photo is embedded, so that a mistake in one
is found at once. A program gives arrays, lists or pandas columns.
"""

import dataclasses
import hashlib
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from lface_tf.audit.benchmarks import (
    Benchmark,
    BenchmarkRow,
    benchmark_paths,
    benchmarks_csv,
    benchmarks_text,
    read_benchmarks,
)
from lface_tf.audit.dataset import REFUSED, AuditSet, ImagePairs, read_thumbnails
from lface_tf.audit.provenance import (
    Provenance,
    content_digest,
    provenance_of,
    python_call,
    shell_command,
)
from lface_tf.audit.report import terminal_text
from lface_tf.audit.result import Evaluation, Subject, measure
from lface_tf.audit.settings import DEFAULT_FMR, Criteria, EvaluateConfig
from lface_tf.audit.stored import BENCHMARKS, METRICS, REPORT
from lface_tf.audit.verdict import check_sample_size
from lface_tf.calibration.calibration import Calibration, checked_rows
from lface_tf.data.prepared import shuffled
from lface_tf.errors import STATUS, LfaceError, some_of
from lface_tf.faces.crops import SourceImage
from lface_tf.formats.archives import read_bin
from lface_tf.formats.attributes import attributes_of, read_attributes
from lface_tf.formats.embeddings import Embeddings, read_embeddings
from lface_tf.formats.folders import NOBODY, PathIndex, people_of, person_of
from lface_tf.formats.image_lists import select_subset
from lface_tf.formats.images import BadImage
from lface_tf.formats.protocols import PairList, default_folds, read_pairs, read_scores
from lface_tf.formats.text import line_error
from lface_tf.options import PathLike, check_inputs, command, running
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
        subject = Subject(Path(config.scores).stem)
        dataset = labels.scored_pairs(Path(config.scores), config.score_column, config.distances)
        check_sample_size(config.limits, dataset)
    else:
        subject, faces, calibration, pairs = _open(config)
        dataset = _embed(faces, pairs, labels, calibration, config)
        photos = _files_digest(faces.origin, dataset.roster.images) if config.model else None
    provenance = audit_provenance(shell_command("evaluate", config), config, dataset, photos)
    result = measure(dataset, subject, config, provenance)
    if config.show_faces:
        result = dataclasses.replace(result, sheets=_draw_sheets(result, config))
    return result


def audit(
    embeddings: ArrayLike,
    people: ArrayLike,
    groups: Mapping[str, ArrayLike] | ArrayLike | None = None,
    *,
    fmr: float | None = None,
    calibration: Calibration | str | Path | None = None,
    features: ArrayLike | None = None,
    bootstrap: int = Criteria.bootstrap,
    seed: int = Criteria.seed,
    enrolled: ArrayLike | None = None,
    fpir: float = Criteria.fpir,
    max_group_fmr: float | None = None,
    max_fnmr: float | None = None,
    paths: ArrayLike | None = None,
    name: str = "",
    threshold: float | None = None,
    max_fmr: float | None = None,
    max_group_fnmr: float | None = None,
    max_group_ratio: float | None = None,
    show_names: bool = False,
) -> Evaluation:
    """Audits all pairs of any model's embeddings, as `lface evaluate` does. It writes nothing.

    Arrays, lists and pandas columns all have one row an image. The other arguments are the
    command's flags of the same names.

    >>> people, generator = np.arange(240) // 4, np.random.default_rng(0)
    >>> faces = generator.normal(size=(60, 16))[people] + generator.normal(0, 0.6, (240, 16))
    >>> faces[people < 20, 0] += 5  # These twenty people are packed close together.
    >>> result = lf.audit(faces, people, groups={"close": people < 20}, fmr=0.02, bootstrap=50)
    >>> result.groups["close"].fmr > 5 * result.fmr, result.safe.set_by
    (True, 'close')
    >>> result.safe.fnmr > result.fnmr
    True

    Args:
        people: each image's person, as names or numbers.
        groups: named masks or columns of labels, a DataFrame of them, or one column of labels.
        calibration: a `Calibration` or its file. Some need each image's `features` too.
        enrolled: a mask of the gallery's images, to audit identification; the rest are probes.
        paths: the images' names, by which `lf.compare` can tell that two audits are of the same.
    """
    settings = {"fmr": fmr, "fpir": fpir, "bootstrap": bootstrap, "seed": seed, "name": name}
    limits = {
        "max_group_fmr": max_group_fmr,
        "max_fmr": max_fmr,
        "max_fnmr": max_fnmr,
        "max_group_fnmr": max_group_fnmr,
        "max_group_ratio": max_group_ratio,
    }
    with running(
        Criteria, **settings, **limits, threshold=threshold, show_names=show_names
    ) as criteria:
        if enrolled is None and criteria.fpir != Criteria.fpir:
            raise LfaceError("`fpir` has no effect without `enrolled`.")
        if isinstance(calibration, str | Path):
            calibration = Calibration.load(calibration)
        elif not isinstance(calibration, Calibration | None):
            raise LfaceError(f"`calibration` must be one, or its file; got {calibration!r:.80}.")
        dataset, embedded = _read_arrays(embeddings, people, groups, features, enrolled, paths)
        check_sample_size(criteria.limits, dataset)
        dataset = dataset.with_embeddings(embedded, calibration)
        optional = {"groups": groups, "calibration": calibration, "features": features}
        optional |= {"enrolled": enrolled, "paths": paths}
        arguments = ["embeddings", "people"]
        arguments += [f"{name}={name}" for name, value in optional.items() if value is not None]
        provenance = audit_provenance(python_call("audit", criteria, arguments), criteria, dataset)
        subject = _embeddings_subject("embeddings", calibration)
        return measure(dataset, subject, criteria, provenance, arguments)


def audit_provenance(
    command: str, settings: Criteria, dataset: AuditSet, files: str | None = None
) -> Provenance:
    """What an audit was made from. `files` is a digest of the photos' bytes, if it read them."""
    embedded, roster = dataset.embedded, dataset.roster
    content = embedded.vectors if embedded else np.asarray(dataset.scores)
    return provenance_of(
        command,
        settings,
        model=embedded.model if embedded else "",
        calibration=dataset.calibration,
        photos=files or content_digest([content]),
        photos_from="files" if files else "embeddings" if embedded else "scores",
        labels=content_digest([roster.digest, *roster.people, roster.pairs, *roster.groups.flat]),
    )


def _score_benchmarks(benchmarks: list[Benchmark], config: EvaluateConfig) -> list[BenchmarkRow]:
    """They are scored by plain cosines, as papers score them, even if the model is calibrated."""
    from lface_tf.models.model import load_model

    fmr = config.fmr or DEFAULT_FMR
    if config.embeddings:
        stored = read_embeddings(Path(config.embeddings))
        return [row for own in benchmarks for row in own.score_stored(stored, fmr)]
    model = load_model(config.model)
    size = model.info.spec.image_size
    return [row for own in benchmarks for row in own.score(model.embed_raw, size, fmr)]


def _embed(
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


def _embeddings_subject(name: str, calibration: Calibration | None) -> Subject:
    if calibration is None:
        return Subject(name)
    return Subject(name, threshold=calibration.threshold, fmr=calibration.fmr)


def _draw_sheets(result: Evaluation, config: EvaluateConfig) -> list[bytes]:
    """A JPEG of some faces of each found group."""
    from lface_tf.models.embed import draw_sheet
    from lface_tf.models.model import load_model

    if not result.lookalikes.groups:
        return []
    model, folder = None, _photos(config.images, config.pairs)
    if config.model and not config.landmarks:
        model = load_model(config.model).with_settings(detector=config.detector, quality_gate=False)
    return [draw_sheet(folder, model, config.align, own.sample) for own in result.lookalikes.groups]


def _files_digest(origin: Path, paths: Iterable[str]) -> str:
    """A digest of the photos' bytes. The name of an image in a .bin is already such a digest."""

    def content(path: str) -> bytes | str:
        try:
            return SourceImage(path, "", origin).read()
        except BadImage:
            return path

    return content_digest(map(content, paths) if origin.is_dir() else paths)


def _open(
    config: EvaluateConfig,
) -> tuple[Subject, "ImageSet", Calibration | None, PairList | None]:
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
        return _embeddings_subject(file.stem, calibration), stored_set(file), calibration, pairs
    if is_bin:
        if config.images or config.landmarks or config.align == "detect":
            raise LfaceError(
                "A .bin holds its own aligned images; drop `images`, `landmarks`, `align`."
            )
        packed, pairs = _unpack(Path(config.pairs))
    else:
        folder = _photos(config.images, config.pairs)
    settings = config.decisions()
    del settings["threshold"]  # The model keeps its own, so that the report has both.
    model = load_model(config.model).with_settings(**settings)
    if is_bin:
        faces = face_set(model, Path(config.pairs), packed, "none")
    else:
        faces = photo_set(model, folder, config)
    return Subject.of_model(Path(config.model), model.info), faces, model.calibration, pairs


def _photos(images: PathLike, pairs: PathLike) -> Path:
    """RFW's and CFP's folders hold their own."""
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
        self, known: list[str], origin: Path, cap: int, seed: int, enrolled: PathLike
    ) -> AuditSet:
        """The chosen images among `known`, with at most `cap` of each person if that is given."""
        if self.groups and not self.attributes:
            raise LfaceError("`groups` has no effect without `attributes`.")
        people = dict(zip(known, people_of(known, self.person_depth, origin), strict=True))
        chosen = self._subset(known)
        wanted = [path for path in chosen if people[path]]
        if not wanted:
            raise LfaceError(f"{origin} has no paths of the form <person>/<file>.")
        if cap:
            by_person = defaultdict(list)
            for path in shuffled(wanted, seed):
                by_person[people[path]].append(path)
            wanted = sorted(path for own in by_person.values() for path in own[:cap])
        images = self._labelled(people, wanted, {p: NOBODY for p in chosen if not people[p]})
        gallery = _enrolled(wanted, Path(enrolled), known) if enrolled else None
        return dataclasses.replace(images, enrolled=gallery)

    def listed_pairs(self, pairs: PairList, known: list[str], origin: Path) -> AuditSet:
        """The pairs whose images are chosen or missing, and those images."""
        index, found = PathIndex(known), dict[str, str]()
        for name in dict.fromkeys(pairs.first + pairs.second):
            row = index.find(name)
            found[name] = name if row is None else known[row]
        missing = dict.fromkeys(sorted(set(found.values()) - set(known)), "missing")
        allowed = {*self._subset(known), *missing}
        sides = [[found[name] for name in side] for side in (pairs.first, pairs.second)]
        kept = np.flatnonzero([a in allowed and b in allowed for a, b in zip(*sides, strict=True)])
        if not len(kept):
            raise LfaceError("No pair is left to evaluate.")
        wanted = sorted({side[row] for side in sides for row in kept})
        rows = {path: row for row, path in enumerate(wanted)}
        ends = np.array([[rows[side[row]] for row in kept] for side in sides])
        # The pairs themselves say who is who where the folders do not, so no layout is refused.
        paths, depth = [*known, *missing], self.person_depth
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

    def _subset(self, known: list[str]) -> list[str]:
        if not self.subset:
            return known
        return [known[row] for row in select_subset(Path(self.subset), known)]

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


def _enrolled(wanted: list[str], file: Path, known: list[str]) -> np.ndarray:
    """The mask over `wanted` of those that `file` lists."""
    listed = {known[row] for row in select_subset(file, known)}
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


# The arrays of `lf.audit`.


def _read_arrays(
    embeddings: Any, people: Any, groups: Any, features: Any, enrolled: Any, paths: Any
) -> tuple[AuditSet, Embeddings]:
    """The images and their embeddings, in the order of any `paths`."""
    columns = _columns(groups)
    given = {"embeddings": embeddings, "people": people, "features": features}
    given |= {"enrolled": enrolled, "paths": paths}
    _check_aligned(given | {f"groups[{name!r}]": column for name, column in columns.items()})
    vectors = _rows("embeddings", embeddings)
    if (blank := ~vectors.any(axis=1)).any():
        raise LfaceError(f"embeddings: row {blank.argmax()} is all zeros.")
    if (count := len(vectors)) < 2:
        raise LfaceError(f"embeddings: an audit needs two rows or more; got {count}.")
    owners, order = _names("people", people, count), np.arange(count)
    images = AuditSet([*map(str, order)], owners, named=False)
    if paths is not None:
        names = _names("paths", paths, count)
        if (most := Counter(names).most_common(1)[0])[1] > 1:
            raise LfaceError(f"paths: {most[0]} is there {most[1]} times.")
        order = np.argsort(names)
        images = AuditSet(sorted(names), [owners[row] for row in order])
    if columns:
        cells = {name: _cells(f"groups[{name!r}]", own, count) for name, own in columns.items()}
        images = images.labelled(attributes_of(cells, "groups"), order)
    described = None if features is None else _rows("features", features, count)[order]
    embedded = Embeddings(images.paths, vectors[order], features=described)
    if enrolled is not None:
        images = dataclasses.replace(images, enrolled=_mask(enrolled, count)[order])
    return images, embedded


def _columns(groups: Any) -> dict[str, Any]:
    if groups is None:
        return {}
    if hasattr(groups, "items") and getattr(groups, "ndim", 2) == 2:
        columns = {str(name): column for name, column in groups.items()}
        if len(columns) < len(list(groups)):
            raise LfaceError("groups: two columns have the same name.")
        return columns
    return {str(getattr(groups, "name", None) or "group"): groups}


def _check_aligned(given: dict[str, Any]) -> None:
    """Rows are taken by position, which pandas indexes in different orders would contradict."""
    indexes = [(name, v.index) for name, v in given.items() if hasattr(v, "iloc")]
    for name, index in indexes[1:]:
        first, own = indexes[0]
        if not index.equals(own) and set(index) == set(own):
            raise LfaceError(
                f"{first} and {name} have the same pandas index in different orders. Reindex one, "
                "or pass .to_numpy() if their rows do match by position."
            )


def _rows(name: str, values: Any, count: int | None = None) -> np.ndarray:
    a_column_of_vectors = getattr(values, "ndim", 2) == 1 and values.dtype == object
    return checked_rows(name, list(values) if a_column_of_vectors else values, count)


def _cells(name: str, values: Any, count: int) -> list[str]:
    """As a CSV file would hold them. A missing value is an empty cell."""
    column = np.asarray(values, object)
    if column.shape != (count,):
        got = f"shape {column.shape}" if column.ndim else f"{values!r:.80}"
        raise LfaceError(f"{name} must have one value for each of the {count:,} images; got {got}.")
    return [_cell(value) for value in column]


def _cell(value: object) -> str:
    if isinstance(value, bool | np.bool_):
        return str(int(value))
    if isinstance(value, float | np.floating):
        return "" if np.isnan(value) else repr(float(value)).removesuffix(".0")
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return "" if value is None or type(value).__name__ in ("NAType", "NaTType") else str(value)


def _names(name: str, values: Any, count: int) -> list[str]:
    names = _cells(name, values, count)
    if "" in names:
        raise LfaceError(f"{name}: row {names.index('')} is missing.")
    return names


def _mask(enrolled: Any, count: int) -> np.ndarray:
    cells = _cells("enrolled", enrolled, count)
    if not {"1"} <= set(cells) <= {"0", "1"}:
        raise LfaceError("enrolled must be True for the gallery's images, and False for the rest.")
    return np.array(cells) == "1"
