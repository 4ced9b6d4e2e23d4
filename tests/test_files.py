import errno
from pathlib import Path

import pytest
from layouts import put

from tf_anchors.data.folders import find_images
from tf_anchors.data.images import load_image
from tf_anchors.data.read import read_dataset
from tf_anchors.files import check_free, read_text, staged, upgraded


@pytest.mark.parametrize("url", ["gs://bucket/x", Path("s3://bucket/x")])
@pytest.mark.parametrize(
    "use",
    [
        read_dataset,
        load_image,
        lambda url: find_images([url]),
        lambda url: read_text(Path(url)),
        lambda url: check_free(url, True),
        lambda url: staged(url).__enter__(),
    ],
)
def test_a_url_is_refused_and_makes_no_folder(tmp_path, monkeypatch, use, url):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="bucket/x is a URL"):
        use(url)
    assert not list(tmp_path.iterdir())


def test_stored_content_goes_through_each_later_step_in_order():
    steps = {k: lambda old, k=k: old | {"seen": [*old["seen"], k]} for k in (1, 2, 3)}
    content = {"format_version": 2, "seen": []}
    assert upgraded(content, 4, steps) == {"format_version": 4, "seen": [2, 3]}


@pytest.mark.parametrize("version", [3, 0, "1", None, True])
def test_an_unknown_version_is_refused(version):
    with pytest.raises(ValueError, match=f"version is {version!r}.*Upgrade"):
        upgraded({"format_version": version}, 2, {})


@pytest.mark.parametrize(
    "failure",
    [
        lambda draft: OSError(errno.ENOSPC, "No space left on device"),
        lambda draft: RuntimeError(f"{draft}; No space left on device"),
    ],
    ids=["from Python", "from a native library"],
)
def test_a_failed_write_names_the_path_and_keeps_the_old_file(tmp_path, failure):
    path = put(tmp_path / "model.onnx", "old")
    with (
        pytest.raises(OSError, match=f"Cannot write {path}: .*No space"),
        staged(path, overwrite=True) as draft,
    ):
        draft.write_text("half")
        raise failure(draft)
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"


def test_a_folder_that_cannot_be_made_is_named(tmp_path):
    path = put(tmp_path / "file", "") / "model.onnx"
    with pytest.raises(OSError, match=f"Cannot write {path}"), staged(path):
        pass


def test_a_replaced_folder_comes_back_if_the_new_one_cannot_move_in(tmp_path, monkeypatch):
    kept, rename = put(tmp_path / "model/weights", "old"), Path.rename

    def failing(source, target):
        if source == draft:
            raise OSError(errno.EIO, "Input/output error")
        return rename(source, target)

    monkeypatch.setattr(Path, "rename", failing)
    with pytest.raises(OSError, match="Cannot write"), staged(kept.parent, overwrite=True) as draft:
        put(draft / "weights", "new")
    assert kept.read_text() == "old"
