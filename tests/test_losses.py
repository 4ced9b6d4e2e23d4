import itertools
import os
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from gpu_kernels import lacking_gpu_kernels
from scenes import BAD_VALUE, random_boxes

from tf_anchors import (
    Targets,
    assign_targets,
    focal_loss,
    giou_loss,
    multibox_loss,
    reference,
    rpn_loss,
    sample_targets,
)
from tf_anchors.matching.assignment import INVALID

ORACLES = reference.focal_loss, reference.giou_loss
THREE_MODES = pytest.mark.parametrize("mode", ["eager", "function", "xla"])


def problem(seed, batch=3, anchors=300, classes=5, spread=2.0):
    rng = np.random.default_rng(seed)
    labels = rng.integers(1, classes, (batch, anchors)) * (rng.random((batch, anchors)) < 0.04)
    labels = np.int32(np.where(rng.random(labels.shape) < 0.1, -1, labels))
    labels[-1] = labels[-1].clip(max=0) if batch > 1 else labels[-1]
    logits = np.float32(rng.normal(0, spread, (batch, anchors, classes)))
    deltas, wanted = np.float32(rng.normal(size=(2, batch, anchors, 4)))
    return logits, deltas, labels, wanted


def with_gradients(logits, deltas, labels, wanted, loss=multibox_loss, **options):
    with tf.GradientTape() as tape:
        tape.watch([logits, deltas])
        losses = loss(logits, deltas, Targets(labels, wanted), **options)
        total = losses[0] + losses[1]
    return losses, tuple(tape.gradient(total, [logits, deltas]))


def focal_and_giou(logits, deltas, targets, ops=(focal_loss, giou_loss), **options):
    """The two as one loss of `problem`'s arrays. Column 0 is left out, and deltas become boxes."""
    boxes = [[1, 1, 2, 2] + 0.1 * x for x in (deltas, targets[1])]
    pairs = ops[1](*boxes)
    mean = tf.reduce_mean(pairs) if tf.is_tensor(pairs) else pairs.mean()
    return ops[0](logits[..., 1:], targets[0], **options), mean


def rpn(logits, deltas, targets):
    return rpn_loss(logits[..., 1:3], deltas, targets)


def assert_agrees_with(expected_of, run, arrays):
    """Compares the losses with the oracle's, and the gradients with its finite differences."""
    losses, gradients = run(*arrays)
    logits, deltas, *targets = arrays
    np.testing.assert_allclose(losses, expected_of(logits, deltas, targets), rtol=2e-5)
    for moved in np.eye(2) * 1e-6:
        rng = np.random.default_rng(0)
        steps = [rng.normal(0, size, x.shape) for size, x in zip(moved, gradients, strict=True)]
        ahead, behind = (
            sum(expected_of(logits + s * steps[0], deltas + s * steps[1], targets)) for s in (1, -1)
        )
        slope = sum(np.sum(g * step) for g, step in zip(gradients, steps, strict=True))
        assert slope == pytest.approx((ahead - behind) / 2, rel=1e-3, abs=1e-11)


@pytest.mark.slow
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


@pytest.mark.parametrize("mode", ["eager"])
def test_gradients_equal_finite_differences(in_mode):
    assert_agrees_with(reference.multibox_loss, in_mode(with_gradients), problem(4))


@pytest.mark.slow
@THREE_MODES
def test_zero_logits_on_21_classes_give_4_ln_21(in_mode):
    labels = np.zeros((2, 100), np.int32)
    labels[0, :5], labels[1, 50:52] = 3, 20
    zeros = np.zeros((2, 100, 21), np.float32)
    losses, _ = in_mode(with_gradients)(zeros, zeros[..., :4], labels, zeros[..., :4])
    assert tuple(losses) == pytest.approx((4 * np.log(21), 0))


@pytest.mark.slow
@THREE_MODES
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


@pytest.mark.slow
def test_the_gradients_of_a_large_graph_of_fixed_shape_equal_the_oracle():
    arrays = problem(7, 2, 5000, 102)
    run = tf.function(with_gradients)
    graph = run.get_concrete_function(*map(tf.constant, arrays)).graph.as_graph_def()
    assert any("_XlaMustCompile" in function.attr for function in graph.library.function)
    assert_agrees_with(reference.multibox_loss, lambda *x: run(*map(tf.constant, x)), arrays)
    assert_agrees_with(
        partial(focal_and_giou, ops=ORACLES),
        lambda *x: run(*map(tf.constant, x), loss=focal_and_giou),
        arrays,
    )


@pytest.mark.slow
def test_focal_and_giou_losses_equal_the_oracle_in_every_mode(in_mode):
    run = in_mode(lambda *x: with_gradients(*x, loss=focal_and_giou))
    for arrays in (problem(0), problem(1, spread=90), problem(2, spread=0)):
        assert_agrees_with(partial(focal_and_giou, ops=ORACLES), run, arrays)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["eager"])
@pytest.mark.parametrize(("alpha", "gamma"), [(None, 2), (0.6, 0), (0.1, 0.5), (0.25, 1.5)])
def test_focal_options_and_quality_equal_the_oracle(in_mode, alpha, gamma):
    quality = np.random.default_rng(0).random((3, 300), np.float32)
    quality[:, ::2] = 1
    loss = partial(focal_and_giou, alpha=alpha, gamma=gamma, quality=quality)
    for arrays in (problem(0), problem(1, spread=90)):
        run = in_mode(partial(with_gradients, loss=loss))
        assert_agrees_with(partial(loss, ops=ORACLES), run, arrays)


def test_a_score_that_equals_its_quality_costs_nothing():
    logits = [[np.log(3), -90.0]]
    assert float(focal_loss(logits, [1], quality=[0.75])) == pytest.approx(0, abs=1e-9)
    np.testing.assert_allclose(focal_loss(logits, [1]), 0.25 * 0.25**2 * np.log(4 / 3), rtol=1e-5)


def test_focal_and_giou_losses_equal_torchvision(shared):
    peer = np.load(shared / "peer_outputs" / "losses.npz")
    for focal, giou in ((focal_loss, giou_loss), ORACLES):
        np.testing.assert_allclose(focal(peer["logits"], peer["labels"]), peer["focal"], rtol=1e-6)
        np.testing.assert_allclose(giou(peer["a"], peer["b"]), peer["giou"], atol=1e-6)


def test_boxes_with_no_area_give_a_giou_loss_with_modest_gradients():
    boxes = tf.constant([[0, 0, 0, 0], [0.5, 0.5, 0.5, 0.5], [0.1, 0.2, 0.1, 0.9], [0, 0, 1, 1]])
    with tf.GradientTape() as tape:
        tape.watch(boxes)
        losses = giou_loss(boxes[:, None], boxes)
    np.testing.assert_allclose(losses, reference.giou_loss(boxes[:, None], boxes), atol=1e-6)
    assert np.abs(tape.gradient(losses, boxes)).max() < 100


@pytest.mark.slow
@THREE_MODES
def test_an_inverted_box_is_named_or_under_xla_gives_nan(in_mode, mode):
    boxes = np.float32([[0, 0, 1, 1], [0.5, 0, 0.25, 1]])
    if mode == "xla":
        assert np.isnan(in_mode(giou_loss)(boxes, boxes[0])).tolist() == [False, True]
    else:
        with pytest.raises(BAD_VALUE, match="inverted.*-0.25"):
            in_mode(giou_loss)(boxes, boxes[0])


@pytest.mark.slow
def test_rpn_loss_equals_the_oracle_in_every_mode(in_mode):
    run = in_mode(lambda *x: with_gradients(*x, loss=rpn_loss))
    for arrays in (problem(0, classes=2), problem(1, classes=3, spread=90)):
        for columns in (1, 2):
            assert_agrees_with(reference.rpn_loss, run, (arrays[0][..., :columns], *arrays[1:]))


def test_every_sampled_anchor_gets_a_gradient_from_rpn_loss():
    logits, deltas, *targets = problem(0, batch=1, anchors=1000, classes=2)
    sample = sample_targets(Targets(*targets), (0, 1))
    heads = tf.constant(logits[..., :1]), tf.constant(deltas)
    losses, (by_logit, _) = with_gradients(*heads, *sample, loss=rpn_loss, beta=0)
    np.testing.assert_array_equal(by_logit[..., 0] != 0, sample.labels >= 0)
    errors = np.abs(deltas - sample.deltas)[sample.labels > 0]
    assert float(losses.localization) == pytest.approx(errors.sum() / 256)


@pytest.mark.parametrize("loss", [focal_and_giou, rpn])
@pytest.mark.parametrize("label", [0, -1])
def test_a_batch_without_objects_is_finite(loss, label):
    logits, deltas, labels, wanted = map(tf.constant, problem(1, spread=90))
    results = with_gradients(logits, deltas, labels * 0 + label, wanted, loss=loss)
    assert all(np.isfinite(x).all() for x in tf.nest.flatten(results))
    assert (results[0][0] > 0) == (label == 0)


@pytest.mark.slow
@THREE_MODES
@pytest.mark.parametrize("loss", [multibox_loss, focal_and_giou, rpn])
def test_bad_values_never_give_a_healthy_loss(in_mode, mode, loss):
    run = in_mode(partial(with_gradients, loss=loss))
    terms = 1 if loss is focal_and_giou else 2  # the GIoU loss sees neither logits nor labels
    logits, deltas, labels, wanted = problem(8)
    for label in (-1, 0, 1):
        broken = logits.copy()
        broken[0, np.flatnonzero(labels[0] == label)[-1], 2] = np.nan
        assert np.isnan(run(broken, deltas, labels, wanted)[0][:terms]).all()

    faults = {-2: "label is.*-2", INVALID: "bad box", 5: "label is.*5.*4.*classes"}
    for label in list(faults)[: 2 if loss is rpn else 3]:  # to an RPN, any class is an object
        labels[0, 0] = label
        if mode == "xla":
            losses, gradients = run(logits, deltas, labels, wanted)
            assert np.isnan(losses[:terms]).all() and np.isnan(gradients[0]).any()
        else:
            with pytest.raises(BAD_VALUE, match=faults[label]):
                run(logits, deltas, labels, wanted)
    with pytest.raises(BAD_VALUE, match="do not fit.*299.*300"):
        run(logits[:, 1:], deltas[:, terms - 1 :], labels.clip(0, 1), wanted)


@pytest.mark.slow
def test_a_box_in_pixels_makes_every_compiled_loss_nan():
    logits, deltas, *_ = problem(0, batch=1)
    anchors = random_boxes(np.random.default_rng(0), 300)

    @tf.function(jit_compile=True)
    def losses(boxes):
        targets = assign_targets(anchors, boxes, [[1]])
        focal = focal_loss(logits, targets.labels)
        return *multibox_loss(logits, deltas, targets), *rpn(logits, deltas, targets), focal

    box = tf.constant([[[0.1, 0.2, 0.6, 0.5]]])
    assert np.isfinite(losses(box)).all() and np.isnan(losses(box * 300)).all()


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: focal_loss([[0.0]], [1], alpha=2), "alpha.*2"),
        (lambda: focal_loss([[0.0]], [1], gamma=-1), "gamma.*-1"),
        (lambda: focal_loss([[0.0]], [1], quality=[50]), "quality.*50"),
        (lambda: focal_loss([[0.0]], [1], quality=[[1]]), r"quality is \(1, 1\)"),
        (lambda: giou_loss(np.ones((2, 4)), np.ones((3, 4))), r"\(2, 4\).*\(3, 4\)"),
        (lambda: rpn_loss([[0, 0, 0]], [[0] * 4], ([1], [[0] * 4])), "1 column.*not 3"),
    ],
)
def test_bad_arguments_are_named(call, words):
    with pytest.raises(ValueError, match=words):
        call()


@pytest.mark.slow
def test_a_saved_loss_still_has_its_gradient(tmp_path):
    def both(logits, deltas, targets):
        return multibox_loss(logits, deltas, targets)[0], sum(
            focal_and_giou(logits, deltas, targets)
        )

    arrays, module = [*map(tf.constant, problem(0))], tf.Module()
    module.loss = tf.function(both)
    module.loss.get_concrete_function(*arrays[:2], Targets(*arrays[2:]))
    tf.saved_model.save(module, str(tmp_path))
    loaded = tf.saved_model.load(str(tmp_path))
    found, expected = (with_gradients(*arrays, loss=loss)[1][0] for loss in (loaded.loss, both))
    np.testing.assert_allclose(found, expected, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("loss", [multibox_loss, focal_and_giou, rpn])
def test_every_op_has_a_gpu_kernel(loss):
    specs = [tf.TensorSpec([None] * x.ndim, x.dtype) for x in problem(0)]
    traced = tf.function(partial(with_gradients, loss=loss)).get_concrete_function(*specs)
    assert not lacking_gpu_kernels(traced)


TWO_REPLICAS = """
import numpy as np, tensorflow as tf
halves = [tf.config.LogicalDeviceConfiguration()] * 2
tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], halves)
from test_losses import focal_loss, multibox_loss, problem, rpn

def losses(logits, deltas, *targets):
    focal = focal_loss(logits, targets[0])
    return *multibox_loss(logits, deltas, targets), *rpn(logits, deltas, targets), focal

arrays = problem(0, batch=2)  # the second image has no objects
strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
own = strategy.experimental_distribute_values_from_function(
    lambda replica: [tf.constant(x[replica.replica_id_in_sync_group]) for x in arrays]
)
shares = tf.function(lambda own: strategy.run(losses, own))(own)
total = [strategy.reduce("SUM", share, None) for share in shares]
np.testing.assert_allclose(total, losses(*arrays), rtol=1e-5)
"""


@pytest.mark.slow
def test_the_losses_of_two_replicas_add_up_to_those_of_one_device():
    tests = Path(__file__).parent
    paths = {"PYTHONPATH": os.pathsep.join(map(str, [tests, tests.parent]))}
    subprocess.run([sys.executable, "-c", TWO_REPLICAS], env=os.environ | paths, check=True)


@pytest.mark.slow
def test_under_xla_the_focal_gradient_is_the_only_table_of_all_classes():
    logits, _, labels, _ = map(tf.constant, problem(0, batch=8, anchors=4000, classes=40))

    @tf.function(jit_compile=True)
    def run(logits, labels):
        with tf.GradientTape() as tape:
            tape.watch(logits)
            loss = focal_loss(logits, labels)
        return loss, tape.gradient(loss, logits)

    program = run.experimental_get_compiler_ir(logits, labels)("optimized_hlo").split("ENTRY")[1]
    assert len(re.findall(r"= f32\[(?:8,4000|32000),40\]\S* fusion", program)) == 1


@pytest.mark.parametrize("gamma", [0, 0.5, 2])
def test_each_focal_gradient_equals_the_oracles_slope(gamma):
    for logit, label in itertools.product([-12.0, -4.6, 0.3, 5.0, 30.0], [0, 1]):
        logits = tf.constant([[logit]])
        with tf.GradientTape() as tape:
            tape.watch(logits)
            loss = focal_loss(logits, [label], gamma=gamma)
        ahead, behind = (
            reference.focal_loss([[logit + step]], [label], gamma=gamma) for step in (1e-4, -1e-4)
        )
        slope = pytest.approx((ahead - behind) / 2e-4, rel=1e-3, abs=1e-9)
        assert tape.gradient(loss, logits).numpy().item() == slope
