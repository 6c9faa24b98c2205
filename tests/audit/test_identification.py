"""1:N rates against naive loops."""

import itertools

import naive
import numpy as np
import pytest
from audits import crowd

from lface_tf.audit import identification
from lface_tf.audit.identification import Search, identify
from lface_tf.metrics.intervals import person_weights
from lface_tf.metrics.templates import Templates


def test_rates_replicates_and_growth_match_naive_loops(monkeypatch):
    monkeypatch.setattr(identification, "_BLOCK", 1)
    vectors, people, groups = crowd(people=24, noise=1.0)
    gallery = range(0, 24, 3)
    enrolled = np.isin(people, gallery) & (np.arange(96) % 4 <= people % 2)  # One or two each.
    search = Search(Templates.of(vectors), people, 24, enrolled, ~enrolled, groups)
    found = identify(search, 0.2, replicates=2, seed=3)
    cosines = naive.cosines(vectors, vectors)
    scores = {
        probe: {p: cosines[probe, enrolled & (people == p)].max() for p in gallery}
        for probe in np.flatnonzero(~enrolled)
    }

    def expected(probes):
        best = {probe: max(scores[probe].values()) for probe in probes}
        cut = naive.threshold([best[i] for i in probes if people[i] not in gallery], 0.2)
        rates = {("threshold",): cut}
        for key, mask in {(): ~enrolled, ("groups", "crowded"): groups["crowded"]}.items():
            known = [i for i in probes if mask[i] and people[i] in gallery]
            right = {i: scores[i][people[i]] == best[i] for i in known}
            rates[*key, "rank1"] = np.mean([right[i] for i in known])
            rates[*key, "fnir"] = np.mean([not right[i] or best[i] <= cut for i in known])
            rates[*key, "fpir"] = np.mean(
                [best[i] > cut for i in probes if mask[i] and i not in known]
            )
        return rates

    def measured(draw):
        rates = {("threshold",): found.threshold}
        for key, own in {(): found, ("groups", "crowded"): found.groups["crowded"]}.items():
            rates |= {(*key, name): getattr(own, name) for name in ("rank1", "fnir", "fpir")}
        return {key: [own, *own.replicates][draw] for key, own in rates.items()}

    whole = expected(list(scores))
    assert measured(0) == pytest.approx(whole)
    assert 0 < whole["fnir",] < 1
    for number, copies in enumerate(person_weights(24, 2, 3), 1):
        drawn = expected([i for i in scores for _ in range(int(copies[people[i]]))])
        assert measured(number) == pytest.approx(drawn)
    assert list(dict(found.growth)) == [1, 3, 8]
    for size, fpir in found.growth:
        admitted = [
            max(own[p] for p in some) > whole["threshold",] + 1e-7
            for some in itertools.combinations(gallery, size)
            for probe, own in scores.items()
            if people[probe] not in gallery
        ]
        assert fpir == pytest.approx(np.mean(admitted))


def test_a_tie_is_wrong_and_no_strangers_give_no_threshold():
    people, enrolled = np.array([0, 1, 0, 1]), np.array([True, True, False, False])
    found = identify(Search(Templates.of(np.ones((4, 2))), people, 2, enrolled, ~enrolled, {}), 0.1)
    assert found.rank1 == 0
    assert np.isnan([found.threshold, found.fpir, found.fnir]).all()
