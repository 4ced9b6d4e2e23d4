"""Progress bars, on standard error."""

import sys
from typing import Any

from tf_anchors.extras import optional


def progress_bar(items: Any, *, shown: bool, **options: Any) -> Any:
    """A tqdm bar, if `shown` and standard error is a terminal."""
    hidden = not (shown and sys.stderr.isatty())
    return optional("tqdm", "train").tqdm(items, disable=hidden, mininterval=0.2, **options)
