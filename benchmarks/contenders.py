"""Each library set up for PGD at 0.1 on every row. Run as a script, it serves `speed.py`.

A contender takes `(work, model, x, y, batch, steps)` and returns a function that does the work.
"""

import json
import os
import resource
import sys
import time

import keras
import networks
import numpy as np

EPSILON, RATE = 0.1, 1e-4


def crossentropy():
    return keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def in_batches(step, x, y, batch):
    return lambda: [
        np.asarray(step(x[i : i + batch], y[i : i + batch])) for i in range(0, len(x), batch)
    ]


class Stopwatch(keras.callbacks.Callback):
    """Times the batches of a `fit`, like the peers' loops: without Keras's set-up."""

    def on_epoch_begin(self, epoch, logs=None):
        self.start = time.perf_counter()

    def on_epoch_end(self, epoch, logs=None):
        float(logs["loss"])  # waits for the device
        self.seconds = time.perf_counter() - self.start


def timed_fit(model, *data, **options):
    def fit():
        model.fit(*data, **options, verbose=0, callbacks=[stopwatch := Stopwatch()])
        return stopwatch

    return fit


def ours(work, model, x, y, batch, steps, precision=None, ratio=1.0, is_warm=False):
    import keras_adv as ka

    shared = {"loss": "crossentropy", "precision": precision}
    attack = ka.WarmPGD(EPSILON, **shared) if is_warm else ka.PGD(EPSILON, steps=steps, **shared)
    wrapped = ka.AdversarialModel(
        model, attack=attack, objective=ka.Mix(ratio), validation_attack=attack
    )
    wrapped.compile(keras.optimizers.Adam(RATE), crossentropy())
    callback = ka.AdversarialAccuracy((x, y), attack, batch)
    callback.set_model(model)
    if work in ("ka.evaluate", "callback"):
        y[:] = model.predict(x, verbose=0).argmax(1)  # examples that are wrong anyway are skipped
        attack = callback.attack = attack.replace(epsilon=1e-4, bounds=None)  # so are broken ones
    return {
        "fit": timed_fit(wrapped, x, y, batch),
        "generate": lambda: attack.generate(model, x, y, batch),
        "evaluate": lambda: wrapped.evaluate(x, y, batch, verbose=0),
        "ka.evaluate": lambda: ka.evaluate(model, x, y, attack=attack, batch_size=batch),
        "callback": lambda: callback.on_epoch_end(0, {}),
    }[work]


def ours_mixed(*arguments):
    """Under a mixed policy, which covers the update as well as the attack."""
    return ours(*arguments)


def ours_warm(*arguments):
    """The untimed round is its first epoch, which costs as much as one of PGD-10."""
    return ours(*arguments, is_warm=True)


def mix_0(*arguments):
    return ours(*arguments, ratio=0.0)


def plain_keras(work, model, x, y, batch, steps):
    model.compile(keras.optimizers.Adam(RATE), crossentropy())
    return timed_fit(model, x, y, batch)


def tensorflow_step(work, model, attack, optimizer=None, compile_all=False):
    """A peer's attack, and then an update or a verdict that is compiled in any case."""
    import tensorflow as tf

    optimizer = optimizer or keras.optimizers.Adam(RATE)

    def update(x, y):
        with tf.GradientTape() as tape:
            loss = crossentropy()(y, model(x, training=True))
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        return loss

    def verdicts(clean, x):
        return tf.argmax(model(clean), 1) == tf.argmax(model(x), 1)

    if not compile_all:
        update, verdicts = tf.function(update), tf.function(verdicts)

    def step(x, y):
        found = attack(tf.convert_to_tensor(x), tf.convert_to_tensor(y))
        return (
            found
            if work == "generate"
            else update(found, y)
            if work == "fit"
            else verdicts(x, found)
        )

    return step


def cleverhans_step(work, model, steps, optimizer=None, graph=True, xla=False):
    import tensorflow as tf
    from cleverhans.tf2.attacks.projected_gradient_descent import projected_gradient_descent

    def attack(x, y):
        options = {"clip_min": 0.0, "clip_max": 1.0, "rand_init": True, "rand_minmax": EPSILON}
        size = min(2.5 / steps, 1) * EPSILON
        return projected_gradient_descent(
            model, x, EPSILON, size, steps, np.inf, y=y, sanity_checks=False, **options
        )

    step = tensorflow_step(work, model, attack, optimizer, compile_all=graph)
    return tf.function(step, jit_compile=xla) if graph else step


def cleverhans_graph(work, model, x, y, batch, steps, **options):
    return in_batches(cleverhans_step(work, model, steps, **options), x, y, batch)


def cleverhans_xla(*arguments):
    return cleverhans_graph(*arguments, xla=True)


def cleverhans_eager(*arguments):
    return cleverhans_graph(*arguments, graph=False)


def foolbox(work, model, x, y, batch, steps):
    import foolbox
    import tensorflow as tf

    pgd = foolbox.attacks.LinfPGD(rel_stepsize=2.5 / steps, steps=steps)
    wrapped = foolbox.TensorFlowModel(tf.function(model), (0, 1))
    step = tensorflow_step(work, model, lambda x, y: pgd.run(wrapped, x, y, epsilon=EPSILON))
    return in_batches(step, x, y, batch)


def art(work, model, x, y, batch, steps):
    import tensorflow as tf
    from art.attacks.evasion import ProjectedGradientDescent
    from art.estimators.classification import TensorFlowV2Classifier

    wrapped = TensorFlowV2Classifier(model, 10, x.shape[1:], crossentropy(), clip_values=(0, 1))
    options = {"max_iter": steps, "num_random_init": 1, "batch_size": batch, "verbose": False}
    pgd = ProjectedGradientDescent(wrapped, eps=EPSILON, eps_step=2.5 * EPSILON / steps, **options)
    step = tensorflow_step(
        work, model, lambda x, y: tf.constant(pgd.generate(x.numpy(), y.numpy()))
    )
    return in_batches(step, x, y, batch)


def nsl(work, model, x, y, batch, steps):
    """It also trains on the clean batch, and has no way not to."""
    import neural_structured_learning as nsl

    options = {
        "pgd_iterations": steps,
        "pgd_epsilon": EPSILON,
        "clip_value_min": 0.0,
        "clip_value_max": 1.0,
    }
    config = nsl.configs.make_adv_reg_config(
        1.0, None, 2.5 * EPSILON / steps, "infinity", **options
    )
    wrapped = nsl.keras.AdversarialRegularization(model, adv_config=config)
    wrapped.compile(keras.optimizers.Adam(RATE), crossentropy())
    return timed_fit(wrapped, {model.input_names[0]: x, "label": y}, batch_size=batch)


def torchattacks(work, model, x, y, batch, steps, precision=None, in_graph=False):
    import torch
    from torch_twin import Twin, describe
    from torchattacks import PGD

    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.backends.cudnn.benchmark = torch.backends.cuda.matmul.allow_tf32 = True
    twin = Twin(describe(model)).eval().to(device)
    x, y = torch.tensor(x).to(device), torch.tensor(y).long().to(device)
    images = x.permute(0, 3, 1, 2)
    torch.testing.assert_close(twin(images[:2]), model(x[:2]), atol=2e-3, rtol=0.01)
    pgd = PGD(twin, EPSILON, 2.5 * EPSILON / steps, steps)
    optimizer = torch.optim.Adam(twin.parameters(), RATE, fused=True, capturable=in_graph)

    def step(x, y):
        with torch.autocast(device, torch.bfloat16, enabled=bool(precision)):
            found = pgd(x, y)
            if work == "generate":
                return found
            if work != "fit":
                with torch.no_grad():
                    return twin(x).argmax(1) == twin(found).argmax(1)
            loss = torch.nn.functional.cross_entropy(twin.train()(found), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.detach()

    if in_graph:
        step = captured(step, images[:batch].clone(), y[:batch].clone())
    # A GPU is waited for only at the end.
    return lambda: [step(*each) for each in zip(images.split(batch), y.split(batch))][-1].cpu()


def torchattacks_cuda_graph(*arguments, **options):
    return torchattacks(*arguments, **options, in_graph=True)


def captured(step, *slots):
    import torch

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(3):
            step(*slots)
    with torch.cuda.graph(graph, stream=stream):
        result = step(*slots)

    def replay(*batch):
        for slot, values in zip(slots, batch):
            slot.copy_(values)
        graph.replay()
        return result

    return replay


def prepare(name, bfloat16, work, network, batch, examples, steps):
    contender, options, policy = globals()[name], {}, "float32"
    if bfloat16 and contender in (ours, torchattacks, torchattacks_cuda_graph):
        options = {"precision": "bfloat16"}
    elif bfloat16:
        policy = "mixed_bfloat16"
    model, random = networks.build(network, policy), np.random.default_rng(0)
    x = random.random((examples, *model.input_shape[1:]), "float32")
    y = random.integers(10, size=examples, dtype="int32")
    return contender(work, model, x, y, batch, steps, **options)


def serve():
    """A line with a job's arguments runs it once; an empty list forgets all jobs."""
    answers, jobs = os.fdopen(os.dup(1), "w"), {}
    os.dup2(2, 1)
    for line in sys.stdin:
        if not json.loads(line):
            jobs.clear()
            continue
        if line not in jobs:
            jobs[line] = prepare(*json.loads(line))
        start = time.perf_counter()
        seconds = getattr(jobs[line](), "seconds", None) or time.perf_counter() - start
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        print(json.dumps([seconds, peak]), file=answers, flush=True)


if __name__ == "__main__":
    serve()
