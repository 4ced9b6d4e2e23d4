"""Times our ops beside their peers, after checking that they agree, and prints Markdown tables."""

import argparse
import sys
from collections import defaultdict

from benchmarks.cases import CASES
from benchmarks.contenders import agreement
from benchmarks.racing import PEERS, PINNED, Worker, figure, prepare, print_header, print_row, race
from benchmarks.sets import DATA

OURS = ("plain graph", "XLA", "eager")
BASELINE = "baseline"
# Rounding decides a few ties. A peer with a rule of its own must still be doing the same job.
LEAST_AGREEMENT, LEAST_WITH_OWN_RULE = 0.99, 0.8


def peers_of(entries):
    return {name: x for name, x in entries.items() if name not in (*OURS, BASELINE)}


def cells(entries):
    """Our times, then the fastest peer and the baseline, each with its time over ours."""

    def against(rival):
        ratios = [rival.ms / entries[x].ms if x in entries else None for x in OURS[:2]]
        return " / ".join("failed" if x is None else f"{x:.2f}" for x in ratios)

    row = [figure(entries[mode].ms) if mode in entries else "failed" for mode in OURS]
    if peers := peers_of(entries):
        name = min(peers, key=lambda name: peers[name].ms)
        row += [f"{name}: {figure(peers[name].ms)}", f"**{against(peers[name])}**"]
    else:
        row += ["failed", ""]
    baseline = entries.get(BASELINE)
    return row + ([figure(baseline.ms), against(baseline)] if baseline else ["", ""])


class Report:
    """Prints each row as it comes, and keeps the rest for the end."""

    def __init__(self):
        self.details, self.faults, self.notes = [], [], defaultdict(dict)
        ratio = "plain graph / XLA"
        rivals = "Fastest peer", f"Ratio, {ratio}", "Baseline", f"Ratio to it, {ratio}"
        print_header("Milliseconds", *OURS, *rivals)

    def add(self, workers, op, name):
        title = f"`{op}`: {name}"
        entries, absent = prepare(op, dict.fromkeys(workers, CASES[op][name]()))
        shares, agreed = self._compare(title, entries)

        def matters(name):
            peers = peers_of(entries)
            return name not in peers or peers[name].ms < 2 * min(x.ms for x in peers.values())

        race(entries, absent, matters)
        print_row(title + ("" if agreed else " (OUTPUTS DISAGREE)"), *cells(entries))
        times = (f"{x}: {figure(entries[x].ms)} ({shares[x]:.1%})" for x in entries)
        self.details.append((title, "; ".join(times)))
        for contender, text in ({k: x.differs for k, x in entries.items()} | absent).items():
            if text.startswith("failed"):
                self.faults.append(f"{title}: {contender} {text}")
            elif text:
                self.notes[op, text][contender] = None

    def _compare(self, title, entries):
        """Each entry's agreement with the first, which is ours, and whether all are enough."""
        shares, agreed = {}, True
        for name, entry in entries.items():
            shares[name] = agreement(next(iter(entries.values())).result, entry.result)
            if not shares[name] >= (LEAST_WITH_OWN_RULE if entry.differs else LEAST_AGREEMENT):
                self.faults.append(f"{title}: {name} agrees in only {shares[name]:.1%}")
                agreed = False
        return shares, agreed

    def finish(self):
        print_header("Work", "Every contender's milliseconds, and its agreement with our outputs")
        for row in self.details:
            print_row(*row)
        print()
        for (op, text), contenders in self.notes.items():
            print(f"- `{op}` ({'; '.join(contenders)}): {text}.")
        for fault in self.faults:
            print(f"- FAULT: {fault}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="run the rows whose 'op: case' holds one of these")
    parser.add_argument("--peers", default=PEERS, help="the peers' Python")
    args = parser.parse_args()
    workers = [Worker(sys.executable, name) for name in ("ours", "peer_tensorflow")]
    workers += [Worker(args.peers, "peer_torch", **PINNED), Worker(args.peers, "peer_keras")]
    report = Report()
    try:
        for op, cases in CASES.items():
            for name in cases:
                lacks_data = ("VOC" in name or "BCCD" in name) and not DATA.is_dir()
                if not lacks_data and any(x in f"{op}: {name}" for x in args.only or [""]):
                    report.add(workers, op, name)
    finally:
        report.finish()
    sys.exit(bool(report.faults))


if __name__ == "__main__":
    main()
