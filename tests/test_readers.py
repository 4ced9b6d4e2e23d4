import json
import re

import numpy as np
import pytest
from layouts import WRITERS, encoded, put, voc_xml, write_coco, write_records, write_voc, write_yolo

from tf_anchors import Dataset, generate_shapes, read_dataset

SHAPES = generate_shapes(4, size=(64, 80))
PIXELS = SHAPES.records[0].load()
EMPTY = {
    name: getattr(SHAPES.records[3], name)[:0] for name in ("boxes", "labels", "difficult", "crowd")
}
DATA = Dataset(
    [
        SHAPES.records[0]._replace(name="a b.c"),
        SHAPES.records[1]._replace(name="b"),
        SHAPES.records[3]._replace(name="nothing", **EMPTY),
        SHAPES.records[2]._replace(name="图片"),
    ],
    ["traffic light", "猫", "no"],
)


def assert_same(found, expected=DATA):
    found = found.with_classes(expected.class_names)
    for ours, theirs in zip(found.records, expected.records, strict=True):
        np.testing.assert_allclose(ours.boxes, theirs.boxes, atol=1e-5)
        np.testing.assert_array_equal(ours.labels, theirs.labels)
        np.testing.assert_array_equal(ours.load(), theirs.load())


def rewrite(root, pattern, change):
    for path in root.rglob(pattern):
        path.write_bytes(change(path.read_text()).encode())


@pytest.mark.parametrize("write", WRITERS)
def test_every_format_gives_the_same_records_however_it_was_saved(tmp_path, write):
    assert_same(read_dataset(write(DATA, tmp_path)))
    for pattern in ("*.xml", "*.json", "*txt", "*.csv"):
        rewrite(tmp_path, pattern, lambda text: "\ufeff" + text.replace("\n", " \r\n") + "\r\n")
    for path in list(tmp_path.rglob("*.png")):
        path.rename(path.with_suffix(".JPG"))
    for path in [x for x in tmp_path.rglob("*") if x.is_file()]:
        put(path.with_name(f"._{path.name}"), b"\0\5\26\7")
    put(tmp_path / "anchors.json", "{}")
    put(tmp_path / "README.roboflow.txt", "Exported by hand")
    assert_same(read_dataset(tmp_path))


@pytest.mark.parametrize("write", [write_coco, write_yolo, write_records])
def test_a_split_is_found_by_name_with_its_own_images(tmp_path, write):
    others = [
        a._replace(name=b.name) for a, b in zip(DATA.records[1:3], DATA.records, strict=False)
    ]
    write(DATA, tmp_path, "train")
    write(Dataset(others, DATA.class_names), tmp_path, "valid")
    assert_same(read_dataset(tmp_path, "train"))
    assert_same(read_dataset(tmp_path, "val"), Dataset(others, DATA.class_names))
    with pytest.raises(ValueError, match="no split named 'test'"):
        read_dataset(tmp_path, "test")


@pytest.mark.parametrize("folders", [("xml", "pics"), ("", ""), ("Annotations", "JPEGImages")])
def test_voc_folders_may_have_any_names(tmp_path, folders):
    write_voc(DATA, tmp_path, *folders)
    assert_same(read_dataset(tmp_path))
    assert_same(read_dataset(tmp_path / folders[0]))


def test_voc_splits_come_from_image_sets(tmp_path):
    write_voc(DATA, tmp_path)
    put(tmp_path / "ImageSets/Main/val.txt", "\ufeffa b.c\r\n\r\nb.png \r\n")
    put(tmp_path / "ImageSets/Segmentation/val.txt", "nothing\n")
    put(tmp_path / "SegmentationClass/b.png", encoded(PIXELS * 0))
    assert_same(read_dataset(tmp_path, "val"), Dataset(DATA.records[:2], DATA.class_names))
    with pytest.raises(ValueError, match="no split named 'train'. It has val"):
        read_dataset(tmp_path, "train")
    put(tmp_path / "ImageSets/Main/val.txt", "gone\n")
    with pytest.raises(ValueError, match="val.txt lists 'gone'"):
        read_dataset(tmp_path, "val")


@pytest.mark.parametrize(
    ("pattern", "replacement"),
    [
        (r"<(.m..)>(\d+)<", r"<\1> 0\2.0\n<"),
        (r"(<xmin>.*?</xmin>)(.*?</ymax>)", r"\2\1"),
        (r"<object>", "<object><part><name>hand</name><bndbox><xmin>1</xmin></bndbox></part>"),
        (r"<(width|height)>\d+", r"<\1>0"),
        (r"<size>.*</size>|<difficult>0</difficult>", ""),
        (r"<filename>.*</filename>", "<filename>b.png</filename>"),
    ],
    ids=["padded floats", "tag order", "parts", "size 0", "missing tags", "stale filename"],
)
def test_ordinary_voc_files_read_as_clean_ones(tmp_path, pattern, replacement):
    rewrite(write_voc(DATA, tmp_path), "*.xml", lambda text: re.sub(pattern, replacement, text))
    assert_same(read_dataset(tmp_path))


@pytest.mark.parametrize("first_id", [0, 2**40])
def test_coco_ids_may_start_anywhere_and_an_unused_parent_is_no_class(tmp_path, first_id):
    path = write_coco(DATA, tmp_path, first_id=first_id) / "annotations/instances_train2017.json"
    content = json.loads(path.read_text())
    content["categories"] = [{"id": -5, "name": "things", "supercategory": "none"}] + [
        x | {"supercategory": "things"}
        for x in [*content["categories"], {"id": -6, "name": "rare"}]
    ]
    content["annotations"][0]["iscrowd"] = 1
    path.write_text(json.dumps(content))
    found = read_dataset(path)
    assert_same(found)
    assert found.class_names == [*DATA.class_names, "rare"] and found.records[0].crowd[0]


def test_yolo_reads_yaml_names_polygons_and_images_without_labels(tmp_path):
    write_yolo(DATA, tmp_path)
    (tmp_path / "classes.txt").unlink()
    (tmp_path / "labels/train/nothing.txt").unlink()
    put(tmp_path / "data.yaml", "names:\n  0: traffic light\n  1: 猫\n  2: no\n")
    put(tmp_path / "labels/train/b.txt", "2.0 0.25 0.5 0.75 0.5 0.5 1\n")
    found = read_dataset(tmp_path, "train")
    assert found.class_names == DATA.class_names and len(found.records[3].labels) == 0
    assert found.records[1].boxes.tolist() == [[0.5, 0.25, 1, 0.75]]


def test_boxes_are_clipped_and_those_without_area_are_reported_once(tmp_path, caplog):
    objects = [("a", (-3, 16, 84, 32)), ("a", (5, 5, 5, 9)), ("b", (81, 5, 90, 9))]
    put(tmp_path / "a.xml", voc_xml(objects).replace("<difficult>0", "<difficult>1", 1))
    data = read_dataset(tmp_path)
    assert data.records[0].boxes.tolist() == [[0.25, 0, 0.5, 1]] and data.records[0].difficult[0]
    assert data.dropped == 2 and caplog.text.count("Dropped 2 boxes") == 1


@pytest.mark.parametrize(("size", "turned"), [((80, 64), True), ((0, 0), True), ((64, 80), False)])
def test_a_rotated_photo_is_shown_as_its_boxes_were_drawn(tmp_path, size, turned):
    put(tmp_path / "a.png", encoded(PIXELS, orientation=6))
    put(tmp_path / "a.xml", voc_xml([("a", (0, 0, 32, 16))], size))
    (record,) = read_dataset(tmp_path).records
    np.testing.assert_array_equal(record.load(), np.rot90(PIXELS, -turned))
    np.testing.assert_allclose(record.boxes[0, 2:] * record.load().shape[:2], (16, 32))


def test_classes_are_matched_by_name(caplog):
    found = SHAPES.with_classes(["triangle", "cat", "box"])
    assert found.records[0].labels.tolist() == [4 - x for x in SHAPES.records[0].labels if x != 2]
    assert "disc" in caplog.text
    with pytest.raises(ValueError, match="no name in common"):
        SHAPES.with_classes(["1", "2"])


COCO = '{"images": [{"id": 1, "height": 9, "width": 9}], "categories": [], "annotations": [%s]}'


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "a.xml",
            voc_xml([("a", (40, 1, 18, 9))]),
            r"object 1: xmax \(18\) is less than xmin \(40",
        ),
        ("a.xml", voc_xml([("a", (1, 1, 900, 9))]), "object 1: x 1 to 900.*far outside"),
        ("a.xml", voc_xml([("a", (1, 1, 8, 9))]).replace(">8<", ">8,5<"), "<xmax>.*'8,5'"),
        ("a.xml", voc_xml([])[:-9], "not well-formed"),
        ("a.xml", voc_xml([("自行车", (1, 1, 8, 9))]).encode("gbk"), "UTF-8"),
        ("a.xml", voc_xml([], (0, 0)), "no image size"),
        ("a.json", '{"images": [', "not valid"),
        (
            "a.json",
            COCO % '{"image_id": 1, "category_id": 7, "bbox": [0, 0, 1, 1]}',
            "7 is missing",
        ),
        ("a.txt", "0 0.5 0.5 0.1\n", "line 1: expected"),
        ("a.txt", "0 320 200 50 80\n", "far outside"),
        ("a.tfrecord", b"not a record at all", "record 1: damaged"),
    ],
)
def test_a_broken_file_is_named_with_the_cause(tmp_path, name, content, message):
    put(tmp_path / name, content)
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        read_dataset(tmp_path)


def test_broken_missing_and_misshapen_images_are_all_named(tmp_path):
    images = write_voc(DATA, tmp_path) / "JPEGImages"
    put(images / "a b.c.png", encoded(PIXELS)[:200])
    put(images / "nothing.png", encoded(PIXELS[:30]))
    (images / "b.png").unlink()
    with pytest.raises(ValueError, match=r"c.png: cannot.*\n.*b.xml.*missing.*\n.*is 80 x 30"):
        read_dataset(tmp_path).check_images()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("folder", "split", "images", "boxes", "classes"),
    [
        ("bccd", None, 364, 4888, 3),
        ("bccd", "test", 72, 945, 3),
        ("voc2007_boxes", "train", 2501, 7844, 20),
        ("voc2012_xml", None, 17, 67, 12),
        ("coco_val2014_100", None, 100, 839, 80),
        ("export_roboflow_coco", None, 29, 376, 13),
        ("tfrecord_ssd_tensorflow", None, 16, 16, 2),
        ("tfrecord_ssd_tensorflow/VOC2007", None, 16, 16, 2),
        ("tfrecord_tfod_raccoon", None, 40, 44, 1),
    ],
)
def test_public_data_sets_have_their_counts(shared, folder, split, images, boxes, classes):
    data = read_dataset(shared / folder, split)
    found = sum(len(x.labels) for x in data.records) + data.dropped
    assert (len(data.records), found, len(data.class_names)) == (images, boxes, classes)
    assert sum(x.crowd.sum() for x in data.records) == (9 if folder.startswith("coco") else 0)
    if data.records[0].image:
        data.check_images()


def test_both_spellings_of_an_accent_are_one_class(tmp_path):
    spellings = ["caf\u00e9", "cafe\u0301"]
    content = {
        "images": [{"id": 1, "file_name": "a.jpg", "height": 9, "width": 9}],
        "categories": [{"id": k, "name": name} for k, name in enumerate(spellings)],
        "annotations": [{"image_id": 1, "category_id": k, "bbox": [1, 1, 4, 4]} for k in range(2)],
    }
    data = read_dataset(put(tmp_path / "boxes.json", json.dumps(content)))
    assert data.class_names == spellings[:1]
    assert data.with_classes(["tea", spellings[1]]).records[0].labels.tolist() == [2, 2]
