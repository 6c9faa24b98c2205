"""The report and the terminal say nothing that the figures do not bear out."""

import html
import re

import numpy as np
import pytest
from audits import crowd, save_missing
from samples import synthetic_faces, write

import lface_tf as lf
from lface_tf import progress
from lface_tf.metrics.catalogue import figure_at, percent
from lface_tf.reporting import decision, plots, wording
from lface_tf.reporting.formatting import one_in

VECTORS, PEOPLE, GROUPS = crowd()


def words(page):
    return " ".join(html.unescape(re.sub(r"(?s)<style.*?</style>|<[^>]+>", " ", page)).split())


def said(result):
    return " ".join(repr(result).split())


def section(page, start, end="<h2"):
    return words(page.partition(start)[2].partition(end)[0])


@pytest.fixture(scope="module")
def result():
    """The last group is the most falsely matched by far, and is of four people."""
    vectors = VECTORS + 9 * np.eye(16)[1] * (PEOPLE >= 56)[:, None]
    groups = GROUPS | {"_hidden": PEOPLE % 3 == 0, "alone": PEOPLE == 0, "tiny": PEOPLE >= 56}
    return lf.audit(vectors, PEOPLE, groups, fmr=0.05, bootstrap=40)


def test_the_headline_compares_a_group_with_everyone_by_the_tables_figure(result):
    times, page = f"{result.groups['crowded'].fmr / result.fmr:.3g}×", result._repr_html_()
    assert f"“crowded” is falsely matched {times} as often as everyone" in said(result)
    assert f"accepted {times} as often as overall" in section(page, "Worst-served group")
    row = f"crowded {percent(result.groups['crowded'].fmr)}"
    assert f"{row} {times}" in said(result)
    assert re.search(rf"{row} \S+ to \S+ {times}", section(page, "Groups, at the one threshold"))


def test_a_group_that_is_too_small_never_leads(result):
    assert max(result.groups, key=lambda name: np.nan_to_num(result.groups[name].fmr)) == "tiny"
    assert section(result._repr_html_(), "Worst-served group").startswith("crowded")
    assert "tiny" not in section(result._repr_html_(), "What each threshold costs")
    assert "too little data to judge “tiny”, which may fare worse" in said(result)


def test_a_group_that_cannot_set_the_safe_threshold_leads_only_beyond_chance(result):
    figures = result.to_dict()
    figures["safe"]["left_out"].append("crowded")
    assert wording.gap(figures, "fmr").startswith("The group “crowded”")
    figures["intervals"]["groups"]["crowded"]["fmr_ratio"][0] = 0.9
    assert "too little data to judge “crowded”" in wording.gap(figures, "fmr")
    assert decision.cards(figures)[2].value != "crowded"


def test_no_refusals_are_not_compared_and_get_a_bound_that_counts_people():
    perfect = lf.audit(*crowd(noise=0.01), fmr=0.05, bootstrap=20)
    assert "is refused" not in said(perfect) and "0% against 0%" not in said(perfect)
    bound = percent(1 - 0.025 ** (1 / 60))
    assert f"among 60 people still allows a rate of {bound}" in said(perfect)
    assert f"FNMR at FMR 5% 0% (up to {bound})" in said(perfect)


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
    assert caution in section(result._repr_html_(), 'class="box caution"', "</div>")
    assert decision.cards(result.to_dict())[0][:2] == ("Threshold to use", "None yet")


def test_every_group_is_in_the_det_legend(result):
    legend = section(result._repr_html_(), 'id="legend_1"', "</svg>")
    assert {*result.groups, "everyone"} <= set(legend.split()) and "alone (no curve)" in legend
    groups = {f"g{n}": (PEOPLE + n) % 31 < 10 for n in range(31)}
    many = lf.audit(
        VECTORS[:124], PEOPLE[:124], {n: m[:124] for n, m in groups.items()}, bootstrap=0
    )
    svg = plots.det_curves(many.to_dict(), many._assessment.audit.det, "groups")
    legend = section(svg, 'id="legend_1"', "</svg>")
    assert len(groups.keys() & set(legend.split())) == 28 and legend.endswith("3 more")


def test_no_axis_shows_a_rate_below_zero_or_above_one(result):
    rates = {"fmr": np.ones(9), "fnmr": np.zeros(9)}
    for svg in (plots.person_spread(rates, {"fmr": 1, "fnmr": 0}), result._repr_html_()):
        ticks = [float(t.replace("−", "-")) for t in re.findall(r">([−\d.-]+)%</text>", svg)]
        assert (min(ticks), max(ticks)) == (0, 100)


def test_each_fmr_has_its_threshold_and_no_exponent(result):
    page, at = result._repr_html_(), result.to_dict()["threshold_at_fmr"]
    table = section(page, "At an FMR of")
    assert f"1% 1 in 100 {at['1e-02']:.4f}" in table and "0.01% 1 in 10,000 too few" in table
    assert not re.search(r"\de-\d", words(page) + said(result))


@pytest.mark.parametrize("name", ["garbe", "fdr", "ir", "std", "gini"])
def test_each_summary_is_explained(result, name):
    assert figure_at(("fairness", name)).meaning in words(result._repr_html_())


def test_the_first_screen_counts_in_people_at_the_threshold_to_use(result):
    page, safe = result._repr_html_(), result.safe
    assert section(page, "Threshold to use").startswith(f"{safe.threshold:.4f} It holds")
    assert section(page, "Genuine users refused").startswith(one_in(safe.fnmr))
    worst = max(("crowded", "sparse", "_hidden"), key=lambda name: safe.groups[name].fnmr)
    row = f"safe {one_in(safe.fnmr)} {one_in(safe.groups[worst].fnmr)} {worst} {one_in(safe.fmr)}"
    assert f"{safe.threshold:.4f} {row}" in section(page, "What each threshold costs")


@pytest.mark.parametrize(
    ("rate", "text"),
    [
        (0, "none seen"),
        (1e-3, "1 in 1,000"),
        (1 / 7.04, "1 in 7"),
        (0.999, "99 in 100"),
        (1, "all"),
    ],
)
def test_one_in(rate, text):
    assert one_in(rate) == text


def test_missed_faces_by_group_and_identification_precede_the_details(tmp_path):
    paths, vectors = synthetic_faces(60)
    rows = "".join(f"p{n:03d},{'ab'[n // 30]}\n" for n in range(60))
    lf.evaluate(
        embeddings=save_missing(tmp_path / "e.npz", paths, vectors, paths[123::10]),
        attributes=write(tmp_path / "a.csv", f"person,kind\n{rows}"),
        enrolled=write(tmp_path / "g.txt", "\n".join(paths[::8])),
        fmr=0.05, fpir=0.1, bootstrap=0, output=tmp_path / "out",
    )  # fmt: skip
    top = (tmp_path / "out/report.html").read_text().partition("The finding in figures")[0]
    expected = "Everyone 1 in 20 12 240 b 1 in 10 12 120 a none seen 0 120"
    assert expected in section(top, "<h2>Photos that gave no face")
    assert "with 30 people enrolled" in section(top, "<h2>Identification")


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
