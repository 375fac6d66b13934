"""Writes peers.npz. Needs cleverhans and foolbox, and the TensorFlow backend."""

from pathlib import Path

import foolbox
import keras
import numpy as np
import tensorflow as tf
from cleverhans.tf2.attacks.fast_gradient_method import fast_gradient_method

from keras_adv import data

here = Path(__file__).parent
model, test = keras.saving.load_model(here / "pgd_cnn.keras"), data.load("sample").test
x, y = tf.constant(test.images(slice(256))), tf.constant(test.labels[:256], "int64")
results = {
    f"fgsm_{name}": fast_gradient_method(
        model, x[:8], epsilon, norm, clip_min=0, clip_max=1, y=y[:8]
    )
    for name, norm, epsilon in (("inf", np.inf, 0.1), (2, 2, 1.0))
}
attack = foolbox.attacks.SparseL1DescentAttack(steps=40)
broken = attack(foolbox.TensorFlowModel(model, (0, 1)), x, y, epsilons=10.0)[2]
np.savez_compressed(here / "peers.npz", sparse_l1_robust=~broken.numpy(), **results)
