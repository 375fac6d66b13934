"""Image classification sets from tensorflow-datasets."""

import contextlib
import threading
from typing import Any
from unittest import mock

import numpy as np
import requests  # type: ignore[import-untyped, unused-ignore]
import tensorflow_datasets as tfds
from tensorflow_datasets.core.download import downloader

from keras_adv.data.arrays import check_size, from_arrays
from keras_adv.data.images import common_shape, streamed
from keras_adv.data.splits import ImageData, OpenShape

CONNECT_SECONDS = 12.0
_CHUNK = 1024


def read_tfds(source: str, image_shape: OpenShape, like_keras: bool) -> ImageData:
    builder = _builder(source)
    image_key, label_key = _keys(builder)
    check_size(builder.info.download_size, source)
    _prepare(builder)
    info = builder.info
    check_size(info.dataset_size, source)
    name = ":".join(info.full_name.rsplit("/", 1))
    class_names = list(info.features[label_key].names)
    stored_shape = info.features[image_key].shape
    sizes_vary = None in stored_shape
    if not sizes_vary:
        check_size(info.splits.total_num_examples * int(np.prod(stored_shape)), source)

    parts = {}
    for part, splits in {"train": ["train"], "test": ["test", "validation", "valid"]}.items():
        for split in (split for split in splits if split in info.splits):
            x, y = _arrays(builder, split, image_key, label_key, encoded=sizes_vary)
            if y.min() >= 0:  # competitions hide their test labels as -1
                parts[part] = x, y
                break
    if not parts:
        raise ValueError(
            f"{source} has no labelled train, test or validation split. "
            f"Its splits: {', '.join(info.splits)}."
        )
    if not sizes_vary:
        return from_arrays(name, parts, class_names)
    shape = common_shape(list(next(iter(parts.values()))[0]), image_shape, like_keras)
    encoded = {
        part: streamed(list(x), list(y), shape, like_keras) for part, (x, y) in parts.items()
    }
    return ImageData(name, class_names, shape, encoded.get("train"), encoded.get("test"))


def _arrays(
    builder: Any, split: str, image_key: str, label_key: str, encoded: bool
) -> tuple[np.ndarray, np.ndarray]:
    decoders = {image_key: tfds.decode.SkipDecoding()} if encoded else None
    if builder.info.file_format in tfds.core.FileFormat.with_random_access():
        examples = builder.as_data_source(split=split, decoders=decoders)
        rows = range(len(examples))
        # One read for many records: each read unpacks the whole group that its record is in.
        chunks = (examples.__getitems__(rows[start:][:_CHUNK]) for start in rows[::_CHUNK])
        x, y = zip(*((each[image_key], each[label_key]) for chunk in chunks for each in chunk))
        return np.array(x, object if encoded else None), np.array(y)
    dataset = builder.as_dataset(split=split, decoders=decoders)
    pairs = dataset.map(lambda example: (example[image_key], example[label_key]))
    x, y = zip(*pairs.batch(_CHUNK).as_numpy_iterator())
    return np.concatenate(x), np.concatenate(y)


def _builder(source: str) -> Any:
    try:
        return tfds.builder(source)
    except tfds.core.DatasetNotFoundError as error:
        raise ValueError(
            f"{source!r} is not a file, a folder or the name of a data set in tensorflow-datasets."
        ) from error
    except AssertionError as error:  # how TFDS refuses a version
        raise ValueError(str(error)) from error


def _keys(builder: Any) -> tuple[str, ...]:
    """The names of the image feature and the label feature."""
    features = builder.info.features
    for keys in (builder.info.supervised_keys or (), ("image", "label")):
        kinds = [features[key] for key in keys if isinstance(key, str) and key in features]
        if len(kinds) == 2 and all(
            map(isinstance, kinds, (tfds.features.Image, tfds.features.ClassLabel))
        ):
            return tuple(keys)
    raise ValueError(
        f"{builder.name} is not an image classification set. Its features: {', '.join(features)}."
    )


def _prepare(builder: Any) -> None:
    # Offline, TFDS retries for minutes, and has no setting to stop it. Testing each address as
    # it is opened spares the data sets that are already downloaded.
    open_url = downloader._open_url

    def open_if_reachable(url: str, **kwargs: Any) -> Any:
        if url.startswith("http") and not _answers(url):
            raise ConnectionError(f"no answer from {url}")
        return open_url(url, **kwargs)

    try:
        with mock.patch.object(downloader, "_open_url", open_if_reachable):
            builder.download_and_prepare()
    except (OSError, AssertionError, ImportError, tfds.download.DownloadError) as error:
        raise OSError(
            f"Cannot download and prepare {builder.name} ({error}). Check the network connection, "
            f"copy the prepared data set to {builder.data_dir}, or use --data sample, "
            "an image folder or an .npz file."
        ) from error


def _answers(url: str) -> bool:
    answered = threading.Event()

    def ask() -> None:
        with contextlib.suppress(requests.RequestException):
            requests.get(url, stream=True, timeout=CONNECT_SECONDS).close()
            answered.set()

    # A socket's timeout does not cover name look-up, and starts again for each address of a host.
    thread = threading.Thread(target=ask, daemon=True)
    thread.start()
    thread.join(CONNECT_SECONDS)
    return answered.is_set()
