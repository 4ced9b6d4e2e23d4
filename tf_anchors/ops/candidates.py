"""Lists the best (anchor, class) candidates without scoring them all."""

from typing import NamedTuple

import tensorflow as tf

from tf_anchors.graph import Size, shape_of, true_positions
from tf_anchors.ops.ranking import take
from tf_anchors.ops.scoring import Candidates, Scoring, above

_EVERY = 13  # anchors per sampled one; a prime, so that the sample meets every anchor shape
_AIM = 11  # candidates per sampled one; below `_EVERY`, since too few cost more than too many
_SLACK = 1 - 1e-5  # more than the rounding between a margin and a score
_VECTOR = 16  # floats in the widest register


class Screen(NamedTuple):
    """Which anchors might have a candidate that scores above a level.

    A sample of the anchors suggests the score that a given number of candidates reach, and the
    margins say which anchors might reach it. A poor suggestion gives too few candidates or too
    many, but they are always the true best.
    """

    margins: tf.Tensor  # [B, N]: see `Scoring.margins`
    level: tf.Tensor  # [B]
    passing: tf.Tensor  # [B, N] bool


def screen_anchors(
    logits: tf.Tensor,
    floor: tf.Tensor,
    margins: tf.Tensor | None = None,
    *,
    most: Size,
    scoring: Scoring,
) -> Screen:
    """Screens `[B, N, C]` logits for about `most` candidates an image, all above `floor`."""
    margins = scoring.margins(logits) if margins is None else margins
    level = tf.maximum(_suggested_score(logits, margins, most, scoring) * _SLACK, floor)
    least_margin = tf.math.log(level * _SLACK) - tf.math.log1p(level * -_SLACK)
    # A NaN margin passes: the anchor's other classes may be sound.
    return Screen(margins, level, ~(margins < least_margin[:, None]))


def best_candidates(
    logits: tf.Tensor, screen: Screen, most: Size, scoring: Scoring
) -> tuple[Candidates, tf.Tensor]:
    """Each image's best candidates above its level, and `[B]`: whether `most` held them all."""
    batch, count, classes = shape_of(logits)
    rows = true_positions(tf.reshape(screen.passing, [-1]))  # [R], numbered across the batch
    image = tf.truncatediv(rows, count)

    # A CPU kernel rounds the last few values, which fill no whole vector, in another way. Spare
    # rows take that place, so that equal logits get equal scores.
    passing = tf.gather(tf.reshape(logits, [-1, classes]), rows)
    scores, labels = scoring(tf.pad(passing, [[0, _VECTOR], [0, 0]]))
    scores = scores[:-_VECTOR]
    columns = shape_of(scores)[1]
    cells = true_positions(tf.reshape(scores > tf.gather(screen.level, image)[:, None], [-1]))
    # The cells are in order of image, so each image's are one run.
    image_of_cell = tf.gather(image, tf.truncatediv(cells, columns))
    ends = tf.searchsorted(image_of_cell, tf.range(batch + 1))

    scores = tf.gather(tf.reshape(scores, [-1]), cells)
    scores, places = _best_of_runs(scores, ends, tf.minimum(most, count * classes))
    cells = _padded_gather(cells, places)
    row = tf.truncatediv(cells, columns)
    labels = cells - row * columns + 1 if labels is None else _padded_gather(labels, row)
    anchors = _padded_gather(rows - image * count, row)
    return Candidates(scores, anchors, labels), ends[1:] - ends[:-1] <= most


def _suggested_score(
    logits: tf.Tensor, margins: tf.Tensor, most: Size, scoring: Scoring
) -> tf.Tensor:
    """`[B]`: a score that about `most` anchors reach, or 0 if there are not that many."""
    sample = margins[:, ::_EVERY]
    sample = tf.where(tf.math.is_nan(sample), float("-inf"), sample)
    rank, sampled = most // _AIM + 1, tf.shape(sample)[1]
    # Margins rank anchors nearly as scores do, so only twice the wanted few are scored.
    likely = tf.math.top_k(sample, tf.minimum(2 * rank, sampled)).indices * _EVERY
    best = above(tf.reduce_max(scoring(take(logits, likely))[0], axis=-1), 0.0)
    ranked = tf.math.top_k(tf.pad(best, [[0, 0], [0, 1]]), tf.minimum(rank, sampled + 1))
    return tf.reduce_min(ranked.values, axis=1)


def _best_of_runs(scores: tf.Tensor, ends: tf.Tensor, most: Size) -> tuple[tf.Tensor, ...]:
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
