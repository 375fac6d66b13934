"""The commands with a user's own model, as a gate, and in unkind surroundings."""

import ctypes
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
from helpers import REFERENCE, ROOT, finish, only_on, spawn
from keras import layers
from PIL import Image

from keras_adv import data, photo
from keras_adv.cli import main
from keras_adv.runs import assessment, folders, gate

FAST = ["--attack", "fgsm", "--json", "out.json"]
NUMBERS = [str(number) for number in range(12)]


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def stored(path="out.json"):
    return json.loads(Path(path).read_text())


def write_images(root, names, count=1):
    for label, name in enumerate(names):
        Path(root, name).mkdir(parents=True)
        for index in range(count):
            pixels = np.random.default_rng([label, index]).integers(0, 256, (20, 15, 3), np.uint8)
            Image.fromarray(pixels).save(Path(root, name, f"{index}.jpg"))


@pytest.fixture
def as_keras_loads():
    """Folders 0 to 11, and `own.keras`, which knows each image as Keras's loader gives it."""
    write_images("photos", NUMBERS)
    (x, _), *_ = keras.utils.image_dataset_from_directory(
        "photos", image_size=(6, 4), shuffle=False, verbose=False
    )
    centres = x.numpy().reshape(12, -1)
    model = keras.Sequential([keras.Input((6, 4, 3)), layers.Flatten(), layers.Dense(12)])
    model.set_weights([centres.T / 1e4, -(centres**2).sum(1) / 2e4])
    model.save("own.keras")
    return x.numpy()


def opened(path, source=None):
    return assessment.Candidate.open(path, source, None, None, None, None)


def test_a_bare_model_sees_what_keras_loads(as_keras_loads):
    flags = ["--data", "photos", "--input-range", "0", "255", *FAST]
    assert main(["evaluate", "own.keras", *flags]) == 0
    assert stored()["clean_accuracy"] == 1
    assert [each["name"] for each in stored()["per_class"]] == sorted(NUMBERS)
    seen = opened("own.keras", "photos").test.images()
    np.testing.assert_allclose(seen * 255, as_keras_loads, atol=0.01)
    seen = photo.read_photo("photos/10/0.jpg", photo.open_classifier("own.keras"))
    np.testing.assert_allclose(seen * 255, as_keras_loads[2], atol=0.51)
    for name in ("10", "11"):  # without them, 2 would take the label of 10
        shutil.rmtree(f"photos/{name}")
    with pytest.raises(ValueError, match="Give every class a folder"):
        opened("own.keras", "photos")


def test_a_run_keeps_the_loader_of_the_model_that_it_began_from(as_keras_loads):
    for part in ("train", "test"):
        shutil.copytree("photos", f"both/{part}")
    flags = ["--model", "own.keras", "--input-range", "0", "255", "--attack", "none"]
    flags += ["--data", "both", "--epochs", "1", "--limit", "0", "--out", "run"]
    assert main(["train", *flags]) == 0
    candidate = opened("run")
    assert candidate.class_names == sorted(NUMBERS)
    np.testing.assert_allclose(candidate.test.images() * 255, as_keras_loads, atol=0.01)


def test_an_old_run_keeps_its_own_order_and_resizing():
    run = Path(shutil.copytree(REFERENCE / "run_format_1", "run"))
    names = [str(number) for number in range(2, 12)]
    folders.write(run, stored(run / "run.json") | {"class_names": names})
    write_images("photos", names)
    expected = [data.read_image(f"photos/{name}/0.jpg", (28, 28, 1)) for name in names]
    test = opened("run", "photos").test
    assert test.labels.tolist() == list(range(10))
    np.testing.assert_array_equal(test.images(), expected)
    seen = photo.read_photo("photos/2/0.jpg", photo.open_classifier("run"))
    np.testing.assert_allclose(seen, expected[0], atol=0.51 / 255)


def test_training_images_never_stand_in_for_unlabelled_test_images(as_keras_loads, capsys):
    shutil.copytree("photos", "contest/train")
    write_images("contest/test", ["images"])
    assert main(["evaluate", "own.keras", "--data", "contest", *FAST]) == 2
    assert "have no labels" in capsys.readouterr().err


def test_a_figure_that_proves_nothing_fails_the_gate():
    run = Path(shutil.copytree(REFERENCE / "run_format_1", "run"))
    folders.write(run, stored(run / "run.json") | {"finished": False})
    flags = ["--epsilon", "0", "--limit", "32", "--fail-under", "10%", "--html", "out.html"]
    assert main(["evaluate", "run", *FAST, *flags]) == 1
    codes = [each["code"] for each in stored()["findings"]]
    assert codes == ["unfinished_run", "zero_budget", "weak_attack"]
    assert stored()["robust_accuracy"] > 0.5
    assert "nothing was attacked" in Path("out.html").read_text()


@pytest.mark.parametrize(
    ("name", "norm", "steps", "is_weak"),
    [
        ("fgsm", "inf", None, True),
        ("pgd", "inf", 1, True),
        ("apgd", "inf", 9, True),
        ("pgd", "2", 10, True),
        (None, "1", 1, True),
        ("square", "inf", None, True),
        ("pgd", "inf", 10, False),
        ("pgd", "2", None, False),
        ("fab", "inf", None, False),
        (None, "inf", None, False),
        (None, "1", None, False),
    ],
)
def test_which_attacks_are_too_weak_for_a_gate(name, norm, steps, is_weak):
    attack = assessment.attack_named(name, 0.1, norm, 0, steps=steps)
    codes = [each.code for each in gate.findings_against(attack, 0.1, norm)]
    assert codes == ["weak_attack"] * is_weak


def test_an_l2_run_takes_a_budget_above_one_and_an_empty_flag_is_refused(capsys):
    run = Path(shutil.copytree(REFERENCE / "run_format_1", "run"))
    folders.write(run, stored(run / "run.json") | {"threat": {"epsilon": 1, "norm": 2}})
    assert assessment.Candidate.open("run", None, 2, None, None, 8).epsilon == 2
    assert main(["evaluate", "run", "--data", ""]) == 2
    assert "after --data" in capsys.readouterr().err


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_training_outlasts_locked_files_odd_names_and_a_closed_pipe(monkeypatch, capsys):
    odd = os.fsdecode(b"caf\xe9")
    write_images(odd, [odd, "tea"], count=8)
    replace, run = Path.replace, Path(f"{odd} run")

    def refuse_if_open(draft, path):
        if path.exists() and path.name in ("history.csv", "accuracy.png"):
            raise PermissionError(13, "Access is denied")
        return replace(draft, path)

    monkeypatch.setattr(Path, "replace", refuse_if_open)
    reader, writer = os.pipe()
    os.close(reader)
    flags = ["--attack", "none", "--epochs", "3", "--limit", "0", "--out", str(run)]
    with open(writer, "w", buffering=1) as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe)
        assert main(["train", "--data", odd, *flags]) == 0
    assert capsys.readouterr().err.count("Training goes on") == 1
    assert stored(run / "run.json")["finished"]
    assert len((run / "history-final.csv").read_text().splitlines()) == 1 + 3

    assert main(["evaluate", str(run), *FAST, "--html", "out.html"]) == 0
    assert stored()["examples"] == 4
    assert r"caf\udce9 run" in capsys.readouterr().out
    assert r"caf\udce9 run" in Path("out.html").read_text()
    assert main(["attack", f"{odd}/{odd}/0.jpg", "--model", str(run), "--attack", "fgsm"]) == 0


@pytest.mark.slow
def test_with_no_stdout_and_no_stderr_the_report_is_written():
    command = [sys.executable, ROOT / "evaluate.py", REFERENCE / "run_format_1", "--limit", "8"]
    assert subprocess.run(["sh", "-c", '"$@" >&- 2>&-', "sh", *command, *FAST]).returncode == 0
    assert stored()["examples"] == 8


def test_ctrl_c_while_the_libraries_load():
    # Like much native code, this stand-in for Keras turns an interrupt into another error.
    Path("keras.py").write_text(
        "import signal\n"
        "try: signal.raise_signal(signal.SIGINT)\n"
        "except KeyboardInterrupt: raise ImportError\n"
    )
    start = "import signal, keras_adv_main as m; signal.signal(2, signal.default_int_handler)"
    process = spawn("-c", f"{start}; m.main('train')")
    assert process.communicate()[0] == "interrupted: stopped by Ctrl-C.\n"
    assert process.returncode == 128 + signal.SIGINT


ALLOCATE = """
import ctypes, numpy, tensorflow as tf
from keras_adv.cli import memory

class Usage(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in [*"abcd", "mapped", *"efghi"]]

usage = ctypes.CDLL(None).mallinfo2
usage.restype = Usage
memory.keep_scratch_memory()
list(tf.data.Dataset.from_generator(lambda: [0.0], output_signature=tf.TensorSpec(())))
before = usage().mapped
scratch = [numpy.empty(2**24, "uint8") for _ in range(16)]
print("newly mapped:", (usage().mapped - before) // 2**24)
"""


@pytest.mark.slow
@only_on("tensorflow")
def test_scratch_memory_stays_on_the_heap_after_a_generator_is_read():
    if sys.platform != "linux" or not hasattr(ctypes.CDLL(None), "mallinfo2"):
        pytest.skip("needs glibc")
    assert "newly mapped: 0" in finish(spawn("-c", ALLOCATE, CUDA_VISIBLE_DEVICES=""))[0]
