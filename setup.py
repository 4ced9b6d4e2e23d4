"""Package metadata."""

import re
from pathlib import Path

from setuptools import find_packages, setup

HERE = Path(__file__).parent
VERSION = re.findall(r'__version__ = "(.*)"', (HERE / "tf_anchors/__init__.py").read_text())[0]

EXTRAS = {
    "images": ["pillow>=10.3", "pyyaml>=6"],
    "plot": ["matplotlib>=3.8"],
    "train": ["filelock", "huggingface_hub", "safetensors", "tensorboard", "tqdm"],
    "export": ["ai-edge-litert", "onnxruntime", "tf2onnx>=1.17"],
}
EXTRAS["train"] += EXTRAS["images"] + EXTRAS["plot"]
EXTRAS["all"] = sorted({package for packages in EXTRAS.values() for package in packages})
EXTRAS["dev"] = [
    *EXTRAS["all"],
    *("pytest", "pytest-xdist", "ruff", "mypy", "import-linter", "nbclient", "ipykernel"),
    *("opencv-python-headless", "pycocotools"),
]

setup(
    name="tf_anchors",
    version=VERSION,
    description="SSD and Faster R-CNN anchors, targets, loss and detection as TensorFlow ops",
    long_description=(HERE / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="MIT",
    python_requires=">=3.10",
    packages=find_packages(include=["tf_anchors*"]),
    py_modules=["ssd_vgg_300"],
    package_data={"tf_anchors": ["py.typed"]},
    # TensorFlow 2.22 allows NumPy 2.6, but fails on import with it.
    install_requires=["tensorflow>=2.20", "numpy>=2,<2.6"],
    extras_require=EXTRAS,
    entry_points={"console_scripts": ["tf-anchors = tf_anchors.cli.main:run"]},
)
