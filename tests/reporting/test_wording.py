"""The report and the terminal say nothing that the figures do not bear out."""

import html
import re

import numpy as np
import pytest
from audits import crowd, save_missing
from samples import synthetic_faces, write

import lface_tf as lf
from lface_tf import progress
from lface_tf.evaluation.words import one_in
from lface_tf.metrics.catalogue import percent
from lface_tf.reporting import decision, plots
from lface_tf.reporting.pages import prose

VECTORS, PEOPLE, GROUPS = crowd()


def words(page):
    page = re.sub(r"</?(bdi|a|code)\b[^>]*>", "", page)
    return " ".join(html.unescape(re.sub(r"(?s)<style.*?</style>|<[^>]+>", " ", page)).split())


def said(result):
    return " ".join(repr(result).split())


def section(result, start, end="<h2"):
    assert start in result._repr_html_()
    return words(result._repr_html_().partition(start)[2].partition(end)[0])


def worst_cards(result):
    return decision.cards(result)[2:]


@pytest.fixture(scope="module")
def result():
    """The last group is the most falsely matched by far, and is of four people."""
    vectors = VECTORS + 6 * np.eye(16)[1] * (PEOPLE >= 56)[:, None]
    groups = GROUPS | {"_hidden": PEOPLE % 3 == 0, "alone": PEOPLE == 0, "tiny": PEOPLE >= 56}
    return lf.audit(vectors, PEOPLE, groups, fmr=0.05, bootstrap=40)


def test_the_words_and_the_table_have_one_figure_and_one_interval(result):
    fmr, times = result.groups["crowded"].fmr, result.groups["crowded"].fmr_ratio
    assert times == pytest.approx(fmr / result.fmr)
    assert f"“crowded” is falsely matched {times.text} as often" in said(result)
    assert f"({times.interval_text})" in said(result)
    row = f"crowded {fmr.text} {fmr.interval_text} {times.text} {times.interval_text}"
    assert row in section(result, "<h2>Groups")
    assert result.to_dict()["intervals"]["groups"]["crowded"]["fmr"] == [fmr.low, fmr.high]


def test_the_cards_are_of_one_threshold_and_say_which_rate(result):
    safe, (threshold, refused, by_fmr, by_fnmr) = result.safe, decision.cards(result)
    assert (threshold.value, refused.value) == (safe.threshold.text, one_in(safe.fnmr))
    assert "(FMR)" in by_fmr.title and "(FNMR)" in by_fnmr.title
    assert by_fmr.value == "crowded"
    assert by_fmr.text.startswith(
        f"{one_in(safe.groups['crowded'].fmr)} against {one_in(safe.fmr)}"
    )


def test_a_group_that_is_too_small_never_leads_and_is_never_hidden(result):
    assert result.extremes["fmr"].worst == "tiny"
    assert "“tiny”" in worst_cards(result)[0].text
    for point in (result.at("target"), result.at("safe")):
        cell = decision.worst_cell(point, "fmr")
        assert cell.text == one_in(point.groups["crowded"].fmr)
        assert f"“tiny” {one_in(point.groups['tiny'].fmr)}" in cell.note


def test_enough_data_is_decided_at_each_threshold():
    groups = {"crowded": PEOPLE < 20, "sparse": PEOPLE >= 30}
    result = lf.audit(VECTORS, PEOPLE, groups, fmr=0.0004, bootstrap=0)
    assert result.at("target").worst("fmr") is None
    assert result.thresholds[0].worst_fmr.group == "crowded"


def test_a_group_that_does_better_than_everyone_is_not_called_the_worst():
    options = {"fmr": 0.05, "bootstrap": 20, "max_group_fmr": 0.9}
    better = lf.audit(VECTORS, PEOPLE, {"sparse": GROUPS["sparse"]}, **options)
    assert worst_cards(better)[0].value == "None detected"
    assert "No group is detectably falsely matched" in said(better)
    few = lf.audit(VECTORS, PEOPLE, {"few": PEOPLE >= 50}, **options)
    assert (few.verdict, worst_cards(few)[0].value) == ("meets", "Unknown")
    assert "within the limit" in worst_cards(few)[0].text and "within the limit" in said(few)


def test_five_people_give_unknown_and_no_all_clear():
    vectors, people, groups = crowd(5, noise=0.4)
    result = lf.audit(vectors, people, groups, fmr=0.1, bootstrap=20)
    assert [card.value for card in worst_cards(result)] == ["Unknown"] * 2
    gaps = section(result, "The gaps over all")
    assert all(f" {name} unknown " in gaps for name in ("Gini", "FDR", "GARBE"))
    assert result.to_dict()["fairness"]["fdr"] is not None


def test_a_rate_of_zero_has_one_bound_everywhere():
    vectors, people, groups = crowd(noise=0.4, size=64)
    vectors[people < 30] += np.random.default_rng(1).normal(0, 1.5, (120, 64))
    result = lf.audit(vectors, people, groups, fmr=0.05, bootstrap=20)
    sparse, bound = result.groups["sparse"], 1 - 0.025 ** (1 / 30)
    assert (sparse.fnmr, sparse.fnmr.high) == (0, pytest.approx(bound))
    assert result.to_dict()["intervals"]["groups"]["sparse"]["fnmr"] == [0, sparse.fnmr.high]
    assert sparse.fnmr_ratio.high == pytest.approx(bound / result.fnmr)
    assert f"0% 0% to {percent(bound)}" in section(result, "<h2>Groups")


@pytest.mark.parametrize(
    ("vectors", "people", "caution"),
    [
        (VECTORS[2:5], PEOPLE[2:5], "only 2 people and 1 genuine pair"),
        (np.ones((240, 8)), PEOPLE, "Every pair has the same score"),
        (np.random.default_rng(0).normal(size=(240, 8)), PEOPLE, "no better than chance"),
    ],
)
def test_figures_that_mean_nothing_draw_a_caution_and_no_threshold(vectors, people, caution):
    result = lf.audit(vectors, people, fmr=0.05, bootstrap=20)
    assert f"Warning: {next(text for text in result.cautions if caution in text)}" in said(result)
    assert caution in section(result, 'class="box caution"', "</div>")
    assert decision.cards(result)[0][:2] == ("Threshold to use", "None yet")


def test_a_threshold_that_refuses_many_draws_a_caution(result):
    assert result.safe.fnmr > 0.1
    caution = section(result, 'class="box caution"', "</div>")
    assert one_in(result.safe.fnmr) in caution and "lface calibrate" in caution


def test_every_group_has_its_own_curve_or_is_said_to_have_none(result):
    page = result._repr_html_()
    drawn = re.findall(r'aria-label="DET curve of (\w+)', page)
    assert sorted(drawn) == sorted({"Everyone", *result.groups} - {"alone"})
    assert "no curve: “alone”" in words(page)
    assert len(re.findall("<svg", page)) == len(re.findall(r'<svg[^>]* role="img"', page))


def test_no_axis_shows_a_rate_below_zero_or_above_one(result):
    for svg in (plots.person_spread("FMR", np.ones(9), 1), result._repr_html_()):
        ticks = [float(t.replace("−", "-")) for t in re.findall(r">([−\d.-]+)%</text>", svg)]
        assert (min(ticks), max(ticks)) == (0, 100)


def test_the_summaries_fold_away_and_are_explained(result):
    opened, folded = map(words, result._repr_html_().split("<details>"))
    for name in ("garbe", "fdr", "ir", "std", "gini"):
        figure = result.fairness[name].figure
        assert figure.meaning in folded and not re.search(rf"\b{figure.name}\b", opened)
    assert f"1% 1 in 100 {result.threshold_at_fmr['1e-02']:.4f}" in folded
    assert "0.01% 1 in 10,000 unknown" in folded
    assert not re.search(r"\de-\d+\b", opened + said(result))


def test_a_sentence_links_its_terms_spells_its_flags_and_sets_names_apart(result):
    assert prose("The FMR of “<FMR>” needs `fmr=1`; FMR") == (
        'The <a href="#term-fmr">FMR</a> of “<bdi>&lt;FMR&gt;</bdi>” needs '
        "<code>--fmr=1</code>; FMR"
    )
    page = result._repr_html_()
    linked = set(re.findall(r'<a href="#([^"]+)"', page))
    assert {"term-fmr", "term-fnmr"} <= linked <= set(re.findall(r' id="([^"]+)"', page))


def test_long_names_stay_distinct_in_a_plot():
    for names in (["a" * 50 + end for end in "12"], [f"{'a' * 30}{n}{'b' * 30}" for n in "12"]):
        assert len(set(plots.short_labels(names))) == 2


@pytest.mark.parametrize(
    ("rate", "text"),
    [
        (0, "none seen"),
        (1e-3, "1 in 1,000"),
        (0.08, "1 in 12.5"),
        (0.0825, "1 in 12.1"),
        (0.999, "99 in 100"),
        (1, "all"),
        (np.nan, "unknown"),
    ],
)
def test_one_in(rate, text):
    assert one_in(rate) == text


def test_missed_faces_are_shown_by_group_and_identification_is_shown(tmp_path):
    paths, vectors = synthetic_faces(60)
    rows = "".join(f"p{n:03d},{'ab'[n // 30]}\n" for n in range(60))
    result = lf.evaluate(
        embeddings=save_missing(tmp_path / "e.npz", paths, vectors, paths[123::10]),
        attributes=write(tmp_path / "a.csv", f"person,kind\n{rows}"),
        enrolled=write(tmp_path / "g.txt", "\n".join(paths[::8])),
        fmr=0.05, fpir=0.1, bootstrap=0, output=tmp_path / "out",
    )  # fmt: skip
    expected = "Everyone 1 in 20 12 0 0 240 b 1 in 10 12 0 0 120 a none seen 0 0 0 120"
    assert expected in section(result, "<h2>Photos that gave no face")
    assert "with 30 people enrolled" in section(result, "<h2>Identification")


def test_a_piped_bar_writes_whole_lines_and_ends_where_the_work_did(capfd, monkeypatch):
    monkeypatch.setattr(progress, "_LOG_SECONDS", 1e-9)
    token = progress.on_command_line.set(True)
    with progress.progress_bar("Scoring", 3, "groups") as bar:
        bar.update()
        bar.mininterval = 60
        bar.update(2)
    progress.on_command_line.reset(token)
    written = capfd.readouterr().err
    assert "\r" not in written and written.endswith("\n")
    assert re.findall(r"\d/3", written) == ["1/3", "3/3"]
