"""The splits that the names of folders and files give.

`train`, `Validation` and `instances_val2017` are splits by themselves. A longer name is one only
beside its counterpart, as `pets_train` is beside `pets_test`. So `not_for_training` is none.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from tf_anchors.data.layout.words import SPLITS, own_words, plain_split


class Reading(NamedTuple):
    """A name that gives a split. The greatest reading of a path counts."""

    beside_another_split: bool
    depth: int
    split: str


def sibling_splits(names: Iterable[str], where: Path) -> dict[str, str]:
    """The split of each name that has one, among the names in one folder."""
    plain = {}
    families: dict[tuple[str, ...], dict[str, str]] = defaultdict(dict)
    for name in names:
        rest = [word for word in own_words(name) if not word.isdecimal()]
        if split := plain_split(name):
            plain[name] = split
        elif len(said := [word for word in rest if word in SPLITS]) == 1:
            families[tuple(x for x in rest if x not in SPLITS)][name] = said[0]
    # Beside `train`, `train2` is something else. Beside `train2014`, `train2017` is more of it.
    unnumbered = {split for name, split in plain.items() if len(own_words(name)) == 1}
    found = {x: y for x, y in plain.items() if len(own_words(x)) == 1 or y not in unnumbered}

    complete = [x for x in families.values() if len(set(x.values())) > 1]
    complete = [x for x in complete if set(x.values()).isdisjoint(found.values())]
    if len(complete) > 1:
        first, second = (
            min(family, key=lambda x: SPLITS.index(family[x])) for family in complete[:2]
        )
        raise ValueError(
            f"{where} has splits named like {first} and like {second}. "
            "Choose with --split and --val-split."
        )
    return found | (complete[0] if complete else {})


def path_splits(paths: Iterable[Sequence[str]], top: Path) -> dict[Sequence[str], Reading]:
    """The split of each path under `top` that has one.

    Of several on the way, the last that stands beside another split counts. So it is `test` both
    for `training_data/test` beside `training_data/train`, and for `test/train`, a class's folder.
    """
    paths = set(paths)
    children = defaultdict(set)
    for parts in paths:
        for depth, name in enumerate(parts):
            children[parts[:depth]].add(name)
    splits = {x: sibling_splits(sorted(names), top.joinpath(*x)) for x, names in children.items()}
    divides = {parent: len(set(named.values())) > 1 for parent, named in splits.items()}
    found = {}
    for parts in paths:
        on_the_way = [
            Reading(divides[parts[:depth]], depth, splits[parts[:depth]][name])
            for depth, name in enumerate(parts)
            if name in splits[parts[:depth]]
        ]
        if on_the_way:
            found[parts] = max(on_the_way)
    return found
