"""How logits become scores, and what the two forms of suppression have in common."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

import tensorflow as tf

from tf_anchors.graph import Size, shape_of, under_xla
from tf_anchors.ops.ranking import take

Activation = Literal["softmax", "sigmoid"]

_LOWEST_LOGIT = -1e30


class Candidates(NamedTuple):
    """(anchor, class) pairs by falling score, then anchor, then class. Padding scores 0."""

    scores: tf.Tensor  # [B, T]
    anchors: tf.Tensor  # [B, T]
    labels: tf.Tensor  # [B, T]


class Survivors(NamedTuple):
    """The best K candidates that nothing suppressed, by falling score. Padding scores 0."""

    boxes: tf.Tensor  # [B, K, 4]
    scores: tf.Tensor  # [B, K]
    labels: tf.Tensor  # [B, K]

    @classmethod
    def none(cls, batch: Size, keep: int) -> "Survivors":
        """Nothing but padding."""
        shape = [batch, keep]
        return cls(tf.zeros([*shape, 4]), tf.zeros(shape), tf.zeros(shape, tf.int32))


Decoder: TypeAlias = Callable[[Candidates], tuple[tf.Tensor, tf.Tensor]]
"""Gives candidates their finite `[B, T, 4]` boxes, and `[B, T]` scores: 0 for those it drops."""

ClassScores: TypeAlias = tuple[tf.Tensor, tf.Tensor | None]
"""`[..., classes]` scores and None; if class-agnostic, the best `[..., 1]` and `[...]` labels."""


@dataclass(frozen=True)
class Scoring:
    """How logits become scores. See `detect`."""

    activation: Activation
    class_agnostic: bool = False

    def __call__(self, logits: tf.Tensor) -> ClassScores:
        """The scores of `[..., C]` logits."""
        if self.activation == "sigmoid":
            return self._offered(tf.sigmoid(logits))
        return self._offered(tf.nn.softmax(logits)[..., 1:])

    def margins(self, logits: tf.Tensor) -> tf.Tensor:
        """`[...]` values whose sigmoid none of an anchor's scores exceeds."""
        if self.activation == "sigmoid":
            return tf.reduce_max(logits, axis=-1)
        return _best_class_logit(logits) - logits[..., 0]

    def by_anchor(self, logits: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], ClassScores]]:
        """Each anchor's best score `[B, N]`, and a function that scores `[B, R]` anchors in full.

        The two agree on an anchor's best score, and no `[B, N, C]` table of scores is made.
        """
        if self.activation == "sigmoid":
            numbers = tf.where(logits > _LOWEST_LOGIT, logits, _LOWEST_LOGIT)  # hides each NaN
            best = tf.sigmoid(tf.reduce_max(numbers, axis=-1))
            return best, lambda anchors: self(take(logits, anchors))

        # Odds are taken against the best class, so its own are exactly 1.
        best_logit = _best_class_logit(logits)
        best = 1 / tf.reduce_sum(tf.exp(logits - best_logit[..., None]), axis=-1)

        def scores_of(anchors: tf.Tensor) -> ClassScores:
            odds = tf.exp(take(logits, anchors)[..., 1:] - take(best_logit, anchors)[..., None])
            return self._offered(odds * take(best, anchors)[..., None])

        return best, scores_of

    def _offered(self, scores: tf.Tensor) -> ClassScores:
        if not self.class_agnostic:
            return scores, None
        scores = above(scores, 0.0)
        best = tf.argmax(scores, axis=-1, output_type=tf.int32)
        return tf.reduce_max(scores, axis=-1, keepdims=True), best + 1


def _best_class_logit(logits: tf.Tensor) -> tf.Tensor:
    if not under_xla():
        return tf.reduce_max(logits[..., 1:], axis=-1)
    # XLA would copy that slice, but fuses this sum into the maximum.
    return tf.reduce_max(logits + tf.one_hot(0, shape_of(logits)[-1], _LOWEST_LOGIT, 0.0), axis=-1)


def enough_candidates(keep: int) -> int:
    """How many candidates to try first: mostly enough for `keep` of them to survive."""
    return keep * 3 // 2 + 20


def above(scores: tf.Tensor, floor: tf.Tensor | float) -> tf.Tensor:
    """The scores above `floor`, and 0 for the others and for NaN."""
    return tf.where(scores > floor, scores, 0.0)


def finite_boxes(boxes: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """`[..., 4]` boxes with zeros for those that hold a NaN or overflow, and `[...]` which stay."""
    # Comparisons with NaN are false, and the bound keeps areas finite.
    finite = tf.reduce_sum(tf.abs(boxes), axis=-1) < 1e18
    return tf.where(finite[..., None], boxes, 0.0), finite
