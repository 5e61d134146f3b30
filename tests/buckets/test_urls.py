from pathlib import Path

import pytest
from torch.utils.data import DataLoader

import ledger
from ledger.buckets.urls import url_in


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ("s3://bucket/runs//one/", "s3://bucket/runs/one"),
        (Path("s3://bucket/runs") / "one", "s3://bucket/runs/one"),
        (" S3://bucket\n", "s3://bucket"),
        ("s3://bucket/lr=0.1,seed:3/a b", "s3://bucket/lr=0.1,seed:3/a b"),
        ("s3://AKIA:hush/hush+1@bucket/one?region=eu-west-1", "s3://bucket/one"),
        ("gs://anonymous@bucket/one", "gs://bucket/one"),
        ("abfs://box@account.dfs.core.windows.net/one?sig=hush-hush", "abfs://box@account.dfs.core.windows.net/one"),
        ("abfs://account:hush@127.0.0.1:9/box/one", "abfs://127.0.0.1:9/box/one"),
    ],
)
def test_a_url_is_shown_without_its_secrets(given, shown):
    url = url_in(given)
    assert (str(url), repr(url)) == (shown, repr(shown))
    assert "hush" not in url.scrubbed(f"cannot parse {url.with_secrets}")
    assert url_in(url.with_secrets).with_secrets == url.with_secrets


@pytest.mark.parametrize("given", ["runs/s3://x", "./s3:/bucket", "s3", "C:/runs", "a:b"])
def test_a_local_path(given):
    assert url_in(given) is None


@pytest.mark.parametrize("given", ["hdfs://me:hush@host/run", "https://host/run?hush", "s3://", "s3://me:hush/x/../y"])
def test_other_schemes_and_broken_urls_are_refused(given, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for call in ledger.open, lambda path: ledger.record(DataLoader(range(3)), path):
        with pytest.raises(ledger.LedgerError, match="s3://") as refused:
            call(given)
        assert "hush" not in str(refused.value)
    assert not list(tmp_path.iterdir())
