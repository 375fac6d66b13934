"""`WarmPGD` goes on from each row's last perturbation, and is PGD-10 where it cannot."""

import warnings

import keras
import numpy as np
import pytest
from helpers import SPARSE, compiled, fit, linear, mlp, numpy, only_on, table, wrap
from keras import ops

import keras_adv as ka
from keras_adv.backend import backend
from keras_adv.runs.augmentation import AugmentingModel, shift_and_flip
from keras_adv.training.row_table import RowTable


def frozen(attack, objective=None, kind=ka.AdversarialModel, base=None):
    """A linear model whose loss is its output, so the loss tells how far the attack went."""
    if base is None:
        base = linear(units=1)[0]
        base.set_weights([np.ones((6, 1)), np.zeros(1)])
    model = kind(base, attack=attack, objective=objective or ka.Mix(1.0))
    model.compile(keras.optimizers.SGD(0.0), lambda _, outputs: outputs[:, 0])
    return model


def gains(model, x, *data, **options):
    """For each epoch, the share of the most that an L-infinity attack of 0.1 can add."""
    losses = model.fit(*data, verbose=0, **options).history["loss"]
    return (np.array(losses) - x.sum(1).mean()) / 0.6


def batches(x, y, change=0.0):
    random = np.random.default_rng(0)
    while True:
        for rows in random.permutation(len(x)).reshape(-1, 16):
            yield x[rows] + np.float32(change * random.normal()), y[rows]


def as_dataset(x, y):
    import tensorflow as tf

    return tf.data.Dataset.from_tensor_slices((x, y)).shuffle(len(x)).batch(24)


SLOW = {"steps": 1, "step_size": 0.0}  # from a remembered start, this stays where it is


@pytest.mark.filterwarnings("error:WarmPGD")
@pytest.mark.parametrize("form", ["arrays", "generator", "dataset"])
def test_rows_are_known_again_in_any_order(form):
    x, y = table(64)
    data, options = {
        "arrays": ((x, y), {"batch_size": 24}),
        "generator": ((batches(x, y),), {"steps_per_epoch": 4}),
        "dataset": ((as_dataset(x, y) if form == "dataset" else None,), {}),
    }[form]
    model = frozen(ka.WarmPGD(0.1, **SLOW))
    np.testing.assert_allclose(gains(model, x, *data, epochs=3, **options), 1, atol=1e-4)
    assert numpy(model.memory.table.next_slot) == 64
    assert np.prod(model.memory.table.values.shape) < 2 * x.size


@pytest.mark.slow
@pytest.mark.parametrize(("norm", "most"), [("inf", 6), (2, 6**0.5), (1, 1)])
def test_a_warm_step_starts_where_the_last_ended_and_follows_a_ramp(norm, most):
    x, y = table(64)
    model = frozen(ka.WarmPGD(0.1, norm=norm, **SLOW))
    by_epoch = keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda epoch, _: model.ramp.assign([(epoch + 1) / 2, 0])
    )
    found = gains(model, x, x, y, epochs=2, callbacks=[by_epoch]) * 6 / most
    np.testing.assert_allclose(found, [0.5, 1], atol=0.03)
    # With the slope reversed, a cold attack would end at the other side.
    model.base.set_weights([-np.ones((6, 1)), np.zeros(1)])
    np.testing.assert_allclose(gains(model, -x, x, y) * 6 / most, -1, atol=0.03)
    assert model.evaluate(x, y, verbose=0) > -x.sum(1).mean() + 0.09 * most


@pytest.mark.parametrize(("change", "room", "why"), [(1e-5, 2**20, "augmented"), (0, 200, "room")])
def test_rows_that_are_not_remembered_get_the_full_attack_and_one_warning(change, room, why):
    x, y = table(64)
    model = frozen(ka.WarmPGD(0.1, max_bytes=room, **SLOW))
    with pytest.warns(UserWarning, match=why) as caught:
        found = gains(model, x, batches(x, y, change), epochs=4, steps_per_epoch=4)
    np.testing.assert_allclose(found, 1, atol=1e-3)
    assert sum("WarmPGD" in str(each.message) for each in caught) == 1
    assert np.prod(model.memory.table.values.shape) <= room


@pytest.mark.parametrize(
    ("epochs", "options", "first_steps"), [(5, {}, 2), (4, {}, 10), (5, {"cold_steps": 10}, 10)]
)
def test_only_a_long_fit_on_arrays_starts_with_a_short_attack(epochs, options, first_steps):
    """On the loss -|x - 0.5| from 0.5, an attack ends within one of its steps of the peak."""
    base = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, kernel_initializer="ones")])
    model = ka.AdversarialModel(
        base, attack=ka.WarmPGD(0.1, **SLOW, **options), objective=ka.Mix(1)
    )
    model.compile(keras.optimizers.SGD(0.0), lambda _, outputs: -ops.abs(outputs[:, 0] - 0.5))
    losses = model.fit(np.full((512, 1), 0.5), np.arange(512), 512, epochs, 0).history["loss"]
    assert -losses[0] == pytest.approx(0.1 * min(2.5 / first_steps, 1) / 2, rel=0.1)
    assert not numpy(model.memory.will_return)


def test_half_a_batch_is_warm_from_the_second_epoch_and_files_hold_no_table(tmp_path):
    model = wrap(mlp(), ka.WarmPGD(0.1), ka.Mix(0.5))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "WarmPGD")
        fit(model, *table(2000), batch_size=500, epochs=3)
    for name, each in {"warm": model, "new": wrap(mlp(), ka.WarmPGD(0.1))}.items():
        each.save(tmp_path / f"{name}.keras")
    sizes = [(tmp_path / f"{name}.keras").stat().st_size for name in ("warm", "new")]
    assert sizes[0] < sizes[1] + 6000
    assert keras.saving.load_model(tmp_path / "warm.keras").attack.cold_steps == 10


@pytest.mark.slow
@pytest.mark.parametrize("objective", [ka.TRADES(), ka.MART(), ka.Additive()], ids=repr)
def test_every_objective_and_a_mask(objective):
    model, (x, y) = wrap(mlp(), ka.WarmPGD(0.1, mask=np.arange(6) < 2), objective, SPARSE), table()
    for _ in range(2):
        assert np.isfinite(model.train_on_batch(x, y))
    values = numpy(model.memory.table.values)
    assert values[:32, :2].any(1).all() and not values[:, 2:].any() and not values[32:].any()


def test_outside_training_it_is_pgd():
    model, (x, y) = mlp(), table()
    found = [kind(0.1, seed=0).generate(model, x, y) for kind in (ka.WarmPGD, ka.PGD)]
    np.testing.assert_array_equal(*found)


@only_on("tensorflow", "torch")
def test_the_table_tells_near_rows_apart_and_forgets_its_oldest():
    random, store = np.random.default_rng(0), RowTable(3000, 1)
    x = np.unique(random.integers(2, size=(4200, 24)), axis=0)[:4000].astype("float32")
    marks = random.integers(127, size=(4000, 1), dtype="int8")

    @compiled
    def write(x, marks):
        store.write(store.find(x), marks)

    for rows in np.arange(4000).reshape(-1, 500):
        write(ops.array(x[rows]), ops.array(marks[rows]))
    place = store.find(ops.array(x))
    known = numpy(place.known)
    assert not known[:1000].any() and known[1000:].mean() > 0.995
    np.testing.assert_array_equal(numpy(store.read(place))[known], marks[known])


def test_shifts_and_flips_can_be_undone():
    images = np.zeros((200, 16, 16, 1), "float32")
    images[:, 8, 3] = 1
    frame = shift_and_flip(ops.array(images), backend.key(0))
    _, rows, columns, _ = np.nonzero(numpy(frame.forward(ops.array(images))))
    assert set(rows) == set(range(6, 11)) and set(columns) == {*range(1, 6), *range(10, 15)}
    noise = ops.array(np.random.default_rng(0).random(images.shape, "float32"))
    np.testing.assert_array_equal(numpy(frame.back(frame.forward(noise), noise)), numpy(noise))


def test_perturbations_follow_flips():
    """At this size nothing is shifted. The model likes each image's own pattern to be stronger."""
    x = np.random.default_rng(0).choice(np.float32([0.3, 0.7]), (32, 3, 3, 1))
    images = keras.Input((3, 3, 1))
    base = keras.Model(images, ops.sum(ops.abs(keras.layers.Flatten()(images) - 0.5), 1, True))
    base = keras.Sequential([base, keras.layers.Dense(1, kernel_initializer="ones")])
    model = frozen(ka.WarmPGD(0.1, **SLOW), kind=AugmentingModel, base=base)
    losses = model.fit(x, np.zeros(32), epochs=3, verbose=0).history["loss"]
    np.testing.assert_allclose(losses, 9 * 0.3, atol=1e-4)
