"""Times our ops beside their peers, and prints a Markdown table.

Each library runs in its own process. Contenders take turns over several rounds, so that a change
in the machine's speed reaches all of them.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from collections import defaultdict

from benchmarks.cases import CASES, DATA

OURS = ["function", "eager", "XLA", "tf.data", "SavedModel"]
ROUNDS = 8


class Worker:
    def __init__(self, python, library):
        self.process = subprocess.Popen(
            [python, "-m", "benchmarks.worker", library],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | {"TF_CPP_MIN_LOG_LEVEL": "3"},
        )

    def ask(self, **request):
        print(json.dumps(request), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())


def race(workers, op, case, burst):
    """The median and the first call of each contender, in milliseconds."""
    first = {worker: worker.ask(op=op, case=case) for worker in workers}
    times = defaultdict(list)
    for turn in range(ROUNDS):
        for worker, names in first.items():
            for name in names:
                if turn < 3 or min(times[name]) < 1:
                    times[name] += worker.ask(name=name, seconds=burst)
    medians = {name: 1e3 * statistics.median(values) for name, values in times.items()}
    return medians, {name: 1e3 * x for calls in first.values() for name, x in calls.items()}


def row(op, case, medians, first):
    peers = {name: ms for name, ms in medians.items() if name not in OURS}
    eager = [ms for name, ms in peers.items() if "eager" in name]
    fastest = min(peers, key=peers.get)
    return [
        f"{op}: {case}",
        *(f"{medians[mode]:.3g}" if mode in medians else "" for mode in OURS),
        f"{first['function']:.0f}",
        f"{fastest} {peers[fastest]:.3g}",
        f"**{peers[fastest] / medians['function']:.1f}x**",
        f"{min(eager) / medians['eager']:.1f}x" if eager else "",
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="run the rows whose name holds one of these")
    parser.add_argument("--peers", default=".venv-peers/bin/python", help="the peers' Python")
    parser.add_argument("--burst", type=float, default=0.06, help="seconds per turn")
    args = parser.parse_args()
    workers = [Worker(sys.executable, name) for name in ("ours", "peer_tensorflow")]
    workers += [Worker(args.peers, name) for name in ("peer_torchvision", "peer_keras")]
    header = ["ms", *OURS, "first call", "Fastest peer", "Ratio", "Eager ratio"]
    print("|", " | ".join(header), "|\n" + "|---" * len(header) + "|")
    for op, cases in CASES.items():
        for case in cases:
            absent = ("VOC" in case or "BCCD" in case) and not DATA.is_dir()
            if absent or (args.only and not any(x in f"{op}: {case}" for x in args.only)):
                continue
            medians, first = race(workers, op, case, args.burst)
            print(op, case, {name: round(ms, 2) for name, ms in medians.items()}, file=sys.stderr)
            if set(medians) - set(OURS) and "function" in medians:
                print("|", " | ".join(row(op, case, medians, first)), "|", flush=True)
            else:
                for name, ms in medians.items():
                    print(f"| {op}: {name} | {ms:.3g} |" + " |" * (len(header) - 2), flush=True)


if __name__ == "__main__":
    main()
