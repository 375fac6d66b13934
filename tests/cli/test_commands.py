"""`train.py` and `evaluate.py`, on small data."""

import errno
import json
import re
import shutil
import signal
import time
from pathlib import Path

import keras
import numpy as np
import pytest
from helpers import (
    REFERENCE,
    ROOT,
    Round,
    assert_same_weights,
    finish,
    numpy,
    reference_model,
    spawn,
)
from keras import layers
from PIL import Image

import keras_adv as ka
from keras_adv import data
from keras_adv.cli import flags, main
from keras_adv.runs import architectures, assessment, feed, folders, recipes

QUICK = ["--steps", "2", "--batch-size", "32", "--limit", "0"]


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """Fashion-MNIST at 7x7, with no test part of its own."""
    train, path = data.load("sample").train, tmp_path_factory.mktemp("data") / "small.npz"
    np.savez(path, x=train.images(slice(800))[:, 2::4, 2::4], y=train.labels[:800])
    return str(path)


@pytest.fixture(scope="module")
def run(small, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "first run"
    flags = ["--data", small, "--epochs", "3", "--epsilon", "8/255", "--out", str(folder)]
    assert main(["train", *flags, *QUICK, "--limit", "1000"]) == 0
    return folder


def stored(path):
    return json.loads(Path(path).read_text())


def test_a_run_folder(run):
    names = {"model.keras", "run.json", "history.csv", "accuracy.png", "report.json"}
    assert {each.name for each in run.iterdir()} == names
    facts, history = (
        stored(run / "run.json"),
        np.genfromtxt(run / "history.csv", delimiter=",", names=True),
    )
    assert facts["threat"]["epsilon"] == 8 / 255 and facts["finished"]
    assert history["val_adv_accuracy"][facts["best_epoch"] - 1] == history["val_adv_accuracy"].max()
    model = keras.saving.load_model(run / "model.keras")
    parts = feed.divide(data.load(facts["data"]))
    assert len(set().union(*(each.rows for each in parts))) == sum(map(len, parts)) == 800
    accuracy = np.mean(numpy(model(parts.test.images())).argmax(1) == parts.test.labels)
    assert stored(run / "report.json")["clean_accuracy"] == accuracy > 0.5


@pytest.mark.slow
def test_evaluate_needs_only_the_run_and_overwrites_nothing(run):
    copy = shutil.copytree(run, "copy")
    assert main(["evaluate", copy]) == main(["evaluate", copy, "--attack", "fgsm"]) == 0
    first, second = stored("copy/evaluation.json"), stored("copy/evaluation-2.json")
    assert (first["attack"], second["attack"], first["examples"]) == ("Cascade", "FGSM", 160)
    assert first["robust_accuracy"] == pytest.approx(
        stored(run / "report.json")["robust_accuracy"], abs=0.01
    )


def test_a_run_of_format_1_still_opens():
    assert (
        main(
            [
                "evaluate",
                str(REFERENCE / "run_format_1"),
                "--attack",
                "fgsm",
                "--limit",
                "100",
                "--json",
                "out.json",
            ]
        )
        == 0
    )
    assert stored("out.json")["per_class"][0]["name"] == "T-shirt/top"
    assert stored("out.json")["robust_accuracy"] > 0.6


@pytest.mark.slow
def test_models_side_by_side_with_a_page_and_a_gate(capsys):
    models = [str(REFERENCE / f"{name}.keras") for name in ("natural_cnn", "pgd_cnn")]
    flags = ["--attack", "pgd", "--steps", "10", "--limit", "64", "--json", "out.json"]
    assert main(["evaluate", *models, *flags, "--html", "out.html", "--fail-under", "50%"]) == 1
    natural, robust = stored("out.json")
    assert natural["robust_accuracy"] < 0.1 and robust["robust_accuracy"] > 0.6
    assert [line for line in capsys.readouterr().err.splitlines() if "failed" in line] == [
        f"failed: {models[0]}: {natural['robust_accuracy']:.1%} robust is under 50.0%."
    ]
    page = Path("out.html").read_text()
    assert page.count('src="data:image/png') == page.count("src=") == 3
    for report in (natural, robust):
        curve = dict(report["curve"])
        assert (curve[0], curve[0.1]) == (report["clean_accuracy"], report["robust_accuracy"])
        assert list(curve.values()) == sorted(curve.values(), reverse=True)
    test = data.load("sample").test
    x, y, attack = test.images(slice(64)), test.labels[:64], ka.PGD(0.1, steps=10, seed=0)
    direct = ka.robustness_curve(reference_model("pgd_cnn"), x, y, attack=attack, epsilons=curve)
    np.testing.assert_allclose(list(curve.values()), list(direct.values()), atol=2.1 / 64)


def test_a_finding_fails_the_gate_and_input_range_is_honoured():
    inner = [
        layers.Reshape((28, 28, 1)),
        layers.Rescaling(1 / 255),
        Round(),
        reference_model("pgd_cnn"),
    ]
    keras.Sequential([keras.Input((784,)), *inner]).save("flat.keras")
    flags = [
        "--input-range",
        "0",
        "255",
        "--attack",
        "fgsm",
        "--limit",
        "64",
        "--fail-under",
        "0.1",
    ]
    assert main(["evaluate", "flat.keras", *flags, "--html", "out.html"]) == 1
    report = stored("evaluation.json")
    assert report["curve_findings"][0]["code"] == "zero_gradients"
    assert "The estimates for flat.keras may be too high" in Path("out.html").read_text()
    assert report["clean_accuracy"] > 0.7 and report["findings"][0]["code"] == "zero_gradients"


@pytest.mark.slow
def test_image_folders_and_a_model_of_ones_own():
    for name, level in (("é dark", 40), ("light", 210)):
        for part in ("photos/train", "photos/test", "some")[: 2 + (level > 99)]:
            Path(part, name).mkdir(parents=True)
            for index in range(16):
                Image.new("RGB", (8 + index, 8), (level + index, level, level)).save(
                    f"{part}/{name}/{index}.PNG"
                )
    head = [layers.Rescaling(2, -1), layers.GlobalAveragePooling2D(), layers.Dense(1, "sigmoid")]
    keras.Sequential([keras.Input((8, 8, 3)), *head]).save("own.keras")
    flags = [
        "--model",
        "own.keras",
        "--learning-rate",
        "0.5",
        "--precision",
        "mixed_bfloat16",
        "--epochs",
        "9",
    ]
    assert (
        main(
            [
                "train",
                "--data",
                "photos",
                "--out",
                "run",
                "--objective",
                "trades",
                "--awp",
                *flags,
                *QUICK,
            ]
        )
        == 0
    )
    assert {each.dtype_policy.name for each in folders.open_model("run")[0].layers} == {"float32"}
    assert (
        main(["evaluate", "run", "--data", "some", "--attack", "fgsm", "--json", "out.json"]) == 0
    )
    assert [(c["name"], c["robust_accuracy"]) for c in stored("out.json")["per_class"]] == [
        ("light", 1)
    ]
    assert main(["evaluate", "own.keras", "--data", "some"]) == 2
    assert main(["attack", "some/light/0.PNG", "--model", "run", "--attack", "fgsm"]) == 0


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("train --epsilon 8", "8/255"),
        ("train --epsilon 1/0", "such as 0.1"),
        ("train --epochs 0", "1 or more"),
        ("train --bogus", "--bogus"),
        ("train --model resnet", "small-cnn"),
        ("train --data missing.npz", "missing.npz"),
        ("train --beta 3", "--beta"),
        ("train --attack none --ratio 0.5", "--ratio needs an attack"),
        ("train --attack none --batch-statistics", "--batch-statistics needs an attack"),
        ("train --data=", "empty"),
        ("train --resume taken --out other", "its own folder"),
        ("evaluate taken --json same --html ./same", "a file each"),
        ("train --out taken", "never overwritten"),
        ("train --resume taken", "not a run folder"),
        ("evaluate missing", "missing"),
        ("evaluate taken/model.keras", "not a .keras"),
        ("evaluate taken/model.keras --json nowhere/out.json", "nowhere"),
    ],
)
def test_bad_input_gives_one_line_and_writes_nothing(flags, cause, capsys):
    Path("taken").mkdir()
    Path("taken/model.keras").write_text("mine")
    assert main(flags.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
    assert sorted(map(str, Path().rglob("*"))) == ["taken", "taken/model.keras"]


def test_a_nan_loss_ends_the_run_with_its_cause(small, capsys):
    flags = [
        "--data",
        small,
        "--attack",
        "none",
        "--learning-rate",
        "3e38",
        "--epochs",
        "2",
        "--out",
        "run",
    ]
    assert main(["train", *flags]) == 2
    assert "NaN" in capsys.readouterr().err and not Path("run/model.keras").exists()


@pytest.mark.slow
def test_a_full_disk_leaves_the_last_checkpoint_and_the_run_resumes_exactly(
    run, small, monkeypatch, capsys
):
    save = np.savez

    def fill_up(path, **arrays):
        save(path, **arrays)
        if Path("run", folders.CHECKPOINT).exists():
            path.write_bytes(b"half")
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(np, "savez", fill_up)
        assert (
            main(
                [
                    "train",
                    "--data",
                    small,
                    "--epochs",
                    "3",
                    "--epsilon",
                    "8/255",
                    "--out",
                    "run",
                    *QUICK,
                ]
            )
            == 2
        )
    assert "No space left" in capsys.readouterr().err
    assert len(folders.load_checkpoint(Path("run"))[0]["history"]) == 1
    assert main(["train", "--resume", "run", "--epochs", "4"]) == 2
    assert main(["train", "--resume", "run", "--input-range", "0", "255"]) == 2
    assert main(["train", "--resume", "run"]) == 0
    assert not Path("run/report.json").exists()  # the run keeps its --limit 0
    assert_same_weights(folders.open_model("run")[0], folders.open_model(run)[0])


@pytest.mark.slow
def test_a_warm_run_resumes_with_its_perturbations(small, monkeypatch):
    flags = ["train", "--data", small, "--attack", "warm-pgd", "--augment", "--epochs", "4", *QUICK]
    assert main([*flags, "--out", "whole"]) == 0
    write = folders.write_history

    def stop_after_two(folder, history, **options):
        write(folder, history, **options)
        if len(history) == 2:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(folders, "write_history", stop_after_two)
        assert main([*flags, "--out", "run"]) == 130
    assert main(["train", "--resume", "run"]) == 0
    assert Path("run/history.csv").read_text() == Path("whole/history.csv").read_text()
    assert_same_weights(folders.open_model("run")[0], folders.open_model("whole")[0], atol=0)


@pytest.fixture
def children_hear_ctrl_c():
    """A background job ignores SIGINT and hands that on, unless it has a handler."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.slow
def test_real_kills(small, children_hear_ctrl_c):
    flags = ["--data", small, "--epochs", "20", *QUICK]
    assert main(["train", *flags, "--out", "whole"]) == 0
    moments = [
        ("run.json", signal.SIGKILL),
        (folders.CHECKPOINT, signal.SIGINT),
        (".draft-model.keras", signal.SIGKILL),
    ]
    for index, (name, kill) in enumerate(moments):
        process = spawn(ROOT / "train.py", *flags, "--out", "run", *["--resume"] * bool(index))
        while not Path("run", name).exists() and process.poll() is None:
            time.sleep(0.001)
        process.send_signal(kill)
        output = process.communicate()[0]
        assert process.returncode == (130 if kill == signal.SIGINT else -kill), output
        assert ("--resume run" in output) == (kill == signal.SIGINT)
    finish(spawn(ROOT / "train.py", "--resume", "run", "--limit", "0"))
    assert Path("run/history.csv").read_text() == Path("whole/history.csv").read_text()
    assert_same_weights(folders.open_model("run")[0], folders.open_model("whole")[0], atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("attack", ["pgd", "none"])
def test_the_default_run_and_its_baseline(attack):
    assert main(["train", "--attack", attack, "--limit", "0"]) == 0
    assert (
        main(
            ["evaluate", f"runs/sample-small-cnn-{attack}", "--attack", "pgd", "--json", "out.json"]
        )
        == 0
    )
    report = stored("out.json")
    assert report["clean_accuracy"] >= 0.8
    assert report["robust_accuracy"] >= 0.66 if attack == "pgd" else report["robust_accuracy"] < 0.1


@pytest.mark.parametrize(
    ("name", "millions"),
    [("small-cnn", 0.21), ("wide-cnn", 5.34), ("preact-resnet18", 11.17), ("wide-resnet", 36.48)],
)
def test_architectures_have_their_published_sizes(name, millions):
    model = architectures.build(name, (32, 32, 3), 10)
    assert sum(np.prod(each.shape) for each in model.trainable_weights) / 1e6 == pytest.approx(
        millions, abs=0.01
    )


@pytest.mark.parametrize(
    ("name", "channels", "epsilon"),
    [("mnist:3.0.1", 1, 0.3), ("/data/Fashion-MNIST", 1, 0.1), ("cifar10", 3, 8 / 255)],
)
def test_defaults_suit_the_data(name, channels, epsilon):
    recipe = recipes.choose(data.ImageData(name, ["a", "b"], (28, 28, channels), None, None))
    assert (recipe.epsilon, recipe.augment) == (epsilon, channels == 3)


def test_the_flags_offer_what_the_commands_know():
    assert tuple(architectures.BODIES) == flags.NETWORKS
    assert tuple(recipes.OBJECTIVES) == flags.OBJECTIVES
    assert tuple(assessment.ATTACKS) == flags.EVALUATION_ATTACKS


def test_help_and_a_mistyped_flag_load_no_keras():
    for flag, status in (("--help", 0), ("--epocs", 2)):
        process = spawn("-X", "importtime", ROOT / "train.py", flag)
        output = process.communicate()[0]
        assert process.returncode == status and "keras" not in re.findall(r"\| +(\w+)", output)


def test_image_files_are_decoded_once_to_the_same_pixels():
    images, reads = np.float32([3 / 255, 0.123, 1]).reshape(3, 1, 1, 1), []

    def read(rows):
        reads.extend(rows)
        return images[rows]

    split = feed.decoded_once(data.Split(np.zeros(3), np.arange(3), read, decodes_files=True))
    for rows in ([0, 1], [2, 1, 0], [1, 0]):
        np.testing.assert_array_equal(split.images(rows), images[rows])
    assert reads == [0, 1, 2]


def test_a_limit_spreads_over_data_that_is_sorted_by_class():
    labels = np.repeat([0, 1, 2], 10)
    assert list(feed.limited(data.Split(labels, np.arange(30), None), 3).labels) == [0, 1, 2]


def test_data_that_has_moved_keeps_its_test_part(run, small):
    flags = ["--data", shutil.copy(small, "moved.npz"), "--attack", "fgsm", "--json", "out.json"]
    assert main(["evaluate", str(run), *flags]) == 0
    assert stored("out.json")["examples"] == 160


def test_only_a_short_run_gets_a_short_attack():
    split = data.Split(np.zeros(60_000, int), np.arange(60_000), None)
    images = data.ImageData("fashion", ["a", "b"], (28, 28, 1), split, None)
    assert [recipes.choose(images, epochs=n).steps for n in (2, None)] == [3, 10]
