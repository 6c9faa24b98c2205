"""How often `evaluate`'s verdict is wrong, on people of known rates: [RUNS [EMBEDDINGS.npz]].

With a file, a run draws 300 of its people, and the truth is the rate of all of them. Without one,
a score is its people's effect plus the pair's own noise. The larger the people's share of its
variance, the fewer people make all the errors. A person has 1, 3, 10 or 45 genuine pairs.
"""

import sys
from pathlib import Path
from statistics import NormalDist

import numpy as np

from lface_tf.evaluation.verdict import judge, overall
from lface_tf.formats.embeddings import read_embeddings
from lface_tf.formats.paths import person_of
from lface_tf.metrics.curve import measure_curve, threshold_at
from lface_tf.metrics.tallies import tally_errors
from lface_tf.metrics.templates import Templates
from lface_tf.metrics.trials import AllPairs, ListedPairs, Pairs, first_of_each

CASES = (("fnmr", 100, 0.2), ("fnmr", 800, 0.02), ("fmr", 20, 0.1), ("fmr", 120, 0.01))
SHARES = (0, 0.5, 0.95)


def simulate(
    generator: np.random.Generator, rate: str, people: int, truth: float, share: float
) -> ListedPairs:
    """Pairs whose true rate at a threshold of 0 is `truth`."""
    effects = generator.normal(size=people)
    if rate == "fnmr":
        a = b = np.repeat(np.arange(people), generator.choice([1, 3, 10, 45], people))
        own, sign = effects[a], -1
    else:
        a, b = np.triu_indices(people, 1)
        own, sign = (effects[a] + effects[b]) / 2**0.5, 1
    scores = share**0.5 * own + (1 - share) ** 0.5 * generator.normal(size=len(a))
    return ListedPairs(Pairs(sign * (scores + NormalDist().inv_cdf(truth)), a, b), a == b, people)


def how_often(
    verdict: str, rate: str, people: int, limit: float, share: float, times: float, runs: int
) -> float:
    """The share of `runs` with that verdict, for a model whose true rate is `times` the limit."""
    generator, found = np.random.default_rng(0), 0
    limits = (None, limit) if rate == "fnmr" else (limit, None)
    for _ in range(runs):
        checks = judge(simulate(generator, rate, people, times * limit, share), {}, 0, *limits)
        found += overall(check["verdict"] for check in checks) == verdict
    return found / runs


def real_people(file: Path, runs: int) -> None:
    """Up to ten images each, at the threshold for an FMR of 0.1%."""
    faces, generator = read_embeddings(file), np.random.default_rng(0)
    names, people = np.unique([*map(person_of, faces.paths)], return_inverse=True)
    rows = first_of_each(people, 10)
    everyone = AllPairs(Templates.of(faces.vectors[rows]), people[rows], len(names))
    threshold = threshold_at(everyone, measure_curve(everyone), 1e-3)
    truth, checks = np.array(tally_errors(everyone, [threshold]).rates_at(0)), []
    for _ in range(runs):
        drawn = everyone.within(np.isin(people[rows], generator.choice(len(names), 300, False)))
        checks += judge(drawn, {}, threshold, *truth)
    for rate, value in zip(("fmr", "fnmr"), truth, strict=True):
        found = [check["verdict"] for check in checks if check["rate"] == rate]
        meets, fails = (found.count(verdict) / runs for verdict in ("meets", "fails"))
        print(f"{rate} at its limit of {value:.2%}: meets {meets:.1%}, fails {fails:.1%}")


def simulated_people(runs: int) -> None:
    print("Rate People Limit Share | just outside: meets | just inside: fails | a fifth: meets")
    for case in ((*case, share) for case in CASES for share in SHARES):
        asked = (("meets", 1.001, runs), ("fails", 0.999, runs // 4), ("meets", 0.2, runs // 10))
        shares = (f"{how_often(verdict, *case, times, n):.1%}" for verdict, times, n in asked)
        print(*case, "|", " | ".join(shares), flush=True)


if __name__ == "__main__":
    runs = int(sys.argv[1]) if sys.argv[1:] else 2000
    real_people(Path(sys.argv[2]), runs) if sys.argv[2:] else simulated_people(runs)
