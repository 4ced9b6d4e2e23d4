"""Times whole nets, from pixels to boxes and in training, and prints Markdown tables."""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks import cases
from benchmarks.contenders import agreement
from benchmarks.racing import PEERS, PINNED, Worker, figure, prepare, print_header, print_row, race


def print_absent(absent):
    for name, reason in absent.items():
        print(f"\n- FAULT: {name} {reason}", flush=True)


def exports(ours, also_ours, peer, folder):
    """The peers' files are written in their environment, and all run in ours."""
    jobs = {ours: {"preset": "ssd300"}, also_ours: {"preset": "lite"}, peer: {}}
    _, absent = prepare("export", {k: x | {"folder": folder} for k, x in jobs.items()})
    entries, unloaded = prepare("run_exports", {ours: {"folder": folder}})
    race(entries, unloaded)
    print_header("480x640 pixels to boxes", "ms", "Over lite in ONNX", "Detections", "MB")
    lite = entries.get("lite, ONNX Runtime")
    for name, entry in entries.items():
        ratio = f"{entry.ms / lite.ms:.2f}" if lite else ""
        count, megabytes = entry.result["count"], entry.result["megabytes"]
        print_row(name, figure(entry.ms), ratio, str(count), figure(megabytes))
    print_absent(absent | unloaded)


def detection(ours, *_):
    entries, absent = prepare("detect", {ours: cases.heads(1, 21)})
    race(entries, absent)
    print_header("`detect` alone: 1 image, 8,732 anchors, 21 classes", "ms", "Agreement")
    for name, entry in entries.items():
        share = agreement(next(iter(entries.values())).result, entry.result)
        print_row(name, figure(entry.ms), f"{share:.1%}")
    print_absent(absent)


def training(ours, _, peer, folder):
    entries, absent = prepare("train_step", dict.fromkeys([ours, peer], cases.generated(4, 13)))
    race(entries, absent, rounds=4)
    print_header("SSD300's training step: 4 images, float32, AdamW", "ms")
    for name, entry in entries.items():
        print_row(name, figure(entry.ms))
    print_absent(absent)


def share(ours, _, peer, folder):
    entries, absent = prepare("lite_steps", {ours: {"folder": folder}})
    race(entries, absent, rounds=3)
    print_header("lite's training step, with its defaults", "ms", "Share")
    times = {name: entry.ms / entry.result["steps"] for name, entry in entries.items()}
    for name, ms in times.items():
        print_row(name, figure(ms), f"{ms / next(iter(times.values())):.0%}")
    print_absent(absent)


TABLES = {table.__name__: table for table in (exports, detection, training, share)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(TABLES), default=list(TABLES))
    parser.add_argument("--peers", default=PEERS, help="the peers' Python")
    args = parser.parse_args()
    workers = [Worker(sys.executable, "our_nets") for _ in range(2)]
    workers.append(Worker(args.peers, "peer_nets", **PINNED))
    with tempfile.TemporaryDirectory() as folder:
        for name in args.only:
            TABLES[name](*workers, Path(folder))


if __name__ == "__main__":
    main()
