"""The registry of heads, and the settings that read it."""

import numpy as np
import pytest
from samples import TINY, last_checkpoint, python, read_rows

import lface_tf as lf
from lface_tf.heads.registry import HEADS, register_head
from lface_tf.training.settings import HeadOptions


class Powered(lf.MarginHead):
    def __init__(self, num_classes, power=1, **kwargs):
        super().__init__(num_classes, **kwargs)
        self.power = power

    def target_entries(self, batch):
        return batch.target - 0.2 * batch.target**self.power


@pytest.fixture
def powered():
    register_head("powered", Powered, ["power"])
    yield
    HEADS.pop("powered", None)


@pytest.mark.slow
def test_reading_it_loads_no_framework():
    program = """
import sys
from lface_tf.training.settings import HeadOptions
assert HeadOptions(head="cosface", gamma=3).head_warnings()
assert not {"keras", "tensorflow"} & set(sys.modules)
"""
    python("-c", program)


@pytest.mark.parametrize("name", list(HEADS))
@pytest.mark.parametrize(("option", "value"), [("gamma", 3.0), ("h", 0.5), ("confidence", "base")])
def test_an_option_takes_effect_or_draws_a_warning(name, option, value):
    def effect(settings):
        return settings.new_head(4).get_config(), settings.gamma_and_h()

    default, changed = HeadOptions(head=name), HeadOptions(head=name, **{option: value})
    assert not default.head_warnings()
    named = [f"`{option}`"] if effect(changed) == effect(default) else []
    assert [warning.split()[0] for warning in changed.head_warnings()] == named


@pytest.mark.parametrize("name", list(HEADS))
def test_every_head_takes_the_shared_settings(name):
    head = HeadOptions(head=name, scale=7, sample_rate=0.5, lookalike=0.1).new_head(4)
    assert (head.scale, head.sample_rate, head.lookalike) == (7, 0.5, 0.1)


def test_a_head_from_outside_has_options_of_its_own(powered):
    settings = HeadOptions(head="powered", margin=0.1, head_options=" power = 2, depth=1E-1,")
    assert settings.new_head(4).power == 2
    assert [warning.split()[0] for warning in settings.head_warnings()] == ["`margin`", "depth"]


def test_a_subclass_of_the_papers_head_takes_gamma_unasked(powered):
    assert HeadOptions(head="powered").gamma_and_h() == (0, 1)
    register_head("powered", type("Mine", (lf.FairClassMargin,), {}))
    settings = HeadOptions(head="powered", gamma=3, h=0.5)
    assert settings.gamma_and_h() == (3, 0.5) and not settings.head_warnings()


@pytest.mark.parametrize(
    "text", ["power", "power=two", "power=nan", "power=1,power=2", "margin=.1"]
)
def test_an_own_option_that_cannot_be_read_is_refused(powered, text):
    with pytest.raises(lf.LfaceError, match="`head_options`"):
        HeadOptions(head="powered", head_options=text)


@pytest.mark.parametrize("name", ["arcface", "", "My Head"])
def test_a_name_that_is_taken_or_cannot_be_typed_is_refused(name):
    with pytest.raises(lf.LfaceError, match="name"):
        register_head(name, Powered)


@pytest.mark.slow
def test_a_head_from_outside_trains(powered, prepared, tmp_path, lface):
    command = ("train", f"--data={prepared}", f"--run_dir={tmp_path}/run", *TINY, "--epochs=2")
    said = lface(*command, "--head=powered", "--head_options=power=2", "--lookalike=.1", "--h=0")
    assert said.count("--h has no effect with --head=powered") == 1
    first, last = (float(row["loss"]) for row in read_rows(tmp_path / "run/history.csv"))
    assert last < first and last_checkpoint(tmp_path / "run")["head/isolation"].any()
    del HEADS["powered"]
    assert lf.load_model(tmp_path / "run").embed(np.zeros((2, 32, 32, 3), "u1")).shape == (2, 16)
