"""Scores anchors, and lists the best (anchor, class) candidates without scoring them all."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import tensorflow as tf

from tf_anchors.graph import shape_of
from tf_anchors.ops.pairs import true_positions

Activation = Literal["softmax", "sigmoid"]

_EVERY = 13  # anchors per sampled one; a prime, so that the sample meets every anchor shape
_AIM = 10  # candidates per sampled one; below `_EVERY`, since too few cost more than too many
_SLACK = 1 - 1e-5  # more than the rounding between a margin and a score


@dataclass(frozen=True)
class Scoring:
    """How logits become scores. See `detect`."""

    activation: Activation
    class_agnostic: bool
    portable: bool

    def __call__(self, logits: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor | None]:
        """`[..., classes]` scores. If class-agnostic, the best `[..., 1]` and its label `[...]`."""
        if self.activation == "sigmoid":
            scores = tf.sigmoid(logits)
        elif self.portable:  # in an int8 model, LiteRT rounds its own softmax to steps of 1/256
            odds = tf.exp(logits - tf.reduce_max(logits, axis=-1, keepdims=True))
            scores = odds[..., 1:] * (1 / tf.reduce_sum(odds, axis=-1, keepdims=True))
        else:
            scores = tf.nn.softmax(logits)[..., 1:]
        if not self.class_agnostic:
            return scores, None
        scores = _without_nan(scores)
        best = tf.argmax(scores, axis=-1, output_type=tf.int32)
        return tf.reduce_max(scores, axis=-1, keepdims=True), best + 1

    def margins(self, logits: tf.Tensor) -> tf.Tensor:
        """`[...]` values whose sigmoid none of an anchor's scores exceeds."""
        if self.activation == "sigmoid":
            return tf.reduce_max(logits, axis=-1)
        return tf.reduce_max(logits[..., 1:], axis=-1) - logits[..., 0]


class Candidates(NamedTuple):
    """Each image's best, by falling score, then anchor, then class. Padding has a score of 0."""

    scores: tf.Tensor  # [B, T]
    anchors: tf.Tensor  # [B, T]
    labels: tf.Tensor  # [B, T]
    complete: tf.Tensor  # [B] bool: whether the image has no others


class Shortlist:
    """The candidates of `[B, N, C]` logits that score above `floor`.

    A sample of the anchors suggests the score that a given number of candidates reach, and the
    margins say which anchors might reach it. A poor suggestion gives too few or too many, but
    they are always the true best.
    """

    def __init__(self, logits: tf.Tensor, floor: tf.Tensor, scoring: Scoring) -> None:
        self.logits, self.floor, self.scoring = logits, floor, scoring
        self.margins = scoring.margins(logits)
        sampled = tf.gather(logits, tf.range(0, shape_of(logits)[1], _EVERY), axis=1)
        best = _without_nan(tf.reduce_max(scoring(sampled)[0], axis=-1))
        self.sample = tf.pad(best, [[0, 0], [0, 1]])  # past its end, everything is wanted

    def best(self, most: tf.Tensor, images: tf.Tensor) -> Candidates:
        """Up to that many candidates of each image for which `[B]` `images` is true."""
        batch, count, classes = shape_of(self.logits)
        rank = tf.minimum(most // _AIM + 1, tf.shape(self.sample)[1])
        level = tf.maximum(tf.math.top_k(self.sample, rank).values[:, -1] * _SLACK, self.floor)
        least = tf.math.log(level * _SLACK) - tf.math.log1p(level * -_SLACK)
        hopeless = self.margins < tf.where(images, least, float("inf"))[:, None]  # NaN is not
        rows = tf.cast(true_positions(~tf.reshape(hopeless, [-1])), tf.int32)

        scores, labels = self.scoring(tf.gather(tf.reshape(self.logits, [-1, classes]), rows))
        image = tf.truncatediv(rows, count)
        passing = tf.reshape(scores > tf.gather(level, image)[:, None], [-1])
        cells, columns = tf.cast(true_positions(passing), tf.int32), shape_of(scores)[1]
        ends = tf.searchsorted(cells, tf.searchsorted(rows, tf.range(batch + 1) * count) * columns)
        complete = (level <= self.floor) & (ends[1:] - ends[:-1] <= most)

        scores = tf.gather(tf.reshape(scores, [-1]), cells)
        scores, places = _best_of_runs(scores, ends, tf.minimum(most, count * classes))
        cells = _padded_gather(cells, places)
        row = tf.truncatediv(cells, columns)
        labels = cells - row * columns + 1 if labels is None else _padded_gather(labels, row)
        return Candidates(scores, _padded_gather(rows - image * count, row), labels, complete)


def _best_of_runs(scores: tf.Tensor, ends: tf.Tensor, most: tf.Tensor) -> tuple[tf.Tensor, ...]:
    """Sorts each of the B runs of `scores` between `[B + 1]` `ends`, and keeps at most `most`.

    Returns:
        The scores `[B, T]`, zero padded, and their places in the list, at most one past its end.
    """
    starts, width = ends[:-1, None], tf.maximum(tf.reduce_max(ends[1:] - ends[:-1]), 1)
    places = starts + tf.range(width)
    table = _padded_gather(scores, tf.where(places < ends[1:, None], places, ends[-1]))
    top = tf.math.top_k(table, tf.minimum(width, most))
    return top.values, tf.minimum(starts + top.indices, ends[-1])


def _padded_gather(values: tf.Tensor, places: tf.Tensor) -> tf.Tensor:
    """`values[places]`, with 0 one past the end."""
    return tf.gather(tf.pad(values, [[0, 1]]), places)


def _without_nan(scores: tf.Tensor) -> tf.Tensor:
    return tf.where(scores > 0, scores, 0.0)
