"""`python -m tf_anchors` is the `tf-anchors` command."""

from tf_anchors.cli.main import run

if __name__ == "__main__":
    run()
