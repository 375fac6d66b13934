"""Losses on logits: a value for each example, whose gradient survives saturated outputs."""

from keras import ops

from keras_adv.arrays import rows
from keras_adv.backend import Tensor
from keras_adv.scores.outputs import one_hot

FAR = 1e30  # takes a class out of a maximum; infinity would give NaN gradients

# These take logits and class shares of one shape, with the classes last.


def margin(logits: Tensor, targets: Tensor) -> Tensor:
    """The best wrong logit less the right one: positive when the answer is wrong."""
    right = top_class(targets)
    gap = ops.max(logits - FAR * right, -1) - ops.sum(logits * right, -1)
    return gap * ops.sum(targets, -1)


def crossentropy(logits: Tensor, targets: Tensor) -> Tensor:
    """Cross-entropy, arranged so that its gradient keeps its direction at any confidence.

    The usual form rounds the top probability to 1 and then lets the others underflow. Here
    `-log p[j] = (z[top] - z[j]) + softplus(gap)`, with `gap = logsumexp(z[not top]) - z[top]`.
    Far below zero softplus is an exponential, so raising `gap` only rescales an example's loss.
    """
    top = top_class(logits)
    below = logits - ops.sum(logits * top, -1, keepdims=True)
    gap = ops.logsumexp(below - FAR * top, axis=-1)
    lift = ops.stop_gradient(ops.relu(-12.0 - rows.largest(gap, keepdims=True)))
    # The divisor lets the value still tell a nearer miss from a further one.
    doubt = ops.softplus(gap + lift) / (1 + ops.log1p(lift))
    return doubt * ops.sum(targets, -1) - ops.sum(targets * (1 - top) * below, -1)


def dlr(logits: Tensor, targets: Tensor) -> Tensor:
    """The difference-of-logits ratio (Croce and Hein, 2020); the margin for two classes."""
    if logits.shape[-1] < 3:
        return margin(logits, targets)
    best = ops.top_k(logits, 3)[0]
    return margin(logits, targets) / (best[..., 0] - best[..., 2] + 1e-12)


def lead(logits: Tensor, targets: Tensor, target: Tensor) -> Tensor:
    """How far the class `target` is ahead of the right one."""
    return ops.sum(logits * (one_hot(target, logits.shape[-1]) - top_class(targets)), -1)


def targeted_dlr(logits: Tensor, targets: Tensor, target: Tensor) -> Tensor:
    """DLR toward the class `target`; that class's plain lead for fewer than four classes."""
    if logits.shape[-1] < 4:
        return lead(logits, targets, target)
    best = ops.top_k(logits, 4)[0]
    spread = best[..., 0] - (best[..., 2] + best[..., 3]) / 2
    return lead(logits, targets, target) / (spread + 1e-12)


def labels_wrong(logits: Tensor, targets: Tensor) -> Tensor:
    """How many of an example's yes-or-no labels are wrong, with a slope toward one more.

    A sum of margins would spend the budget on labels that are out of reach, or wrong already.
    """
    gaps = margin(logits, targets)
    gaps = gaps / ops.stop_gradient(ops.mean(ops.abs(gaps), -1, keepdims=True) + 1e-30)
    short, past = ops.relu(-gaps), ops.relu(gaps)
    slopes = ops.where(gaps > 0, 0.1 * (1 - ops.exp(-past / 0.1)), gaps / (1 + short / 0.3))
    return ops.sum(ops.cast(gaps > 0, "float32"), -1) + ops.mean(slopes, -1)


def top_class(values: Tensor) -> Tensor:
    return one_hot(ops.argmax(values, axis=-1), values.shape[-1])


ON_LOGITS = {"margin": margin, "crossentropy": crossentropy, "dlr": dlr}
