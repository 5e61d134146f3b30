"""The recipes of docs/libraries.md run."""

from tests.ecosystem.harness import write_pictures
from tests.ecosystem.stream_formats import write_litdata, write_mosaic
from tests.project.test_docs import blocks


def test_the_recipes_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_pictures(tmp_path / "images")
    write_litdata(tmp_path / "lit_shards")
    write_mosaic(tmp_path / "mds_shards")
    namespace = {"__name__": __name__}
    for _, text in blocks("docs/libraries.md"):
        exec(compile(text, "docs/libraries.md", "exec"), namespace)
    runs = {path.parents[1].name for path in tmp_path.glob("runs/*/batches/*.arrow")}
    assert runs == {"timm", "sizes", "monai", "graphs", "metric", "mmengine", "litdata", "mosaic"}
