"""What `model.predict` computes, as a function of tensors that can be differentiated."""

from typing import Any

import keras

from keras_adv.backend import Tree, backend


def preprocesses(model: Any) -> bool:
    """A KerasHub task preprocesses in `fit` and `predict`, and not when it is called."""
    return hasattr(model, "preprocess_samples")


def preprocessed(model: Any, x: Tree, y: Tree = None, sample_weight: Tree = None) -> Tree:
    """`(x, y, sample_weight)` as they reach the model's own steps."""
    if not preprocesses(model):
        return x, y, sample_weight
    return keras.utils.unpack_x_y_sample_weight(model.preprocess_samples(x, y, sample_weight))


def called(model: Any, x: Tree, training: bool | None = False) -> Tree:
    """The outputs that `fit` and `evaluate` see, of a model or of a plain function."""
    if not isinstance(model, keras.Layer):
        return model(x)
    return model(preprocessed(model, x)[0], training=training)


def build(model: Any, x: Tree) -> None:
    if isinstance(model, keras.Layer) and not model.built:
        called(model, x)


def predicted(model: Any, x: Tree) -> Tree:
    """The outputs that `predict` gives."""
    model = model.base if getattr(model, "_is_wrapper", False) else model
    if _has_own_step(model):
        data = preprocessed(model, x)[0]
        is_several = isinstance(data, list | tuple)  # Keras packs those as a batch with no labels
        outputs = backend.predict_step(model, (data,) if is_several else data)
        # A step that goes on to pick a class has nothing to climb, but the scores before it do.
        if all("float" in str(each.dtype) for each in keras.tree.flatten(outputs)):
            return outputs
    return called(model, x)


def is_more_than_call(model: Any) -> bool:
    return preprocesses(model) or _has_own_step(model)


def _has_own_step(model: Any) -> bool:
    return isinstance(model, keras.Model) and (
        getattr(model.predict_step, "__func__", None) is not keras.Model.predict_step
    )
