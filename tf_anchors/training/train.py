"""One training loop, for one device, several devices and several machines."""

import json
import logging
import os
import time
import zlib
from collections.abc import Callable, Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_anchors.data.pipeline import Pipeline
from tf_anchors.data.records import Dataset
from tf_anchors.evaluation.evaluate import evaluate
from tf_anchors.extras import optional
from tf_anchors.files import PathLike, staged
from tf_anchors.models.ssd.vgg import TOPOLOGIES
from tf_anchors.ops.losses import multibox_loss
from tf_anchors.ops.targets import Targets
from tf_anchors.progress import progress_bar
from tf_anchors.serving.runners import as_runner
from tf_anchors.training.runs import Run
from tf_anchors.training.settings import TrainSettings

_WARM_UP_SHARE, _MOST_WARM_UP = 0.1, 500
_SAVE_EVERY = 500  # steps, besides the end of each epoch
_log = logging.getLogger(__name__)


def default_strategy() -> tf.distribute.Strategy:
    """All workers in `TF_CONFIG`, or else all local GPUs. Call it before any other op runs."""
    if json.loads(os.environ.get("TF_CONFIG") or "{}").get("cluster"):
        return tf.distribute.MultiWorkerMirroredStrategy()
    if len(tf.config.list_physical_devices("GPU")) > 1:
        return tf.distribute.MirroredStrategy()
    return tf.distribute.get_strategy()


def train(
    net: Any,
    data: Dataset,
    out: PathLike,
    settings: TrainSettings | None = None,
    *,
    validation: Dataset | None = None,
    strategy: tf.distribute.Strategy | None = None,
    progress: bool = True,
) -> list[dict[str, float]]:
    """Trains `net` in place, and writes `out/model.keras`. Called again, it resumes.

    Args:
        net: An `SSDNet` with its starting weights.
        data: Its classes are matched to the net's by name.
        out: The run's folder. Of several workers, only the chief uses it.
        settings: The default is `TrainSettings()`.
        validation: If given, it is scored after each epoch.
        strategy: The default is the current one.
        progress: Whether to show a progress bar.

    Returns:
        The losses, time and any validation figures of each epoch that this call ran.

    Raises:
        FloatingPointError: If the loss is not finite. The last good checkpoint is kept.
    """
    settings, strategy = settings or TrainSettings(), strategy or tf.distribute.get_strategy()
    data = _checked(data, net)
    if validation is not None:
        optional("faster_coco_eval", "train")
        validation = _checked(validation, net)
    pipeline = Pipeline(
        data,
        net.anchor_grid(),
        settings.batch_size,
        settings.seed,
        net.params.prior_scaling,
        net.preprocessing.half_pixel_centres,
    )
    total = settings.epochs * pipeline.steps
    with strategy.scope():
        learner, optimizer = _learner(net, settings, total)
    # By position, since the names that Keras gives depend on what else the process has built.
    state = learner.named_weights | {f"optimizer/{k}": x for k, x in enumerate(optimizer.variables)}
    state = {name: variable.value for name, variable in state.items()}
    run = Run(Path(out), _identity(net, data, settings), state, _is_chief(strategy))
    if strategy.cluster_resolver is not None:
        _follow_chief(strategy, run.state.values())
    step = _step_function(learner, optimizer, strategy)
    detector, start, history = as_runner(net), run.step, []
    if start:
        _log.info("%s has done %d of %d steps.", out, start, total)

    def batches(context: tf.distribute.InputContext) -> tf.data.Dataset:
        until = settings.epochs - settings.plain_epochs
        return pipeline.batches(settings.epochs, start=start, reframe_until=until, context=context)

    stream = iter(strategy.distribute_datasets_from_function(batches))
    for epoch in range(min(start, total) // pipeline.steps + 1, settings.epochs + 1):
        end, began, losses = epoch * pipeline.steps, time.perf_counter(), []
        title, shown = f"epoch {epoch}/{settings.epochs}", progress and run.chief
        bar = progress_bar(range(run.step + 1, end + 1), shown=shown, desc=title, leave=False)
        for done in bar:
            losses.append(step(next(stream)).numpy())
            if not np.isfinite(losses[-1]).all():
                raise run.diverged("The loss", done)
            bar.set_postfix_str(f"loss {losses[-1].sum():.3f}", refresh=False)
            if done == end or done % _SAVE_EVERY == 0:
                run.save(done)
        figures = dict(
            zip(("classification", "localization"), np.mean(losses, 0).tolist(), strict=True)
        )
        figures["seconds"] = time.perf_counter() - began
        if validation is not None and run.chief:
            net.set_weights(learner.get_weights())
            result = evaluate(detector, validation, progress=shown)
            figures |= {"ap50": result.ap50, "ap": result.ap}
        run.log(end, figures)
        _log.info("%s: %s", title, ", ".join(f"{name} {x:.3f}" for name, x in figures.items()))
        history.append(figures)

    net.set_weights(learner.get_weights())
    if run.chief:
        with staged(run.model_path, overwrite=True) as draft:
            net.save(draft)
    return history


def _checked(data: Dataset, net: Any) -> Dataset:
    data = data.with_classes(net.class_names)
    if all(record.crowd.all() for record in data.records):
        raise ValueError("The data has no objects of the net's classes.")
    data.check_images()
    return data


def _identity(net: Any, data: Dataset, settings: TrainSettings) -> dict[str, Any]:
    """What a run cannot change when it resumes. It can change its length and learning rate."""
    checksum = 0
    for record in data.records:
        checksum = zlib.crc32(record.boxes.tobytes() + record.labels.tobytes(), checksum)
    free = ("epochs", "learning_rate", "feat_shapes")
    fields = asdict(settings) | net.get_config()["params"]
    fields["data"] = f"{len(data.records)} images, checksum {checksum:08x}"
    return {name: value for name, value in fields.items() if name not in free}


def _is_chief(strategy: tf.distribute.Strategy) -> bool:
    resolver = strategy.cluster_resolver
    if resolver is None or resolver.task_type is None:
        return True
    leader = "chief" if "chief" in resolver.cluster_spec().jobs else "worker"
    return (resolver.task_type, resolver.task_id) == (leader, 0)


def _follow_chief(strategy: tf.distribute.Strategy, variables: Iterable[tf.Variable]) -> None:
    """Gives every worker the chief's values, whether it made them or restored them."""

    def offer(value: tf.Tensor) -> tf.Tensor:
        first = tf.equal(tf.distribute.get_replica_context().replica_id_in_sync_group, 0)
        return value * tf.cast(first, value.dtype)

    variables = list(variables)
    collect = tf.function(
        lambda xs: [strategy.reduce("SUM", strategy.run(offer, [x]), axis=None) for x in xs],
        autograph=False,
    )
    values = collect([tf.constant(variable.numpy()) for variable in variables])
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)


def _learner(net: Any, settings: TrainSettings, steps: int) -> tuple[Any, Any]:
    """A copy of the net in the current scope and the chosen precision, and its optimiser."""
    learner = net.copy(settings.precision)
    for block in list(TOPOLOGIES[net.params.topology].values())[: settings.freeze]:
        for step in (step for step in block if step.name in learner.parts):
            learner.parts[step.name].trainable = False
    warm_up = max(1, min(int(steps * _WARM_UP_SHARE), _MOST_WARM_UP))
    peak = settings.learning_rate
    rate = keras.optimizers.schedules.CosineDecay(
        peak / warm_up, max(1, steps - warm_up), warmup_target=peak, warmup_steps=warm_up
    )
    optimizer = keras.optimizers.AdamW(rate, settings.weight_decay, beta_2=0.99, epsilon=1e-6)
    optimizer.exclude_from_weight_decay(var_names=["bias", "gamma"])
    if settings.precision == "mixed_float16":
        optimizer = keras.optimizers.LossScaleOptimizer(optimizer)
    optimizer.build(learner.trainable_weights)
    return learner, optimizer


def _step_function(
    net: Any, optimizer: Any, strategy: tf.distribute.Strategy
) -> Callable[[Any], tf.Tensor]:
    def on_replica(images: tf.Tensor, targets: Targets) -> tf.Tensor:
        with tf.GradientTape() as tape:
            logits, deltas = net(images)
            losses = tf.stack(multibox_loss(logits, deltas, targets))
            scaled = optimizer.scale_loss(tf.reduce_sum(losses))
        optimizer.apply(tape.gradient(scaled, net.trainable_weights), net.trainable_weights)
        return losses

    def step(batch: Any) -> tf.Tensor:
        return strategy.reduce("SUM", strategy.run(on_replica, batch), axis=None)

    return tf.function(step, autograph=False)
