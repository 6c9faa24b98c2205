"""Writes the lists for the audit of the family photos, Families in the Wild (Robinson et al.).

    python benchmarks/family_lists.py PHOTOS LABELS OUTPUT

PHOTOS holds <family>/<member>/<photo>. LABELS holds `FIW_val_positive.txt` and
`FIW_val_choose_positive.txt`, with the races that Peng, Chang and Lai labelled (KFC, BMVC 2023).
A family takes its commonest label. The test is the first four photos of each member of a labelled
family, and the cohort the first two of the other families' members.
"""

import collections
import re
import sys
from pathlib import Path

RACES = {"A": "Asian", "AA": "African", "C": "Caucasian", "I": "Indian"}
COHORT_SIZE = 3402


def races(labels):
    votes = collections.defaultdict(collections.Counter)
    for name in ("FIW_val_positive.txt", "FIW_val_choose_positive.txt"):
        for line in (labels / name).read_text().splitlines():
            for family in re.findall(r"/(F\d{4})/", line):
                votes[family][line.split()[-1]] += 1
    return {family: RACES[count.most_common(1)[0][0]] for family, count in votes.items()}


if __name__ == "__main__":
    photos, labels, output = map(Path, sys.argv[1:])
    race, test, cohort = races(labels), [], []
    for member in sorted(photos.glob("*/*/")):
        paths = [path.relative_to(photos).as_posix() for path in sorted(member.glob("*.jpg"))]
        if member.parent.name in race:
            test += paths[:4]
        else:
            cohort += paths[:2]
    output.mkdir(parents=True, exist_ok=True)
    (output / "family_test.txt").write_text("\n".join(test) + "\n")
    (output / "family_cohort.txt").write_text("\n".join(cohort[:COHORT_SIZE]) + "\n")
    rows = [f"{path},{race[path.split('/')[0]]}\n" for path in test]
    (output / "family_races.csv").write_text("path,race\n" + "".join(rows))
