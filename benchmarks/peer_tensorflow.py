"""What a careful user writes with TensorFlow alone."""

import tensorflow as tf

from benchmarks.modes import in_modes, with_gradients


def _sorted_loss(logits, deltas, labels, wanted):
    entropy = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)
    positive = labels > 0
    positives = tf.reduce_sum(tf.cast(positive, tf.int32), axis=1)
    hardness = tf.stop_gradient(tf.where(positive, -1.0, entropy))
    ranked = tf.sort(hardness, direction="DESCENDING")
    last = tf.minimum(3 * tf.maximum(positives, 1), tf.shape(labels)[1]) - 1
    used = positive | (hardness >= tf.gather(ranked, last, batch_dims=1)[:, None])
    error = tf.abs(deltas - wanted)
    smooth = tf.reduce_sum(tf.where(error < 1, 0.5 * error * error, error - 0.5), axis=-1)
    total = tf.reduce_sum(tf.where(used, entropy, 0.0) + tf.where(positive, smooth, 0.0))
    return total / tf.cast(tf.maximum(tf.reduce_sum(positives), 1), tf.float32)


def loss(logits, deltas, labels, wanted, **_):
    arrays, modes = (logits, deltas, labels, wanted), ("function", "XLA", "eager")
    return in_modes(with_gradients(_sorted_loss), *arrays, modes=modes, prefix="sort-based, ")


def detect(anchors, logits, deltas, threshold, **_):
    centre = tf.constant((anchors[:, :2] + anchors[:, 2:]).T / 2)
    size = tf.constant((anchors[:, 2:] - anchors[:, :2]).T)

    def run(logits, deltas):
        dx, dy, dw, dh = tf.unstack(deltas, axis=-1)
        y, x = centre[0] + dy * (0.1 * size[0]), centre[1] + dx * (0.1 * size[1])
        h, w = tf.exp(0.2 * dh) * (size[0] / 2), tf.exp(0.2 * dw) * (size[1] / 2)
        boxes = tf.stack([y - h, x - w, y + h, x + w], -1)[:, :, None]
        scores = tf.nn.softmax(logits)[..., 1:]
        return tf.image.combined_non_max_suppression(boxes, scores, 200, 200, 0.45, threshold)

    return in_modes(run, logits, deltas, modes=("function", "eager"), prefix="combined NMS, ")
