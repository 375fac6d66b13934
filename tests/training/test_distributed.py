"""Two logical devices, and two processes on loopback, against one device."""

import json
import socket

import numpy as np
import pytest
from distributed_worker import results
from helpers import BACKEND, ROOT, finish, only_on, spawn

from keras_adv import data
from keras_adv.runs.cluster import Cluster

pytestmark = [pytest.mark.slow, only_on("tensorflow", "jax")]


def two_machines():
    with (
        socket.create_server(("127.0.0.1", 0)) as first,
        socket.create_server(("127.0.0.1", 0)) as second,
    ):
        addresses = [f"127.0.0.1:{each.getsockname()[1]}" for each in (first, second)]
    if BACKEND == "jax":
        job = {
            "KERAS_DISTRIBUTION_JOB_ADDRESSES": ",".join(addresses),
            "KERAS_DISTRIBUTION_NUM_PROCESSES": "2",
        }
        return [job | {"KERAS_DISTRIBUTION_PROCESS_ID": str(index)} for index in range(2)]
    tasks = [{"type": "worker", "index": index} for index in range(2)]
    return [
        {"TF_CONFIG": json.dumps({"cluster": {"worker": addresses}, "task": task})}
        for task in tasks
    ]


@pytest.mark.parametrize("layout", ["devices", "machines"])
def test_matches_one_device_and_draws_its_own_noise(tmp_path, layout):
    places = two_machines() if layout == "machines" else [{"JAX_NUM_CPU_DEVICES": "2"}]
    paths = [tmp_path / f"{index}.json" for index in range(len(places))]
    finish(
        *(
            spawn(ROOT / "tests/training/distributed_worker.py", path, **place)
            for path, place in zip(paths, places)
        )
    )
    expected = results(Cluster())
    for path in paths:
        found, (mean, mean_square) = json.loads(path.read_text())
        for objective, figures in expected.items():
            for name, values in figures.items():
                np.testing.assert_allclose(found[objective][name], values, atol=1e-5, err_msg=name)
        assert mean_square - mean**2 > 1e-4


def test_only_the_chief_writes(tmp_path):
    train = data.load("sample").train
    np.savez(
        tmp_path / "small.npz", x=train.images(slice(400))[:, 2::4, 2::4], y=train.labels[:400]
    )
    flags = [
        "--data",
        tmp_path / "small.npz",
        "--epochs",
        2,
        "--batch-size",
        16,
        "--limit",
        16,
        "--distribute",
    ]
    homes = [tmp_path / "chief", tmp_path / "worker"]
    for home in homes:
        home.mkdir()
    chief, worker = finish(
        *(
            spawn(ROOT / "train.py", *flags, "--out", "run", cwd=home, **place)
            for home, place in zip(homes, two_machines())
        )
    )
    assert json.loads((homes[0] / "run/run.json").read_text())["finished"]
    assert list(homes[1].iterdir()) == []
    assert "Robust" in chief and "Robust" not in worker
