"""The recipes of docs/libraries.md run."""

from tests.ecosystem.harness import write_pictures
from tests.project.test_docs import blocks


def test_the_recipes_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_pictures(tmp_path / "images")
    namespace = {"__name__": __name__}
    for _, text in blocks("docs/libraries.md"):
        exec(compile(text, "docs/libraries.md", "exec"), namespace)
    runs = {path.parents[1].name for path in tmp_path.glob("runs/*/batches/*.arrow")}
    assert runs == {"timm", "sizes", "monai", "graphs", "metric", "mmengine"}
