"""Time and peak memory of whole jobs, at one size and at a larger one, as a Markdown table.

It runs on Linux. This process imports no TensorFlow, since a child's peak memory starts at its
parent's.
"""

import argparse
import ctypes
import functools
import importlib
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
import time
import timeit
import traceback
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks.racing import figure, print_header, print_row

_LIBC = ctypes.CDLL(None)
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # of glibc's mallopt
PHOTOS, ANNOTATED = (50, 500), (1000, 10_000)
READERS = {
    **{"Pascal VOC": "write_voc", "COCO": "write_coco", "YOLO": "write_yolo", "CSV": "write_csv"},
    **{"LabelMe": "write_labelme", "KITTI": "write_kitti", "CVAT": "write_cvat"},
    "TFRecord": "write_records",
}


def _new_process():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def _call(module, function, *arguments):
    return getattr(importlib.import_module(f"benchmarks.{module}"), function)(*arguments)


def _megabytes(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def _measure(call):
    """The seconds of a call, and the memory that it adds to this process."""
    _LIBC.malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, start = _megabytes("VmRSS"), time.perf_counter()
    call()
    return time.perf_counter() - start, _megabytes("VmHWM") - before


def _measure_op(function, *arguments):
    """An op's least time once it is compiled, and the memory that one call adds.

    Memory that the warm-up had freed and the process had kept would go unseen. So oneDNN, which
    pools it, is off, and while memory is measured malloc hands every large block back.
    """
    os.environ["TF_ENABLE_ONEDNN_OPTS"] = "0"
    _LIBC.mallopt(_MMAP_THRESHOLD, 2**16)
    call = _call("jobs", function, *arguments)
    seconds, memory = _measure(call)
    _LIBC.mallopt(_MMAP_THRESHOLD, 2**25)
    _LIBC.mallopt(_TRIM_THRESHOLD, 2**30)
    return min(timeit.repeat(call, number=1, repeat=5 if seconds < 0.5 else 1)), memory


def _measure_job(function, path):
    return _measure(_call("jobs", function, path))


def _measure_reader(path):
    from tf_anchors.data.read import read_dataset

    if any(path.glob("*.tfrecord")):
        importlib.import_module("tensorflow")  # which would outweigh the reading
    return _measure(partial(read_dataset, path))


class Bench:
    """The jobs, with a folder for their inputs. Each takes a size, and gives seconds and MB."""

    def __init__(self, folder, writer):
        self.folder, self._writer = folder, writer
        self.process = None
        self.written, self.train = functools.cache(self._write), functools.cache(self._train)

    def _write(self, function, size, *more):
        folder = self.folder / "_".join([function, str(size), *more])
        return self._writer.submit(_call, "inputs", function, folder, size, *more).result()

    def op(self, function, size, mode="plain graph"):
        return self.process.submit(_measure_op, function, size, mode).result()

    def job_on_files(self, function, writer, size):
        return self.process.submit(_measure_job, function, self.written(writer, size)).result()

    def read(self, writer, images):
        path = self.written("write_format", images, writer)
        return self.process.submit(_measure_reader, path).result()

    def command(self, *arguments):
        line = [sys.executable, "-m", "tf_anchors", *map(str, arguments)]
        with tempfile.TemporaryFile("w+") as log:
            start = time.perf_counter()
            process = subprocess.Popen(line, stdout=subprocess.DEVNULL, stderr=log)
            _, status, usage = os.wait4(process.pid, 0)
            if status:
                log.seek(0)
                raise RuntimeError(f"{' '.join(line)} failed:\n{log.read()[-2000:]}")
        return time.perf_counter() - start, usage.ru_maxrss / 1024

    def _train(self, images):
        data, run = self.written("write_photos", images), self.folder / f"run_{images}"
        return self.command("train", data, "--epochs", 1, "--out", run)

    def model(self, suffix):
        """The model of the smaller training run, or its export."""
        self.train(PHOTOS[0])
        model, path = self.folder / f"run_{PHOTOS[0]}" / "model.keras", self.folder / f"m{suffix}"
        if suffix == ".keras":  # in its run's folder, `evaluate` would take the held-out images
            shutil.copyfile(model, path)
        elif not path.exists():
            self.command("export", model, "--out", path)
        return path

    def on_photos(self, command, suffix, images):
        return self.command(command, self.model(suffix), self.written("write_photos", images))

    def export(self, suffix, images, *flags):
        out = self.folder / f"m{suffix}"
        inputs = self.model(".keras"), "--images", self.written("write_photos", images)
        return self.command("export", *inputs, "--out", out, "--overwrite", *flags)

    def convert(self, classes):
        checkpoint = self.written("write_checkpoint", classes)
        out = self.folder / f"converted_{classes}.keras"
        return self.command("convert", checkpoint, "--preset", "ssd300", "--out", out)

    def on_boxes(self, command, images, suffix=None):
        out = ["--out", self.folder / f"{command[0]}_{images}{suffix}"] if suffix else []
        return self.command(*command, self.written("write_boxes", images), *out)


def rows(bench):
    """Each row's name, its job, and its two sizes."""
    for mode in ("plain graph", "XLA"):
        for name, job, sizes in (
            ("objects on 201,600 anchors", "pyramid_targets", (100, 1000)),
            ("identical boxes", "identical_targets", (100, 1000)),
            ("objects on SSD300", "crowded_targets", (3000, 10_000)),
        ):
            run = partial(bench.op, job, mode=mode)
            yield f"`assign_targets`, {mode}: {name}", run, sizes
    yield "`multibox_loss` and gradient: images", partial(bench.op, "loss"), (32, 320)
    yield "`detect`: images", partial(bench.op, "detect"), (32, 320)
    for name, writer in READERS.items():
        yield f"Reading {name}: images", partial(bench.read, writer), ANNOTATED
    on_files, on_photos = bench.job_on_files, bench.on_photos
    yield "`evaluate` with no net: images", partial(on_files, "evaluate", "write_boxes"), ANNOTATED
    yield "`Pipeline`: JPEGs", partial(on_files, "pipeline", "write_photos"), PHOTOS
    yield "`tf-anchors train --epochs 1`: JPEGs", bench.train, PHOTOS
    yield "`tf-anchors export` to ONNX: JPEGs", partial(bench.export, ".onnx"), PHOTOS
    yield (
        "`tf-anchors export --int8`: JPEGs",
        lambda n: bench.export(".tflite", n, "--int8"),
        PHOTOS,
    )
    for command, suffix in (("detect", ".keras"), ("detect", ".onnx"), ("evaluate", ".keras")):
        yield (
            f"`tf-anchors {command}`, {suffix}: JPEGs",
            partial(on_photos, command, suffix),
            PHOTOS,
        )
    yield "`tf-anchors convert`: classes", bench.convert, (21, 210)
    for command, suffix in (("plot coverage", ".png"), ("analyze", None), ("fit", ".json")):
        run = partial(bench.on_boxes, command.split(), suffix=suffix)
        yield f"`tf-anchors {command}`: images", run, ANNOTATED


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="run the rows whose name holds one of these")
    parser.add_argument("--small", action="store_true", help="leave out the larger size")
    args, failed = parser.parse_args(), False
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    print_header("Job", "Sizes", "Seconds", "Peak MB")
    with tempfile.TemporaryDirectory() as folder, _new_process() as writer:
        bench = Bench(Path(folder), writer)
        for name, job, sizes in rows(bench):
            if not any(word in name for word in args.only or [""]):
                continue
            sizes = sizes[: 1 if args.small else 2]
            try:
                with _new_process() as bench.process:
                    columns = sizes, *zip(*map(job, sizes), strict=True)
                print_row(name, *(" / ".join(map(figure, column)) for column in columns))
            except Exception:
                traceback.print_exc()
                print_row(name, "", "failed", "")
                failed = True
    sys.exit(failed)


if __name__ == "__main__":
    main()
