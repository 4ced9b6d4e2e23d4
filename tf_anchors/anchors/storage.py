"""The anchor file: a grid as readable JSON."""

import json
from pathlib import Path

from tf_anchors.anchors.grid import AnchorGrid
from tf_anchors.anchors.levels import AnchorLevel
from tf_anchors.files import PathLike, read_text, staged, upgraded

ANCHORS_VERSION = 1


def save_anchors(grid: AnchorGrid, path: PathLike, *, overwrite: bool = False) -> None:
    """Writes a grid that has static shapes, one level to a line."""
    levels = ",\n".join(f"    {level.to_json()}" for level in grid.levels)
    text = (
        f'{{\n  "format_version": {ANCHORS_VERSION},\n'
        f'  "img_shape": {json.dumps(grid.img_shape)},\n'
        f'  "feat_shapes": {json.dumps(grid.feat_shapes)},\n'
        f'  "levels": [\n{levels}\n  ]\n}}\n'
    )
    with staged(path, overwrite=overwrite) as draft:
        draft.write_text(text)


def load_anchors(path: PathLike) -> AnchorGrid:
    """Reads a file from `save_anchors` or `tf-anchors fit`."""
    text = read_text(Path(path))
    try:
        content = upgraded(json.loads(text), ANCHORS_VERSION, {})
        levels = [AnchorLevel(**level) for level in content["levels"]]
        return AnchorGrid(levels, content["feat_shapes"], content["img_shape"])
    except KeyError as error:
        raise ValueError(f"{path}: not an anchor file, since it has no {error}.") from None
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"{path}: not a usable anchor file. {error}") from None
