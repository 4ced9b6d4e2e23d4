"""Analysis, fitting, anchor files and their pictures."""

import json
from dataclasses import replace

import numpy as np
import pytest
from layouts import write_voc
from scenes import ssd300_grid

import tf_anchors as ta
from ssd_vgg_300 import SSD300, SSDNet
from tf_anchors import Dataset, plot, reference
from tf_anchors.analysis.analyze import best_anchors, coverage, objects_of
from tf_anchors.models.grids import grid_of

GRID = ssd300_grid()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("matcher", "oracle"), [("iou", reference.match_iou), ("atss", reference.match_atss)]
)
def test_analysis_equals_the_oracle(shapes, matcher, oracle):
    shapes = Dataset(shapes.records[:30], shapes.class_names)
    found = ta.analyze(shapes, GRID, matcher=matcher)
    best, positives, used = [], [], np.zeros(8732, int)
    for x in shapes.records:
        owner = oracle(GRID, x.boxes, np.arange(len(x.boxes)) + 1).labels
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


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "anchors"),
    [
        ((), 8732),
        (("--preset", "ssd512"), 24564),
        (("--size", "320x640"), 19220),
        (("--preset", "faster-rcnn"), 21546),
        (("--preset", "fpn"), 201600),
        (("--preset", "lite"), 2100),
    ],
)
def test_analyze_takes_any_preset_and_needs_no_images(cli, shapes, tmp_path, arguments, anchors):
    write_voc(Dataset(shapes.records[:3], shapes.class_names), tmp_path / "data", images="../gone")
    report = json.loads(cli("analyze", tmp_path / "data", "--json", *arguments))
    assert report["anchors"] == anchors and report["images"] == 3
    assert f"{report['mean_best_iou']:.3f}" in cli("analyze", tmp_path / "data", *arguments)


@pytest.mark.slow
def test_the_command_reports_with_atss(cli, shapes, tmp_path):
    data = write_voc(Dataset(shapes.records[:3], shapes.class_names), tmp_path / "data")
    command = "analyze", data, "--preset", "lite", "--matcher", "atss"
    report, grid = json.loads(cli(*command, "--json")), grid_of("lite", None, None)
    found = [reference.match_atss(grid, x.boxes, x.labels) for x in ta.read_dataset(data).records]
    positives = sum((x.objects >= 0).sum() for x in found)
    assert report["positives_per_object"] == pytest.approx(positives / report["objects"])
    assert "matched by ATSS" in cli(*command)


def test_an_unknown_matcher_is_named(shapes):
    with pytest.raises(ValueError, match="iou, atss, not 'ATSS'"):
        ta.analyze(shapes, GRID, matcher="ATSS")


@pytest.mark.slow
def test_a_fit_with_one_anchor_per_cell_keeps_the_pyramid_in_order(shapes):
    fit = ta.fit_anchors(shapes, grid_of("lite", None, None))
    areas = [np.prod(level.sizes) for level in fit.grid.levels]
    assert areas == sorted(areas) and fit.after.mean() > fit.before.mean() + 0.02


@pytest.mark.slow
def test_fit_gains_on_unseen_boxes_and_is_seeded(shapes):
    fit = ta.fit_anchors(shapes, GRID)
    unseen = ta.generate_shapes(50, size=(64, 80), seed=9)
    before, after = (ta.analyze(unseen, grid).best_iou.mean() for grid in (GRID, fit.grid))
    assert after > before + 0.05 and fit.after.mean() > fit.before.mean()
    assert fit.fitted_on + len(fit.after) == sum(len(x.labels) for x in shapes.records)
    assert fit.grid.level_counts == GRID.level_counts
    assert ta.fit_anchors(shapes, GRID).grid.levels == fit.grid.levels


@pytest.mark.slow
def test_a_fit_for_training_covers_the_zoomed_sizes():
    box = np.float32([[0.4, 0.4, 0.6, 0.6]])
    like = ta.generate_shapes(1).records[0]
    record = like._replace(boxes=box, labels=np.ones(1, int), crowd=np.zeros(1, bool))
    grid = ta.AnchorGrid([ta.AnchorLevel([(90, 90)] * 3, stride=2)], [(50, 50)], (100, 100))
    fit = ta.fit_anchors(Dataset([record] * 200, ["a"]), grid, reframed=1)
    sides = np.sqrt(np.prod(fit.grid.levels[0].sizes, axis=1))
    assert sides[0] < 17 and sides[-1] > 23  # the files hold only a side of 20


@pytest.mark.slow
def test_fit_keeps_anchors_that_it_cannot_beat_and_warns_of_few_boxes(shapes, caplog):
    boxes = GRID.boxes.numpy()[GRID.inside][::150]
    ones = np.ones(len(boxes), int)
    record = shapes.records[0]._replace(boxes=boxes, labels=ones, crowd=ones < 0)
    fit = ta.fit_anchors(Dataset([record], ["a"]), GRID)
    assert fit.grid.levels == GRID.levels and f"only {len(boxes)} boxes" in caplog.text


@pytest.mark.slow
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


@pytest.mark.slow
def test_bccd_is_covered_as_published(cli, shared):
    report = json.loads(cli("analyze", shared / "bccd", "--split", "test", "--json"))
    assert (report["mean_best_iou"], report["recall"]) == pytest.approx((0.685, 1), abs=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("folder", "splits", "mean_best_iou", "recall"),
    [("voc2007_boxes", ("train", "val"), 0.69, 0.93), ("bccd", ("trainval", "test"), 0.81, 0.995)],
)
def test_fitted_anchors_cover_public_data(shared, folder, splits, mean_best_iou, recall):
    seen, unseen = (ta.read_dataset(shared / folder, split) for split in splits)
    found = coverage(best_anchors(objects_of(unseen)[0], ta.fit_anchors(seen, GRID).grid)[0])
    assert found["mean_best_iou"] >= mean_best_iou and found["recall"] >= recall


def test_a_cells_picture_shows_that_cells_anchors():
    (axes,) = plot.plot_cell(GRID, level=2, cell=(1, 3)).axes
    drawn = np.array([patch.get_bbox().extents for patch in axes.patches])
    np.testing.assert_allclose((drawn[:, :2] + drawn[:, 2:]) / 2, [(112, 48)] * 6, atol=1e-4)
    assert len(axes.collections[0].get_offsets()) == 100


@pytest.mark.slow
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


@pytest.mark.slow
@pytest.mark.parametrize("picture", ["cell", "matches", "sizes", "coverage"])
def test_the_command_draws_each_picture(cli, shapes, tmp_path, picture):
    data = write_voc(Dataset(shapes.records[:3], shapes.class_names), tmp_path / "data")
    cli("plot", picture, data, "--out", tmp_path / "a.png", "--image", 2, "--level", 3)
    assert ta.load_image(tmp_path / "a.png").std() > 10
