"""Neighbourhoods of look-alikes, against plain loops, and the groups found among them."""

import itertools

import numpy as np
import pytest

from lface_tf.metrics import lookalikes
from lface_tf.metrics.intervals import RateEvidence
from lface_tf.metrics.lookalikes import GenuineScores, Population, find_groups
from lface_tf.metrics.templates import Templates, unit


def small(seed):
    generator = np.random.default_rng(seed)
    vectors, offsets = unit(generator.normal(size=(60, 4))), generator.normal(0, 0.1, 60)
    population = Population(Templates(vectors, offsets), generator.integers(25, size=60))
    return population, generator.random(60) < 0.7, generator


def impostor_scores(population, faces, people):
    vectors, offsets = population.templates
    return sorted(
        vectors[a] @ vectors[b] - (offsets[a] + offsets[b]) / 2
        for a, b in itertools.combinations(faces, 2)
        if people[a] != people[b]
    )[::-1]


def test_a_neighbourhood_is_the_nearest_faces_and_its_radius_reaches_the_other_half():
    looks = unit(np.random.default_rng(0).normal(size=(200, 5)))
    among = np.arange(200) % 2 == 0
    masks = lookalikes.draw(looks, np.random.default_rng(1), 0.1, 100, among)
    expected = set()
    for centre in looks[among]:
        radius = sorted(centre @ look for look in looks[among])[-10]
        expected.add(tuple(centre @ look >= radius - 1e-12 for look in looks))
    assert set(map(tuple, masks)) == expected


@pytest.mark.parametrize("seed", range(5))
def test_a_tail_gives_the_rate_and_the_thresholds_of_all_the_pairs(seed, monkeypatch):
    monkeypatch.setattr(lookalikes, "_BLOCK_ROWS", 16)
    population, members, generator = small(seed)
    faces, people = np.flatnonzero(members), population.people
    scores, tail = impostor_scores(population, faces, people), population.tail(members, 0.3, 0.03)
    assert tail.evidence(0.3).rate == pytest.approx(np.mean(np.array(scores) > 0.3))
    assert tail.fmrs(np.array([0.5]))[0] == pytest.approx(np.mean(np.array(scores) > 0.5))
    assert tail.threshold(0.03) == pytest.approx(scores[int(0.03 * len(scores))], abs=1e-6)

    copies = generator.poisson(1, (population.num_people, 3))
    for column, found in zip(copies.T, tail.resampled_thresholds(0.03, copies), strict=True):
        scores = impostor_scores(population, np.repeat(faces, column[people[faces]]), people)
        assert found == pytest.approx(scores[int(0.03 * len(scores))], abs=1e-6)


@pytest.mark.parametrize("seed", range(5))
def test_a_genuine_pair_counts_for_each_of_its_faces_that_is_inside(seed):
    population, members, generator = small(seed)
    measured, (vectors, offsets) = generator.random(60) < 0.9, population.templates
    refused = [
        vectors[a] @ vectors[b] - (offsets[a] + offsets[b]) / 2 <= 0.1
        for a, b in itertools.permutations(np.flatnonzero(measured), 2)
        if members[a] and population.people[a] == population.people[b]
    ]
    errors = GenuineScores.of(population, measured).refusals(members, np.array([0.1]))
    evidence = RateEvidence.of_errors(errors)
    assert (evidence.errors, evidence.pairs) == (sum(refused), len(refused))


def planted(seed, share):
    """600 people, of whom the first `share` look alike and are crowded together."""
    generator, people = np.random.default_rng(seed), np.arange(1200) // 2
    inside = people < 600 * share
    vectors = generator.normal(size=(600, 32))[people] + generator.normal(0, 0.4, (1200, 32))
    looks = generator.normal(size=(600, 16))[people] + generator.normal(0, 0.4, (1200, 16))
    vectors[inside, 0] += 5
    looks[inside, 0] += 8
    return Population(Templates.of(vectors), people), unit(looks), inside


@pytest.mark.parametrize("seed", range(3))
def test_a_planted_group_is_found_once(seed):
    population, looks, inside = planted(seed, 0.06)
    (found,) = find_groups(population, looks, np.ones(1200, bool), 0.4, seed)
    assert inside[found.members].mean() > 0.8
    assert found.evidence.rate > 0.3
    assert found.evidence.people < 0.75 * len(set(population.people[found.members]))


@pytest.mark.parametrize("seed", range(3))
def test_nothing_is_found_where_looks_say_nothing_of_the_matches(seed):
    population, looks, _ = planted(seed, 0.06)
    others = np.random.default_rng(seed).permutation(600)[population.people]
    assert not find_groups(population, looks[2 * others], np.ones(1200, bool), 0.4, seed)
