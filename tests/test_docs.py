"""Runs the documentation."""

import inspect
import json
import re
import shlex
from pathlib import Path

import nbformat
import numpy as np
import peer_anchors
import pytest
from nbclient import NotebookClient

import ssd_vgg_300
import tf_anchors
from tf_anchors import AnchorGrid, convert_boxes, reference
from tf_anchors.cli.arguments import parser

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def run_page(path):
    names = {}
    for block in re.findall(r"```python\n(.*?)```", path.read_text(), re.DOTALL):
        exec(compile(block, path.name, "exec"), names)
    return names


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_a_pages_examples_run_and_its_links_lead_somewhere(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_page(page)
    for command in re.findall(r"^tf-anchors (.*)", page.read_text(), re.MULTILINE):
        assert parser().parse_args(shlex.split(command, comments=True))
    for link in re.findall(r"[^\"]\]\((?!https:)([^)#]+)", page.read_text()):
        assert (page.parent / link).exists()


@pytest.mark.parametrize("library", json.loads(peer_anchors.STORE.read_text()))
def test_a_recipe_gives_its_librarys_anchors(library):
    stored = json.loads(peer_anchors.STORE.read_text())[library]
    levels = run_page(ROOT / "docs/recipes.md")[library]
    boxes = AnchorGrid(levels, peer_anchors.MAPS, peer_anchors.IMAGE).pixel_boxes.numpy()
    assert len(boxes) == stored["count"]
    np.testing.assert_allclose(boxes[:: -peer_anchors.EVERY], stored["boxes"], atol=1e-3)


def test_the_mobilenet_recipe_gives_mediapipes_anchors(shared):
    found = convert_boxes(run_page(ROOT / "docs/recipes.md")["mobilenet"], target="cxcywh")
    stored = np.loadtxt(shared / "anchors_mediapipe/anchor_golden_file_1.txt")
    np.testing.assert_allclose(found, stored, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_runs_and_draws(path, tmp_path):
    notebook = nbformat.read(path, as_version=4)
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("image/png" in output.get("data", {}) for output in outputs) >= 2


@pytest.mark.parametrize("module", [tf_anchors, ssd_vgg_300, reference])
def test_every_public_name_has_a_docstring_of_its_own(module):
    source = Path(module.__file__).read_text()

    def documented(name):
        value = getattr(module, name)
        if inspect.isclass(value):  # a record without one gets its signature
            return bool(vars(value).get("__doc__")) and not value.__doc__.startswith(f"{name}(")
        if inspect.isroutine(value) or inspect.ismodule(value):
            return bool(value.__doc__)
        return bool(re.search(rf'^{name} = (.+\n)+?"""', source, re.MULTILINE))

    assert [name for name in module.__all__ if not documented(name)] == []
