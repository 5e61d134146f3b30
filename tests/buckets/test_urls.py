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
        ("abfss://account.blob.core.windows.net/box/one", "abfss://box@account.blob.core.windows.net/one"),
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


@pytest.mark.parametrize("given", ["abfs://box/run", "abfs://box:hush@account.dfs.core.windows.net/run", "abfs://a.b"])
def test_an_azure_url_needs_its_account_and_its_container(given):
    with pytest.raises(ledger.LedgerError, match=r"abfs://CONTAINER@ACCOUNT\.dfs\.core\.windows\.net/RUN") as refused:
        url_in(given)
    assert "hush" not in str(refused.value)


def test_containers_are_different_places():
    assert url_in("abfs://a@account.dfs.core.windows.net/run") != url_in("abfs://b@account.dfs.core.windows.net/run")


@pytest.mark.parametrize("given", ["s3://bucket/run?hush=1", "gs://bucket/run?sig=hush", "abfs://a@b.c/run?key=hush"])
def test_an_unknown_option_is_refused_and_not_shown(given):
    with pytest.raises(ledger.LedgerError, match="options other than region") as refused:
        url_in(given)
    assert "hush" not in str(refused.value)


@pytest.mark.parametrize(
    "said", ["GET /x?sp=r&sig=hush%2Fhush%3D&se=1", "'SIG=hush/hush='", "url=x%3Fsig%3Dhush%252Fhush"]
)
def test_a_sas_token_is_scrubbed_in_any_order_and_encoding(said):
    assert "hush" not in url_in("abfs://a@b.c/run?se=1&sig=hush/hush%3D&sp=r").scrubbed(said)
