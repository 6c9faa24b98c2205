"""`lface study`: its methods, its refusals, its table, and the paper's config on made-up people."""

import shutil
import signal

import numpy as np
import pytest
from benchmark_sets import RACES, write_bin, write_ijb, write_rfw
from samples import ROOT, TINY, read_metrics, read_rows, write, write_people
from scipy import stats
from training import tiny

import lface_tf as lf
from lface_tf.audit.benchmarks import BenchmarkRow, headline_figures, read_benchmarks
from lface_tf.cli import main
from lface_tf.heads.registry import HEADS, Head
from lface_tf.training.callbacks import CheckpointAndStop
from lface_tf.training.study import share_gpus
from lface_tf.training.study_plan import StudyConfig, read_methods, read_recipe
from lface_tf.training.study_table import StudyTable

PLUGIN = """
import logging
import os

import lface_tf as lf

class Squared(lf.MarginHead):
    def target_entries(self, batch):
        logging.getLogger("lface_tf").warning("Traced on %s.", os.environ["CUDA_VISIBLE_DEVICES"])
        return batch.target - self.margin * batch.target**2

lf.register_head("squared_by_plugin", Squared)
"""


@pytest.fixture(scope="module")
def test_set(tmp_path_factory):
    folder = tmp_path_factory.mktemp("test_set")
    images = write_people(folder / "images", people=72, first=100)
    paths = sorted(f"{path.parent.name}/{path.name}" for path in images.glob("*/*"))
    rows = [f"p{100 + n},{n < 6:d},{n >= 6:d},{n % 2}" for n in range(12)]
    write(folder / "cohort.txt", "\n".join(paths[24:]))
    return {
        "images": images,
        "subset": write(folder / "test.txt", "\n".join(paths[:24])),
        "attributes": write(folder / "groups.csv", "\n".join(["person,a,b,c", *rows])),
    }


@pytest.fixture
def settings(test_set, prepared, tmp_path):
    recipe = [*TINY[:3], "--noxla", "--epochs=2", "--validation_people=0", f"--data={prepared}"]
    return test_set | {
        "recipe": write(tmp_path / "recipe.flags", "\n".join(recipe)),
        "seeds": 1,
        "fmr": 0.1,
        "bootstrap": 20,
        "output": tmp_path / "study",
    }


@pytest.fixture
def quickly(monkeypatch, no_export):
    """The tiny backbone, and no export."""
    tiny.install(monkeypatch)


def interrupt(*_, **__):
    signal.raise_signal(signal.SIGINT)


def methods_of(settings, methods, recipe=""):
    write(settings["recipe"], f"--data=demo\n{recipe}")
    config = StudyConfig(**settings, methods=methods)
    return read_methods(config, read_recipe(config))


def test_a_method_is_a_head_over_the_settings_of_the_recipe_that_it_takes(settings, monkeypatch):
    monkeypatch.setitem(HEADS, "mine", Head("nowhere:Mine", ("power", "floor"), False))
    recipe = "--head=cifp\n--margin=0.4\n--gamma=5\n--seed=7\n--head_options=power=2,floor=1"
    fair, magface, mine = methods_of(
        settings, " LabellessFace : h=0 : gamma=3, magface:seeds=2,mine:power=3,", recipe
    )
    assert (fair.name, fair.seeds) == ("labellessface:h=0:gamma=3", range(7, 8))
    assert [fair.settings[name] for name in ("margin", "gamma", "h")] == [0.4, 3, 0]
    assert (magface.name, magface.seeds) == ("magface", range(7, 9))
    assert magface.settings == {"data": "demo", "head": "magface", "head_options": ""}
    assert mine.settings["head_options"] == "floor=1,power=3"
    (respelled,) = methods_of(settings, "labellessface:gamma=3.0:h=0e0")
    assert respelled.folder == fair.folder
    (with_path,) = methods_of(settings, "arcface:init_from=../a/b")
    assert "/" not in with_path.folder


@pytest.mark.parametrize(
    ("name", "value", "said"),
    [
        ("methods", "arcface,softmax", "'softmax'"),
        ("methods", "arcface:3", "name=value"),
        ("methods", "arcface,ArcFace:seeds=2", "repeats"),
        ("methods", "arcface:gamma=3", "`gamma`"),
        ("methods", "labellessface:gama=3", "--gamma"),
        ("methods", "labellessface:h=-1", "`h`"),
        ("methods", "arcface:seed=3", "`seed`"),
        ("methods", "arcface:seeds=0", "`seeds`"),
        ("methods", "arcface,cifp:shard_classes=true", "`shard_classes`"),
        ("methods", "arcface,cosface:batch_size=999", "cosface:batch_size=999.*larger"),
        ("methods", "arcface,cosface:init_from=absent", "`init_from`"),
        ("data", "images", "`images` has people who are in the training set.*p100"),
        ("methods", ",", "`methods`"),
        ("plugins", "absent_heads", "'absent_heads'"),
        ("cohort", "absent.txt", "`cohort`"),
        ("cohort", "subset", "p100"),
        ("data", "absent", "`data`"),
        ("groups", "a,z", "'z'"),
        ("bootstrap", 5, "`bootstrap`"),
        ("benchmarks", "absent.bin", "`benchmarks`: absent.bin"),
    ],
)
def test_a_mistake_is_refused_before_any_training(settings, name, value, said):
    with pytest.raises(lf.LfaceError, match=said):
        lf.study(**settings | {name: settings.get(value, value)})
    assert not settings["output"].exists()


def test_a_benchmark_is_checked_before_any_training(settings, tmp_path):
    alone = {name: settings[name] for name in ("recipe", "output")}
    rfw = write_rfw(tmp_path / "rfw")
    with pytest.raises(lf.LfaceError, match=r"`benchmarks` has people who are in the training set"):
        lf.study(**alone, benchmarks=rfw, data=rfw / "data/Asian")
    with pytest.raises(lf.LfaceError, match="`attributes` has no effect without `images`"):
        lf.study(**alone, benchmarks=rfw, attributes=settings["attributes"])
    (rfw / "data/Indian/m.35/m.35_0002.jpg").unlink()
    with pytest.raises(lf.LfaceError, match=r"m\.35_0002\.jpg"):
        lf.study(**alone, benchmarks=rfw)
    assert not settings["output"].exists()


def test_jobs_share_a_gpu_only_if_there_are_too_few():
    assert share_gpus("01234", 2) == ["01", "23"]
    assert share_gpus("01", 3) == ["0", "1", "0"]
    assert share_gpus([], 2) == [[], []]


def test_a_study_on_benchmarks_alone_scores_each_run_once(settings, trained, tmp_path):
    alone = {name: settings[name] for name in ("recipe", "output", "seeds", "fmr")}
    run = shutil.copytree(trained, settings["output"] / "runs/labellessface/seed-0")
    paths = f"{write_bin(tmp_path / 'lfw.bin')},{write_rfw(tmp_path / 'rfw')}"
    lf.study(**alone, methods="labellessface", benchmarks=paths)
    scored = {file: file.stat().st_mtime_ns for file in run.glob("benchmark-*")}
    paths += f",{write_ijb(tmp_path / 'IJBC')}"
    table = lf.study(**alone, methods="labellessface", benchmarks=paths)
    assert [file.stat().st_mtime_ns for file in scored] == [*scored.values()] and len(scored) == 2

    embed = lf.load_model(run).embed_raw
    rows = [row for own in read_benchmarks(paths) for row in own.score(embed, 32, fmr=0.1)]
    (written,) = read_rows(settings["output"] / "table.csv")
    expected = headline_figures(rows)
    assert {name: float(written[name]) for name in expected} == expected
    assert table["labellessface"].figures["IJBC_tar_at_1e-04"].value is not None
    assert "| rfw Indian | rfw Accuracy | rfw STD of races |" in table.to_markdown()


def test_a_benchmarks_change_has_welchs_interval_over_the_seeds():
    accuracies = {"base": [0.9, 0.92, 0.91], "other": [0.93, 0.97], "lone": [0.8]}
    benchmarks = {
        method: [[BenchmarkRow("lfw", "", 5, 5, accuracy)] for accuracy in seeds]
        for method, seeds in accuracies.items()
    }
    table = StudyTable({}, {}, benchmarks)
    welch = stats.ttest_ind(accuracies["other"], accuracies["base"], equal_var=False)
    assert table["other"].changes["lfw_accuracy"] == pytest.approx(
        (0.04, *welch.confidence_interval())
    )
    assert table["lone"].changes["lfw_accuracy"] == (pytest.approx(-0.11), None, None)
    assert "| other | 2 | 95.00% |" in table.to_markdown()


def test_a_study_harms_no_input_and_no_table_of_the_users(settings, prepared):
    for folder in (prepared, settings["images"]):
        with pytest.raises(lf.LfaceError, match="which is an input"):
            lf.study(**settings | {"output": folder / "study"})
    write(settings["output"] / "table.csv", "mine")
    with pytest.raises(lf.LfaceError, match=r"table\.csv"):
        lf.study(**settings)


@pytest.mark.slow
def test_a_study_resumes_grows_and_keeps_its_recipe(settings, quickly, lface, monkeypatch, photos):
    output, recipe = settings["output"], settings["recipe"]
    write(recipe, recipe.read_text() + "\n--backbone=tiny")
    with monkeypatch.context() as patch:
        patch.setattr(CheckpointAndStop, "on_train_batch_begin", interrupt)
        with pytest.raises(KeyboardInterrupt):
            lf.study(**settings, methods="arcface")
    flags = [f"--{name}={value}" for name, value in settings.items()]
    assert "Resuming at step 1" in lface("study", *flags, "--methods=arcface")
    assert len(read_rows(output / "table.csv")) == 1

    cohort = {"cohort": settings["subset"].with_name("cohort.txt"), "calibration_method": "offset"}
    (first_audit,) = output.glob("runs/arcface/seed-0/audit-*/metrics.json")
    written = first_audit.stat().st_mtime_ns
    grown = settings | cohort | {"methods": "arcface:seeds=2,labellessface:gamma=3"}
    table = lf.study(**grown)
    assert first_audit.stat().st_mtime_ns == written
    rows = read_rows(output / "table.csv")
    names = ["arcface", "labellessface:gamma=3"]
    assert [row["method"] for row in rows] == names + [f"{name}+calibration" for name in names]
    audits = [read_metrics(folder) for folder in table.audits["arcface"]]
    assert float(rows[0]["auc"]) == pytest.approx(np.mean([audit["auc"] for audit in audits]))
    assert (rows[0]["seeds"], audits[0]["images"]) == ("2", 24)
    assert read_metrics(table.audits["arcface+calibration"][0])["calibration"]
    assert "--gamma=3" in (output / "runs/labellessface+gamma-3/seed-0/resolved.flags").read_text()

    other_groups = lf.study(**settings, methods="arcface", groups="a,b")
    assert list(read_metrics(other_groups.audits["arcface"][0])["groups"]) == ["a", "b"]
    with pytest.raises(lf.LfaceError, match="`data`"):
        lf.study(**settings, methods="cosface", data=photos)
    write(recipe, recipe.read_text().replace("epochs=2", "epochs=3"))
    with pytest.raises(lf.LfaceError, match="`epochs` was 2 and is now 3"):
        lf.study(**settings, methods="cosface")
    for checkpoints in output.glob("runs/*/*/checkpoints"):
        shutil.rmtree(checkpoints)
    with pytest.raises(lf.LfaceError, match="`epochs` was 2 and is now 3"):
        lf.study(**settings, methods="arcface")


@pytest.mark.slow
def test_a_method_that_diverges_is_named_and_the_others_get_their_table(settings, quickly):
    write(settings["recipe"], settings["recipe"].read_text() + "\n--backbone=tiny")
    flags = [f"--{name}={value}" for name, value in settings.items()]
    assert main(["study", *flags, "--methods=cosface:learning_rate=1e30,arcface"]) == 3
    assert [row["method"] for row in read_rows(settings["output"] / "table.csv")] == ["arcface"]
    assert "have no row: cosface" in (settings["output"] / "table.md").read_text(encoding="utf-8")


@pytest.mark.slow
def test_each_job_has_its_own_gpu_and_the_plugins(settings, trained, tmp_path, caplog, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-a,GPU-b")
    plugin = write(tmp_path / "heads/study_heads.py", PLUGIN)
    shutil.copytree(trained, settings["output"] / "runs/labellessface/seed-0")
    write(settings["recipe"], settings["recipe"].read_text().replace("epochs=2", "epochs=1"))
    try:
        table = lf.study(
            **settings, methods="labellessface,squared_by_plugin", plugins=plugin, jobs=2
        )
    finally:
        HEADS.pop("squared_by_plugin", None)
    assert table["squared_by_plugin"].auc > 0.5
    assert "squared_by_plugin, seed 0: Traced on GPU-b." in caplog.messages
    run = settings["output"] / "runs/squared_by_plugin/seed-0"
    assert not any("study_heads" in (run / n).read_text() for n in ("resolved.flags", "run.json"))


@pytest.mark.slow
def test_the_papers_config_on_folders_laid_out_as_bupt_and_rfw(quickly, lface, tmp_path):
    for number, race in enumerate(RACES):
        write_people(tmp_path / "race_per_7000" / race, people=2, images=4, first=10 * number)
    lfw, rfw = write_bin(tmp_path / "lfw.bin"), write_rfw(tmp_path / "rfw")
    lf.prepare(source=tmp_path / "race_per_7000", output=tmp_path / "bupt", image_size=16)
    shutil.copy(ROOT / "configs/paper_bupt_resnet34.flags", tmp_path / "paper.flags")
    smaller = "--backbone=tiny\n--image_size=16\n--epochs=1\n--batch_size=16\n--validation_people=0"
    recipe = write(tmp_path / "r.flags", f"--flagfile=paper.flags\n{smaller}\n--noxla")
    lface(
        "study", f"--flagfile={ROOT}/configs/paper_study.flags", f"--recipe={recipe}",
        f"--data={tmp_path}/bupt", f"--benchmarks={lfw},{rfw}", "--images=", "--attributes=",
        f"--pairs={rfw}", f"--landmarks={rfw}",
        "--seeds=1", "--bootstrap=0", f"--output={tmp_path}/study",
    )  # fmt: skip
    rows = read_rows(tmp_path / "study/table.csv")
    assert all(row["eer"] and row["lfw_accuracy"] and row["rfw_std"] for row in rows)
    methods = [row["method"] for row in rows]
    assert methods == ["arcface", "magface", "cifp", "mixfairface", "labellessface"]
    assert ", ".join(RACES) in (tmp_path / "study/table.md").read_text(encoding="utf-8")


def test_the_table_has_the_audits_figures_and_keeps_names_as_text(tmp_path):
    people, generator = np.arange(160) // 4, np.random.default_rng(0)
    faces, noise = generator.normal(size=(40, 8))[people], generator.normal(size=(160, 8))
    groups = {"a": people < 20, "b": people >= 20}
    name = "my_head:x=|$1%"
    audits = {"base": [tmp_path / "base"], name: [tmp_path / "other"]}
    for (folder,), level in zip(audits.values(), (0.6, 1), strict=True):
        lf.audit(faces + level * noise, people, groups=groups, fmr=0.1, bootstrap=20).save(folder)
    table = StudyTable(lf.compare(audits, output=tmp_path / "page").to_dict(), audits, {})
    files = table.files()
    base, other = read_metrics(tmp_path / "base"), read_metrics(tmp_path / "other")
    row = read_rows(write(tmp_path / "t.csv", files["table.csv"]))[1]
    expected = {column: other["fairness"][column] for column in ("std", "gini", "ser")}
    expected |= {"eer": other["eer"], "auc": other["auc"], "safe_fnmr": other["safe"]["fnmr"]}
    expected["eer_change"] = other["eer"] - base["eer"]
    expected["ser_change"] = other["fairness"]["ser"] / base["fairness"]["ser"]
    assert {column: float(row[column]) for column in expected} == pytest.approx(expected)
    assert 0 < float(row["eer_change_low"]) < table[name].changes["eer"].value
    assert rf"| my\_head:x=\|\$1% | 1 | {other['eer']:.2%} |" in files["table.md"]
    assert rf"my\_head:x=|\$1\% & 1 & {100 * other['eer']:.2f}\% &" in files["table.tex"]
    assert name in files["table.svg"]
