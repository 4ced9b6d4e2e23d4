"""The picture of an evaluation."""

from typing import Any

from tf_anchors.analysis.figures import add_legend, new_axes
from tf_anchors.evaluation.evaluate import Evaluation

_MOST_CURVES = 20


def plot_precision_recall(evaluation: Evaluation) -> Any:
    """VOC's curves at IoU 0.5, for the 20 classes with most objects."""
    limits = {"xlim": (0, 1.02), "ylim": (0, 1.02)}
    axes = new_axes(
        "Precision and recall at IoU 0.5", xlabel="recall", ylabel="precision", **limits
    )
    curves = sorted(evaluation.curves.items(), key=lambda x: -x[1].objects)[:_MOST_CURVES]
    handles = [
        axes.plot(curve.recall, curve.precision, "-" if k < 10 else "--")[0]
        for k, (_, curve) in enumerate(curves)
    ]
    add_legend(axes, handles, [f"{name}  {x.ap_all_points:.3f}" for name, x in curves], "class, AP")
    return axes.figure
