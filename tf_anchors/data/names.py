"""When two class names mean one class."""

import logging
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

_log = logging.getLogger(__name__)


def class_key(name: str) -> str:
    """The form in which names are compared. macOS may store an accented letter as two characters.

    >>> class_key("cafe\\u0301") == class_key("caf\\u00e9")
    True
    """
    return unicodedata.normalize("NFC", name)


def loose_key(name: str) -> str:
    """`class_key` without case or spacing. A single letter keeps its case, as in an alphabet.

    >>> loose_key("Traffic  Light"), loose_key("A")
    ('trafficlight', 'A')
    """
    letters = "".join(unicodedata.normalize("NFKC", name).split())  # full-width letters too
    return letters.casefold() if sum(map(str.isalpha, letters)) > 1 else letters


def merge_spellings(counts: Mapping[str, int], declared: set[str]) -> dict[str, str]:
    """The class that each name means: a declared one, or else its most frequent spelling.

    >>> merge_spellings({"cat": 5, "Cat": 1, "a": 1, "A": 1}, declared=set())
    {'cat': 'cat', 'Cat': 'cat', 'a': 'a', 'A': 'A'}
    """
    spellings = defaultdict(list)
    for name in sorted(declared):
        spellings[loose_key(name)].append(name)
    # Of two that are as frequent, the reverse order prefers the one in lower case.
    for name in sorted(counts, key=lambda x: (counts[x], x), reverse=True):
        spellings[loose_key(name)].append(class_key(name))
    meant = {
        name: class_key(name) if class_key(name) in declared else spellings[loose_key(name)][0]
        for name in counts
    }
    if merged := [f"{x!r} as {meant[x]!r}" for x in meant if class_key(x) != meant[x]]:
        _log.warning("Reading %s: they differ only in case or spacing.", ", ".join(merged))
    return meant


def labels_in(model: Sequence[str], data: Sequence[str]) -> list[int]:
    """The model's label for each of the data's class names, or 0 where it has none.

    >>> labels_in(["cat", "dog"], ["Dog", "fox"])
    [2, 0]
    >>> labels_in(["1", "2"], ["0", "1"])
    [1, 2]
    """
    # Classes without names go by their numbers, which a model counts from 1 and YOLO from 0.
    unnamed = list(model) == [str(label) for label in range(1, len(model) + 1)]
    if unnamed and "0" in data and all(name.isdecimal() for name in data):
        data = [str(int(name) + 1) for name in data]

    exact = {class_key(name): label for label, name in enumerate(model, 1)}
    # Case and spacing are let go only where neither side uses them to tell two classes apart.
    spellings = Counter(map(loose_key, model)) | Counter(map(loose_key, data))
    loose = {loose_key(name): label for name, label in exact.items()}
    loose = {key: label for key, label in loose.items() if spellings[key] == 1}
    return [exact.get(class_key(name)) or loose.get(loose_key(name), 0) for name in data]
