"""Score calibration and thresholds that need no demographic labels.

Start at `calibration.py`. It fits one of the `methods` to a cohort (`fitting`), after it has found
who is who (`linking`). The result is a threshold and one of the `formulas`, which makes
templates. `monitor` later checks that threshold on nameless traffic.
"""
