"""What a reader must know before trusting an evaluation's figures."""

from collections.abc import Iterator

from lface_tf.errors import some_of
from lface_tf.evaluation.figures import MIN_GENUINE, MIN_PEOPLE, Figures
from lface_tf.metrics.catalogue import round_percent
from lface_tf.metrics.safe import MIN_ERRORS
from lface_tf.reporting.formatting import counted, number, people

_CHANCE = 0.45


def is_useless(figures: Figures) -> bool:
    """Whether the scores tell people apart no better than chance."""
    return bool(figures["scores_all_equal"] or (figures["eer"] or 0) >= _CHANCE)


def cautions(figures: Figures) -> list[str]:
    return [*_scores(figures), *_too_little(figures), *_left_out(figures), *_leaks(figures)]


def by_miss_rate(figures: Figures) -> list[str]:
    """The groups, from the one in which a face is missed most often."""
    rates = {n: g["no_face"] / g["images"] for n, g in figures["groups"].items() if g.get("images")}
    return sorted(rates, key=lambda name: -rates[name])


def _scores(figures: Figures) -> Iterator[str]:
    eer, turned = figures["eer"] or 0, figures.get("distances")
    if figures["scores_all_equal"] and figures["genuine"] + figures["impostor"] > 1:
        yield (
            "Every pair has the same score, so no figure here means anything. Are the embeddings "
            "all the same?"
        )
    elif eer > 0.5 and turned is not None:
        side, kind = ("Higher", "similarities") if turned else ("Lower", "distances")
        step = "drop" if turned else "pass"
        yield (
            f"{side} scores seem to mean more alike here, as {kind} do. If so, {step} --distances."
        )
    elif is_useless(figures):
        yield f"With an EER of {number(figures, 'eer')}, the scores are no better than chance."
    if turned:
        yield (
            "The scores are the distances with a minus sign, so a threshold of -0.6 accepts a "
            "distance below 0.6."
        )
    if (figures.get("calibration") or {}).get("looks_foreign"):
        yield "These embeddings are unlike the cohort's: is the calibration for another model?"


def _too_little(figures: Figures) -> Iterator[str]:
    everyone, with_genuine = figures["people"], figures["people_with_genuine"]
    if everyone and everyone < MIN_PEOPLE:
        few = f"only {people(everyone)} and {counted(figures['genuine'], 'genuine pair')}"
    elif figures["genuine"] and (
        figures["genuine"] < MIN_GENUINE or 0 < (with_genuine or 0) < MIN_PEOPLE
    ):
        few = f"only {counted(figures['genuine'], 'genuine pair')}"
        few += f", of {people(with_genuine)}" if with_genuine else ""
    else:
        few = ""
    if few:
        yield f"With {few}, the figures and their intervals are too rough to rely on."
    if figures["impostor"] and not figures["fmr_supported"]:
        yield (
            f"{counted(figures['impostor'], 'impostor pair')} cannot support an FMR of "
            f"{round_percent(figures['target_fmr'])}, which needs "
            f"{MIN_ERRORS / figures['target_fmr']:,.0f}. The rates at the threshold are "
            "unreliable; raise --fmr, or use more pairs."
        )
    search = figures.get("identification")
    if search and search["strangers"] and not search["fpir_supported"]:
        yield (
            f"{counted(search['strangers'], 'image')} of strangers cannot support an FPIR of "
            f"{round_percent(search['target_fpir'])}, which needs "
            f"{MIN_ERRORS / search['target_fpir']:,.0f}. Raise --fpir, or add strangers."
        )
    for rate in ("fmr", "fnmr"):
        if names := figures["extremes"][rate]["without_pairs"]:
            yield f"With no pairs for an {rate.upper()}, and not in its gap: {some_of(names)}."
    if figures["resampled"] != "people" and (
        figures["bootstrap"]["replicates"] or "verdict" in figures
    ):
        yield (
            "The paths do not say who is who, so the intervals resample "
            f"{figures['resampled']}, not people. They are too narrow if people recur."
        )


def _left_out(figures: Figures) -> Iterator[str]:
    lost = figures.get("pairs_left_out")
    if failed := figures.get("images_left_out"):
        pairs = f", and with them {counted(lost, 'pair')}" if lost else ""
        named = some_of([f"{path} ({reason})" for path, reason in failed.items()], 3)
        yield f"{counted(len(failed), 'image was', 'images were')} left out{pairs}: {named}."
    if unscored := figures.get("unscored_lines"):
        yield (
            f"{counted(lost or 0, 'pair has', 'pairs have')} no score, as after a failure to "
            f"acquire, and no part in the rates. The first is on line {unscored[0]}."
        )
    groups = figures["groups"]
    missed = [
        f"{name} {groups[name]['no_face']:,} of {groups[name]['images']:,}"
        for name in by_miss_rate(figures)
        if groups[name]["no_face"]
    ]
    if missed:
        yield f"Finding no face is a bias of its own. By group: {some_of(missed, 8)}."
    if names := (figures.get("identification") or {}).get("not_enrolled"):
        yield (
            f"{people(len(names))} could not be enrolled, and count in no rate of identification: "
            f"{some_of(names)}."
        )
    if without := figures.get("images_without_attributes"):
        yield f"{counted(without, 'image has', 'images have')} no attributes, and so no group."
    if missing := figures.get("missing_values"):
        columns = some_of([f"{column} {images:,}" for column, images in missing.items()], 8)
        yield f"Images whose value is missing are in no group of that column: {columns}."


def _leaks(figures: Figures) -> Iterator[str]:
    if names := (figures.get("calibration") or {}).get("people_in_cohort"):
        yield (
            f"{len(names):,} test people also appear in the calibration's cohort, which distorts "
            f"their scores: {some_of(names)}."
        )
    if names := figures.get("people_in_training"):
        yield (
            f"{len(names):,} test people have the name of a training person, and may flatter the "
            f"model: {some_of(names)}."
        )
