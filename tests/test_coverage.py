"""Analysis, fitting, anchor files and their pictures."""

import json
from dataclasses import replace

import numpy as np
import pytest
from layouts import write_voc
from scenes import ssd300_grid, tiny_net

import tf_anchors as ta
from ssd_vgg_300 import SSD300, SSDNet
from tf_anchors import Dataset, plot, reference
from tf_anchors.analysis.analyze import coverage

GRID = ssd300_grid()


def test_analysis_equals_the_oracle(shapes):
    found = ta.analyze(shapes, GRID)
    best, positives, used = [], [], np.zeros(8732, int)
    for x in shapes.records:
        owner = reference.assign_targets(GRID, x.boxes, np.arange(len(x.boxes)) + 1).labels
        best.extend(reference.pairwise_iou(x.boxes, GRID).max(axis=1))
        positives.extend(np.bincount(owner)[1:])
        used += owner > 0
    np.testing.assert_allclose(found.best_iou, best, atol=1e-5)
    assert found.positives.tolist() == positives
    levels = zip(np.split(used, np.cumsum(GRID.level_counts)[:-1]), GRID.levels, strict=True)
    by_shape = np.concatenate([x.reshape(-1, len(level.sizes)).sum(0) for x, level in levels])
    assert found.shape_positives.tolist() == by_shape.tolist()

    report = found.as_dict()
    assert report["mean_best_iou"] == pytest.approx(np.mean(best))
    for groups in (report["classes"].values(), report["sizes"].values(), report["levels"]):
        assert sum(group["objects"] for group in groups) == len(best)
    assert report["worst"][0]["best_iou"] == pytest.approx(min(best), abs=1e-5)
    assert len(report["unused_shapes"]) == (by_shape == 0).sum() > 0


@pytest.mark.parametrize(
    ("arguments", "anchors"),
    [
        ((), 8732),
        (("--preset", "ssd512"), 24564),
        (("--size", "320x640"), 19220),
        (("--preset", "faster-rcnn"), 21546),
        (("--preset", "fpn"), 201600),
    ],
)
def test_analyze_takes_any_preset_and_needs_no_images(cli, shapes, tmp_path, arguments, anchors):
    write_voc(Dataset(shapes.records[:3], shapes.class_names), tmp_path / "data", images="../gone")
    report = json.loads(cli("analyze", tmp_path / "data", "--json", *arguments))
    assert report["anchors"] == anchors and report["images"] == 3
    assert f"{report['mean_best_iou']:.3f}" in cli("analyze", tmp_path / "data", *arguments)


def test_fit_gains_on_unseen_boxes_and_is_seeded(shapes):
    fit = ta.fit_anchors(shapes, GRID)
    unseen = ta.generate_shapes(50, size=(64, 80), seed=9)
    before, after = (ta.analyze(unseen, grid).best_iou.mean() for grid in (GRID, fit.grid))
    assert after > before + 0.05 and fit.after.mean() > fit.before.mean()
    assert fit.fitted_on + len(fit.after) == sum(len(x.labels) for x in shapes.records)
    assert fit.grid.level_counts == GRID.level_counts
    assert ta.fit_anchors(shapes, GRID).grid.levels == fit.grid.levels


def test_a_fit_for_training_covers_the_zoomed_out_sizes(shapes):
    grid = tiny_net().anchor_grid()
    plain, zoomed = (ta.fit_anchors(shapes, grid, reframed=x).grid.levels[0] for x in (0, 1))
    assert np.prod(zoomed.sizes[0]) < 0.7 * np.prod(plain.sizes[0])


def test_fit_keeps_anchors_that_it_cannot_beat_and_warns_of_few_boxes(shapes, caplog):
    boxes = GRID.boxes.numpy()[GRID.inside][::150]
    ones = np.ones(len(boxes), int)
    record = shapes.records[0]._replace(boxes=boxes, labels=ones, crowd=ones < 0)
    fit = ta.fit_anchors(Dataset([record], ["a"]), GRID)
    assert fit.grid.levels == GRID.levels and f"only {len(boxes)} boxes" in caplog.text


def test_a_fitted_file_goes_into_analyze_and_the_net(cli, shapes, tmp_path):
    data, path = write_voc(shapes, tmp_path / "data"), tmp_path / "anchors.json"
    report = json.loads(cli("fit", data, "--out", path, "--json", "--plot", tmp_path / "fit.png"))
    assert "exists" in cli("fit", data, "--out", path, status=1).err
    analysis = json.loads(cli("analyze", data, "--anchors", path, "--json"))
    assert analysis["mean_best_iou"] == pytest.approx(report["after"]["mean_best_iou"], abs=0.03)
    assert "19,220 anchors" in cli("analyze", data, "--anchors", path, "--size", "320x640")
    net = SSDNet(SSD300._replace(width=0.01).with_anchors(path))
    np.testing.assert_array_equal(net.anchor_grid().boxes, ta.load_anchors(path).boxes)

    path.write_text(path.read_text().replace('"format_version": 1', '"format_version": 2'))
    assert "format version is 2" in cli("analyze", data, "--anchors", path, status=1).err


def test_bccd_is_covered_as_published(cli, shared):
    report = json.loads(cli("analyze", shared / "bccd", "--split", "test", "--json"))
    assert (report["mean_best_iou"], report["recall"]) == pytest.approx((0.685, 1), abs=2e-3)


@pytest.mark.parametrize(
    ("folder", "splits", "least", "goal"),
    [
        ("voc2007_boxes", ("train", "val"), (0.69, 0.93), (0.70, 0.94)),
        ("bccd", ("trainval", "test"), (0.81, 0.995), (0.82, 0.995)),
    ],
)
def test_fitted_anchors_cover_public_data(shared, folder, splits, least, goal):
    seen, unseen = (ta.read_dataset(shared / folder, split) for split in splits)
    found = coverage(ta.analyze(unseen, ta.fit_anchors(seen, GRID).grid).best_iou)
    assert found["mean_best_iou"] >= least[0] and found["recall"] >= least[1]
    if found["mean_best_iou"] < goal[0] or found["recall"] < goal[1]:
        pytest.xfail(f"{found} is short of the goal {goal}")


def test_a_cells_picture_shows_that_cells_anchors():
    (axes,) = plot.plot_cell(GRID, level=2, cell=(1, 3)).axes
    drawn = np.array([patch.get_bbox().extents for patch in axes.patches])
    np.testing.assert_allclose((drawn[:, :2] + drawn[:, 2:]) / 2, [(112, 48)] * 6, atol=1e-4)
    assert len(axes.collections[0].get_offsets()) == 100


def test_class_names_are_drawn_as_typed(trained, shapes, tmp_path):
    names, record = ["$x_1", r"$\frac$", "_hidden"], shapes.records[0]
    result = ta.evaluate(trained[0], shapes)
    result = replace(result, curves=dict(zip(names, result.curves.values(), strict=True)))
    found = ta.Detections(record.boxes[:1].repeat(3, 0), [0.9] * 3, [1, 2, 3], 3)
    for figure in (
        plot.plot_detections(record.load(), found, names),
        plot.plot_precision_recall(result),
    ):
        plot.save_figure(figure, tmp_path / "a.svg", overwrite=True)
        assert all(f"<!-- {name} " in (tmp_path / "a.svg").read_text() for name in names)


@pytest.mark.parametrize("picture", ["cell", "matches", "sizes", "coverage"])
def test_the_command_draws_each_picture(cli, shapes, tmp_path, picture):
    data = write_voc(Dataset(shapes.records[:3], shapes.class_names), tmp_path / "data")
    cli("plot", picture, data, "--out", tmp_path / "a.png", "--image", 2, "--level", 3)
    assert ta.load_image(tmp_path / "a.png").std() > 10
