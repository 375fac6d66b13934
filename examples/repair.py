"""Attack a photo, fine-tune the network on the result, then attack again.

    python examples/repair.py photo.jpg --model ResNet50

Fine-tuning repairs the one adversarial image. A fresh attack finds another at once, which is why
adversarial training makes new examples at every step.
"""

import argparse

import keras
import numpy as np

import keras_adv as ka
from keras_adv import photo, scores
from keras_adv.cli.flags import fraction
from keras_adv.scores.outputs import classes_last


class OnLogits(keras.Model):
    """Trains `network` through its logits, whether or not it ends in a softmax."""

    def __init__(self, network: keras.Model) -> None:
        super().__init__()
        self.network = network

    def call(self, x: np.ndarray) -> np.ndarray:
        # Always in inference mode: two images would ruin BatchNormalization's statistics.
        return classes_last(scores.logits(self.network, x))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image")
    parser.add_argument("--model", default="ResNet50", help="as for keras-adv attack")
    parser.add_argument("--epsilon", type=fraction, default=5 / 255)
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    parser.add_argument("--max-steps", type=int, default=100)
    args = parser.parse_args()

    classifier = photo.open_classifier(args.model)
    original = photo.read_photo(args.image, classifier)
    label = photo.predict(classifier, original).index
    pgd = ka.PGD(args.epsilon, seed=0)

    def attack() -> np.ndarray:
        return pgd.generate(classifier.model, original[None], np.array([label]))[0]

    def show(title: str, image: np.ndarray) -> None:
        print(f"{title + ':':26}{photo.predict(classifier, image)}")

    adversarial = attack()
    show("Original", original)
    show("Adversarial", adversarial)

    trainer = OnLogits(classifier.model)
    trainer.compile(
        keras.optimizers.Adam(args.learning_rate),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    )
    pair = np.stack([original, adversarial])
    steps = 0
    while any(photo.predict(classifier, image).index != label for image in pair):
        if steps == args.max_steps:
            raise SystemExit(f"Not repaired in {steps} steps. Try another --learning-rate.")
        trainer.train_on_batch(pair, np.array([label, label]))
        steps += 1

    print(f"After {steps} steps of fine-tuning")
    show("Original", original)
    show("Same adversarial image", adversarial)
    show("Fresh attack", attack())


if __name__ == "__main__":
    main()
