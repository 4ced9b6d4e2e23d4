"""Time and peak memory of whole jobs, each in a process of its own, as a Markdown table."""

import json
import resource
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import cases


def _megabytes(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def _coco_file(folder, images, objects):
    boxes = cases.random_boxes(np.random.default_rng(0), images * objects).astype(float) * 500
    rows = np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]]).round(1).tolist()
    content = {
        "categories": [{"id": k, "name": f"class {k}"} for k in range(20)],
        "images": [
            {"id": k, "file_name": f"{k}.jpg", "height": 500, "width": 500} for k in range(images)
        ],
        "annotations": [
            {"id": k, "image_id": k // objects, "category_id": k % 20, "bbox": box}
            for k, box in enumerate(rows)
        ],
    }
    (folder / "boxes.json").write_text(json.dumps(content))
    return folder / "boxes.json"


def targets(folder, objects, size=(800, 1344), force="bipartite"):
    import tf_anchors as ta

    grid = ta.AnchorGrid(ta.fpn_levels(), *cases.fpn(*size)[1:])
    boxes = cases.random_boxes(np.random.default_rng(0), objects, smallest=0.01, largest=0.3)
    ta.assign_targets(grid, boxes[:1], [1], force=force)
    return lambda: ta.assign_targets(grid, boxes, np.ones(objects, np.int32), force=force)


def heads(folder, op, batch):
    import tensorflow as tf

    import tf_anchors as ta
    from benchmarks.modes import with_gradients

    x = cases.heads(8, 21)
    tensors = [tf.repeat(x[k], batch // 8, 0) for k in ("logits", "deltas", "labels", "wanted")]
    loss = with_gradients(lambda *x: tf.add(*ta.multibox_loss(x[0], x[1], x[2:])))
    run = loss if op == "loss" else lambda *heads: ta.detect(*heads[:2], x["anchors"])
    run(*(tensor[:1] for tensor in tensors))
    return lambda: run(*tensors)


def read_voc(folder, images):
    from tf_anchors import read_dataset

    box = "<xmin>1</xmin><ymin>2</ymin><xmax>30</xmax><ymax>40</ymax>"
    objects = f"<object><name>cat</name><bndbox>{box}</bndbox></object>" * 7
    size = "<size><width>500</width><height>375</height></size>"
    for k in range(images):
        (folder / f"{k}.xml").write_text(f"<annotation>{size}{objects}</annotation>")
        (folder / f"{k}.jpg").touch()
    return lambda: read_dataset(folder)


def read_coco(folder, images):
    from tf_anchors import read_dataset

    return partial(read_dataset, _coco_file(folder, images, 7))


def evaluate(folder, images):
    """All but the net: a stand-in returns the same 50 detections for each image."""
    import tf_anchors as ta
    from tf_anchors.serving.runners import Runner

    data, rng = ta.read_dataset(_coco_file(folder, images, 7)), np.random.default_rng(1)
    records = [x._replace(image=np.zeros((1, 1, 3), np.uint8)) for x in data.records]
    found = {"boxes": [cases.random_boxes(rng, 50)], "scores": rng.random((1, 50))}
    found |= {"labels": rng.integers(1, 21, (1, 50)), "count": [50]}
    detector = Runner(lambda _: found, data.class_names)
    return lambda: ta.evaluate(detector, ta.Dataset(records, data.class_names))


def pipeline(folder, images):
    from PIL import Image

    import tf_anchors as ta

    data, records = ta.generate_shapes(100, size=(480, 640)), []
    for x in data.records:
        Image.fromarray(x.load()).save(folder / f"{x.name}.jpg")
        records.append(x._replace(image=folder / f"{x.name}.jpg"))
    grid = ta.AnchorGrid([ta.AnchorLevel(*x) for x in cases.SSD300[0]], *cases.SSD300[1:])
    batches = ta.Pipeline(ta.Dataset(records, data.class_names), grid, 4).batches(images // 100)
    return lambda: batches.reduce(0, lambda count, _: count + 1)


def command(folder, *arguments, objects=0):
    data = [_coco_file(folder, objects // 8, 8)] if objects else []
    line = [sys.executable, "-m", "tf_anchors", *arguments, *data]
    return partial(subprocess.run, line, cwd=folder, check=True, stdout=subprocess.DEVNULL)


JOBS = {
    "`assign_targets`, 2,000 objects, 201,600 anchors": partial(targets, objects=2000),
    "the same with `force='ties'`": partial(targets, objects=2000, force="ties"),
    "`assign_targets`, 20,000 objects, 2 million anchors": partial(
        targets, objects=20_000, size=(2530, 4250)
    ),
    **{
        f"{name}, {batch} images": partial(heads, op=op, batch=batch)
        for op, name in (("loss", "`multibox_loss` and gradient"), ("detect", "`detect`"))
        for batch in (32, 320)
    },
    **{
        f"{name}, {images:,} images": partial(job, images=images)
        for name, job in (("read VOC", read_voc), ("read COCO", read_coco), ("evaluate", evaluate))
        for images in (5000, 50_000)
    },
    **{
        f"input pipeline, {n:,} JPEGs of 480x640": partial(pipeline, images=n)
        for n in (1000, 10_000)
    },
    "`tf-anchors --help`": lambda folder: command(folder, "--help"),
    "`tf-anchors demo`": lambda folder: command(folder, "demo"),
    "`tf-anchors fit`, 15,000 boxes": lambda x: command(x, "fit", "--out", "a", objects=15_000),
    "`tf-anchors analyze`, 1,000,000 boxes": lambda x: command(x, "analyze", objects=10**6),
}


def measure(name):
    """Prints one row. Memory is what the job adds to this process, or all that a command takes."""
    with tempfile.TemporaryDirectory() as folder:
        job = JOBS[name](Path(folder))
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before, start = _megabytes("VmRSS"), time.perf_counter()
        job()
        seconds, memory = time.perf_counter() - start, _megabytes("VmHWM") - before
    if "tf-anchors" in name:
        memory = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024
    print(f"| {name} | {seconds:.3g} | {memory:.0f} |")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--job"]:
        measure(sys.argv[2])
    else:
        print("| Job | Seconds | Peak MB |\n|---|---|---|", flush=True)
        for name in (x for x in JOBS if any(word in x for word in sys.argv[1:] or [""])):
            subprocess.run([sys.executable, "-m", "benchmarks.scale", "--job", name], check=True)
