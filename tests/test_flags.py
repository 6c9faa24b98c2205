"""Flags, flagfiles, help, and what the commands leave unimported."""

import dataclasses
import logging

import pytest
from manual import PAGE, flags_page
from samples import ROOT, python, save_embeddings, synthetic_faces, write

import lface_tf as lf
from lface_tf.cli import COMMANDS
from lface_tf.errors import LfaceError
from lface_tf.flags import flagfile_text, parse
from lface_tf.training.settings import TrainConfig

BASE = ["--data=demo", "--run_dir=out"]


def from_file(tmp_path, text, *argv):
    return parse(TrainConfig, [*BASE, *argv, f"--flagfile={write(tmp_path / 'a.flags', text)}"])[0]


@pytest.mark.parametrize(
    "text",
    [
        "--epochs=3\n--xla=false\n--head=arcface\n",
        "\ufeff--epochs=3\r\n--noxla\r\n\r\n--head=ArcFace",
        "  # indented\n\t--epochs 3 \n// other\n--xla False\n--head = 'arcface'\n",
    ],
)
def test_flagfiles_as_people_write_them(tmp_path, text):
    config = from_file(tmp_path, text)
    assert (config.epochs, config.xla, config.head) == (3, False, "arcface")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\nepochs=3", "line 2: expected --name=value"),
        ("--init_from=a # why", "line 1: put each flag and each comment"),
        ("--init_from=a --epochs=3", "line 1: put each flag"),
        ("--epochs=3\n--epochs=4", "line 2: --epochs is also on line 1"),
        ("--epoch=3", "line 1: Unknown flag --epoch. Did you mean --epochs"),
        ("--epochs=0", "line 1: `epochs` must be at least 1"),
        ("--epochs", "needs a whole number"),
        ("--gamma=nan", "finite"),
        ("--margin=0,3", "needs a number"),
        ("--head=sphere", "must be one of"),
        ("--flagfile=a.flags", "includes itself"),
        ("--epochs=3".encode("utf-16"), "Save it as UTF-8"),
    ],
)
def test_no_flagfile_line_is_ignored(tmp_path, text, message):
    with pytest.raises(LfaceError, match=message):
        from_file(tmp_path, text)


def test_the_command_line_beats_a_file_which_beats_the_file_it_includes(tmp_path):
    write(tmp_path / "base/b.flags", "--epochs=1\n--seed=1\n--gamma=1")
    config = from_file(tmp_path, "--seed=2\n--epochs=2\n--flagfile=base/b.flags", "--epochs", "3")
    assert (config.epochs, config.seed, config.gamma) == (3, 2, 1)


def test_a_switch_followed_by_a_word_is_refused():
    with pytest.raises(LfaceError, match="Unexpected argument 'False'"):
        parse(TrainConfig, [*BASE, "--xla", "False"])


def test_written_flags_read_back(tmp_path):
    config = TrainConfig(data='my "new" #1 photos', run_dir="C:\\runs\\a", mirror=True, margin=0.25)
    path = write(tmp_path / "a.flags", flagfile_text(dataclasses.asdict(config)))
    assert parse(TrainConfig, [f"--flagfile={path}"])[0] == config


@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("*.flags")), ids=lambda p: p.name)
def test_shipped_configs_parse_and_open_with_their_command(path):
    first_line = path.read_text().partition("\n")[0].replace("python train.py", "lface train")
    _, _, command, *flags = first_line.split()
    assert flags[0] == f"--flagfile=configs/{path.name}"
    config, _ = parse(COMMANDS[command].settings, [f"--flagfile={path}", *flags[1:]])
    assert (config.run_dir if command == "train" else config.output).startswith("runs/")


def test_help_shows_only_the_commands_own_flags(lface):
    assert "--gamma" in lface("train", "--help")
    assert "--gamma" not in lface("evaluate", "--help")


def test_help_shows_the_common_flags_before_the_named_groups(lface):
    common, *others = lface("train", "--help").split("\n\n")[2:]
    assert common.startswith("Common flags:") and "--init_from" in common
    assert common.count("\n  --") <= 12 and "--gamma" in "".join(others)


def test_the_manual_describes_every_flag_as_help_does():
    assert PAGE.read_text(encoding="utf-8") == flags_page(), "Run: python tests/manual.py"


@pytest.mark.slow
def test_commands_that_run_no_model_import_no_framework(photos, tmp_path):
    embeddings = save_embeddings(tmp_path / "e.npz", *synthetic_faces())
    scores = write(tmp_path / "s.csv", "score,same\n.9,1\n.1,0\n")
    commands = [
        ["train", "--help"],
        ["prepare", f"--source={photos}", f"--output={tmp_path}/p"],
        ["calibrate", f"--embeddings={embeddings}", "--fmr=.1", f"--output={tmp_path}/c.npz"],
        ["evaluate", f"--embeddings={embeddings}", f"--output={tmp_path}/a"],
        ["evaluate", f"--scores={scores}", f"--output={tmp_path}/b"],
        ["compare", f"{tmp_path}/a", f"{tmp_path}/a", f"--output={tmp_path}/c"],
    ]
    program = f"""
import sys
from absl import flags
from lface_tf.cli import main
assert not any(map(main, {commands!r}))
print("loaded:", list({{"tensorflow", "keras"}} & set(sys.modules)), list(flags.FLAGS))
"""
    assert "loaded: [] []" in python("-c", program, PYTHONIOENCODING="ascii")


def test_flagfiles_that_multiply_are_refused(tmp_path):
    for level in range(25):
        write(tmp_path / f"{level}.flags", f"--flagfile={level + 1}.flags\n" * 2 * (level < 24))
    with pytest.raises(LfaceError, match="more than 100 times"):
        from_file(tmp_path, "--flagfile=0.flags")


@pytest.mark.parametrize("flag", ["head", "augment", "epochs", "xla", "margin"])
def test_an_empty_value_is_refused(flag):
    with pytest.raises(LfaceError, match=f"{flag}`? (is empty|needs)"):
        parse(TrainConfig, [*BASE, f"--{flag}="])


def test_an_error_names_a_setting_and_the_command_line_spells_it_as_a_flag(refused, tmp_path):
    with pytest.raises(LfaceError) as refusal:
        lf.prepare(source="photos", output=tmp_path / "out", calibration_share=0.5, test_share=0.5)
    assert refusal.value.settings == ["calibration_share", "test_share"]
    assert "--" not in str(refusal.value)
    assert "--image_size must" in refused("prepare", "--source=a", "--output=b", "--image_size=4")


def test_a_recommended_command_can_be_pasted(prepared, tmp_path):
    with pytest.raises(LfaceError, match="`lface train --data"):
        lf.prepare(source=prepared, output=tmp_path / "out")


def test_a_command_leaves_the_callers_logging_as_it_was(lface, monkeypatch):
    log, handler = logging.getLogger("lface_tf"), logging.NullHandler()
    monkeypatch.setattr(log, "handlers", [handler])
    lface("--version")
    assert (log.handlers, log.propagate, log.level) == ([handler], True, logging.NOTSET)
