"""What an attack maximises on a model: a loss for each of its outputs, on logits if it can be."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import keras
from keras import ops

from keras_adv.arrays import rows
from keras_adv.backend import Tensor, Tree, backend, internals
from keras_adv.backend.internals import trainer
from keras_adv.scores.losses import ON_LOGITS, crossentropy, labels_wrong, margin
from keras_adv.scores.outputs import Scores, class_targets, classes_last, finite, one_hot

_fused_losses: dict[Any, Any] = {}


class Head(NamedTuple):
    """One output with its labels, and the loss on it: a name above or a Keras loss."""

    y: Tensor
    output: Tensor
    loss: Any
    weight: Any = None
    judges: bool = False  # whether the attack is after a verdict, more than after this very loss
    counts_labels: bool = False  # whether a multi-label output goes by `labels_wrong`


def check(loss: Any) -> None:
    if loss is not None and not callable(loss) and loss not in ON_LOGITS:
        try:
            keras.losses.get(loss)
        except (ValueError, TypeError):
            raise ValueError(
                f"Expected `loss` to be one of {list(ON_LOGITS)}, a Keras loss or a function. "
                f"Received: {loss!r}"
            ) from None


class HeadLoss:
    """The weighted sum of a loss on each output of a model."""

    def __init__(self, find_heads: Callable[[Tree, Tree], list[Head]], parts: list[Any]) -> None:
        self.heads = find_heads
        self.is_stock = all(internals.is_stock(_unwrap(each)[0]) for each in parts)

    def __call__(self, y: Tree, scores: Scores) -> Tensor:
        heads = self.heads(y, scores.outputs)
        return sum(
            _loss_of(head, scores) * (1 if head.weight is None else head.weight) for head in heads
        )

    def fooled(self, y: Tree, scores: Scores, targeted: bool) -> Tensor:
        """Whether an answer is wrong or, if `targeted`, every answer is the one in `y`.

        Outputs with no single answer (numbers, pixels, several labels) go by their loss alone.
        """
        heads = self.heads(y, scores.outputs)
        broken = ops.logical_not(ops.all(ops.stack([finite(h.output) for h in heads]), axis=0))
        differs = []
        for head in heads:
            _, logits, targets = _classified(head, scores) or (None, None, None)
            if logits is not None and len(logits.shape) == 2:
                has_one_label = ops.abs(ops.sum(targets, -1) - 1) < 0.01
                if _may_be_multi_label(head, scores):
                    has_one_label = ops.all(has_one_label)
                differs.append(has_one_label & (ops.argmax(logits, -1) != ops.argmax(targets, -1)))
        if targeted and not differs:
            return ops.zeros_like(broken)
        wrong = functools.reduce(ops.logical_or, differs, broken)
        return ops.logical_not(wrong) if targeted else wrong


def named(
    loss: Any, output_names: list[str] | None = None, counts_labels: bool = False
) -> HeadLoss:
    """One loss on every output."""
    head = functools.partial(Head, loss=loss, counts_labels=counts_labels)

    def find_heads(y: Tree, outputs: Tree) -> list[Head]:
        if isinstance(y, Mapping) and isinstance(outputs, Mapping):
            return [head(y[name], outputs[name]) for name in y]
        if isinstance(y, Mapping) and set(y) == set(output_names or ()):
            y = [y[name] for name in output_names or ()]
        labels, outputs = keras.tree.flatten(y), keras.tree.flatten(outputs)
        if len(labels) != len(outputs):
            raise ValueError(
                f"Expected labels for each of {len(outputs)} outputs. Received: {len(labels)}"
            )
        return [head(*pair) for pair in zip(labels, outputs) if pair[0] is not None]

    return HeadLoss(find_heads, [loss])


def compiled(model: keras.Model, judges: bool) -> HeadLoss:
    """The losses and `loss_weights` that were given to `compile`."""

    def find_heads(y: Tree, outputs: Tree) -> list[Head]:
        return [
            Head._make((*each, judges, False)) for each in trainer.compiled_pairs(model, y, outputs)
        ]

    return HeadLoss(find_heads, trainer.compiled_losses(model))


# Keras losses that rise and fall with a loss on logits, whose gradient does not vanish as theirs
# does on confident examples: that loss, and whether each output is a question of its own.
_STAND_INS = {
    keras.losses.binary_crossentropy: (crossentropy, True),
    keras.losses.categorical_crossentropy: (crossentropy, False),
    keras.losses.sparse_categorical_crossentropy: (crossentropy, False),
    keras.losses.categorical_focal_crossentropy: (crossentropy, False),
    keras.losses.categorical_hinge: (margin, False),
    keras.losses.hinge: (margin, True),
    keras.losses.squared_hinge: (margin, True),
}


_REGRESSIONS = (
    keras.losses.cosine_similarity,
    keras.losses.huber,
    keras.losses.log_cosh,
    keras.losses.mean_absolute_error,
    keras.losses.mean_absolute_percentage_error,
    keras.losses.mean_squared_error,
    keras.losses.mean_squared_logarithmic_error,
    keras.losses.poisson,
)


def is_regression(loss: Any) -> bool:
    return loss is not None and _unwrap(loss)[0] in _REGRESSIONS


def is_sparse(loss: Any) -> bool:
    return _unwrap(loss)[0] is keras.losses.sparse_categorical_crossentropy


def of_model(model: Any) -> list[Any]:
    """The losses that a model was compiled with."""
    return [each for each in keras.tree.flatten(getattr(model, "loss", None)) if each is not None]


def _unwrap(loss: Any) -> tuple[Any, dict[str, Any]]:
    """The function behind a loss, and its options."""
    if isinstance(loss, str):
        return ON_LOGITS.get(loss) or keras.losses.get(loss), {}
    return internals.loss_function(loss) if isinstance(loss, keras.losses.Loss) else (loss, {})


class _Classified(NamedTuple):
    loss: Callable[[Tensor, Tensor], Tensor]
    logits: Tensor
    targets: Tensor


def _stand_in(head: Head, scores: Scores) -> tuple[Any, bool] | None:
    function, options = _unwrap(head.loss)
    kind, shape, labels = scores.kind(head.output), head.output.shape, tuple(head.y.shape)[1:]
    if function in ON_LOGITS.values():
        return function, labels == tuple(shape)[1:] and kind == "sigmoid"
    if options.get("axis", -1) not in (-1, len(shape) - 1):
        return None
    if kind == "softmax":
        inner = tuple(shape)[1:-1]
        is_classifier = head.judges and labels in (inner, (*inner, 1), (*inner, shape[-1]))
        found = _STAND_INS.get(function, (None, False))
        if is_classifier or function is keras.losses.kl_divergence or (found[1] and shape[-1] == 2):
            return crossentropy, False
        return None if found[1] else _STAND_INS.get(function)
    if function is keras.losses.binary_focal_crossentropy and (head.judges or shape[-1] == 1):
        return crossentropy, True
    found = _STAND_INS.get(function, (None, False))
    return _STAND_INS.get(function) if found[1] or kind is None or head.judges else None


def _classified(head: Head, scores: Scores) -> _Classified | None:
    """The loss on logits for a head that is a classifier's, with its arguments."""
    if (found := _stand_in(head, scores)) is None:
        return None
    (function, binary), (asked, options) = found, _unwrap(head.loss)
    logits, y = scores.logits(head.output), head.y
    if asked in (keras.losses.hinge, keras.losses.squared_hinge):
        y = ops.cast(y, "float32") > 0  # their labels may be -1 and 1
    elif binary and scores.kind(head.output) is None and not options.get("from_logits"):
        logits = scores.logits(head.output, assumed="probabilities")
    targets = class_targets(y, logits, binary)
    if smoothing := options.get("label_smoothing"):
        targets = targets * (1 - smoothing) + smoothing / targets.shape[-1]
    if options.get("ignore_class") is not None:
        targets = targets * (1 - one_hot(options["ignore_class"], targets.shape[-1]))
    return _Classified(function, classes_last(logits, binary), targets)


def _may_be_multi_label(head: Head, scores: Scores) -> bool:
    shape = tuple(head.output.shape)[1:]
    is_bare = _unwrap(head.loss)[0] in ON_LOGITS.values() and scores.kind(head.output) is None
    return is_bare and tuple(head.y.shape)[1:] == shape and shape[-1:] not in ((), (1,))


def _binary(y: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
    return classes_last(logits, binary=True), class_targets(y, logits, binary=True)


def _fused(loss: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A loss is dozens of tiny operations, which take longer to start than to run."""
    fused = backend.fused(loss)
    return loss if fused is loss else _fused_losses.setdefault(loss, fused)


def _loss_of(head: Head, scores: Scores) -> Tensor:
    function, options = _unwrap(head.loss)
    if classified := _classified(head, scores):

        def of_labels(logits: Tensor, targets: Tensor) -> Tensor:
            counts = head.counts_labels and len(logits.shape) == 3 and len(head.output.shape) == 2
            loss = labels_wrong if counts else classified.loss
            return (_fused(loss) if len(logits.shape) == 2 else loss)(logits, targets)

        values = of_labels(classified.logits, classified.targets)
        if _may_be_multi_label(head, scores):
            # Bare logits do not say whether their classes exclude each other, but labels do.
            each_label = of_labels(*_binary(head.y, scores.logits(head.output)))
            if len(each_label.shape) > len(values.shape):
                each_label = ops.mean(each_label, -1)
            exclusive = ops.all(ops.abs(ops.sum(classified.targets, -1) - 1) < 0.01)
            values = ops.where(exclusive, values, each_label)
    else:
        y, output = ops.cast(head.y, "float32"), ops.cast(head.output, "float32")
        if len(output.shape) == 1:
            output = output[:, None]
        if len(y.shape) == len(output.shape) - 1 and output.shape[-1] == 1:
            y = y[..., None]
        values = ops.cast(function(y, output, **options), "float32")
        if not len(values.shape):  # already reduced over the batch
            return values + rows.zeros(output)
    mask = internals.get_keras_mask(head.output)
    if mask is not None and len(mask.shape) == len(values.shape):
        values = values * ops.cast(mask, "float32")
    return ops.mean(values, rows.feature_axes(values)) if len(values.shape) > 1 else values
