"""The benchmarks that papers report: InsightFace's `.bin` files, RFW, IJB-B and IJB-C.

The figures are computed as InsightFace's `arcface_torch` computes them, so that they can stand
beside published ones. An audit's own accuracy and TAR differ a little: it tries every threshold,
and never reads a rate above its target. `benchmarks/insightface_match.py` checks the match.

    for benchmark in read_benchmarks("lfw.bin,rfw,IJBC"):
        rows = benchmark.score(embed, image_size=112)
"""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from lface_tf import text
from lface_tf.audit.settings import DEFAULT_FMR
from lface_tf.errors import LfaceError
from lface_tf.faces.align import template_frame
from lface_tf.faces.crops import SourceImage
from lface_tf.formats.archives import read_bin
from lface_tf.formats.embeddings import Embeddings
from lface_tf.formats.folders import PathIndex, rfw_files
from lface_tf.formats.image_lists import read_landmarks
from lface_tf.formats.images import BadImage, decode, resize
from lface_tf.formats.protocols import IjbLists, ijb_pair_list, read_ijb, read_pairs
from lface_tf.formats.tables import csv_text
from lface_tf.metrics.rates import allowed_errors
from lface_tf.metrics.templates import unit
from lface_tf.progress import progress_bar
from lface_tf.threads import map_ahead

# Maps uint8 RGB crops, (images, size, size, 3), to embeddings that are not yet unit length.
Embed = Callable[[np.ndarray], np.ndarray]

# The FMRs at which IJB's TAR is given, by the name of their column.
TAR_COLUMNS = {f"tar_at_1e-{power:02d}": float(f"1e-{power}") for power in range(6, 0, -1)}
TITLES = {
    "accuracy": "Accuracy",
    "std": "STD of races",
    "fmr": "FMR",
    "fnmr": "FNMR",
    "worst_fmr": "Worst race's FMR",
    **{name: f"TAR at 1e-{name[-1]}" for name in TAR_COLUMNS},
}
_FOLDS = 10
# InsightFace tries these thresholds on the squared distance between two unit embeddings.
_DISTANCES = np.arange(0, 4, 0.01)
_IMAGES_AT_A_TIME, _TEMPLATES_AT_A_TIME = 256, 512


@dataclasses.dataclass(frozen=True)
class BenchmarkRow:
    """One row of `benchmarks.csv`. Rates are fractions, and a figure that does not apply is None.

    Attributes:
        group: one of RFW's races, or "" for everyone.
        accuracy: the mean over ten folds. For everyone in RFW, it is the mean over the races.
        fold_std: the standard deviation of the folds' accuracies.
        std: the standard deviation (n − 1) of the races' accuracies.
        threshold: the cosine above which a pair is accepted, which all the races share.
        fmr, fnmr: the error rates at that threshold.
        worst_group, worst_fmr: the race with the highest FMR at that threshold, and that FMR.
        tars: IJB's true accept rates, by the names in `TAR_COLUMNS`.
    """

    benchmark: str
    group: str
    genuine: int
    impostor: int
    accuracy: float | None = None
    fold_std: float | None = None
    std: float | None = None
    threshold: float | None = None
    fmr: float | None = None
    fnmr: float | None = None
    worst_group: str | None = None
    worst_fmr: float | None = None
    tars: dict[str, float] = dataclasses.field(default_factory=dict)

    def cells(self) -> dict[str, object]:
        """The row by the columns of `benchmarks.csv`."""
        cells = {name: value for name, value in vars(self).items() if name != "tars"}
        return cells | {name: self.tars.get(name) for name in TAR_COLUMNS}

    def headlines(self) -> dict[str, float]:
        """The figures that a paper would print."""
        figures = {"accuracy": self.accuracy, "std": self.std, "worst_fmr": self.worst_fmr}
        return {name: value for name, value in figures.items() if value is not None} | self.tars

    def key(self, figure: str) -> str:
        """A figure's name among those of other rows, such as `rfw_Asian_accuracy`."""
        return "_".join(filter(None, (self.benchmark, self.group, figure)))


@dataclasses.dataclass(frozen=True, eq=False)
class FoldedPairs:
    """Pairs of images in ten consecutive folds. `ends` has shape (2, pairs), and numbers images.

    `races` has a mask over the pairs for each of RFW's races, and is empty for a `.bin`.
    """

    ends: np.ndarray
    same: np.ndarray
    races: dict[str, np.ndarray]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Benchmark:
    """A test set whose lists have been read.

    Attributes:
        images: each image once, however many pairs it is in.
        crops: the aligned images, once `decoded` has made them.
    """

    name: str
    path: Path
    images: Sequence[SourceImage]
    protocol: FoldedPairs | IjbLists
    crops: np.ndarray | None = None

    @property
    def is_ijb(self) -> bool:
        """IJB has too many images to keep in memory, or to score after each epoch."""
        return isinstance(self.protocol, IjbLists)

    def check_images(self) -> None:
        """Looks for every image, so that a missing one does not show only after training."""
        on_disk = (image for image in self.images if image.content is None)
        missing = next(
            (image for image in on_disk if not (image.origin / image.name).is_file()), None
        )
        aligned_crop(missing or self.images[0], 112)

    def decoded(self, image_size: int) -> Benchmark:
        """Returns a copy that keeps its crops, to be scored many times. IJB is left on disk."""
        if self.is_ijb:
            self.check_images()
            return self
        crops = np.empty((len(self.images), image_size, image_size, 3), np.uint8)
        for row, crop in enumerate(
            map_ahead(lambda image: aligned_crop(image, image_size), self.images)
        ):
            crops[row] = crop
        return dataclasses.replace(self, crops=crops)

    def score(self, embed: Embed, image_size: int, fmr: float = DEFAULT_FMR) -> list[BenchmarkRow]:
        """Scores a model. An image's embedding is the sum of its own and its mirror image's.

        RFW's shared threshold is the one at which all the races together have an FMR of `fmr`.
        """

        def embeddings() -> Iterator[np.ndarray]:
            with progress_bar(self.name, len(self.images), "images") as bar:
                for crops in self._batches(image_size):
                    mirrored = np.ascontiguousarray(crops[:, :, ::-1])
                    yield np.asarray(embed(crops), float) + np.asarray(embed(mirrored), float)
                    bar.update(len(crops))

        return self._rows(embeddings(), fmr)

    def score_stored(self, stored: Embeddings, fmr: float = DEFAULT_FMR) -> list[BenchmarkRow]:
        """Scores embeddings that were made elsewhere, as they are. Paths say whose each is."""
        if self.path.is_file():
            raise LfaceError(f"{self.path} holds images, so it needs `model`, not `embeddings`.")
        index = PathIndex(stored.paths)
        folder = "loose_crop/" * (self.is_ijb and "/" in stored.paths[0])
        found = [index.find(folder + image.name) for image in self.images]
        if None in found:
            raise LfaceError(
                f"`embeddings` lacks {found.count(None):,} of the images of {self.path}, such as "
                f"{self.images[found.index(None)].name}."
            )
        parts = np.array_split(np.array(found), 1 + len(found) // _IMAGES_AT_A_TIME)
        return self._rows((stored.vectors[rows] for rows in parts), fmr)

    def _batches(self, size: int) -> Iterator[np.ndarray]:
        for start in range(0, len(self.images), _IMAGES_AT_A_TIME):
            part = slice(start, start + _IMAGES_AT_A_TIME)
            if self.crops is None:
                yield np.array(
                    [*map_ahead(lambda image: aligned_crop(image, size), self.images[part])]
                )
            else:
                yield self.crops[part]

    def _rows(self, batches: Iterable[np.ndarray], fmr: float) -> list[BenchmarkRow]:
        batches = map(self._finite, batches)
        if isinstance(self.protocol, IjbLists):
            return [_score_templates(self.name, self.protocol, batches)]
        return _score_pairs(self.name, self.protocol, unit(np.concatenate([*batches])), fmr)

    def _finite(self, embeddings: np.ndarray) -> np.ndarray:
        if not np.isfinite(embeddings).all():
            raise LfaceError(f"The model gives NaN or infinity for some images of {self.path}.")
        return embeddings


def read_benchmarks(paths: str) -> list[Benchmark]:
    """Reads the lists of the benchmarks at these paths, which commas separate."""
    if paths and not benchmark_paths(paths):
        raise LfaceError(f"`benchmarks` names no file or folder; got {paths!r}.")
    benchmarks: dict[str, Benchmark] = {}
    for path in benchmark_paths(paths):
        benchmark = _read(path)
        if (first := benchmarks.setdefault(benchmark.name, benchmark)) is not benchmark:
            raise LfaceError(
                f"`benchmarks`: {first.path} and {path} would both be named {first.name}. "
                "Rename one, or leave it out."
            )
    return list(benchmarks.values())


def benchmark_paths(paths: str) -> list[Path]:
    """The paths in the value of a `benchmarks` setting."""
    return [Path(path.strip()).expanduser() for path in paths.split(",") if path.strip()]


def name_of(path: Path) -> str:
    """A benchmark is named after its folder, or after its file without the extension."""
    return path.stem if path.is_file() else path.name or path.resolve().name


def headline_figures(rows: Iterable[BenchmarkRow]) -> dict[str, float]:
    """The figures for a run's history and a study's table, by names such as `lfw_accuracy`."""
    return {row.key(name): value for row in rows for name, value in row.headlines().items()}


def benchmarks_csv(rows: Sequence[BenchmarkRow]) -> str:
    return csv_text([list(rows[0].cells()), *(list(row.cells().values()) for row in rows)])


def benchmarks_text(rows: Sequence[BenchmarkRow]) -> str:
    """The table for a terminal, without the columns that no row has, and what to know about it."""
    titles = {name: title for name, title in TITLES.items() if name != "worst_fmr"}
    cells = [row.cells() for row in rows]
    shown = [name for name in titles if any(row_cells[name] is not None for row_cells in cells)]
    lines, notes = [["Benchmark", *(titles[name] for name in shown)]], []
    for row, row_cells in zip(rows, cells, strict=True):
        figures = ["" if row_cells[name] is None else f"{row_cells[name]:.2%}" for name in shown]
        lines.append([f"{row.benchmark} {row.group}".strip(), *figures])
        if row.worst_fmr is not None:
            errors = text.counted(round(row.impostor * (row.fmr or 0)), "pair")
            worst = f" The worst race is {row.worst_group}, at {text.percent(row.worst_fmr)}."
            notes.append(
                f"{row.benchmark}: each race has its own threshold for accuracy, and the last row "
                f"is their mean. FMR and FNMR are at one shared threshold, {row.threshold:.4f}, "
                f"which accepts {errors} of strangers.{worst if row.worst_fmr else ''}"
            )
        if row.tars and row.impostor < 1 / min(TAR_COLUMNS.values()):
            notes.append(
                f"{row.benchmark} has {text.counted(row.impostor, 'impostor pair')}, so it cannot "
                f"measure an FMR below {text.one_in(1 / row.impostor)}."
            )
    return "\n".join(filter(None, [text.table(lines), text.paragraphs(notes)]))


# Reading the sets


def _read(path: Path) -> Benchmark:
    name = name_of(path)
    if not path.exists():
        raise LfaceError(f"`benchmarks`: {path} does not exist.")
    if path.is_file() and path.suffix.lower() == ".bin":
        return Benchmark(name, path, *_read_bin(path))
    if ijb_pair_list(path):
        lists, folder = read_ijb(path), path / "loose_crop"
        located = zip(lists.names, lists.landmarks, strict=True)
        images = [SourceImage(file, "", folder, landmarks=points) for file, points in located]
        return Benchmark(name, path, images, lists)
    if rfw_files(path, "pairs") and (path / "txts").is_dir():
        return Benchmark(name, path, *_read_rfw(path))
    raise LfaceError(
        f"`benchmarks`: {path} is not a .bin file, RFW's folder (with data and txts) or IJB's "
        "(with loose_crop and meta). `lface evaluate` takes any other list of pairs as `pairs`."
    )


def _read_bin(path: Path) -> tuple[list[SourceImage], FoldedPairs]:
    files, same = read_bin(path)
    rows = dict[bytes, int]()
    numbers = np.array([rows.setdefault(hashlib.sha256(f).digest(), len(rows)) for f in files])
    firsts = np.unique(numbers, return_index=True)[1]
    images = [SourceImage(f"image {row + 1}", "", path, content=files[row]) for row in firsts]
    _check_pairs(same, str(path))
    return images, FoldedPairs(numbers.reshape(-1, 2).T, same, {})


def _read_rfw(root: Path) -> tuple[list[SourceImage], FoldedPairs]:
    pairs = read_pairs(root)
    names, numbers = np.unique([*pairs.first, *pairs.second], return_inverse=True)
    images = [SourceImage(name, "", root / "data") for name in names.tolist()]
    if rfw_files(root, "lmk"):
        located = zip(images, read_landmarks(root, names.tolist()), strict=True)
        images = [image._replace(landmarks=points) for image, points in located]
    for race, mask in pairs.groups.items():
        _check_pairs(pairs.same[mask], f"{root}: {race}")
        if len(set(pairs.same[mask])) < 2:
            raise LfaceError(f"{root}: {race} needs both genuine and impostor pairs.")
    return images, FoldedPairs(numbers.reshape(2, -1), pairs.same, pairs.groups)


def _check_pairs(same: np.ndarray, origin: str) -> None:
    if len(same) < _FOLDS:
        raise LfaceError(f"{origin} has {text.counted(len(same), 'pair')}, too few for ten folds.")


def aligned_crop(image: SourceImage, size: int) -> np.ndarray:
    """Every image counts, however poor, so that all models are judged on the same pairs."""
    try:
        photo = decode(image.read()).image
    except BadImage as error:
        raise LfaceError(f"`benchmarks`: {image.name} in {image.origin}: {error}.") from None
    if image.landmarks is None:
        if image.content is None and min(photo.size) > max(2 * size, 224):
            raise LfaceError(
                f"`benchmarks`: {image.name} in {image.origin} is too large to be an aligned crop, "
                "and there is no txts/<Race>/<Race>_lmk.txt to align it by."
            )
        return np.asarray(resize(photo, size))
    if not np.ptp(image.landmarks, axis=0).max() > 0:
        raise LfaceError(f"`benchmarks`: {image.name} in {image.origin} has no usable landmarks.")
    # This is InsightFace's crop: one bilinear sample for each of 112 by 112 pixels.
    centre, step = template_frame(np, (image.landmarks + 0.5) @ [1, 1j])
    corner = centre - step * (56 + 56j)
    matrix = (step.real, -step.imag, corner.real, step.imag, step.real, corner.imag)
    crop = photo.transform((112, 112), Image.Transform.AFFINE, matrix, Image.Resampling.BILINEAR)
    return np.asarray(resize(crop, size))


# Pairs of images: the `.bin` files and RFW


def _score_pairs(
    name: str, pairs: FoldedPairs, embeddings: np.ndarray, fmr: float
) -> list[BenchmarkRow]:
    first, second = embeddings[pairs.ends]
    distances, same = np.square(first - second).sum(axis=1), pairs.same

    def row(group: str, mask: np.ndarray) -> BenchmarkRow:
        folds = _fold_accuracies(distances[mask], same[mask])
        counts = int(same[mask].sum()), int((~same[mask]).sum())
        return BenchmarkRow(name, group, *counts, float(folds.mean()), float(folds.std()))

    everyone = np.ones(len(same), bool)
    if not pairs.races:
        return [row("", everyone)]

    cosines = 1 - distances / 2
    impostors = np.sort(cosines[~same])[::-1]
    threshold = float(impostors[min(allowed_errors(fmr, len(impostors)), len(impostors) - 1)])

    def shared_rates(mask: np.ndarray) -> dict[str, Any]:
        return {
            "threshold": threshold,
            "fmr": float(np.mean(cosines[mask & ~same] > threshold)),
            "fnmr": float(np.mean(cosines[mask & same] <= threshold)),
        }

    races = [
        dataclasses.replace(row(race, mask), **shared_rates(mask))
        for race, mask in pairs.races.items()
    ]
    accuracies = np.array([race.accuracy for race in races])
    worst = max(races, key=lambda race: race.fmr or 0)
    summary = BenchmarkRow(
        name,
        "",
        int(same.sum()),
        len(impostors),
        accuracy=float(accuracies.mean()),
        std=float(accuracies.std(ddof=1)) if len(races) > 1 else None,
        worst_group=worst.group,
        worst_fmr=worst.fmr,
        **shared_rates(everyone),
    )
    return [*races, summary]


def _fold_accuracies(distances: np.ndarray, same: np.ndarray) -> np.ndarray:
    """Each fold's accuracy, at the lowest of the thresholds that are best for the other nine."""
    folds = np.array_split(np.arange(len(same)), _FOLDS)
    right = np.array(
        [((distances[fold] < _DISTANCES[:, None]) == same[fold]).sum(axis=1) for fold in folds]
    )
    best = (right.sum(axis=0) - right).argmax(axis=1)
    return right[np.arange(_FOLDS), best] / [len(fold) for fold in folds]


# Pairs of templates: IJB


def _score_templates(name: str, lists: IjbLists, batches: Iterable[np.ndarray]) -> BenchmarkRow:
    # scikit-learn takes a second to load, and only IJB needs it.
    from sklearn.metrics import roc_curve

    fmrs, tars, _ = roc_curve(lists.same, _cosines(_templates(lists, batches), lists.pairs))
    # As InsightFace does, take the ROC's nearest point, even if its FMR is above the target.
    fmrs, tars = fmrs[::-1], tars[::-1]
    nearest = {key: float(tars[np.abs(fmrs - fmr).argmin()]) for key, fmr in TAR_COLUMNS.items()}
    genuine = int(lists.same.sum())
    return BenchmarkRow(name, "", genuine, len(lists.same) - genuine, tars=nearest)


def _templates(lists: IjbLists, batches: Iterable[np.ndarray]) -> np.ndarray:
    """A template is the sum of its media, and a medium is the mean of its images.

    An image counts for more where its embedding is long and its detector's score is high.
    """
    _, medium, images = np.unique(
        [lists.templates, lists.media], axis=1, return_inverse=True, return_counts=True
    )
    weights = lists.detector_scores / images[medium.ravel()]
    sums, start = np.empty(0), 0
    for batch in batches:
        if not start:
            sums = np.zeros((lists.templates.max() + 1, batch.shape[1]))
        part = slice(start, start + len(batch))
        np.add.at(sums, lists.templates[part], batch * weights[part, None])
        start = part.stop
    return unit(sums)


def _cosines(templates: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """A template is in thousands of pairs, so matrix products beat a product for each pair."""
    cosines, (first, second) = np.empty(pairs.shape[1]), pairs
    for start in range(0, len(templates), _TEMPLATES_AT_A_TIME):
        end = start + _TEMPLATES_AT_A_TIME
        rows = np.flatnonzero((first >= start) & (first < end))
        lefts, left = np.unique(first[rows], return_inverse=True)
        rights, right = np.unique(second[rows], return_inverse=True)
        cosines[rows] = (templates[lefts] @ templates[rights].T)[left, right]
    return cosines
