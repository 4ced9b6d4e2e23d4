"""Races contenders that live in separate processes.

They take turns over several rounds, so that a change in the machine's speed reaches all of them.
"""

import os
import pickle
import select
import statistics
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

PEERS = ".venv-peers/bin/python"
# Left free, torch's threads can wake on one core and spin there, at fifty times the cost.
PINNED = {"OMP_PROC_BIND": "true", "OMP_NUM_THREADS": str(os.cpu_count())}
_BURST = 0.05  # seconds of calls in one turn
_PATIENCE = 600  # seconds, after which a worker is taken to hang


class Worker:
    """The process of one module of contenders. If it dies or hangs, another takes over."""

    def __init__(self, python, module, **environment):
        self.module, self._command = module, [python, "-m", "benchmarks.worker", module]
        self._environment = os.environ | {"TF_CPP_MIN_LOG_LEVEL": "3"} | environment
        self._start()

    def _start(self):
        self._process = subprocess.Popen(
            self._command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=self._environment,
        )

    def ask(self, *request):
        """The reply, or None if none came."""
        try:
            pickle.dump(request, self._process.stdin)
            self._process.stdin.flush()
            if select.select([self._process.stdout], [], [], _PATIENCE)[0]:
                return pickle.load(self._process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            pass
        self._process.kill()
        self._process.wait()
        self._start()
        return None


@dataclass
class Entry:
    """A contender that ran."""

    worker: Worker
    result: dict
    differs: str
    times: list[float] = field(default_factory=list)

    @property
    def ms(self):
        return 1e3 * statistics.median(self.times)


def prepare(op, cases):
    """Has each worker compile its case, all at once. Gives the entries, and why others are out."""
    with ThreadPoolExecutor(len(cases)) as pool:
        replies = list(pool.map(lambda worker: worker.ask("prepare", op, cases[worker]), cases))
    entries, absent = {}, {}
    for worker, reply in zip(cases, replies, strict=True):
        if reply is None:
            reply = {worker.module: "failed: its process died or hung"}
        for name, outcome in reply.items():
            if isinstance(outcome, str):
                absent[name] = outcome
            else:
                entries[name] = Entry(worker, *outcome)
    return entries, absent


def race(entries, absent, matters=lambda name: True, rounds=8):
    """Fills in the entries' times. After two rounds, only those for which `matters` go on."""
    for turn in range(rounds):
        for name, entry in list(entries.items()):
            if turn >= 2 and not matters(name):
                continue
            if times := entry.worker.ask("time", name, _BURST):
                entry.times += times
            else:
                absent[name] = "failed: its process died or hung"
                del entries[name]


def print_header(*names):
    print(f"\n| {' | '.join(names)} |\n{'|---' * len(names)}|", flush=True)


def print_row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def figure(value):
    """Three significant digits, with no exponent."""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
