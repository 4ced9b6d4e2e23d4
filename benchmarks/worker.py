"""Times one module's contenders on request. Requests and replies are pickles, over two pipes."""

import importlib
import os
import pickle
import sys
import time
import traceback


def seconds(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def attempt(function, *arguments, **options):
    """The result or, if there is none, the reason."""
    try:
        return function(*arguments, **options)
    except Exception as error:
        traceback.print_exc(limit=-3)
        return f"failed with {type(error).__name__}: {' '.join(str(error).split())[:160]}"


def first_result(contender):
    return contender.read(contender.call()), contender.differs


class Server:
    def __init__(self, module):
        self.module, self.contenders = importlib.import_module(f"benchmarks.{module}"), {}

    def prepare(self, op, case):
        """Runs each contender once, which compiles it. Gives its result, or why it has none."""
        self.contenders = attempt(getattr(self.module, op, lambda **_: {}), **case)
        if isinstance(self.contenders, str):
            return {self.module.__name__: self.contenders}
        return {
            name: x if isinstance(x, str) else attempt(first_result, x)
            for name, x in self.contenders.items()
        }

    def time(self, name, burst):
        time.sleep(0.03)  # until the last contender's threads have stopped spinning
        call, end = self.contenders[name].call, time.perf_counter() + burst
        times = [seconds(call)]
        while time.perf_counter() < end:
            times.append(seconds(call))
        return times


def serve(module):
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what the libraries print must not mix with the replies
    server = Server(module)
    while sys.stdin.buffer.peek(1):
        method, *arguments = pickle.load(sys.stdin.buffer)
        pickle.dump(getattr(server, method)(*arguments), replies)
        replies.flush()


if __name__ == "__main__":
    serve(sys.argv[1])
