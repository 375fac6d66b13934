import gzip
import socket
import struct
import subprocess
import sys
import unicodedata

import keras
import numpy as np
import pytest
from PIL import Image

from keras_adv.data import arrays, load, read_image

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 10), dtype=np.uint8)
UNIT = (PIXELS / 255).astype(np.float32)[..., None]
LABELS = np.array([0, 1, 2, 0, 1, 2])
COLOUR = np.moveaxis(PIXELS[:3], 0, -1)


def npz(folder, **content):
    np.savez(folder / "data.npz", **content)
    return str(folder / "data.npz")


def save(path, pixels=PIXELS[0], **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path, **options)
    return path


def idx(array):
    return struct.pack(f">I{array.ndim}I", 0x800 + array.ndim, *array.shape) + array.tobytes()


def test_sample_is_the_start_of_fashion_mnist():
    data = load("sample")
    assert (data.name, data.image_shape) == ("sample", (28, 28, 1))
    assert (len(data.train), len(data.test)) == (10_000, 1_000)
    assert data.train.labels[:5].tolist() == [9, 0, 0, 3, 0]
    assert [data.class_names[label] for label in data.test.labels[:2]] == ["Ankle boot", "Pullover"]


@pytest.mark.slow
def test_local_data_needs_no_tfds():
    check = "import sys, keras_adv.data as d; d.load('sample'); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", check], text=True).split()
    assert "keras_adv.data" in modules
    assert "tensorflow_datasets" not in modules


def test_subsets_and_batches_keep_images_with_their_labels(tmp_path):
    split = load(npz(tmp_path, x=PIXELS, y=LABELS)).train.subset([5, 3, 1, 0]).subset([0, 2, 3])
    batches = list(split.batches(2))
    assert [y.tolist() for _, y in batches] == [[2, 1], [0]]
    np.testing.assert_array_equal(np.concatenate([x for x, _ in batches]), UNIT[[5, 1, 0]])
    assert split.images([]).shape == (0, 8, 10, 1)


@pytest.mark.parametrize(
    "x",
    [
        PIXELS,
        PIXELS[..., None],
        PIXELS[:, None],
        PIXELS / 255,
        PIXELS.astype(np.float32),
        PIXELS.astype(np.int64),
        PIXELS.astype(np.uint16) * 257,
    ],
)
def test_pixel_forms_agree(tmp_path, x):
    data = load(npz(tmp_path, x=x, y=LABELS))
    assert data.test is None
    np.testing.assert_array_equal(data.train.images(range(6)), UNIT, strict=True)


@pytest.mark.parametrize(
    "y",
    [
        LABELS[:, None],
        LABELS.astype(np.float32),
        LABELS.astype(np.uint8),
        np.eye(3)[LABELS],
        np.eye(3, dtype=bool)[LABELS],
        np.array(["a", "b", "é"])[LABELS],
        np.array([b"2", b"10", b"11"])[LABELS],
    ],
)
def test_label_forms_agree(tmp_path, y):
    data = load(npz(tmp_path, X_test=PIXELS, y_test=y))
    assert data.train is None
    assert len(data.class_names) == 3
    np.testing.assert_array_equal(data.test.labels, LABELS, strict=True)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"x": (UNIT - 0.5) / 0.25}, "Received: -2 to 2"),
        ({"x": UNIT * 4}, "Received: 0 to 4"),
        ({"x": UNIT * np.nan}, "NaN"),
        ({"x": PIXELS.reshape(6, -1)}, r"Received: \(6, 80\)"),
        ({"x": PIXELS[:0], "y": LABELS[:0]}, "one or more images"),
        ({"x": PIXELS.astype(object)}, "Object arrays"),
        ({"y": LABELS[:5]}, "6 images but 5 labels"),
        ({"y": LABELS - 1}, "Row 0 is -1"),
        ({"y": LABELS / 2}, "Row 1 is 0.5"),
        ({"y": np.ones((6, 3))}, "one class per image"),
        ({"x_train": PIXELS}, "Received: x, y, x_train"),
    ],
)
def test_bad_arrays_are_refused_with_the_cause(tmp_path, change, cause):
    with pytest.raises(ValueError, match=f"data.npz.*{cause}"):
        load(npz(tmp_path, **{"x": PIXELS, "y": LABELS, **change}))


def test_arrays_must_suit_the_model(tmp_path):
    source = npz(tmp_path, x=PIXELS, y=LABELS)
    data = load(source, class_names=["c", "b", "a", "z"], image_shape=(8, 10, 1))
    assert (data.class_names, data.train.labels.tolist()) == (list("cbaz"), LABELS.tolist())
    with pytest.raises(ValueError, match=r"class '2'.*2 classes"):
        load(source, class_names=["a", "b"])
    with pytest.raises(ValueError, match=r"\(8, 10, 1\), but the model takes \(28, 28, 1\)"):
        load(source, image_shape=(28, 28, 1))


def test_named_classes_suit_a_model_trained_on_numbers():
    assert load("sample", class_names=list("0123456789")).test.labels[:2].tolist() == [9, 2]


def test_missing_damaged_and_oversized_archives(tmp_path, monkeypatch):
    with pytest.raises(FileNotFoundError, match=r"data/none\.npz"):
        load("data/none.npz")
    (tmp_path / "empty.npz").touch()
    with pytest.raises(ValueError, match=r"empty\.npz"):
        load(tmp_path / "empty.npz")
    monkeypatch.setattr(arrays, "MAX_BYTES", 100)
    with pytest.raises(ValueError, match=r"data\.npz.*over the limit"):
        load(npz(tmp_path, x=PIXELS, y=LABELS))


def test_idx_folder(tmp_path, monkeypatch):
    images = tmp_path / "train-images.idx3-ubyte"
    images.write_bytes(idx(PIXELS))
    with pytest.raises(ValueError, match="lacks the IDX file of train labels"):
        load(tmp_path)
    (tmp_path / "train-labels-idx1-ubyte.gz").write_bytes(gzip.compress(idx(np.uint8(LABELS))))
    monkeypatch.chdir(tmp_path)
    data = load(".")
    assert (data.name, data.test) == (str(tmp_path.resolve()), None)
    np.testing.assert_array_equal(data.train.images(), UNIT)
    np.testing.assert_array_equal(data.train.labels, LABELS)
    for content in (b"", b"<html>", idx(PIXELS)[:-1], b"\0\0\x08\x03" + b"\xff" * 12):
        images.write_bytes(content)
        with pytest.raises(ValueError, match=images.name):
            load(".")


@pytest.mark.parametrize("shape", [(8, 10, 1), (5, 7, 3)])
@pytest.mark.parametrize("mode", ["P", "LA", "RGB", "RGBA", "CMYK", "I;16"])
def test_image_modes_agree(tmp_path, mode, shape):
    clean = Image.fromarray(PIXELS[0])
    other = np.uint16(PIXELS[0]) * 257 if mode == "I;16" else clean.convert("RGB").convert(mode)
    other = clean.convert("P") if mode == "P" else other
    path = save(tmp_path / ("a.tif" if mode == "CMYK" else "a.png"), other)
    expected = read_image(save(tmp_path / "clean.png"), shape)
    assert expected.shape == shape
    np.testing.assert_array_equal(read_image(path, shape), expected, strict=True)


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_exif_rotation_is_undone(tmp_path, name):
    exif = Image.Exif()
    exif[0x0112] = 6
    path = save(tmp_path / name, np.rot90(COLOUR), exif=exif)
    np.testing.assert_allclose(read_image(path), COLOUR / 255, rtol=1e-6)


def test_transparency_shows_white(tmp_path):
    assert (read_image(save(tmp_path / "a.png", Image.new("RGBA", (2, 2)))) == 1).all()


def test_untidy_folder(tmp_path):
    accented = unicodedata.normalize("NFD", "café crème")
    save(tmp_path / "Train" / accented / "a b.PNG", PIXELS[0])
    save(tmp_path / "Train/tea/1.bmp", Image.fromarray(PIXELS[1]).convert("RGB"))
    save(tmp_path / "Train/tea/more/2.JPG", np.full((30, 20), 51, np.uint8))
    save(tmp_path / "Train/.ipynb_checkpoints/1.png")
    save(tmp_path / "val/tea/1.png", PIXELS[2])
    for stray in (".DS_Store", "Train/tea/._1.png", "Train/tea/Thumbs.db"):
        (tmp_path / stray).write_text("stray")
    data = load(tmp_path)
    assert (data.class_names, data.image_shape) == (["café crème", "tea"], (8, 10, 1))
    assert (data.train.labels.tolist(), data.test.labels.tolist()) == ([0, 1, 1], [1])
    np.testing.assert_allclose(data.train.images(), [*UNIT[:2], np.full((8, 10, 1), 0.2)])
    np.testing.assert_array_equal(data.test.images(), UNIT[2:3])


def test_class_order_comes_from_the_model(tmp_path):
    for name in ("bus", "train"):
        save(tmp_path / name / "1.png")
    data = load(tmp_path, class_names=["train", "car", "bus"], image_shape=(4, 4, 3))
    assert (data.train.labels.tolist(), data.test) == ([2, 0], None)
    assert data.train.images().shape == (2, 4, 4, 3)
    for class_names in (["train", "car"], ["0", "1"]):
        with pytest.raises(ValueError, match="class 'bus'"):
            load(tmp_path, class_names=class_names)


def test_large_photos_are_shrunk_and_one_colour_file_makes_the_set_colour(tmp_path):
    for name in ("2/a.png", "2/b.png"):
        save(tmp_path / name, Image.new("L", (448, 300)))
    save(tmp_path / "10/a.png", COLOUR)
    data = load(tmp_path)
    assert (data.class_names, data.image_shape) == (["2", "10"], (150, 224, 3))


def test_bad_image_files_are_named(tmp_path):
    with pytest.raises(ValueError, match="no labelled images"):
        load(tmp_path)
    path = save(tmp_path / "cat/bad.png", COLOUR)
    path.write_bytes(path.read_bytes()[:100])
    streamed = load(tmp_path, image_shape=(8, 10, 3)).train
    with pytest.raises(ValueError, match=r"bad\.png.*truncated"):
        streamed.images()
    path.write_bytes(b"")
    with pytest.raises(ValueError, match=r"bad\.png.*empty"):
        load(tmp_path, image_shape=(8, 10, 3))
    for side in (10_000, 100_000):
        path.write_bytes(f"P5 {side} {side} 255 ".encode())
        with pytest.raises(ValueError, match=r"bad\.png.*80 megapixels"):
            load(tmp_path)


@pytest.mark.parametrize(
    ("folders", "test_folder"),
    [
        ("train/a/images train/b/images test/images val/a val/b", "val/b"),
        ("train/a train/b test val/a val/b", "val/b"),
        ("train/a train/b test/unknown valid/b", "valid/b"),
        ("train/a train/b test/batch1 test/batch2 val/b", "val/b"),
        ("train/a train/b val/images val/b", "val/b"),
        ("train/a train/b test/images val/images/b", "val/images/b"),
        ("train/train/a train/train/b test/test val/val/b", "val/val/b"),
        ("training_set/a training_set/b test1 test_set/b", "test_set/b"),
        ("images/train/a images/train/b images/test/b", "images/test/b"),
        ("test/images val/a val/b", "val/b"),
        ("test/all val/a val/b", "val/b"),
    ],
)
def test_folders_without_labels_are_no_class_and_no_test_part(tmp_path, folders, test_folder):
    for folder in folders.split():
        save(tmp_path / folder / "1.png", PIXELS[int(folder == test_folder)])
    data = load(tmp_path)
    assert (data.class_names, data.test.labels[-1]) == (["a", "b"], 1)
    np.testing.assert_array_equal(data.test.images()[-1], UNIT[1])


def test_data_with_no_labelled_test_part_says_so(tmp_path):
    for folder in ("train/a", "train/b", "test/images", "val/images"):
        save(tmp_path / folder / "1.png")
    with pytest.warns(UserWarning, match="test is not read"):
        data = load(tmp_path)
    assert (data.class_names, data.test) == (["a", "b"], None)
    with pytest.raises(ValueError, match="no labelled images"):
        load(tmp_path / "test")


@pytest.mark.parametrize("size", [(5, 7), (40, 31), (13, 17)])
@pytest.mark.parametrize(("colours", "channels"), [("grayscale", 1), ("rgb", 3), ("rgba", 4)])
def test_like_keras_gives_what_its_loader_gives(tmp_path, size, colours, channels):
    random, turned = np.random.default_rng(0), Image.Exif()
    turned[0x0112] = 6
    kinds = [f"{mode}.png" for mode in ("L", "LA", "P", "RGB", "RGBA")]
    kinds += {1: ["L.jpg", "RGB.jpg"], 3: ["L.jpg", "RGB.jpg", "P.gif", "RGB.bmp"], 4: []}[channels]
    names = ["2", "10", "Z", "a", unicodedata.normalize("NFD", "é"), "f", "1", "03", "0"]
    for name, kind in zip(names, kinds):
        image = Image.fromarray(random.integers(0, 256, (13, 17, 4), dtype=np.uint8))
        save(tmp_path / name / kind, image.convert(kind.split(".")[0]), exif=turned)
    (x, y), *_ = keras.utils.image_dataset_from_directory(
        tmp_path, image_size=size, color_mode=colours, shuffle=False, verbose=False
    )
    split = load(tmp_path, image_shape=(*size, channels), like_keras=True).train
    np.testing.assert_array_equal(split.labels, y)
    np.testing.assert_allclose(split.images() * 255, x, atol=0.01)


def test_like_keras_still_reads_other_formats_and_names_bad_files(tmp_path):
    tiff, png = (save(tmp_path / name, COLOUR) for name in ("a.tif", "a.png"))
    np.testing.assert_array_equal(*(read_image(f, (3, 4, 4), like_keras=True) for f in (tiff, png)))
    png.write_bytes(png.read_bytes()[:100])
    with pytest.raises(ValueError, match=r"a\.png.*truncated"):
        read_image(png, like_keras=True)


def test_an_open_shape_is_filled_from_the_files(tmp_path):
    save(tmp_path / "a/1.png")
    assert load(tmp_path, image_shape=(None, None, 3)).train.images().shape == (1, 8, 10, 3)


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"class_names": "ab"}, "list of strings"),
        ({"class_names": ["a", "b", "a"]}, "'a' twice"),
        ({"image_shape": ()}, "height, width, channels"),
        ({"image_shape": (0, 8, 1)}, "1 or more"),
        ({"image_shape": (8, 8, 2)}, "1 or 3 channels"),
    ],
)
def test_keywords_that_cannot_be_obeyed_are_refused(tmp_path, keywords, cause):
    save(tmp_path / "a/1.png")
    with pytest.raises(ValueError, match=cause):
        load(tmp_path, **keywords)


@pytest.fixture
def define_tfds(tmp_path, monkeypatch):
    """Registers a data set with the real tensorflow-datasets, to be prepared in `tmp_path`."""
    import tensorflow_datasets as tfds

    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))

    def define(dataset_name, shape=(8, 10, 1), url=None):
        class Builder(tfds.core.GeneratorBasedBuilder):
            name = dataset_name
            VERSION = tfds.core.Version("1.0.0")

            def _info(self):
                features = {
                    "image": tfds.features.Image(shape=shape),
                    "label": tfds.features.ClassLabel(names=["z", "y", "x"]),
                }
                return tfds.core.DatasetInfo(
                    builder=self,
                    features=tfds.features.FeaturesDict(features),
                    disable_shuffling=True,
                )

            def _split_generators(self, dl_manager):
                if url:
                    dl_manager.download(url)
                labels = {"train": LABELS, "test": [-1], "validation": LABELS[:2]}
                return {split: self._generate_examples(y) for split, y in labels.items()}

            def _generate_examples(self, labels):
                for row, label in enumerate(labels):
                    yield row, {"image": PIXELS[row, ..., None], "label": label}

        return dataset_name

    return define


@pytest.mark.parametrize("height", [8, None])
def test_tfds_set_is_prepared_and_found_again(define_tfds, height):
    first = load(define_tfds(f"toy{height or 0}", shape=(height, 10, 1)))
    assert first.name == f"toy{height or 0}:1.0.0"
    for data in (first, load(first.name)):
        assert (data.class_names, data.image_shape) == (["z", "y", "x"], (8, 10, 1))
        np.testing.assert_array_equal(data.train.images(), UNIT)
        np.testing.assert_array_equal(data.train.labels, LABELS)
        assert data.test.labels.tolist() == [0, 1]


@pytest.mark.parametrize("height", [8, None])
def test_tfds_set_prepared_as_a_data_source(define_tfds, height):
    import tensorflow_datasets as tfds

    name = define_tfds(f"records{height or 0}", shape=(height, 10, 1))
    assert tfds.data_source(name)["train"].dataset_info.file_format.value == "array_record"
    for data in (load(name), load(f"{name}:1.0.0")):
        np.testing.assert_array_equal(data.train.images(), UNIT)
        np.testing.assert_array_equal(data.train.labels, LABELS)
        assert data.test.labels.tolist() == [0, 1]


@pytest.mark.parametrize("server", ["refusing", "silent"])
def test_tfds_gives_up_on_a_download(define_tfds, monkeypatch, server):
    monkeypatch.setattr("keras_adv.data.tfds.CONNECT_SECONDS", 0.2)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        if server == "silent":
            listener.listen()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/images.zip"
        with pytest.raises(OSError, match=f"no answer from {url}.*--data sample"):
            load(define_tfds(f"toy_{server}", url=url))


@pytest.mark.parametrize(
    ("name", "cause"), [("no_such_set", "not a file"), ("iris", "not an image classification")]
)
def test_tfds_names_are_checked_before_any_download(name, cause):
    with pytest.raises(ValueError, match=cause):
        load(name)
