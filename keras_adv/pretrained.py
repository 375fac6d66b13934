"""Named ImageNet models that take RGB in [0, 1], with their own preprocessing inside."""

import difflib
import inspect
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import numpy as np

_USUAL_SIDE = 224
_PRESET = re.compile(r"\w+://.+|[a-z0-9]+(_[a-z0-9.]+)+")


@dataclass(frozen=True)
class Classifier:
    """A Keras model of images in [0, 1], and the name of each of its classes.

    With `like_keras`, photos are decoded and resized as by Keras's own image loader.
    """

    model: keras.Model
    class_names: Sequence[str]
    like_keras: bool = False

    def class_index(self, wanted: str | int) -> int:
        """Finds a class by name or index. Case, underscores and hyphens do not matter."""
        text, names = str(wanted), self.class_names
        matches = [i for i, name in enumerate(names) if name == text] or [
            i for i, name in enumerate(names) if _plain(name) == _plain(text)
        ]
        if text.isdecimal() and int(text) < len(names) and not matches:
            return int(text)
        if len(matches) > 1:
            raise ValueError(f"Classes {matches} are all called {text!r}. Give the index.")
        if not matches:
            raise ValueError(
                f"There is no class {text!r}. Give a name or an index from 0 to "
                f"{len(names) - 1}.{_suggestions(text, names)}"
            )
        return matches[0]


def load(name: str) -> Classifier:
    """Loads a pretrained model, and downloads its weights the first time.

    Args:
        name: A `keras.applications` model, such as "ResNet50", or a KerasHub preset.

    Returns:
        The model, taking RGB in [0, 1], with its class names.

    Example:
        >>> resnet = ka.pretrained.load("hf://timm/resnet18.a1_in1k")
    """
    is_preset = _PRESET.fullmatch(name) or Path(name, "config.json").is_file()
    return preset(name) if is_preset else application(name)


def application(name: str, weights: str | None = "imagenet") -> Classifier:
    """A `keras.applications` model. `weights` may also be a file, or `None` for random ones."""
    builders = dict(inspect.getmembers(keras.applications, inspect.isfunction))
    matches = [build for known, build in builders.items() if known.lower() == name.lower()]
    if not matches:
        raise ValueError(
            f"{name!r} is not a file, a run folder, a keras.applications model or a KerasHub "
            f"preset.{_suggestions(name, list(builders))}"
        )
    try:
        network = matches[0](weights=weights)
    except Exception as error:  # Keras reports a failed download as a bare Exception
        raise OSError(
            f"Cannot load {name}'s weights ({error}). Check the network connection, or copy "
            "the weights file into ~/.keras/models."
        ) from error
    family: Any = inspect.getmodule(matches[0])
    model = with_preprocessing(network, family.preprocess_input, network.input_shape[1:3])
    return Classifier(model, imagenet_names())


def preset(name: str) -> Classifier:
    """A KerasHub image classifier. One with 1,000 classes is given ImageNet's names."""
    try:
        import keras_hub
    except ImportError as error:
        raise ValueError(
            f"{name!r} is not a file, and loading it as a KerasHub preset needs the hub extra: "
            f"pip install '.[hub]' ({error})."
        ) from error
    try:
        task = keras_hub.models.ImageClassifier.from_preset(name)
        converter = task.preprocessor.image_converter
    except Exception as error:  # each hub's client has its own errors
        raise OSError(f"Cannot load {name} as a KerasHub image classifier: {error}") from error
    size = converter.image_size or task.input_shape[1:3]
    # Photos arrive at this size, and bicubic resizing has no gradient under XLA.
    converter.image_size = None
    network = keras.Model(task.input, task.output)
    model = with_preprocessing(network, lambda x: keras.ops.convert_to_numpy(converter(x)), size)
    count = network.output_shape[-1]
    return Classifier(model, imagenet_names() if count == 1000 else list(map(str, range(count))))


def with_preprocessing(
    network: keras.Model,
    preprocess_input: Callable[[np.ndarray], np.ndarray],
    size: Sequence[int | None],
) -> keras.Model:
    """Puts `preprocess_input`, a function of 0-255 pixels, in front of `network` as stock layers.

    Every family scales and shifts each channel, and some swap RGB for BGR. So what it makes of
    black, red, green and blue defines it, and no table of families can go out of date.
    """
    if len(size) != 2:
        raise ValueError(f"Expected `size` as (height, width). Received: {size}")

    def response(colours: np.ndarray) -> np.ndarray:
        return np.asarray(preprocess_input(255 * colours[None].astype("float32")), np.float64)[0]

    (primaries,) = response(np.eye(4, 3, -1)[None])
    offset, gain = primaries[0], primaries[1:] - primaries[0]
    is_bgr = gain[0, 0] == 0
    trial = np.random.default_rng(0).uniform(0.1, 0.9, (4, 4, 3))
    copied = (trial[..., ::-1] if is_bgr else trial) * gain.sum(axis=0) + offset
    if not np.allclose(copied, response(trial), atol=0.01 * np.abs(primaries).max()):
        raise ValueError(
            "Expected `preprocess_input` to scale and shift each channel, and at most to swap RGB "
            "for BGR. Put any other step in the network as a layer."
        )
    images = keras.Input((*(side or _USUAL_SIDE for side in size), 3), name="rgb")
    x = keras.ops.flip(images, axis=-1) if is_bgr else images
    x = keras.layers.Rescaling(gain.sum(axis=0).tolist(), offset.tolist())(x)
    return keras.Model(images, network(x))


def imagenet_names() -> list[str]:
    _credit, *names = Path(__file__).with_name("imagenet.txt").read_text("utf-8").splitlines()
    return names


def _plain(name: str) -> str:
    return re.sub(r"(?<=\w)[\s_-]+", " ", name.casefold()).strip()


def _suggestions(text: str, names: Sequence[str]) -> str:
    by_plain = {_plain(name): name for name in names}
    containing = [plain for plain in by_plain if _plain(text) in plain.split()]
    close = dict.fromkeys(containing + difflib.get_close_matches(_plain(text), by_plain))
    return f" Closest: {', '.join(by_plain[plain] for plain in list(close)[:6])}." if close else ""
