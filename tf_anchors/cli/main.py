"""Runs a command. TensorFlow is imported only once the arguments are known to be usable."""

import importlib
import logging
import os
import sys
from collections.abc import Sequence

from tf_anchors.cli.arguments import parser
from tf_anchors.extras import check_backend


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command, and returns its exit status."""
    args = parser().parse_args(argv)
    handler, log = logging.StreamHandler(), logging.getLogger("tf_anchors")
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        if args.command in ("train", "convert", "export", "demo"):
            check_backend(os.environ.get("KERAS_BACKEND") or "tensorflow")
        module = importlib.import_module(f"tf_anchors.cli.{args.module}")
        return getattr(module, f"run_{args.command}")(args) or 0
    except BrokenPipeError:
        return 1
    except (ValueError, OSError, ImportError, FloatingPointError, MemoryError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    finally:
        log.removeHandler(handler)


def run() -> None:
    """The console entry. Libraries' logs are hidden unless `TF_CPP_MIN_LOG_LEVEL` is 0."""
    if os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3") != "0":
        # Native code writes to descriptor 2 whatever that level is, so Python moves to a copy.
        sys.stderr = os.fdopen(os.dup(2), "w", buffering=1, errors="backslashreplace")
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        logging.getLogger().addHandler(logging.NullHandler())
        logging.getLogger("tensorflow").addFilter(lambda _: False)
        logging.captureWarnings(True)
    sys.exit(main())
