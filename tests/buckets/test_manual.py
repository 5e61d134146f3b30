"""The example of docs/buckets.md runs."""

from tests.project.test_docs import blocks


def test_the_docs_page(url):
    [example] = [text for kind, text in blocks("docs/buckets.md") if kind == "python"]
    example = example.replace("s3://my-bucket/runs/exp1", url)
    assert "my-bucket" not in example
    exec(compile(example, "docs/buckets.md", "exec"), {"__name__": __name__})
