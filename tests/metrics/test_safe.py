"""The safe threshold against a naive search."""

import itertools

import naive
import numpy as np
import pytest
from audits import performance
from samples import synthetic_faces

from lface_tf.metrics.pairs import ListedPairs, Pairs


@pytest.mark.parametrize("decimals", [1, 7])
def test_it_is_the_lowest_threshold_at_which_every_group_is_within_the_target(decimals):
    _, vectors = synthetic_faces(people=20, images=3)
    people = np.repeat(range(20), 3)
    a, b = np.array(list(itertools.combinations(range(60), 2))).T
    scores, same = naive.cosines(vectors, vectors)[a, b].round(decimals), people[a] == people[b]
    members = {"crowded": people < 10, "sparse": people >= 10, "tiny": people < 3}
    groups = {name: mask[a] & mask[b] for name, mask in members.items()}
    trials = ListedPairs(Pairs(scores, people[a], people[b]), same, 20)
    found = performance(trials, groups, 0.05).safe

    sets = [scores[~same], *(scores[~same & groups[name]] for name in ("crowded", "sparse"))]
    lowest = min(cut for cut in scores if all(np.mean(own > cut) <= 0.05 for own in sets))
    assert (found.threshold, found.fnmr) == (lowest, np.mean(scores[same] <= lowest))
    assert (found.set_by, found.worst_group, found.left_out) == ("crowded", "crowded", ["tiny"])
    shared = naive.threshold(sets[0], 0.05)
    assert found.worst_over_target == pytest.approx(np.mean(sets[1] > shared) / 0.05)

    easy = performance(trials, {"easy": scores < shared}, 0.05).safe
    assert (easy.threshold, easy.set_by) == (shared, None)
