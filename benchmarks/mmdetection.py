"""Loads mmdetection's ATSS assigner from its installed wheel, without mmcv and mmengine.

The assigner and its IoU function need only torch. What else they import is a registry, a base
class and some type names, which stand-ins replace.
"""

import importlib.metadata
import importlib.util
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace

_ASSIGNERS = "mmdet.models.task_modules.assigners"


class Instances(SimpleNamespace):
    """Stands in for mmengine's `InstanceData`."""

    def __contains__(self, name):
        return name in vars(self)


def _load(root, name):
    path = root.joinpath(*name.split(".")).with_suffix(".py")
    spec = importlib.util.spec_from_file_location(name, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def atss_assigner(compiled):
    """An assigner whose two all-pairs tables, of IoUs and of distances, go through `compiled`."""
    root = Path(importlib.metadata.distribution("mmdet").locate_file(""))
    overlaps = _load(root, "mmdet.structures.bbox.bbox_overlaps").bbox_overlaps
    registry = SimpleNamespace(register_module=lambda: lambda x: x, build=lambda _: None)
    stand_ins = {
        "mmengine.structures": {"InstanceData": Instances},
        "mmdet.registry": {"TASK_UTILS": registry},
        "mmdet.utils": {"ConfigType": dict},
        f"{_ASSIGNERS}.assign_result": {"AssignResult": lambda _, own, iou, labels: (own, labels)},
        f"{_ASSIGNERS}.base_assigner": {"BaseAssigner": object},
    }
    for name, contents in stand_ins.items():
        sys.modules[name] = ModuleType(name)
        vars(sys.modules[name]).update(contents)
    module = _load(root, f"{_ASSIGNERS}.atss_assigner")
    module.bbox_center_distance = compiled(module.bbox_center_distance)
    assigner = module.ATSSAssigner(topk=9)
    assigner.iou_calculator = compiled(overlaps)
    return assigner
