"""Writes a `Dataset` to disk in each format, as labelling tools do."""

import io
import json
from xml.sax.saxutils import escape

import tensorflow as tf
from PIL import Image


def encoded(pixels, format="PNG", orientation=None, **options):
    file, exif = io.BytesIO(), Image.Exif()
    if orientation:
        exif[0x0112] = orientation
        options["exif"] = exif
    Image.fromarray(pixels).save(file, format, **options)
    return file.getvalue()


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def _objects(data, record):
    """Each object's name, and its pixel `(xmin, ymin, xmax, ymax)`."""
    boxes = record.pixel_boxes(record.size)[:, [1, 0, 3, 2]].tolist()
    return [(data.class_names[k - 1], box) for k, box in zip(record.labels, boxes, strict=True)]


def voc_xml(objects, size=(64, 80), filename="a.png"):
    tags = ("xmin", "ymin", "xmax", "ymax")
    text = "".join(
        f"<object><name>{escape(name)}</name><difficult>0</difficult><bndbox>"
        + "".join(f"<{tag}>{x:g}</{tag}>" for tag, x in zip(tags, box, strict=True))
        + "</bndbox></object>\n"
        for name, box in objects
    )
    sides = f"<size><width>{size[1]}</width><height>{size[0]}</height></size>"
    return f"<annotation>\n<filename>{filename}</filename>{sides}\n{text}</annotation>\n"


def write_voc(data, root, annotations="Annotations", images="JPEGImages"):
    for x in data.records:
        put(root / images / f"{x.name}.png", encoded(x.load()))
        text = voc_xml(_objects(data, x), x.size, f"{x.name}.png")
        put(root / annotations / f"{x.name}.xml", text)
    return root


def write_coco(data, root, split="train", first_id=1):
    ids = {name: first_id + 3 * k for k, name in enumerate(data.class_names)}
    content = {"categories": [{"id": k, "name": name} for name, k in ids.items()]}
    content |= {"images": [], "annotations": []}
    for k, x in enumerate(data.records, first_id):
        name = put(root / f"{split}2017" / f"{x.name}.png", encoded(x.load())).name
        sides = {"height": x.size[0], "width": x.size[1]}
        content["images"].append({"id": k, "file_name": name, **sides})
        for kind, (left, top, right, bottom) in _objects(data, x):
            box = [left, top, right - left, bottom - top]
            content["annotations"].append({"image_id": k, "category_id": ids[kind], "bbox": box})
    text = json.dumps(content, indent=1, ensure_ascii=False)
    put(root / "annotations" / f"instances_{split}2017.json", text)
    return root


def write_yolo(data, root, split="train"):
    put(root / "classes.txt", "\n".join(data.class_names) + "\n")
    for x in data.records:
        put(root / "images" / split / f"{x.name}.png", encoded(x.load()))
        lines = [
            f"{label - 1} {(b + d) / 2} {(a + c) / 2} {d - b} {c - a}\n"
            for label, (a, b, c, d) in zip(x.labels, x.boxes.tolist(), strict=True)
        ]
        put(root / "labels" / split / f"{x.name}.txt", "".join(lines))
    return root


def write_csv(data, root):
    rows = ["filename,width,height,class,xmin,ymin,xmax,ymax\n"]
    for x in data.records:
        put(root / "images" / f"{x.name}.png", encoded(x.load()))
        image = f"{x.name}.png,{x.size[1]},{x.size[0]}"
        rows += [f"{image},{name},{str(box)[1:-1]}\n" for name, box in _objects(data, x)]
        rows += [] if len(x.labels) else [f"{image},,,,,\n"]
    put(root / "train_labels.csv", "".join(rows))
    return root


def write_labelme(data, root):
    for x in data.records:
        name = put(root / f"{x.name}.png", encoded(x.load())).name
        shapes = [
            {"label": label, "shape_type": "rectangle", "points": [box[:2], box[2:]]}
            for label, box in _objects(data, x)
        ]
        content = {
            "shapes": shapes,
            "imagePath": name,
            "imageHeight": x.size[0],
            "imageWidth": x.size[1],
        }
        put(root / f"{x.name}.json", json.dumps(content, indent=1, ensure_ascii=False))
    return root


def write_kitti(data, root):
    for x in data.records:
        put(root / "image_2" / f"{x.name}.png", encoded(x.load()))
        rows = (
            f"{name} 0 0 0 {' '.join(map(str, box))}{' 0' * 7}\n" for name, box in _objects(data, x)
        )
        put(root / "label_2" / f"{x.name}.txt", "".join(rows))
    return root


def write_cvat(data, root):
    box = '<box label="{}" xtl="{}" ytl="{}" xbr="{}" ybr="{}"/>\n'.format
    text = ""
    for x in data.records:
        name = put(root / "images" / f"{x.name}.png", encoded(x.load())).name
        boxes = "".join(box(label, *corners) for label, corners in _objects(data, x))
        text += f'<image name="{name}" height="{x.size[0]}" width="{x.size[1]}">{boxes}</image>\n'
    put(root / "annotations.xml", f"<annotations>\n{text}</annotations>\n")
    return root


def write_records(data, root, split="train", label="bbox/label", text="bbox/label_text"):
    root.mkdir(parents=True, exist_ok=True)
    with tf.io.TFRecordWriter(str(root / f"voc_{split}_000.tfrecord")) as writer:
        for x in data.records:
            example = tf.train.Example()
            features = example.features.feature
            features["image/encoded"].bytes_list.value.append(encoded(x.load()))
            for side, values in zip(("ymin", "xmin", "ymax", "xmax"), x.boxes.T, strict=True):
                features[f"image/object/bbox/{side}"].float_list.value.extend(values)
            features[f"image/object/{label}"].int64_list.value.extend(x.labels)
            if text:
                names = [data.class_names[k - 1].encode() for k in x.labels]
                features[f"image/object/{text}"].bytes_list.value.extend(names)
            writer.write(example.SerializeToString())
    return root


def write_api_records(data, root):
    items = (f"item {{\n id: {k}\n name: '{x}'\n}}\n" for k, x in enumerate(data.class_names, 1))
    put(root / "label_map.pbtxt", "".join(items))
    return write_records(data, root, label="class/label", text=None)


WRITERS = [write_voc, write_coco, write_yolo, write_csv, write_labelme, write_kitti, write_cvat]
WRITERS += [write_api_records, write_records]
