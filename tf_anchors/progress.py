"""Progress bars, on standard error."""

import sys
from typing import Any

from tf_anchors.extras import optional


def progress_bar(items: Any, *, shown: bool, **options: Any) -> Any:
    """A tqdm bar. It redraws seldom in a log file."""
    interval = 0.2 if sys.stderr.isatty() else 30
    return optional("tqdm", "train").tqdm(items, disable=not shown, mininterval=interval, **options)
