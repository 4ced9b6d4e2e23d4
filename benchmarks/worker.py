"""Times one library's contenders on request. Requests and replies are lines of JSON."""

import importlib
import json
import os
import sys
import time

from benchmarks.cases import CASES


def seconds(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def serve(library):
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # what the libraries print must not mix with the replies
    module, calls = importlib.import_module(f"benchmarks.{library}"), {}
    for request in map(json.loads, sys.stdin):
        if "op" in request:
            op = getattr(module, request["op"], None)
            calls = op(**CASES[request["op"]][request["case"]]()) if op else {}
            reply = {name: seconds(call) for name, call in calls.items()}
        else:
            time.sleep(0.03)  # until the last contender's threads have stopped spinning
            call, end = calls[request["name"]], time.perf_counter() + request["seconds"]
            reply = [seconds(call)]
            while time.perf_counter() < end:
                reply.append(seconds(call))
        print(json.dumps(reply), file=replies)


if __name__ == "__main__":
    serve(sys.argv[1])
