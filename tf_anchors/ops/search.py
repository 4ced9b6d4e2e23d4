"""Feeds the matching rules with candidate pairs, and with more of them when they run short."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, TypeAlias

import tensorflow as tf

from tf_anchors.anchors.grid import Lattice
from tf_anchors.graph import Size, repeat_while, shape_of, under_xla
from tf_anchors.ops.boxes import corners, iou
from tf_anchors.ops.matching import best, bipartite, claim, reaches, tied_for_best
from tf_anchors.ops.pairs import Matches, PairList, PairTable, measure, true_positions
from tf_anchors.ops.windows import search_windows

Force: TypeAlias = Literal["bipartite", "ties"] | None

_FIRST_SHARE = 0.9  # of an object's best IoU: low enough to list its next choices too
_WIDENING = 0.4
_LAST_FLOOR = 0.02  # below this, the next search lists every anchor that overlaps at all
_BLOCK = 2**18  # pairs held at once where all pairs are computed


@dataclass(frozen=True)
class Scene:
    """A batch of objects, and the anchors to match them with."""

    boxes: tf.Tensor  # [B, M, 4], zeros for padding
    real: tf.Tensor  # [B, M] bool: objects and ignore regions
    forcing: tf.Tensor  # [B, M] bool: objects
    anchors: tf.Tensor  # [N, 4]
    lattice: Lattice | None = None
    usable: tf.Tensor | None = None  # [B * N] bool

    @property
    def total(self) -> Size:
        """B * N."""
        return shape_of(self.boxes)[0] * shape_of(self.anchors)[0]


def match(scene: Scene, floor: tf.Tensor, force: Force) -> Matches:
    """Each anchor's forced object, with an IoU of 1, or else its best at `floor` or more.

    The result may have empty places, whose IoU is 0.
    """
    found, forced = (_match_all_pairs if under_xla() else _match_near)(scene, floor, force)
    if forced is None:
        return found
    real = forced.iou > 0
    taken = tf.gather(forced.spread(real, scene.total), found.anchor)
    found = found._replace(iou=tf.where(taken, 0.0, found.iou))
    return found.joined(forced._replace(iou=tf.cast(real, tf.float32)))


def _match_near(scene: Scene, floor: tf.Tensor, force: Force) -> tuple[Matches, Matches | None]:
    """The matches that reach `floor`, then any that are forced. They have no empty places."""
    objects = tf.cast(true_positions(tf.reshape(scene.real, [-1])), tf.int32)
    pairs, floors = _candidates(scene, objects, tf.fill(tf.shape(objects), floor))
    found = best(pairs.keep(reaches(pairs.iou, floor)), "anchor").matches()
    if force is None:
        return found, None
    forcing = tf.reshape(scene.forcing, [-1])
    wanting = true_positions(tf.gather(forcing, objects))
    objects, floors = tf.gather(objects, wanting), tf.gather(floors, wanting)
    pairs = pairs.keep(pairs.look_up(forcing, "object"))
    forced = _force(scene, objects, floors, pairs, force)
    return found, _best_owners(scene, forced) if force == "ties" else forced


def _match_all_pairs(
    scene: Scene, floor: tf.Tensor, force: Force
) -> tuple[Matches, Matches | None]:
    """The same on the full table. Shapes are fixed, so the results have empty places."""
    pairs = PairTable.of(scene.boxes, scene.anchors)
    if scene.usable is not None:
        pairs = pairs.keep(tf.reshape(scene.usable, tf.shape(pairs.anchor)))
    found = best(pairs.keep(reaches(pairs.iou, floor)), "anchor").matches()
    if force is None:
        return found, None
    pairs = pairs.keep(scene.forcing[..., None])
    if force == "bipartite":
        return found, bipartite(pairs)
    return found, claim(pairs, tied_for_best(pairs, "object")).matches()


def _candidates(scene: Scene, objects: tf.Tensor, ceiling: tf.Tensor) -> tuple[PairList, tf.Tensor]:
    """All pairs of `[P]` objects that reach a floor `[P]`, at most `ceiling`, and that floor."""
    boxes = tf.gather(tf.reshape(scene.boxes, [-1, 4]), objects)
    count = shape_of(scene.anchors)[0]

    def floor_for(highest: tf.Tensor, rows: slice | None = None) -> tf.Tensor:
        return tf.minimum(highest * _FIRST_SHARE, ceiling if rows is None else ceiling[rows])

    def search_rows(rows: slice) -> tuple[tf.Tensor, ...]:
        table = iou(corners(boxes[rows, None]), columns)
        floor = floor_for(tf.reduce_max(table, axis=1), rows)
        row, anchor = _true_cells(reaches(table, tf.maximum(floor[:, None], 1e-30)))
        return row + rows.start, anchor, floor

    if scene.lattice is not None:
        row, anchor, floor = search_windows(boxes, scene.lattice, floor_for)
    else:
        columns = corners(scene.anchors)
        row, anchor, floor = _in_blocks(search_rows, tf.size(objects), count)

    overlap, nearness = measure(
        corners(tf.gather(boxes, row)), corners(tf.gather(scene.anchors, anchor))
    )
    anchor += tf.gather(objects // shape_of(scene.boxes)[1] * count, row)
    wanted = reaches(overlap, tf.gather(tf.maximum(floor, 1e-30), row))
    if scene.usable is not None:
        wanted &= tf.gather(scene.usable, anchor)
    kept = true_positions(wanted)
    row, *fields = (tf.gather(x, kept) for x in (row, anchor, overlap, nearness))
    return PairList.of(tf.size(scene.real), tf.gather(objects, row), *fields), floor


def _force(
    scene: Scene, objects: tf.Tensor, floors: tf.Tensor, pairs: PairList, force: Force
) -> Matches:
    """Applies a forcing rule, and searches wider for each object that it leaves starved.

    A starved object has pairs below its floor that are not listed, and they might take the
    anchor of a weaker match in the same image. Those matches are made again too.
    """
    batch, per_image, _ = shape_of(scene.boxes)

    def attempt(objects: tf.Tensor, floors: tf.Tensor, pairs: PairList) -> tuple[tf.Tensor, ...]:
        if force == "bipartite":
            found = bipartite(pairs)
        else:
            found = tied_for_best(pairs, "object").matches()
        by_object = tf.math.unsorted_segment_max(found.iou, found.object, pairs.objects)
        got, image = tf.gather(by_object, objects), objects // per_image
        starved = (got < 0) & (floors > 0)
        doubt = tf.math.unsorted_segment_max(tf.where(starved, floors, 0.0), image, batch)
        again = true_positions(starved | ((got > 0) & (got < tf.gather(doubt, image))))
        sure = true_positions(found.iou >= tf.nn.relu(tf.gather(doubt, found.object // per_image)))
        lower = tf.where(floors > _LAST_FLOOR, floors * _WIDENING, 0.0)
        return (
            tf.gather(objects, again),
            tf.gather(tf.where(starved, lower, floors), again),
            Matches(*(tf.gather(field, sure) for field in found)),
        )

    def retry(objects: tf.Tensor, ceiling: tf.Tensor, done: Matches) -> tuple[tf.Tensor, ...]:
        pairs, floors = _candidates(scene, objects, ceiling)
        if force == "bipartite":
            taken = done.spread(done.iou > 0, scene.total)
            pairs = pairs.keep(~tf.gather(taken, pairs.anchor))
        objects, ceiling, more = attempt(objects, floors, pairs)
        return objects, ceiling, done.joined(more)

    start = attempt(objects, floors, pairs)
    return repeat_while(lambda objects, *_: tf.size(objects) > 0, retry, start)[2]


def _best_owners(scene: Scene, forced: Matches) -> Matches:
    """Gives each forced anchor to its own best object, which may not be the one that forced it."""
    count, per_image = shape_of(scene.anchors)[0], shape_of(scene.boxes)[1]
    anchors, slot = tf.unique(forced.anchor)
    floor = tf.math.unsorted_segment_max(forced.iou, slot, tf.size(anchors))
    boxes = corners(tf.where(scene.forcing[..., None], scene.boxes, 0.0))

    def rivals(rows: slice) -> tuple[tf.Tensor, ...]:
        image = anchors[rows] // count
        own = corners(tf.gather(scene.anchors, anchors[rows] % count)[:, None])
        table = measure([tf.gather(column, image) for column in boxes], own)  # [rows, M]
        row, column = _true_cells(reaches(table[0], floor[rows, None]))
        found = (tf.gather(tf.reshape(x, [-1]), row * per_image + column) for x in table)
        return tf.gather(image, row) * per_image + column, tf.gather(anchors[rows], row), *found

    fields = _in_blocks(rivals, tf.size(anchors), per_image)
    return best(PairList.of(tf.size(scene.real), *fields), "anchor").matches()


def _true_cells(mask: tf.Tensor) -> list[tf.Tensor]:
    return tf.unstack(tf.cast(tf.where(mask), tf.int32), 2, axis=1)


def _in_blocks(
    function: Callable[[slice], tuple[tf.Tensor, ...]], rows: tf.Tensor, width: tf.Tensor
) -> tuple[tf.Tensor, ...]:
    """Runs `function` on slices of a `[rows, width]` table, and joins its 1-D results."""
    height = tf.maximum(_BLOCK // tf.maximum(width, 1), 1)
    first = function(slice(0, height))
    lists = [
        tf.TensorArray(x.dtype, 1, dynamic_size=True, infer_shape=False, element_shape=[None])
        for x in first
    ]

    def add(block: tf.Tensor, lists: list[tf.TensorArray]) -> tuple[tf.Tensor, ...]:
        found = function(slice(block * height, (block + 1) * height))
        return block + 1, [x.write(block, part) for x, part in zip(lists, found, strict=True)]

    start = 1, [x.write(0, part) for x, part in zip(lists, first, strict=True)]
    _, lists = tf.while_loop(lambda i, _: i * height < rows, add, start, parallel_iterations=2)
    return tuple(x.concat() for x in lists)
