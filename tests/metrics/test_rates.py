"""Rates and summaries against naive loops, and intervals against known truths."""

import itertools
import math

import naive
import numpy as np
import pytest
from audits import performance as audit
from samples import synthetic_faces
from scipy import stats
from sklearn.metrics import roc_auc_score

from lface_tf.metrics import intervals
from lface_tf.metrics import pairs as trials
from lface_tf.metrics import rates as curves
from lface_tf.metrics.fairness import fairness, gini
from lface_tf.metrics.intervals import Runs, paired_difference
from lface_tf.metrics.pairs import AllPairs, ListedPairs, Pairs
from lface_tf.metrics.rates import count_errors, cross_validate, measure_curve, threshold_at
from lface_tf.metrics.templates import Templates


def listed(genuine, impostor):
    scores = np.array([*genuine, *impostor], float)
    own = np.arange(len(scores))
    return ListedPairs(Pairs(scores, own, own), own < len(genuine), len(own))


@pytest.mark.parametrize(
    ("genuine", "impostor", "eer"),
    [
        ([0.9, 0.5, 0.5, 0.5], [0.5, 0.1, 0.1, 0.1], 0.1875),
        ([0.3] * 4, [0.3] * 9, 0.5),
        ([0.9], [0.1], 0),
        ([0.1], [0.9], 1),
    ],
)
def test_known_equal_error_rates(genuine, impostor, eer):
    assert measure_curve(listed(genuine, impostor)).eer == pytest.approx(eer)


@pytest.mark.parametrize("seed", range(20))
def test_the_curve_matches_naive_loops_with_and_without_ties(seed, monkeypatch):
    monkeypatch.setattr(trials, "_SAMPLE", 3)
    generator = np.random.default_rng(seed)
    genuine, impostor = (
        generator.normal(m, 1, generator.integers(1, 60)).round(seed % 4) for m in (1, 0)
    )
    pairs = listed(genuine, impostor)
    curve = measure_curve(pairs)
    assert curve.eer == pytest.approx(naive.eer(genuine, impostor))
    assert curve.auc == pytest.approx(naive.auc(genuine, impostor))
    assert curve.auc == pytest.approx(roc_auc_score(pairs.same, pairs.pairs.scores))
    for fmr in (0.001, 0.1, 0.25, 0.9):
        threshold = naive.threshold(impostor, fmr)
        assert threshold_at(pairs, curve, fmr) == threshold
        assert curve.tar_at(fmr) == pytest.approx(1 - naive.rates(genuine, impostor, threshold)[1])


def test_all_pairs_in_blocks_match_naive_loops(monkeypatch):
    monkeypatch.setattr(trials, "_BLOCK", 1)
    generator = np.random.default_rng(0)
    people, group = generator.integers(12, size=90), generator.random(90) < 0.4
    vectors = generator.normal(size=(12, 4))[people] + generator.normal(size=(90, 4))
    offsets = generator.random(90) / 5
    templates = Templates(Templates.of(vectors).vectors, offsets)
    pairs = AllPairs(templates, people, 12)
    result = audit(pairs, {"g": group}, fmr=0.05)
    scores = {
        (i, j): naive.cosine(vectors[i], vectors[j]) - (offsets[i] + offsets[j]) / 2
        for i, j in itertools.combinations(range(90), 2)
    }

    def sides(belongs):
        chosen = [(people[i] == people[j], s) for (i, j), s in scores.items() if belongs(i, j)]
        return [[s for same, s in chosen if same == kind] for kind in (True, False)]

    threshold = naive.threshold(sides(lambda *_: True)[1], 0.05)
    assert result.threshold == pytest.approx(threshold)
    for part, belongs in (
        (result, lambda *_: True),
        (result.groups["g"], lambda i, j: group[i] & group[j]),
    ):
        genuine, impostor = sides(belongs)
        assert [part.eer, part.fmr, part.fnmr] == pytest.approx(
            [naive.eer(genuine, impostor), *naive.rates(genuine, impostor, threshold)]
        )
        assert (part.genuine, part.impostor) == (len(genuine), len(impostor))
    errors = count_errors(pairs, [result.threshold]).values()
    for p in range(12):
        found = tuple(own.own_errors[p] / own.own_pairs[p] for own in errors)
        theirs = sides(lambda i, j, p=p: p in (people[i], people[j]))
        assert found == pytest.approx(naive.rates(*theirs, threshold))


def test_accuracy_chooses_each_threshold_on_the_other_folds():
    scores, same = np.array([0.9, 0.1, 0.8, 0.2, 0.3, 0.25]), np.array([1, 0] * 3, bool)
    right = cross_validate(scores, same, np.repeat(range(3), 2))
    assert right.tolist() == [True, True, True, True, False, True]


def test_summaries():
    eer = np.array([0.1, 0.2, 0.4, np.nan])
    found = fairness(eer, np.array([1, 2, 4, 8]) * 1e-4, np.array([0.01, 0.02, 0.03, 0.04]))
    expected = {
        "fdr": 0.98465, "ir": 5.656854, "garbe": 0.422222, "ser": 4, "std": 0.152753,
        "gini": naive.gini([0.1, 0.2, 0.4]), "fmr_max_geomean": 2**1.5, "fnmr_worst": 0.04,
    }  # fmt: skip
    assert {name: found[name] for name in expected} == pytest.approx(expected, abs=1e-6)
    assert (gini(np.zeros(3)), gini(np.array([0, 0, 5.0]))) == (0, 1)


def test_a_replicate_equals_an_evaluation_of_the_drawn_people():
    _, vectors = synthetic_faces(people=10, images=3, noise=1.5)
    people = np.repeat(range(10), 3)
    result = audit(AllPairs(Templates.of(vectors), people, 10), {}, fmr=0.1, replicates=3, seed=5)
    cosines = naive.cosines(vectors, vectors)
    for number, copies in enumerate(intervals.person_weights(10, 3, 5)):
        drawn = [(p, c, i) for i, p in enumerate(people) for c in range(int(copies[p]))]
        both = list(itertools.combinations(drawn, 2))
        genuine = [cosines[a[2], b[2]] for a, b in both if a[:2] == b[:2]]
        impostor = [cosines[a[2], b[2]] for a, b in both if a[0] != b[0]]
        fnmr = naive.rates(genuine, impostor, naive.threshold(impostor, 0.1))[1]
        assert result.eer.replicates[number] == pytest.approx(naive.eer(genuine, impostor))
        assert result.fnmr.replicates[number] == pytest.approx(fnmr)


def test_a_replicates_safe_threshold_is_that_of_the_drawn_people():
    _, vectors = synthetic_faces(people=12, images=3, noise=1.2)
    people = np.repeat(range(12), 3)
    pairs, cosines = AllPairs(Templates.of(vectors), people, 12), naive.cosines(vectors, vectors)
    result = audit(pairs, {"g": people < 6}, fmr=0.1, replicates=4, seed=1)
    for number, copies in enumerate(intervals.person_weights(12, 4, 1)):
        drawn = [(p, c, i) for i, p in enumerate(people) for c in range(int(copies[p]))]
        both = list(itertools.combinations(drawn, 2))
        safe = max(
            naive.threshold([cosines[a[2], b[2]] for a, b in both if a[0] < b[0] < top], 0.1)
            for top in (6, 12)
        )
        fnmr = np.mean([cosines[a[2], b[2]] <= safe for a, b in both if a[:2] == b[:2]])
        found = [result.safe.threshold.replicates[number], result.safe.fnmr.replicates[number]]
        assert found == pytest.approx([safe, fnmr])


def test_lost_pairs_count_as_refused_and_leave_the_curve_alone():
    generator = np.random.default_rng(0)
    genuine, impostor = generator.normal(1.5, 1, 40), generator.normal(0, 1, 50)
    found = audit(listed(genuine, impostor), {}, fmr=0.1, lost=np.arange(90) < 7)
    whole = audit(listed([*genuine, *[-9] * 7], impostor), {}, fmr=0.1)
    assert (found.fnmr, found.safe.fnmr) == pytest.approx((whole.fnmr, whole.safe.fnmr))
    assert found.eer == pytest.approx(naive.eer(genuine, impostor))


def test_a_rate_resampled_from_peoples_errors_follows_the_full_bootstrap():
    pairs = simulated(np.random.default_rng(0), np.random.default_rng(1).normal(size=(2, 80)))
    copies = np.array(list(intervals.person_weights(80, 50, 0)))
    for rate, own, is_error in (
        ("fmr", next(pairs.impostors()), lambda scores: scores > 1.5),
        ("fnmr", pairs.genuine, lambda scores: scores <= 1.5),
    ):
        weights = [intervals.pair_weights(own, drawn) for drawn in copies]
        exact = [np.average(is_error(own.scores), weights=drawn) for drawn in weights]
        evidence = intervals.RateEvidence.of_errors(count_errors(pairs, [1.5])[rate])
        found = intervals.resample_rate(evidence, copies)
        assert np.std(found) == pytest.approx(np.std(exact), rel=0.25)
        assert np.corrcoef(found, exact)[0, 1] > (0.9 if rate == "fmr" else 0.9999)


@pytest.mark.parametrize("estimate", [0.43, 0.9])
def test_an_interval_holds_an_estimate_that_every_replicate_misses(estimate):
    found = intervals.Estimate(estimate, np.linspace(0.46, 0.76, 100))
    assert 0 < found.low < min(estimate, 0.47) and max(estimate, 0.75) < found.high <= 1


def test_fewer_edges_keep_the_curve_within_their_spacing(monkeypatch):
    generator = np.random.default_rng(0)
    pairs = listed(generator.normal(1, 1, 5000), generator.normal(0, 1, 5000))
    exact = measure_curve(pairs)
    monkeypatch.setattr(curves, "_EDGES", 500)
    monkeypatch.setattr(trials, "_SAMPLE", 3)
    rough = measure_curve(pairs)
    assert len(rough.edges) < 510
    assert (rough.eer, rough.auc) == pytest.approx((exact.eer, exact.auc), abs=2 / 500)
    assert threshold_at(pairs, rough, 0.01) == threshold_at(pairs, exact, 0.01)


def test_thinning_keeps_replicates_within_its_stated_error(monkeypatch):
    _, vectors = synthetic_faces(people=60, images=12, noise=1.2)
    pairs = AllPairs(Templates.of(vectors), np.repeat(range(60), 12), 60)
    drawn = []
    for kept in (10**9, 2000):
        monkeypatch.setattr(intervals, "KEPT", kept)
        drawn.append(intervals.estimate_eer(pairs, 20).replicates)
    assert 0 < np.abs(drawn[1] / drawn[0] - 1).max() < 4 / math.sqrt(2 * 2000)


def simulated(generator, effects, gain=0.0):
    """All pairs of people with an effect each: impostors are N(0, 1) and genuine N(2.5, 1)."""
    a, b = np.triu_indices(len(effects[0]), 1)
    own = np.repeat(np.arange(len(effects[0])), 6)
    impostor = 0.4 * (effects[0][a] + effects[0][b]) + 0.68**0.5 * generator.normal(size=len(a))
    genuine = 2.5 + gain + 0.6 * effects[1][own] + 0.8 * generator.normal(size=len(own))
    pairs = Pairs(np.append(genuine, impostor), np.append(own, a), np.append(own, b))
    return ListedPairs(pairs, pairs.a == pairs.b, len(effects[0]))


@pytest.mark.slow
def test_intervals_cover_the_truth_and_equal_models_are_not_told_apart():
    cut = stats.norm.isf(0.1)
    eer = stats.norm.sf(1.25)
    truth = eer, stats.norm.cdf(2.5 - cut), cut, eer
    generator, covered, told_apart = np.random.default_rng(0), [], []
    for trial in range(100):
        effects, results = generator.normal(size=(2, 80)), []
        for _ in "ab":
            pairs = simulated(generator, effects)
            half = {"half": (pairs.pairs.a < 40) & (pairs.pairs.b < 40)}
            found = audit(pairs, half, fmr=0.1, replicates=60, seed=trial)
            results.append(
                [found.eer, found.tar_at_fmr["1e-01"], found.threshold, found.groups["half"].eer]
            )
        first, second = results
        covered.append(
            [own.low <= true <= own.high for own, true in zip(first, truth, strict=True)]
        )
        changes = map(paired_difference, map(Runs.of, first), map(Runs.of, second))
        told_apart.append([change.p < 0.05 for change in changes])
    assert all(0.88 <= share <= 0.99 for share in np.mean(covered, 0))
    assert np.mean(told_apart, 0).max() <= 0.08


def test_a_real_difference_is_found():
    generator = np.random.default_rng(0)
    effects = generator.normal(size=(2, 80))
    results = [
        audit(simulated(generator, effects, gain), {}, fmr=0.1, replicates=100) for gain in (0, 0.6)
    ]
    found = paired_difference(*(Runs.of(result.eer) for result in results))
    assert found.low < stats.norm.sf(1.55) - stats.norm.sf(1.25) < found.high < 0


def test_with_no_sampling_noise_seeds_get_welchs_test():
    a, b = np.array([0.1, 0.12, 0.11]), np.array([0.13, 0.12, 0.16])
    found = paired_difference(*(Runs(values, np.tile(values[:, None], 50)) for values in (a, b)))
    assert found.p == pytest.approx(stats.ttest_ind(a, b, equal_var=False).pvalue)
