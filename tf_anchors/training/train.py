"""Sets a training run up: its plan, its images and its folder."""

import logging
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import asdict
from typing import Any

import tensorflow as tf

from tf_anchors.data.records import Dataset
from tf_anchors.files import PathLike, local_path
from tf_anchors.models.detector import Detector
from tf_anchors.training import checks
from tf_anchors.training.held_out import hold_out, write_listing
from tf_anchors.training.loop import Figures, Loop
from tf_anchors.training.replicas import describe_devices, is_chief
from tf_anchors.training.run_file import RunFile
from tf_anchors.training.runs import Run, locked, started_run
from tf_anchors.training.settings import Plan, TrainSettings, planned

_log = logging.getLogger(__name__)


def train(
    net: Detector,
    data: Dataset,
    out: PathLike,
    settings: TrainSettings | None = None,
    *,
    validation: Dataset | None = None,
    strategy: tf.distribute.Strategy | None = None,
    progress: bool = True,
    start: Mapping[str, Any] | None = None,
) -> list[Figures]:
    """Trains `net` in place, with its best epoch in `out/model.keras`. Called again, it resumes.

    Args:
        net: With its starting weights. It ends with those of `model.keras`.
        data: Its classes are matched to the net's by name.
        out: The run's folder. Of several workers, only the chief writes to it.
        settings: What they leave open follows the net and the data.
        validation: Scored after each epoch. The default is a share held out of `data`.
        strategy: The default is the current one.
        progress: Whether to show a progress bar on a terminal.
        start: How the net was made, as JSON values. A resumed run must give the same.

    Returns:
        The losses, time and any validation figures of each epoch that this call ran.

    Raises:
        FloatingPointError: If the loss is not finite. The last good checkpoint is kept.
    """
    folder, strategy = local_path(out), strategy or tf.distribute.get_strategy()
    everything, stored = checks.usable(data, net), started_run(folder)
    given = (settings or TrainSettings()).given()
    if stored:
        given = stored.settings | given
    plan = planned(
        given,
        net.recipe,
        len(everything.records),
        sum(len(record.labels) for record in everything.records),
        pretrained=net.pretrained,
        precision=net.dtype_policy.name,
    )
    if validation is None:
        data, held = hold_out(everything, plan.val_fraction, plan.seed)
    else:
        data, held, validation = everything, None, checks.usable(validation, net)
    validation = validation or held
    if plan.patience and validation is None:
        raise ValueError("patience needs images to validate on. Set a val_fraction.")
    _announce(plan, data, validation, strategy)
    checks.warn_of_small_objects(data, net.img_shape)

    loop = Loop(net, data, validation, plan, strategy, progress)
    with ExitStack() as stack:
        if is_chief(strategy):
            stack.enter_context(locked(folder))
            sums = checks.checksums(everything) | {"training_images": len(data.records)}
            wanted = RunFile(asdict(plan), net.identity, sums, dict(start or {}))
            loop.run = Run(folder, wanted, loop.learner.state, loop.learner.net)
            write_listing(folder, everything, held)
        return loop.train()


def _announce(
    plan: Plan, data: Dataset, validation: Dataset | None, strategy: tf.distribute.Strategy
) -> None:
    _log.info("%s", describe_devices(strategy))
    _log.info(
        "Training on %d images for %d epochs, and validating on %s. Batches of %d; a learning "
        "rate of %g, times %g for the backbone.",
        *(len(data.records), plan.epochs, len(validation.records) if validation else "none"),
        *(plan.batch_size, plan.learning_rate, plan.backbone_rate),
    )
