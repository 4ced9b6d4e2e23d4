"""Decodes the next images while the net runs on this one."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

_Item = TypeVar("_Item")
_Loaded = TypeVar("_Loaded")
_THREADS, _AHEAD = 2, 3


def prefetched(
    load: Callable[[_Item], _Loaded], items: Iterable[_Item]
) -> Iterator[tuple[_Item, Future[_Loaded]]]:
    """Each item in order, with the future of `load(item)`. Only a few are held at a time."""
    waiting: deque[tuple[_Item, Future[_Loaded]]] = deque()
    with ThreadPoolExecutor(_THREADS) as pool:
        for item in items:
            waiting.append((item, pool.submit(load, item)))
            if len(waiting) > _AHEAD:
                yield waiting.popleft()
        yield from waiting
