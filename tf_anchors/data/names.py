"""When two class names mean one class."""

import unicodedata
from collections import Counter
from collections.abc import Sequence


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
    letters = "".join(class_key(name).split())
    return letters.casefold() if sum(map(str.isalpha, letters)) > 1 else letters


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
