"""The spread of people and the worst tenth, against naive loops and people of known error."""

import itertools

import naive
import numpy as np
import pytest
from scipy import stats

from lface_tf.metrics import pairs as trials_module
from lface_tf.metrics.fairness import individuals
from lface_tf.metrics.intervals import interval, person_weights
from lface_tf.metrics.pairs import AllPairs
from lface_tf.metrics.templates import Templates


def test_the_spread_is_the_covariance_over_every_way_to_halve(monkeypatch):
    monkeypatch.setattr(trials_module, "_ROWS", 3)
    generator = np.random.default_rng(0)
    people = np.repeat(range(14), [1, 3, *[4, 5, 6] * 4])
    noise = np.linspace(0.2, 2, 14)[people, None] * generator.normal(size=(len(people), 8))
    vectors = generator.normal(size=(14, 8))[people] + noise
    found = individuals(AllPairs(Templates.of(vectors), people, 14))
    cosines = naive.cosines(vectors, vectors).astype(np.float32)

    def error(photos):
        genuine = [cosines[pair] for pair in itertools.combinations(photos, 2)]
        impostor = cosines[list(photos)][:, people != people[photos[0]]]
        return np.mean(naive.rates(genuine, impostor, found.threshold))

    both, whole = [], []
    for own in (np.flatnonzero(people == person).tolist() for person in range(2, 14)):
        halves = itertools.combinations(own, len(own) // 2)
        both.append(np.mean([error(h) * error([i for i in own if i not in h]) for h in halves]))
        whole.append(error(own))
    variance = np.mean(both) - np.mean([a * b for a, b in itertools.permutations(whole, 2)])
    assert found.figures()["spread"] == pytest.approx(variance**0.5)
    assert found.errors[np.argsort(found.people)] == pytest.approx(whole)
    pairs = np.triu(people[:, None] == people, 1), people[:, None] < people
    fmr, fnmr = naive.rates(*(cosines[mask] for mask in pairs), found.threshold)
    assert fmr == pytest.approx(fnmr, abs=0.01)


def people_of_known_error(generator, people, photos, unequal):
    """A genuine pair scores 1 less its two photos' noise, and no impostor comes near.

    Each photo's noise is N(its person's level, 1), so a pair fails with a known chance.
    """
    levels = unequal * generator.normal(size=people)
    ids = np.repeat(range(people), photos)
    offsets = (levels[ids] + generator.normal(size=len(ids))) / 50
    return AllPairs(Templates(np.eye(people)[ids], offsets), ids, people)


def true_errors(unequal):
    levels = unequal * stats.norm.ppf(np.linspace(0, 1, 20_001)[1:-1])
    return stats.norm.sf(1, levels, 0.5**0.5) / 2


@pytest.mark.parametrize("unequal", [0, 0.7])
def test_noise_is_not_taken_for_inequality(unequal):
    generator, truth = np.random.default_rng(0), true_errors(unequal)
    found = [individuals(people_of_known_error(generator, 200, 4, unequal), 0.98) for _ in range(8)]
    assert np.mean([f.errors.std() for f in found]) > truth.std() + 0.035
    assert np.mean([f.figures()["spread"] for f in found]) == pytest.approx(truth.std(), abs=0.012)
    worst = np.mean([f.figures()["worst_tenth"] for f in found])
    if unequal:  # Half a person's photos find the worst imperfectly, so it never overstates.
        assert 1.8 * truth.mean() < worst < truth[-2000:].mean()
    else:
        assert worst == pytest.approx(truth.mean(), abs=0.02)


def test_the_spreads_interval_covers_the_truth():
    generator, truth, covered = np.random.default_rng(0), true_errors(0.7).std(), []
    for seed in range(40):
        found = individuals(people_of_known_error(generator, 80, 6, 0.7), 0.98)
        drawn = [found.figures(copies)["spread"] for copies in person_weights(80, 60, seed)]
        low, high = interval(np.array(drawn))
        covered.append(low <= truth <= high)
    assert np.mean(covered) >= 0.85


def test_too_few_photos_give_no_figure():
    found = individuals(people_of_known_error(np.random.default_rng(0), 30, 3, 1))
    assert np.isnan([*found.figures().values()]).all()
