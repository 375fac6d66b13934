import io

import numpy as np
import pytest

from keras_adv import plots

AWKWARD = r"_$\frac{$ <b>"


@pytest.fixture(params=[1, 3], ids=["grey", "colour"])
def images(request):
    return np.random.default_rng(0).uniform(0.3, 0.7, (2, 6, 8, request.param))


def shown(figure):
    return [np.atleast_3d(axes.images[0].get_array()) for axes in figure.axes]


def titles(figure):
    return [axes.get_title() for axes in figure.axes]


def test_comparison_stretches_each_examples_noise(images):
    signs = np.sign(images[0] - 0.5)
    attacked = np.stack([images[0] + 0.01 * signs, images[1]])
    figure = plots.comparison(images, attacked, [("cat", AWKWARD), ("dog", "dog")])
    figure.savefig(io.BytesIO())  # fails if the title is parsed as maths
    noise = "Noise \N{MULTIPLICATION SIGN} 50"
    assert titles(figure) == ["cat", noise, AWKWARD, "dog", "No change", "dog"]
    expected = [images[0], signs > 0, attacked[0], images[1], 0 * signs + 0.5, images[1]]
    np.testing.assert_allclose(shown(figure), expected, atol=1e-4)
    assert figure.axes[0].images[0].get_clim() == (0, 1)


def test_epsilon_grid(images):
    figure = plots.epsilon_grid(images, [0.1, 8 / 255], ["cat 90%", "dog 60%"])
    assert titles(figure) == ["ε = 0.1\ncat 90%", "ε = 8/255\ndog 60%"]
    np.testing.assert_allclose(shown(figure), images, atol=1e-6)


def test_gradient_sign_and_visibility(images):
    gradient = (images[1] - 0.5) * 1e-9
    np.testing.assert_array_equal(shown(plots.gradient_sign(images[0], gradient))[1], gradient > 0)
    strip = shown(plots.visibility(images[0], gradient, [0, 0.1, 1]))
    expected = [images[0], images[0] + 0.1 * np.sign(gradient), gradient > 0]
    np.testing.assert_allclose(strip, expected, atol=1e-6)


def test_history_draws_the_accuracies_that_exist():
    (axes,) = plots.history({"loss": [2, 1], "val_adv_accuracy": [0.2, 0.4]}).axes
    (line,) = axes.lines
    assert line.get_label() == "Adversarial, validation"
    assert line.get_xydata().tolist() == [[1, 0.2], [2, 0.4]]


def test_curves_are_sorted_and_keep_their_names():
    figure = plots.curves({AWKWARD: ([0.1, 0], [0.5, 0.9]), "plain": ([0], [1])})
    figure.savefig(io.BytesIO())
    (axes,) = figure.axes
    assert [text.get_text() for text in axes.get_legend().get_texts()] == [AWKWARD, "plain"]
    assert axes.lines[0].get_xydata().tolist() == [[0, 0.9], [0.1, 0.5]]


def test_bad_input(images):
    with pytest.raises(ValueError, match=r"pixels in \[0, 1\]"):
        plots.comparison(images * 255, images * 255)
    with pytest.raises(ValueError, match="one shape"):
        plots.comparison(images, images[:1])
    with pytest.raises(ValueError, match="one pair of titles per image"):
        plots.comparison(images, images, [("a", "b")])
    with pytest.raises(ValueError, match="at most 192"):
        plots.comparison(*[images.repeat(50, axis=0)] * 2)
    for accuracies in ([0.9, 0.5, 0.1], [90, 50]):
        with pytest.raises(ValueError, match="from 0 to 1 for each of the 2 epsilons"):
            plots.curves({"model": ([0, 0.1], accuracies)})
    with pytest.raises(ValueError, match=r"Received: \['loss'\]"):
        plots.history({"loss": [1]})
