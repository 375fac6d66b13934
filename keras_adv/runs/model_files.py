"""Model files, opened so that no code in them runs."""

import shlex
import zipfile
from pathlib import Path

import keras

SUFFIXES = (".keras", ".h5", ".hdf5")
_SAVED_MODEL = "saved_model.pb"
_SAVE_AGAIN = 'In the program that builds the model, call model.save("model.keras").'


def is_saved_model(path: Path) -> bool:
    return (path / _SAVED_MODEL).is_file() or (path.name == _SAVED_MODEL and path.is_file())


def load(path: Path) -> keras.Model:
    if is_saved_model(path):
        raise ValueError(_how_to_convert(path if path.is_dir() else path.parent))
    if not path.is_file():
        raise FileNotFoundError(f"There is no model file or run folder {path}.")
    if path.suffix not in SUFFIXES or (path.suffix == ".keras" and not zipfile.is_zipfile(path)):
        raise ValueError(f"{path} is not a .keras or .h5 model file. {_why_not(path)}")
    try:
        return keras.saving.load_model(path, compile=False, safe_mode=True)
    except Exception as error:  # Keras raises all kinds, some with a whole config in the message
        advice = "If it has a Lambda or layers of your own, call keras_adv.evaluate in Python."
        if path.suffix != ".keras":
            advice += (
                " If it holds only weights, or layers that only Keras 2 knows, build the network "
                f'in Keras 3, then call model.load_weights("{path}") and model.save("model.keras").'
            )
        raise ValueError(f"Cannot load {path}: {_first_cause(error)} {advice}") from error


def _first_cause(error: BaseException) -> str:
    """Without Keras's advice to leave safe mode, which the commands never do."""
    if error.__context__ is not None:
        return _first_cause(error.__context__)
    line = str(error).strip().partition("\n")[0].partition(" If you trust")[0]
    return line[:300].rstrip(".") + "."


def _why_not(path: Path) -> str:
    with path.open("rb") as file:
        is_hdf5 = file.read(4) == b"\x89HDF"  # what Keras 2 wrote, under any name
    return "It holds HDF5, so rename it to end in .h5." if is_hdf5 else _SAVE_AGAIN


def _how_to_convert(folder: Path) -> str:
    cause = f"{folder} is a TensorFlow SavedModel, a program that Keras 3 cannot open safely."
    if not (folder / "keras_metadata.pb").is_file():
        return f"{cause} It was exported without its layers. {_SAVE_AGAIN}"
    script = "import sys, tf_keras; tf_keras.models.load_model(sys.argv[1]).save(sys.argv[2])"
    return (
        f"{cause} If you trust it, convert it and pass model.h5: pip install tf-keras && "
        f'python -c "{script}" {shlex.quote(str(folder))} model.h5'
    )
