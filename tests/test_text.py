"""Rates in words, and progress in a log."""

import re

import numpy as np
import pytest

from lface_tf import progress
from lface_tf.text import one_in, percent, times


@pytest.mark.parametrize(
    ("form", "value", "text"),
    [
        (one_in, 0, "none seen"),
        (one_in, 1e-3, "1 in 1,000"),
        (one_in, 0.0825, "1 in 12.1"),
        (one_in, 0.999, "99 in 100"),
        (one_in, 1, "all"),
        (one_in, np.nan, "unknown"),
        (percent, 1.234e-12, "0.000000000123%"),
        (percent, 0.009999, "1%"),
        (percent, 1, "100%"),
        (times, 113.2, "113×"),
        (times, 99.97, "100×"),
        (times, 10, "10×"),
    ],
)
def test_a_number_is_written_without_an_exponent(form, value, text):
    assert form(value) == text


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
