"""What is particular to each format's files."""

import base64
import json

import numpy as np
import pytest
import tensorflow as tf
from layouts import encoded, put, voc_xml, write_records

from tf_anchors import Dataset, generate_shapes
from tf_anchors.data.read import read_dataset, read_splits

PIXELS = generate_shapes(1, size=(64, 80)).records[0].load()
BOX = [8, 20, 32, 60]
HEADER = "filename,width,height,class,xmin,ymin,xmax,ymax\n"


def read(root, name, content):
    """The pixel boxes in one file about `a.png`."""
    put(root / "a.png", encoded(PIXELS))
    put(root / name, content)
    (record,) = read_dataset(root).records
    np.testing.assert_array_equal(record.load(), PIXELS)
    return record.pixel_boxes(PIXELS.shape[:2]).tolist()


@pytest.mark.parametrize(
    ("rest", "config"),
    [
        ("0.93", ""),
        ("7", ""),
        ("0.93 7", ""),
        ("0.93 1", ""),
        ("0.3 0.2 2 0 0 0", ""),
        ("0.3 0.2 1", ""),
        ("0.3 0.2 0.9 0.9", "kpt_shape: [2, 2]"),
        ("0.3 0.2 0.8 0.5 0.4 0.1", "kpt_shape: [2, 3]"),
    ],
)
def test_scores_track_ids_and_keypoints_are_no_polygon(tmp_path, rest, config):
    put(tmp_path / "data.yaml", config)
    assert read(tmp_path, "a.txt", f"0 0.5 0.3125 0.5 0.375 {rest}\n") == [BOX]


def test_a_track_id_may_come_before_the_box(tmp_path):
    assert read(tmp_path, "a.txt", "0 12 0.5 0.3125 0.5 0.375\n") == [BOX]


def test_rows_that_could_be_polygons_or_keypoints_must_be_declared(tmp_path):
    row = "0 0.5 0.5 0.25 0.5 0.5 0.25 0.5 0.75\n"
    with pytest.raises(ValueError, match=r"a.txt, line 1.*task: segment.*kpt_shape: \[2, 2\]"):
        read(tmp_path, "a.txt", row)
    put(tmp_path / "data.yaml", "task: segment")
    assert read(tmp_path, "a.txt", row) == [[16, 20, 48, 40]]


def test_unnamed_classes_line_up_with_an_unnamed_model(tmp_path):
    data = read_dataset(put(tmp_path / "a.txt", "2 0.5 0.5 0.1 0.1\n0 0.5 0.5 0.2 0.2\n"))
    assert data.with_classes(["1", "2", "3"]).records[0].labels.tolist() == [3, 1]
    assert data.with_classes(["0", "1", "2"]).records[0].labels.tolist() == [3, 1]
    data = read_dataset(put(tmp_path / "a.txt", "1 0.5 0.5 0.1 0.1\n"))
    assert data.with_classes(["1", "2", "3"]).records[0].labels.tolist() == [2]


@pytest.mark.parametrize(
    "content",
    [
        f"{HEADER}a.png,80,64,cat,20,8,60,32",
        f",{HEADER}0,a.png,80,64,cat,20.0,8.0,60.0,32.0\n",
        f"{HEADER}a.png,,,,,,,\n,,,,,,,\n{HEADER}a.png,80,64,cat,20,8,60,32\n",
        "\ufeffsep=;\r\nCats\r\n"
        + f"{HEADER}a.png,80,64,cat,20.0,8,60,32\r\n".replace(",", ";").replace(".0", ",0"),
        'Label\tY Min\tX Min\tY Max\tX Max\tImage\n"cat"\t8\t20\t32\t60\t a.png\n',
    ],
    ids=["clean", "pandas", "joined", "German Excel", "other columns"],
)
def test_csv_as_scripts_and_spreadsheets_save_it(tmp_path, content):
    assert read(tmp_path, "boxes.csv", content) == [BOX]


def test_the_cards_csv_says_what_its_xml_does(shared):
    xml, table = (read_dataset(shared / "cards", "train", format=x) for x in ("voc", "csv"))
    assert (len(table.records), sum(len(x.labels) for x in table.records)) == (296, 527)
    assert table.class_names == xml.class_names
    ours, theirs = (
        {x.image: (x.boxes.tolist(), x.labels.tolist()) for x in data.records}
        for data in (table, xml)
    )
    assert ours == theirs


def labelme(*shapes, **more):
    shapes = [{"label": "cat", "shape_type": x, "points": y, "group_id": z} for x, y, z in shapes]
    return json.dumps({"shapes": shapes, "imagePath": "a.png", **more})


def test_labelme_shapes_become_the_boxes_around_them(tmp_path):
    content = labelme(
        ("rectangle", [[60, 32], [20, 8]], None),
        ("circle", [[30, 20], [33, 24]], None),
        ("point", [[5, 5]], None),
        ("polygon", [[20, 8], [30, 9], [25, 20]], 1),
        ("polygon", [[50, 30], [60, 9], [55, 32]], 1),
    )
    assert read(tmp_path, "a.json", content) == [BOX, [15, 25, 25, 35], BOX]


def test_labelme_finds_the_image_that_it_names_or_holds(tmp_path):
    image = put(tmp_path / "far/away/b.png", encoded(PIXELS))
    path = put(tmp_path / "shapes/a.json", labelme(imagePath="..\\far\\away\\b.png"))
    assert read_dataset(path).records[0].image == image
    put(path, labelme(imageData=base64.b64encode(encoded(PIXELS)).decode()))
    np.testing.assert_array_equal(read_dataset(path).records[0].load(), PIXELS)


def test_kitti_dont_care_is_a_region_of_no_class(tmp_path):
    rest = " -1 -1 -10 20 8 60 32 -1 -1 -1 -1000 -1000 -1000 -10"
    assert read(tmp_path, "a.txt", f"DontCare{rest}\ntraffic light{rest} 0.9\n") == [BOX, BOX]
    data = read_dataset(tmp_path)
    assert data.class_names == ["traffic light"]
    (record,) = data.with_classes(["car", "traffic light"]).records
    assert record.labels.tolist() == [-1, 2] and record.crowd.tolist() == [True, False]


@pytest.mark.parametrize(
    "shape",
    [
        'box xtl="20" ytl="8" xbr="60" ybr="32"',
        'box xtl="28" ytl="0" xbr="52" ybr="40" rotation="270"',
        'polygon points="20,10;40,8;60,32"',
        'ellipse cx="40" cy="20" rx="12" ry="20" rotation="90"',
        'mask left="20" top="8" width="40" height="24" rle="0, 960"',
    ],
)
def test_cvat_shapes_become_the_boxes_around_them(tmp_path, shape):
    image = f'<image name="a.png"><{shape} label="cat"/><tag label="day"/></image>'
    assert read(tmp_path, "annotations.xml", f"<annotations>{image}</annotations>") == [BOX]


def test_cvat_tracks_give_their_visible_frames_and_its_labels_the_classes(tmp_path):
    kinds = {"dog": "any", "day": "tag", "cat": "rectangle"}
    labels = "".join(f"<label><name>{x}</name><type>{y}</type></label>" for x, y in kinds.items())
    box = '<box frame="{}" outside="{}" xtl="20" ytl="8" xbr="60" ybr="32"/>'.format
    track = f'<track label="cat">{box(7, 0)}{box(8, 1)}</track>'
    meta = f"<meta><job><labels>{labels}</labels></job></meta>"
    put(tmp_path / "annotations.xml", f"<annotations>{meta}{track}</annotations>")
    image = put(tmp_path / "images/frame_000007.PNG", encoded(PIXELS))
    data = read_dataset(tmp_path)
    (record,) = data.records
    assert data.class_names == ["dog", "cat"] and record.labels.tolist() == [2]
    assert record.image == image and record.pixel_boxes(record.size).tolist() == [BOX]


def test_xml_is_read_in_the_encoding_that_it_declares(tmp_path):
    text = '<?xml version="1.0" encoding="GB2312"?>' + voc_xml([("自行车", (1, 1, 8, 9))])
    assert read_dataset(put(tmp_path / "a.xml", text.encode("gb2312"))).class_names == ["自行车"]


def test_coco_areas_are_kept_with_their_objects(tmp_path):
    objects = [{"category_id": 1, "area": 3}, {"category_id": 2, "area": 5}, {"category_id": 2}]
    content = {
        "images": [{"id": 1, "file_name": "a.jpg", "height": 9, "width": 9}],
        "categories": [{"id": 1, "name": "cat"}, {"id": 2, "name": "dog"}],
        "annotations": [{"image_id": 1, "bbox": [1, 1, 4, 2], **x} for x in objects],
    }
    data = read_dataset(put(tmp_path / "a.json", json.dumps(content)))
    assert data.with_classes(["dog"]).records[0].areas.tolist() == [5, 8]


def test_a_tfrecord_without_pixels_finds_the_file_that_it_names(tmp_path):
    example = tf.train.Example()
    example.features.feature["image/filename"].bytes_list.value.append(b"a.png")
    with tf.io.TFRecordWriter(str(tmp_path / "train.record")) as writer:
        writer.write(example.SerializeToString())
    image = put(tmp_path / "images/train/a.png", encoded(PIXELS))
    put(tmp_path / "images/test/a.png", encoded(PIXELS * 0))
    assert read_dataset(tmp_path, "train").records[0].image == image


def test_images_that_two_tfrecords_share_are_left_out_of_validation(tmp_path):
    shapes = generate_shapes(4, size=(64, 80))
    for split, part in {"trainval": slice(3), "val": slice(2, 4)}.items():
        write_records(Dataset(shapes.records[part], shapes.class_names), tmp_path, split)
    (kept,) = read_splits(tmp_path)[1].records
    np.testing.assert_array_equal(kept.load(), shapes.records[3].load())


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", f"{HEADER}a.png,80,64,cat,0.2,0.1,0.6,0.5", "normalised.*80 x 64"),
        ("a.csv", f'{HEADER}a.png,8000,64,cat,"1,234",1,2000,5', "line 2: xmin.*'1,234'"),
        ("a.csv", f"{HEADER}a.png,80,64,,1,1,5,5", "line 2: its class is empty"),
        ("a.csv", f"{HEADER}a.png,80,64,a,1,1,5,5\na.png,64,80,a,1,1,5,5", "line 3.*another width"),
        ("a.csv", f"{HEADER}a.png,80,64,cat,1,1,5,5".encode("utf-16"), "not UTF-8"),
        ("a.csv", "a.png,1,1,5,5,cat", "needs a header"),
        ("a.json", labelme(("rectangle", [[1, 1]], None)), "two or more points"),
        ("a.json", labelme(("rectangle", [[0.1, 0.1], [0.5, 0.5]], None)), "normalised"),
        ("a.txt", f"Car{' 1' * 14}\nCar 1 2 3", "line 2: expected a class and KITTI's"),
        ("a.xml", '<annotations><image><box label="a"/></image></annotations>', "ytl of a <box>"),
    ],
)
def test_a_broken_file_is_named_with_the_cause(tmp_path, name, content, message):
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        read(tmp_path, name, content)
