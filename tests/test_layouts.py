"""Data sets as tools export them and people keep them, each with its one right reading."""

import json
import logging
import subprocess
import sys

import numpy as np
import pytest
from layouts import encoded, put, voc_xml

from tf_anchors.data.read import read_dataset, read_for_evaluation, read_splits

BOX = [0.125, 0.25, 0.5, 0.75]
ROW = "0 0.5 0.3125 0.5 0.375\n"
KITTI = "cat 0.00 0 -1.5 20.00 8.00 60.00 32.00 1.5 1.6 3.9 1.0 1.7 20.0 -1.5\n"
YAML = "train: images/train\nval: images/val\nnames: [cat]\n"


def xml(name="cat", box=(20, 8, 60, 32), filename="stale.png"):
    return voc_xml([(name, box)], filename=filename)


def coco(*file_names, box=(20, 8, 40, 24)):
    images = [
        {"id": k, "file_name": x, "height": 64, "width": 80} for k, x in enumerate(file_names)
    ]
    objects = [{"image_id": x["id"], "category_id": 1, "bbox": box} for x in images]
    categories = [{"id": 1, "name": "cat"}]
    return json.dumps({"images": images, "annotations": objects, "categories": categories})


def table(*file_names):
    rows = "".join(f"{name},80,64,cat,20,8,60,32\n" for name in file_names)
    return f"filename,width,height,class,xmin,ymin,xmax,ymax\n{rows}"


def cvat(**subsets):
    box = '<box label="cat" xtl="20" ytl="8" xbr="60" ybr="32"/>'
    images = (f'<image name="{y}" subset="{x}">{box}</image>' for x, y in subsets.items())
    return f"<annotations>{''.join(images)}</annotations>"


def lay_out(root, names, contents):
    """Writes a picture of its own, or the one box, into each of `names`. "-> x" is a link."""
    for k, name in enumerate(names.split()):
        picture = encoded(np.full((64, 80, 3), k, np.uint8))
        put(root / name, {"xml": xml(), "txt": ROW}.get(name[-3:], picture))
    for name, content in contents.items():
        if content.startswith("-> "):
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).symlink_to(content[3:])
        else:
            put(root / name, content.replace("$ROOT", str(root)))


def yolo(*images):
    return " ".join(f"{x}.png {x.replace('images', 'labels')}.txt" for x in images)


def voc(*images):
    return " ".join(f"{x}.png {x.replace('JPEGImages', 'Annotations')}.xml" for x in images)


def shown(data, root):
    if data is None:
        return ""
    data.check_images()
    for record in data.records:
        np.testing.assert_allclose(record.boxes, np.tile(BOX, (len(record.boxes), 1)))
    return " ".join(x.image.relative_to(root).with_suffix("").as_posix() for x in data.records)


SPLIT = yolo("images/train/1", "images/val/1")
ROBOFLOW = yolo("train/images/a", "valid/images/b", "test/images/c")
FLAT = voc("JPEGImages/a", "JPEGImages/b", "JPEGImages/c")

# What is there by default, what has other contents, and "train | val". A fourth value is DATA.
READINGS = {
    "Roboflow's YOLO": (
        ROBOFLOW,
        {"data.yaml": "train: ../train/images\nval: ../valid/images\ntest: ../test/images"},
        "train/images/a | valid/images/b",
    ),
    "a folder for each class, one of them train": (
        voc("bus/a", "train/b"),
        {"bus/a.xml": xml("bus"), "train/b.xml": xml("Train")},
        "bus/a train/b |",
    ),
    "trains in a training split": (
        voc("extra/a", "train/b"),
        {"extra/a.xml": xml("bus"), "train/b.xml": xml("train")},
        "train/b |",
    ),
    "paths of another machine": (
        yolo("images/day/a", "images/night/b"),
        {"cats.yaml": "path: /content/x\ntrain: images/day\nval: C:\\x\\images\\night\ntest:"},
        "images/day/a | images/night/b",
    ),
    "a config over the folders' names": (
        SPLIT,
        {"data.yaml": "train: images/val\nval: images/train"},
        "images/val/1 | images/train/1",
    ),
    "a config that leads elsewhere": (
        yolo("sets/x/images/day/a", "sets/x/images/night/b", "code/images/day/c"),
        {"code/x.yaml": "path: ../sets/x\ntrain: images/day\nval: images/night"},
        "sets/x/images/day/a | sets/x/images/night/b",
        "code/x.yaml",
    ),
    "a config in a folder of its own": (
        yolo("images/day/a", "images/night/b"),
        {"configs/x.yaml": "path: ..\ntrain: images/day\nval: images/night"},
        "images/day/a | images/night/b",
    ),
    "one folder named twice": (
        yolo("images/a"),
        {"data.yaml": "train: images\nval: images"},
        "images/a |",
    ),
    "images without objects": (
        f"{SPLIT} images/train/2.png images/val/2.png logo.png",
        {"data.yaml": YAML},
        "images/train/1 images/train/2 | images/val/1 images/val/2",
    ),
    "strays": (
        f"{SPLIT} old/1.xml runs/detect/val/labels/1.txt",
        {
            **{"args.yaml": "val: true", "broken.yml": "[", "pom.xml": "<project/>"},
            **{"labels/train/notes.txt": "by day", "anchors.txt": "10 13 16 30 33 23"},
            **{"test.txt": "to do", "results.csv": "epoch,loss", "run.json": '{"images": 2}'},
        },
        "images/train/1 | images/val/1",
    ),
    "Darknet": (
        yolo("data/obj/a", "data/obj/b"),
        {
            "cfg/obj.data": "train  = data/day.txt\nvalid = data/night.txt # few\neval=coco",
            **{"data/day.txt": "data/obj/a.png", "data/night.txt": "data\\obj\\b.png"},
        },
        "data/obj/a | data/obj/b",
        "cfg/obj.data",
    ),
    "lists of absolute paths": (
        yolo("sets/images/cam1/1", "sets/images/cam2/1"),
        {
            "code/x.data": "train=train.txt\nvalid=test.txt",
            "code/train.txt": "$ROOT/sets/images/cam2/1.png",
            "code/test.txt": "$ROOT/sets/images/cam1/1.png",
        },
        "sets/images/cam2/1 | sets/images/cam1/1",
        "code/x.data",
    ),
    "CVAT's YOLO": (
        yolo("obj_Train_data/a", "obj_Validation_data/a"),
        {
            "Train.txt": "data/obj_Train_data/a.png",
            "Validation.txt": "data/obj_Validation_data/a.png",
        },
        "obj_Train_data/a | obj_Validation_data/a",
    ),
    "the folder of one split": (ROBOFLOW, {}, "valid/images/b |", "valid"),
    "the images of one split": (SPLIT, {"data.yaml": YAML}, "images/val/1 |", "images/val"),
    "flat labels": (
        "labels/a.txt labels/b.txt images/train/a.png images/valid/b.png",
        {},
        "images/train/a | images/valid/b",
    ),
    "flat images": (
        "labels/train/a.txt labels/val/b.txt images/a.png images/b.png",
        {},
        "images/a | images/b",
    ),
    "folders of any name": (
        "boxes/cam1/1.xml boxes/cam2/1.xml photos/cam2/1.png photos/cam1/1.png",
        {},
        "photos/cam1/1 photos/cam2/1 |",
    ),
    "roles in names": (
        "train_labels/1.xml val_labels/1.xml train_images/1.png val_images/1.png",
        {},
        "train_images/1 | val_images/1",
    ),
    "VOCdevkit": (
        voc("VOC2007/JPEGImages/1", "VOC2007/JPEGImages/2", "VOC2012/JPEGImages/1"),
        {
            **{"VOC2007/ImageSets/Main/trainval.txt": "2", "VOC2007/ImageSets/Main/test.txt": "1"},
            **{"VOC2012/ImageSets/Main/trainval.txt": "1", "VOC2012/ImageSets/Layout/val.txt": "1"},
            **{f"VOC2007/ImageSets/Main/cat_{x}.txt": "1 -1" for x in ("train", "trainval")},
        },
        "VOC2007/JPEGImages/2 VOC2012/JPEGImages/1 |",
    ),
    "lists of two columns": (
        FLAT,
        {"train.txt": "JPEGImages/a.png Annotations/a.xml", "valid.txt": "Annotations/c.xml"},
        "JPEGImages/a | JPEGImages/c",
    ),
    "only a test list": (FLAT, {"ImageSets/Main/test.txt": "b"}, "JPEGImages/a JPEGImages/c |"),
    "a list that holds out part of a folder": (
        voc("train/a", "train/b"),
        {"val.txt": "b"},
        "train/a | train/b",
    ),
    "a backup of the annotations": (
        f"{FLAT} Annotations_old/a.xml",
        {},
        "JPEGImages/a JPEGImages/b JPEGImages/c |",
    ),
    "words inside names": (
        voc("train/a", "not_for_training/b", "train_old/c", "train2/d", "val_old/e", "contest/f"),
        {},
        "train/a |",
    ),
    "names with a counterpart": (
        voc("pets_train/a", "pets_val/b"),
        {},
        "pets_train/a | pets_val/b",
    ),
    "a class named train": (
        voc("train/car/a", "train/train/b", "test/car/c", "test/train/d"),
        {},
        "train/car/a train/train/b |",
    ),
    "a link to a split": (
        voc("train/a", "val/b"),
        {"latest": "-> train", "loop": "-> ."},
        "train/a | val/b",
    ),
    "splits that are links": (
        voc("batch1/a", "batch2/b"),
        {"train": "-> batch1", "val": "-> batch2"},
        "train/a | val/b",
    ),
    "Roboflow's COCO": (
        "train/1.png valid/1.png",
        {f"{x}/_annotations.coco.json": coco("1.png") for x in ("train", "valid")},
        "train/1 | valid/1",
    ),
    "COCO's own": (
        "images/train2017/1.png images/val2017/1.png",
        {
            **{f"annotations/instances_{x}2017.json": coco("1.png") for x in ("train", "val")},
            "annotations/person_keypoints_train2017.json": coco("1.png", box=(0, 0, 9, 9)),
            "annotations/image_info_test2017.json": '{"images": [{"id": 1}], "categories": []}',
        },
        "images/train2017/1 | images/val2017/1",
    ),
    "dots in a file's name": (
        "a.png b.png",
        {"v1.2.train.json": coco("a.png"), "v1.2.val.json": coco("b.png")},
        "a | b",
    ),
    "captions that are named like lists": (
        voc("train_1", "val_1"),
        {"val_1.txt": ""},
        "train_1 val_1 |",
    ),
    "a folder of labels for each format": (
        "images/a.png labels_yolo/a.txt labels_voc/a.xml",
        {},
        "images/a |",
    ),
    "COCO files that divide one folder": (
        "train/a.png train/b.png",
        {"train.json": coco("a.png"), "val.json": coco("b.png")},
        "train/a | train/b",
    ),
    "one COCO file for all splits": (
        "images/train/1.png images/val/1.png",
        {"labels.json": coco("train/1.png", "val/1.png")},
        "images/train/1 | images/val/1",
    ),
    "one COCO file with lists": (
        "pics/a.png pics/b.png",
        {"labels.json": coco("a.png", "b.png"), "train.txt": "b.png", "val.txt": "a.png"},
        "pics/b | pics/a",
    ),
    "Label Studio's COCO": (
        "images/a.png",
        {"result.json": coco("../../media/upload/3/a.png")},
        "images/a |",
    ),
    "images above a COCO file": ("a.png", {"out/x.json": coco("../a.png")}, "a |", "out/x.json"),
    "a table of all images, and one of the test images": (
        "a.png b.png",
        {"all.csv": table("a.png", "b.png"), "test.csv": table("b.png")},
        "a |",
    ),
    "splits that only the CSV files have": (
        "annotations/a.xml annotations/b.xml images/a.png images/b.png",
        {"data/train_labels.csv": table("a.png"), "data/val_labels.csv": table("b.png")},
        "images/a | images/b",
    ),
    "a CVAT project": (
        "images/Train/1.png images/Validation/1.png",
        {"annotations.xml": cvat(Train="1.png", Validation="1.png")},
        "images/Train/1 | images/Validation/1",
    ),
    "KITTI": (
        " ".join(f"{x}/{k}.png" for x in ("training/image_2", "testing/image_2") for k in "01"),
        {
            **{f"training/label_2/{k}.txt": KITTI for k in "01"},
            **{f"training/calib/{k}.txt": f"P0:{' 7.0e+02' * 12}" for k in "01"},
            **{"ImageSets/train.txt": "0", "ImageSets/val.txt": "1", "ImageSets/test.txt": "0\n1"},
        },
        "training/image_2/0 | training/image_2/1",
    ),
}


@pytest.mark.parametrize("case", READINGS)
def test_a_layout_reads_as_it_is_declared(tmp_path, case):
    names, contents, expected, *given = READINGS[case]
    lay_out(tmp_path, names, contents)
    train, val = read_splits(tmp_path.joinpath(*given))
    assert f"{shown(train, tmp_path)} | {shown(val, tmp_path)}".strip() == expected


REFUSALS = {
    "an empty list": (
        FLAT,
        {"ImageSets/Main/train.txt": "\n"},
        "train.txt: its train split is empty",
    ),
    "nothing but held-out images": (voc("val/a", "test/b"), {}, "no training images.*--split"),
    "synonymous lists": (
        FLAT,
        {"train.txt": "a", "val.txt": "b", "valid.txt": "c"},
        "val.txt and .*valid.txt",
    ),
    "folds": (FLAT, {"fold1/train.txt": "a", "fold2/train.txt": "b"}, "such as fold1/train"),
    "two families": (
        voc("a_train/1", "a_val/2", "b_train/3", "b_val/4"),
        {},
        "a_train and like b_train",
    ),
    "a declared folder that is missing": (
        yolo("images/train/1"),
        {"data.yaml": YAML},
        "val is images/val, which does not",
    ),
    "two configs": (SPLIT, {"a.yaml": YAML, "b.yaml": "train: images/val"}, "a.yaml and .*b.yaml"),
    "declared names that are missing": (
        SPLIT,
        {"x.data": "train=images/train\nnames=x.names", "coco.names": "person"},
        "its names, x.names, do not exist",
    ),
    "two lists of names": (SPLIT, {"a.names": "cat", "b.names": "dog"}, "'cat' in .*'dog' in"),
    "a folder's list against the config": (
        SPLIT,
        {"data.yaml": YAML, "labels/val/classes.txt": "dog"},
        "'dog' in .*classes.txt and 'cat' in",
    ),
    "two formats that differ": (
        "a.png a.txt",
        {"a.xml": xml(box=(1, 1, 9, 9))},
        "--data-format voc or --data-format yolo",
    ),
    "two formats that share the work": (f"{voc('a')} {yolo('b')}", {}, "only .*b.txt annotates"),
    "two files on one image": (
        "a.png",
        {"anna.json": coco("a.png"), "ben.json": coco("a.png", box=(1, 1, 9, 9))},
        "anna.json.* and .*ben.json.* different objects",
    ),
    "two images of one name": ("a.txt a.png a.jpg", {}, "could be .*a.jpg or .*a.png"),
    "a broken file among good ones": (FLAT, {"Annotations/a.xml": ""}, "a.xml: not well-formed"),
    "a listed image that is another folder's": (
        yolo("images/cam2/1"),
        {"train.txt": "images/cam1/1.png"},
        "lists 'images/cam1/1.png'",
    ),
    # None of these may borrow a namesake.
    "no val images": (
        f"{yolo('images/train/1')} labels/val/1.txt",
        {},
        "val/1.txt: its image is missing",
    ),
    "no val images, declared": (
        f"{yolo('images/train/1', 'images/val/2')} labels/val/1.txt",
        {"data.yaml": YAML},
        "val/1.txt: its image is missing",
    ),
    "another camera": ("labels/cam1/1.txt images/cam2/1.png", {}, "1.txt: its image is missing"),
    "a mask": ("Annotations/a.xml SegmentationClass/a.png", {}, "a.xml: its image is missing"),
    "a stale name": (voc("a"), {"b.xml": xml(filename="a.png")}, "b.xml: its image is missing"),
    "another split's image": (
        "train/1.png",
        {"train.json": coco("1.png"), "val.json": coco("1.png")},
        "val.json: 1.png: its image is missing",
    ),
    "another folder's image": (
        "images/cam2/1.png",
        {"a.json": coco("cam1/1.png")},
        "cam1/1.png: its image is missing",
    ),
    "another suffix": ("a.png", {"a.json": coco("a.png", "a.jpg")}, "a.jpg: its image is missing"),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_an_ambiguous_or_incomplete_layout_is_refused(tmp_path, case):
    names, contents, message = REFUSALS[case]
    lay_out(tmp_path, names, contents)
    with pytest.raises(ValueError, match=message):
        for data in filter(None, read_splits(tmp_path)):
            data.check_images()


def test_each_way_to_choose_that_a_refusal_offers_works(tmp_path):
    lists = {"fold1/train.txt": "a", "fold2/train.txt": "b", "val.txt": "b", "valid.txt": "c"}
    lay_out(tmp_path / "lists", FLAT, lists)
    found = read_splits(tmp_path / "lists", "fold2/train", "valid")
    assert [shown(x, tmp_path / "lists/JPEGImages") for x in found] == ["b", "c"]
    lay_out(tmp_path / "names", voc("a_train/1", "a_val/2", "b_train/3", "b_val/4"), {})
    found = read_splits(tmp_path / "names", "b_train", "b_val")
    assert [shown(x, tmp_path / "names") for x in found] == ["b_train/3", "b_val/4"]
    lay_out(tmp_path / "formats", "a.png a.txt", {"a.xml": xml(box=(1, 1, 9, 9))})
    assert shown(read_dataset(tmp_path / "formats", format="yolo"), tmp_path / "formats") == "a"


TWO = "0 0.5 0.5 0.2 0.2\n1 0.5 0.5 0.4 0.4\n"
NAMES = {
    "the parent's config": (ROBOFLOW, {"data.yaml": "names: [cat, dog]"}, ["cat", "dog"], "train"),
    "the parent's list": (SPLIT, {"classes.txt": "cat\ndog"}, ["cat", "dog"], "labels/train"),
    "the config above a declared folder": (
        yolo("day/images/a", "night/images/b"),
        {"data.yaml": "train: day/images\nval: night/images\nnames: {1: dog, 0: cat}"},
        ["cat", "dog"],
        "night",
    ),
    "strays": (
        SPLIT,
        {"classes.txt": "cat", "coco.names": "person", "a.yaml": "names: [Anna]"},
        ["cat"],
    ),
    "a stray list beside VOC": (FLAT, {"data.yaml": "names: [a]", "classes.txt": "b"}, ["cat"]),
    "Darknet's": (SPLIT, {"a.names": "a", "b.names": "b", "x.data": "names = data/b.names"}, ["b"]),
    "none": ("a.png", {"a.txt": f"1{ROW}2{ROW[1:]}"}, ["0", "2", "10"]),
    "background": ("a.png", {"a.txt": TWO, "classes.txt": "__background__\ncat"}, ["cat"]),
    "spellings": (
        "",
        {f"{k}.xml": xml(x) for k, x in enumerate(["Red  car", "red car", "redcar", "a", "A"])},
        ["A", "a", "redcar"],
    ),
    "spellings that a list keeps apart": (
        "",
        {"1.xml": xml("Rose"), "2.xml": xml("rose"), "classes.txt": "rose\nRose"},
        ["Rose", "rose"],
    ),
}


@pytest.mark.parametrize("case", NAMES)
def test_class_names_come_from_what_speaks_for_the_labels(tmp_path, case):
    names, contents, expected, *given = NAMES[case]
    lay_out(tmp_path, names, contents)
    assert read_dataset(tmp_path.joinpath(*given)).class_names == expected


@pytest.mark.parametrize("config", [{}, {"data.yaml": "names: [cat, dog]"}])
def test_a_list_in_a_folder_speaks_for_that_folder(tmp_path, config):
    lists = {"labels/train/classes.txt": "cat\ndog", "labels/val/classes.txt": "dog\ncat"}
    lay_out(tmp_path, SPLIT, lists | config)
    train, val = read_splits(tmp_path)
    assert train.class_names == val.class_names == ["cat", "dog"]
    assert [train.records[0].labels[0], val.records[0].labels[0]] == [1, 2]


def test_spellings_are_merged_over_both_splits_and_reported_once(tmp_path, caplog):
    lay_out(tmp_path, voc("train/a", "train/b"), {"val/c.xml": xml("Cat"), "val/d.xml": xml("CAT")})
    assert [data.class_names for data in read_splits(tmp_path)] == [["cat"], ["cat"]]
    assert caplog.text.count("case or spacing") == 1


def test_training_images_are_left_out_of_validation_under_any_name(tmp_path, caplog):
    lay_out(tmp_path, f"{voc('train/a', 'train/b', 'val/c')} val/link.xml val/twin.xml", {})
    (tmp_path / "val/link.png").symlink_to("../train/a.png")
    put(tmp_path / "val/twin.png", (tmp_path / "train/b.png").read_bytes())
    assert shown(read_splits(tmp_path)[1], tmp_path) == "val/c"
    assert "Leaving 2 of the 3 val images out" in caplog.text
    assert read_splits(tmp_path, "trainval")[1] is None


@pytest.mark.parametrize(
    ("case", "split"),
    [
        ("Roboflow's YOLO", "test"),
        ("Darknet", "val"),
        ("COCO's own", "val"),
        ("KITTI", "val"),
        ("VOCdevkit", "test"),
        ("words inside names", "train"),
        ("folders of any name", None),
    ],
)
def test_evaluation_takes_test_else_val_and_says_which(tmp_path, caplog, case, split):
    lay_out(tmp_path, *READINGS[case][:2])
    with caplog.at_level(logging.INFO, "tf_anchors"):
        assert read_for_evaluation(tmp_path).split == split
    (line,) = caplog.messages
    assert f": {split or 'all'}, " in line


def test_one_line_says_what_was_read(tmp_path, caplog):
    lay_out(tmp_path, f"{SPLIT} images/train/2.png", {"data.yaml": YAML})
    with caplog.at_level(logging.INFO, "tf_anchors"):
        read_splits(tmp_path)
    assert caplog.messages == [
        f"Read {tmp_path} as YOLO: train, 2 images with 1 object; val, 1 image with 1 object; "
        "1 class (cat)."
    ]


@pytest.mark.slow
def test_reading_does_not_import_tensorflow(tmp_path):
    lay_out(tmp_path, SPLIT, {"data.yaml": YAML})
    code = f"from tf_anchors.data import read; read.read_dataset({str(tmp_path)!r}).check_images()"
    code += "; import sys; sys.exit('tensorflow' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_the_layouts_of_public_bug_reports(shared):
    def stems(data):
        return " ".join(sorted(x.image.stem for x in data.records)) if data else ""

    def read(path):
        splits = read_splits(path)
        for data in filter(None, splits):
            data.check_images()
        return splits

    cases = json.loads((shared / "user_layouts/expected.json").read_text())
    for name, expected in cases.items():
        path = shared / "user_layouts" / name / expected.pop("path", "")
        if "error" in expected:
            with pytest.raises(ValueError) as refusal:
                read(path)
            assert all(word in str(refusal.value) for word in expected["error"]), name
            continue
        train, val = read(path)
        found = {"train": stems(train), "val": stems(val), "names": train.class_names}
        found["box"] = train.records[0].boxes[0].astype(float).round(5).tolist()
        found["disjoint"] = set(found["train"].split()).isdisjoint(found["val"].split())
        assert {key: found[key] for key in expected} == expected, name
