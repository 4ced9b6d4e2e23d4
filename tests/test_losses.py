import numpy as np
import pytest
import tensorflow as tf
from scenes import BAD_VALUE

from tf_anchors import Targets, multibox_loss, reference


def problem(seed, batch=3, anchors=300, classes=5, spread=2.0):
    rng = np.random.default_rng(seed)
    labels = rng.integers(1, classes, (batch, anchors)) * (rng.random((batch, anchors)) < 0.04)
    labels = np.int32(np.where(rng.random(labels.shape) < 0.1, -1, labels))
    labels[-1] = labels[-1].clip(max=0) if batch > 1 else labels[-1]
    logits = np.float32(rng.normal(0, spread, (batch, anchors, classes)))
    deltas, wanted = np.float32(rng.normal(size=(2, batch, anchors, 4)))
    return logits, deltas, labels, wanted


def with_gradients(logits, deltas, labels, wanted, **options):
    with tf.GradientTape() as tape:
        tape.watch([logits, deltas])
        losses = multibox_loss(logits, deltas, Targets(labels, wanted), **options)
        total = losses.classification + losses.localization
    return losses, tuple(tape.gradient(total, [logits, deltas]))


@pytest.mark.parametrize(
    "options",
    [{}, {"negative_ratio": 40.5, "label_smoothing": 0.1, "localization_weight": 2.0}],
    ids=["defaults", "options"],
)
def test_loss_and_gradients_equal_the_oracle(in_mode, options):
    run = in_mode(lambda *x: with_gradients(*x, **options))
    for arrays in (problem(0), problem(1, spread=90), problem(2, spread=0), problem(3, 1, 40, 2)):
        losses, gradients = run(*arrays)
        inputs = *arrays[:2], arrays[2:]
        np.testing.assert_allclose(losses, reference.multibox_loss(*inputs, **options), rtol=1e-5)
        expected = reference.multibox_loss_gradients(*inputs, **options)
        for found, wanted in zip(gradients, expected, strict=True):
            np.testing.assert_allclose(found, wanted, atol=1e-6)


def test_gradients_equal_finite_differences():
    logits, deltas, *targets = problem(4)
    _, gradients = with_gradients(*map(tf.constant, (logits, deltas, *targets)))
    steps = [np.random.default_rng(0).normal(0, 1e-6, x.shape) for x in (logits, deltas)]
    ahead, behind = (
        sum(reference.multibox_loss(logits + s * steps[0], deltas + s * steps[1], targets))
        for s in (1, -1)
    )
    slope = sum(np.sum(g.numpy() * step) for g, step in zip(gradients, steps, strict=True))
    assert slope == pytest.approx((ahead - behind) / 2, rel=1e-4)


def test_zero_logits_on_21_classes_give_4_ln_21(in_mode):
    labels = np.zeros((2, 100), np.int32)
    labels[0, :5], labels[1, 50:52] = 3, 20
    zeros = np.zeros((2, 100, 21), np.float32)
    losses, _ = in_mode(with_gradients)(zeros, zeros[..., :4], labels, zeros[..., :4])
    assert tuple(losses) == pytest.approx((4 * np.log(21), 0))


def test_a_batch_without_objects_still_teaches_background(in_mode):
    zeros = np.zeros((2, 10, 4), np.float32)
    losses, (by_logit, _) = in_mode(with_gradients)(zeros, zeros, np.zeros((2, 10), int), zeros)
    assert losses.classification == pytest.approx(6 * np.log(4))
    assert (by_logit[..., 0] < 0).sum(axis=1).tolist() == [3, 3]


def test_an_image_adds_the_same_to_any_batch():
    logits, deltas, labels, wanted = problem(5)
    counts = (labels > 0).sum(axis=1)
    alone = [multibox_loss(logits[i], deltas[i], (labels[i], wanted[i])) for i in range(3)]
    together = multibox_loss(logits, deltas, (labels, wanted))
    np.testing.assert_allclose(counts.clip(1) @ np.array(alone) / counts.sum(), together, rtol=1e-5)


def test_half_precision_heads_give_a_float32_loss():
    logits, deltas, *targets = problem(6)
    halves = np.float16(logits), np.float16(deltas)
    losses = multibox_loss(*map(tf.constant, halves), targets)
    assert losses.classification.dtype == tf.float32
    np.testing.assert_allclose(losses, reference.multibox_loss(*halves, targets), rtol=1e-5)


def test_a_nan_logit_is_not_hidden():
    logits, deltas, labels, wanted = problem(7)
    logits[0, np.flatnonzero(labels[0] == 0)[-1], 2] = np.nan
    assert np.isnan(multibox_loss(logits, deltas, (labels, wanted)).classification)


def test_a_label_past_the_classes_is_named_or_under_xla_is_ignored(in_mode, mode):
    logits, deltas, labels, wanted = problem(8)
    labels[0, 0] = 17
    if mode == "xla":
        losses, _ = in_mode(with_gradients)(logits, deltas, labels, wanted)
        labels[0, 0] = -1
        expected = reference.multibox_loss(logits, deltas, (labels, wanted))
        np.testing.assert_allclose(losses, expected, rtol=1e-5)
    else:
        with pytest.raises(BAD_VALUE, match="label is.*17.*5.*columns"):
            in_mode(with_gradients)(logits, deltas, labels, wanted)


def test_heads_that_do_not_fit_are_named(in_mode):
    logits, deltas, labels, wanted = problem(9)
    with pytest.raises(BAD_VALUE, match="do not fit.*299.*300"):
        in_mode(with_gradients)(logits[:, 1:], deltas[:, 1:], labels, wanted)
