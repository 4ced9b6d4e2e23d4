"""The commands `analyze`, `fit` and `plot`."""

from argparse import Namespace
from typing import Any

from tf_anchors.analysis import plot
from tf_anchors.analysis.analyze import analyze
from tf_anchors.analysis.fit import fit_anchors
from tf_anchors.anchors.grid import AnchorGrid
from tf_anchors.anchors.storage import save_anchors
from tf_anchors.cli.printing import print_json, print_table
from tf_anchors.data.read import read_dataset
from tf_anchors.data.records import Dataset
from tf_anchors.files import check_free
from tf_anchors.models.grids import grid_of
from tf_anchors.training.settings import TrainSettings

_COLUMNS = {
    "objects": "objects",
    "mean_best_iou": "mean best IoU",
    "recall": "IoU >= 0.5",
    "positives_per_object": "positives per object",
}
_MATCHER_NAMES = {"iou": "IoU", "atss": "ATSS"}


def _grid(args: Namespace) -> AnchorGrid:
    return grid_of(args.preset, args.anchors, args.size)


def _data(args: Namespace) -> Dataset:
    return read_dataset(args.data, args.split, format=args.data_format)


def run_analyze(args: Namespace) -> None:
    grid = _grid(args)
    report = analyze(_data(args), grid, matcher=args.matcher).as_dict()
    (print_json if args.json else print_analysis)(report)


def print_analysis(report: dict[str, Any]) -> None:
    """Prints `Analysis.as_dict()` as tables."""

    def figures(row: dict[str, Any]) -> list[Any]:
        return [row[key] for key in _COLUMNS]

    print(
        f"{report['objects']:,} objects in {report['images']:,} images, against "
        f"{report['anchors']:,} anchors at {_by(report['img_shape'])} px, "
        f"matched by {_MATCHER_NAMES[report['matcher']]}"
    )
    classes = [*report["classes"].items(), ("(all)", report)]
    for title, rows in (("class", classes), ("object size", report["sizes"].items())):
        print_table([title, *_COLUMNS.values()], ([name, *figures(row)] for name, row in rows))
    print_table(
        ["level", "map", "anchors", "objects best here", *list(_COLUMNS.values())[1:]],
        ([k, _by(x["map"]), x["anchors"], *figures(x)] for k, x in enumerate(report["levels"], 1)),
    )
    print_table(
        ["worst covered", "size", "best IoU", "file"],
        ([x["class"], _by(x["size"]), x["best_iou"], x["file"]] for x in report["worst"]),
    )
    unused: dict[int, list[str]] = {}
    for shape in report["unused_shapes"]:
        unused.setdefault(shape["level"], []).append(_by(shape["size"]))
    if unused:
        rows = [(level, ", ".join(sizes)) for level, sizes in unused.items()]
        print_table(["level", "anchor shapes that never match"], rows)


def _by(pair: list[float]) -> str:
    return f"{pair[0]:.0f}x{pair[1]:.0f}"


def run_fit(args: Namespace) -> None:
    for path in filter(None, (args.out, args.plot)):
        check_free(path, args.overwrite)
    grid, reframed = _grid(args), TrainSettings().reframed if args.for_training else 0
    fit = fit_anchors(_data(args), grid, reframed=reframed, seed=args.seed)
    save_anchors(fit.grid, args.out, overwrite=args.overwrite)
    if args.plot:
        figure = plot.plot_coverage({"before": fit.before, "after": fit.after})
        plot.save_figure(figure, args.plot, overwrite=args.overwrite)
    report = fit.as_dict()
    if args.json:
        return print_json(report)
    print(f"Fitted on {fit.fitted_on:,} boxes, and wrote {args.out}.")
    rows = ([when, *report[when].values()] for when in ("before", "after"))
    print_table(["held out", *list(_COLUMNS.values())[:3]], rows)


def run_plot(args: Namespace) -> None:
    check_free(args.out, args.overwrite)
    grid, data = _grid(args), _data(args)
    if not 1 <= args.image <= len(data.records):
        raise ValueError(f"--image must be from 1 to {len(data.records)}, not {args.image}.")
    record = data.records[args.image - 1]
    if args.picture == "cell":
        image = None if record.image is None else record.load()
        figure = plot.plot_cell(grid, args.level - 1, image=image)
    elif args.picture == "matches":
        figure = plot.plot_matches(grid, record, data.class_names)
    elif args.picture == "sizes":
        figure = plot.plot_sizes(analyze(data, grid))
    else:
        figure = plot.plot_coverage({"all objects": analyze(data, grid).best_iou})
    plot.save_figure(figure, args.out, overwrite=args.overwrite)
    print(f"Wrote {args.out}.")
