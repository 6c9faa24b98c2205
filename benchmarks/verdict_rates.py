"""How often `evaluate`'s verdict is wrong, on people of known rates: [RUNS [EMBEDDINGS.npz]].

With a file, a run draws 300 of its people, and the truth is the rate of all of them. Without one,
a score is its people's effect plus the pair's own noise. The larger the people's share of its
variance, the fewer people make all the errors. A person has 1, 3, 10 or 45 genuine pairs.
"""

import logging
import sys
from pathlib import Path
from statistics import NormalDist

import numpy as np

import lface_tf as lf
from lface_tf.audit.groups import labelled_rows
from lface_tf.audit.settings import RateLimits
from lface_tf.audit.verdict import judge
from lface_tf.formats.embeddings import read_embeddings
from lface_tf.formats.folders import person_of
from lface_tf.metrics.pairs import AllPairs, ListedPairs, Pairs, first_of_each, join
from lface_tf.metrics.rates import count_errors, measure_curve, threshold_at
from lface_tf.metrics.templates import Templates

# What is limited, the group's people, and the rate at the limit. For a ratio it is the others'.
CASES = (
    ("fnmr", 100, 0.2),
    ("fnmr", 800, 0.02),
    ("fmr", 20, 0.1),
    ("fmr", 120, 0.01),
    ("group_fnmr", 300, 0.05),
    ("fnmr_ratio", 100, 0.2),
    ("fnmr_ratio", 800, 0.05),
    ("fmr_ratio", 40, 0.1),
    ("fmr_ratio", 120, 0.01),
)
SHARES, RATIO = (0, 0.5, 0.95), 1.25
TRICKS = ("none", "copies", "near copies", "copied folders", "split folders")


def simulate(
    generator: np.random.Generator, rate: str, people: int, truth: float, share: float
) -> Pairs:
    """Pairs whose true rate at a threshold of 0 is `truth`."""
    effects = generator.normal(size=people)
    if rate == "fnmr":
        a = b = np.repeat(np.arange(people), generator.choice([1, 3, 10, 45], people))
        own, sign = effects[a], -1
    else:
        a, b = np.triu_indices(people, 1)
        own, sign = (effects[a] + effects[b]) / 2**0.5, 1
    scores = share**0.5 * own + (1 - share) ** 0.5 * generator.normal(size=len(a))
    return Pairs(sign * (scores + NormalDist().inv_cdf(truth)), a, b)


def checks_of(trials, limits, threshold=0, groups=None, lost=None):
    """`groups` are the masks of one column's values, and `lost` their pairs that got no score."""

    def errors(name):
        found = count_errors(trials.within(groups[name]) if name else trials, [threshold])
        return (
            found | {"fnmr": found["fnmr"].with_lost(lost[name])} if name in (lost or {}) else found
        )

    columns = [{name: errors(name) for name in groups}] if groups else []
    return judge(labelled_rows(errors(None), columns, {"g": "label"}, 0), limits)


def one_verdict(
    generator: np.random.Generator, case: str, people: int, level: float, share: float, times: float
) -> str:
    """The verdict on one rate, whose true value is `times` its limit."""
    rate = "fnmr" if "fnmr" in case else "fmr"
    if case == rate:
        pairs = simulate(generator, rate, people, times * level, share)
        limits = RateLimits(max_fnmr=level) if rate == "fnmr" else RateLimits(max_group_fmr=level)
        return checks_of(ListedPairs(pairs, pairs.a == pairs.b, people), limits)[0].verdict
    # The group has a third of the people.
    if case == "group_fnmr":
        limits, truth, others = RateLimits(max_group_fnmr=level), times * level, level / 5
    else:
        weight = 1 / 3 if rate == "fnmr" else (people - 1) / (5 * people - 3)
        ratio, limits, others = times * RATIO, RateLimits(max_group_ratio=RATIO), level
        truth = others * ratio * (1 - weight) / (1 - ratio * weight)
    own = simulate(generator, rate, people, truth, share)
    rest = simulate(generator, rate, 2 * people, others, share)
    pairs = join([own, Pairs(rest.scores, rest.a + people, rest.b + people)])
    lost = {}
    if case == "group_fnmr":  # Half of the refusals are missed faces, which get no score.
        missed = (pairs.scores <= 0) & (generator.random(len(pairs.a)) < 0.5)
        counts = pairs.where(missed).per_person(3 * people)
        lost = {None: counts, "g": counts * (np.arange(3 * people) < people)}
        pairs = pairs.where(~missed)
    column = {"g": pairs.a < people, "not g": pairs.a >= people}
    trials = ListedPairs(pairs, pairs.a == pairs.b, 3 * people)
    checks = {
        check.rate: check for check in checks_of(trials, limits, 0, column, lost) if check.group
    }
    return checks[case.removeprefix("group_")].verdict


def how_often(
    verdict: str, case: str, people: int, level: float, share: float, times: float, runs: int
) -> float:
    """The share of `runs` with that verdict, for a model whose true rate is `times` the limit."""
    generator = np.random.default_rng(0)
    found = [one_verdict(generator, case, people, level, share, times) for _ in range(runs)]
    return found.count(verdict) / runs


def faces(generator: np.random.Generator, people: int, photos: int) -> np.ndarray:
    """(people, photos, 128). Some people's photos are far noisier than others'."""
    noise = generator.lognormal(-0.5, 0.3, (people, 1, 1))
    centres = generator.normal(size=(people, 1, 128))
    return centres + noise * generator.normal(size=(people, photos, 128))


def how_often_a_trick_passes(trick: str, runs: int, people: int = 60) -> float:
    """The model's true FNMR is at its limit of 20%, and the trick pads the photos or the people."""
    generator = np.random.default_rng(0)
    many = Templates.of(faces(generator, 20_000, 2).reshape(-1, 128))
    threshold = np.quantile(many.pair_scores(*np.arange(40_000).reshape(-1, 2).T), 0.2)
    passed = 0
    for _ in range(runs):
        photos = faces(generator, people, 8 if trick == "split folders" else 2)
        if trick.endswith("copies"):
            photos = np.tile(photos, (1, 4, 1))
            photos += generator.normal(0, 0.1 if trick == "near copies" else 0, photos.shape)
        elif trick == "copied folders":
            photos = np.tile(photos, (4, 1, 1))
        elif trick == "split folders":
            photos = photos.reshape(-1, 2, 128)
        owners = [f"{person:04d}" for person in range(len(photos)) for _ in photos[0]]
        options = {"threshold": threshold, "max_fnmr": 0.2, "bootstrap": 0}
        passed += lf.audit(photos.reshape(-1, 128), owners, **options).verdict == "meets"
    return passed / runs


def real_people(file: Path, runs: int) -> None:
    """Up to ten images each, at the threshold for an FMR of 0.1%."""
    embedded, generator = read_embeddings(file), np.random.default_rng(0)
    names, people = np.unique([*map(person_of, embedded.paths)], return_inverse=True)
    rows = first_of_each(people, 10)
    everyone = AllPairs(Templates.of(embedded.vectors[rows]), people[rows], len(names))
    threshold = threshold_at(everyone, measure_curve(everyone), 1e-3)
    truth, checks = [own.rates[0] for own in count_errors(everyone, [threshold]).values()], []
    for _ in range(runs):
        drawn = everyone.within(np.isin(people[rows], generator.choice(len(names), 300, False)))
        checks += checks_of(drawn, RateLimits(*truth), threshold)
    for rate, value in zip(("fmr", "fnmr"), truth, strict=True):
        found = [check.verdict for check in checks if check.rate == rate]
        meets, fails = (found.count(verdict) / runs for verdict in ("meets", "fails"))
        print(f"{rate} at its limit of {value:.2%}: meets {meets:.1%}, fails {fails:.1%}")


def simulated_people(runs: int) -> None:
    print("Limit People Rate Share | just outside: meets | just inside: fails | well inside: meets")
    for case in ((*case, share) for case in CASES for share in SHARES):
        good = 1 / RATIO if "ratio" in case[0] else 0.2  # An equal rate, or a fifth of the limit.
        asked = (("meets", 1.001, runs), ("fails", 0.999, runs // 4), ("meets", good, runs // 10))
        shares = (f"{how_often(verdict, *case, times, n):.1%}" for verdict, times, n in asked)
        print(*case, "|", " | ".join(shares), flush=True)
    for trick in TRICKS:
        print(f"At the limit, {trick}: meets {how_often_a_trick_passes(trick, runs // 10):.1%}")


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    runs = int(sys.argv[1]) if sys.argv[1:] else 2000
    real_people(Path(sys.argv[2]), runs) if sys.argv[2:] else simulated_people(runs)
