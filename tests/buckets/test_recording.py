"""Runs in a bucket of a real S3 server. The oracle is the same job in a folder."""

import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
from torch.utils.data import DataLoader

import ledger
from ledger.buckets.urls import url_in
from ledger.cli import main
from ledger.format.attempts import Parent, read_attempt, write_attempt
from ledger.format.bucket_storage import BucketStorage
from ledger.format.directory import RunDirectory
from ledger.format.fixed_view import read_entries
from ledger.format.writers import WRITERS, Writer, objects_among
from ledger.loader.mixin import session_of
from ledger.reading.queries.step import describe_step
from ledger.recording.mirror import Mirror
from ledger.recording.options import OPTIONS
from ledger.recording.spool import Upload
from tests.helpers.loops import Noisy, told
from tests.helpers.ranks import Ranks
from tests.helpers.stores import KEY, KIND, SECRET, hurry, only_on
from tests.helpers.streams import Buffered, Job
from tests.helpers.trainer_jobs import wait_for
from tests.helpers.troubles import helpers_of, is_running

KEYS = [f"{index}.png" for index in range(96)]


def plain(**options):
    return DataLoader(Noisy(), 4, shuffle=True, **options)


def take(loader, steps):
    batches = []
    for batch in itertools.islice(loader.forever(), steps):
        loader.log(loss=batch[:, 1])
        batches.append(batch.tolist())
    return batches


def train(path, steps, state=None, workers=0, **options):
    with ledger.record(plain(num_workers=workers), path, seed=1, keys=KEYS, **options) as loader:
        if state is not None:
            loader.load_state_dict(state)
        return take(loader, steps), loader.state_dict()


def answers(path):
    run = ledger.open(path)
    return run.samples().to_pylist(), run.metrics(per_sample=True).to_pylist(), run.verify()


def upload_of(loader):
    return session_of(loader).writer.recording._upload


def in_many_files(monkeypatch):
    for name, value in {
        "file_bytes": 3000,
        "sealed_bytes_per_process": 0,
        "segment_bytes": 1500,
    }.items():
        monkeypatch.setattr(OPTIONS, name, value)


def test_a_run_goes_from_a_bucket_to_a_folder_and_back(store, url, run, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    whole = train(run, 70)[0]
    given = url.replace("s3://", f"s3://{KEY}:{SECRET}@") + "?region=us-east-1"
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "another")
    first, state = train(given, 10, workers=1)
    second, state = train(given, 20, state)
    assert ledger.open(given).path == url
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY)
    copy = store.download(url, tmp_path / "copy")
    assert answers(copy) == answers(url)
    third, state = train(copy, 20, state)
    store.upload(copy, url)  # over the earlier objects, as a sync would
    assert answers(url) == answers(copy)
    fourth, state = train(url, 20, state)
    assert first + second + third + fourth == whole
    assert answers(url) == answers(run)
    with ledger.replay(plain(num_workers=1), url, into=f"{url}-again") as loader:
        assert [batch.tolist() for batch in loader.forever()] == whole
    for command in (
        ["diff", url, f"{url}-again"],
        ["recover", given],
        ["report", given],
        ["summary", given],
        ["verify", given],
    ):
        with pytest.raises(SystemExit) as ended:
            main(command)
        assert not ended.value.code
    with pytest.raises(SystemExit):
        main(["summary", given, given])
    said = "".join(capsys.readouterr())
    assert KEY not in said
    assert url in said
    assert sorted(os.listdir(tmp_path)) == ["copy", "report.html", "run", "spool"]
    assert not os.listdir(tmp_path / "spool")
    files = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert not any(SECRET.encode() in text for text in [said.encode(), *files])


@only_on("s3")
def test_the_command_uses_the_credentials_and_the_options_of_its_urls(store, url, tmp_path, command, monkeypatch):
    train(url, 5)
    given = url.replace("s3://", f"s3://{KEY}:{SECRET}@") + f"?endpoint_override={store.endpoint}"
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "another")
    assert command("verify", given).out == f"No problems in {url}.\n"
    assert command("diff", given, given).out == "No difference.\n"
    assert command("recover", given).out == "Nothing was left to seal.\n"
    assert "InvalidAccessKeyId" in command("diff", given, url, status=2).err
    for wrong in ["summary", given, given], ["step", url, given], ["export", url, given], ["find", url, given]:
        assert SECRET not in command(*wrong, status=2).err


def test_a_stream_resumes_from_a_bucket(url):
    job = Job(Buffered, workers=2)
    batches, states = job.run(url, stop=27)
    assert batches + job.run(url, states[-1])[0] == job.plain()


@pytest.mark.parametrize("kind", ["refuses", "hangs"])
def test_an_outage_is_spooled_and_caught_up(store, url, run, monkeypatch, kind):
    in_many_files(monkeypatch)
    with told() as said, ledger.record(plain(), url, seed=1, keys=KEYS) as loader:
        batches = loader.forever()

        def steps(count):
            for batch in itertools.islice(batches, count):
                loader.log(loss=batch[:, 1])

        steps(5)
        spool = upload_of(loader).spool
        with store.outage(kind):
            steps(60)
            wait_for(lambda: list(spool.glob("batches/*.arrow")), "a sealing")
            if kind == "refuses":
                wait_for(lambda: said, "the warning")
                os.kill(upload_of(loader).remote.process.pid, signal.SIGKILL)
        steps(7)
        wait_for(lambda: len(ledger.open(url).metrics()) == 72, "the upload")
        assert ledger.open(url).verify() == []
        wait_for(lambda: len(said) != 1, "the word that it has caught up")
        steps(3)
    if kind == "refuses":
        assert "Training goes on" in said[0]
        assert "has caught up" in said[-1]
    train(run, 75)
    assert answers(url) == answers(run)
    assert {name.rpartition(".")[2] for name in store.names(f"{url}/writers")} == {"entry"}
    # How many are left depends on when the files were sealed. None has a journal's frames any more.
    bucket = BucketStorage(url_in(url))
    left = read_entries(bucket, objects_among(bucket.list(WRITERS)))
    assert {len(entry.stretches) for entry in left.values()} == {0}


@pytest.mark.parametrize("remedy", ["launch", "recover"])
def test_an_outage_that_outlasts_the_job(store, url, run, tmp_path, monkeypatch, remedy):
    monkeypatch.setattr("ledger.recording.recording._FAILING_SECONDS", 0.3)
    monkeypatch.setattr(OPTIONS, "lease_seconds", 1.0)
    loader = ledger.record(plain(), url, seed=1, keys=KEYS)
    take(loader, 24)
    upload, state = upload_of(loader), loader.state_dict()
    with store.outage(), told() as said:
        loader.load_state_dict(state)  # an attempt that the bucket does not hear of
        take(loader, 10)
        state, uploader = loader.state_dict(), upload.remote.process.pid
        loader.close(timeout=0)
        os.kill(uploader, signal.SIGKILL)
    assert f"`ledger recover {url} {upload.spool}`" in said[-1]
    if remedy == "recover":
        moved = shutil.move(upload.spool, tmp_path / "from the node")
        (moved / "ledger.json").unlink()  # a cleaner of temporary files takes the oldest first
        with pytest.raises(SystemExit) as ended:
            main(["recover", url, str(moved)])
        assert not ended.value.code
    train(url, 6, state)
    train(run, 40)
    assert answers(url) == answers(run)
    assert not os.listdir(tmp_path / "spool")


def start_up(rank, path, environment):
    os.environ |= environment
    hurry()
    with pytest.raises(ledger.LedgerError) as refused:
        train(path, 1)
    return str(refused.value)


def test_start_up_fails_on_every_rank_with_the_cause(store, url, tmp_path):
    environment = store.environment | {"LEDGER_SPOOL": str(tmp_path / "spool")}
    wrong = url.replace("s3://", "s3://somebody:hush-hush@")
    for path, cause in [(url.replace("://", "://no-"), "no such bucket"), (wrong, "InvalidAccessKeyId")][
        : 1 + (KIND == "s3")
    ]:
        with Ranks(2, start_up, path, environment) as ranks:
            errors = ranks.results()
        assert all(cause in error and "hush" not in error for error in errors), errors
    with pytest.raises(ledger.LedgerError, match="no such bucket"):
        ledger.open(url.replace("://", "://no-"))
    with pytest.raises(ledger.LedgerError, match="is not a run"):
        ledger.open(url)
    assert not store.names(url)


def until_told(rank, init, url, environment, folder):
    os.environ |= environment | {"LEDGER_SPOOL": str(folder / "its spool")}
    hurry(file_bytes=3000, sealed_bytes_per_process=0, lease_seconds=2.0)
    with told() as said, ledger.record(plain(), url, seed=1, keys=KEYS, local=True) as loader:
        take(loader, 24)
        (folder / "state").write_text(json.dumps(state := loader.state_dict()))
        wait_for((folder / "go on").exists, "the test")
        take(loader, 48)
        loader.load_state_dict(state)
        take(loader, 30)
    return said


def test_one_writer_at_a_time(store, url, run, tmp_path, monkeypatch):
    """The first is refused a rival while it lives. Then it is paused, replaced, and comes back."""
    with Ranks(1, until_told, url, store.environment, tmp_path, join=False) as ranks:
        ranks.wait_for(lambda: (tmp_path / "state").exists() and len(ledger.open(url).metrics()) == 24)
        with pytest.raises(ledger.LedgerError, match="in use by another job"):
            train(url, 1)
        (uploader,) = helpers_of(ranks.processes[0].pid, b"ledger.buckets.remote")
        os.kill(uploader, signal.SIGSTOP)
        before_the_pause = store.download(url, tmp_path / "before")
        try:
            (tmp_path / "go on").touch()
            monkeypatch.setattr(OPTIONS, "lease_seconds", 2.0)
            train(url, 16, json.loads((tmp_path / "state").read_text()))
        finally:
            os.kill(uploader, signal.SIGCONT)
        assert any("Another job has taken over" in message for message in ranks.results()[0])
    train(run, 40)
    assert answers(url) == answers(run)
    # The worst case: it was paused just after it had looked at the lease, and uploads all that it has.
    (spool,) = tmp_path.glob("its spool/*/*")
    bucket, writer = BucketStorage(url_in(url)), Writer(int(spool.name[:6]), spool.name[7:])
    lease = SimpleNamespace(writer=writer, require=lambda: None, check_among=lambda _: None)
    store.upload(before_the_pause, url)
    Mirror(bucket, spool, spool.parent.name[:32], lease).publish(is_last=True)
    assert len([name for name in store.names(url) if name.startswith("batches/")]) > 2
    assert answers(url) == answers(run)
    copy = store.download(url, tmp_path / "copy")
    train(copy, 0)
    assert answers(copy) == answers(run)


def test_a_killed_job_is_uploaded_and_gives_its_lease_back(store, url, tmp_path, monkeypatch):
    monkeypatch.setattr(OPTIONS, "lease_seconds", 3000.0)
    with Ranks(1, until_told, url, store.environment, tmp_path, join=False) as ranks:
        ranks.wait_for((tmp_path / "state").exists)
        (uploader,) = helpers_of(ranks.processes[0].pid, b"ledger.buckets.remote")
        ranks.kill()
    train(url, 6, json.loads((tmp_path / "state").read_text()))
    assert not is_running(uploader)
    assert (ledger.open(url).steps, ledger.open(url).verify()) == (range(30), [])


def race(rank, init, url, environment):
    def attach(_):
        try:
            upload = Upload(url_in(url))
        except ledger.LedgerError as error:
            return str(error)
        RunDirectory.create(upload.spool, upload.holding.run_id)
        upload.publish()
        return upload

    os.environ |= environment
    hurry(lease_seconds=10.0)
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(attach, range(3)))
    return [one if isinstance(one, str) else one.close(10) for one in found]


def test_of_jobs_that_start_at_once_one_wins(store, url, tmp_path):
    with Ranks(1, race, url, store.environment | {"LEDGER_SPOOL": str(tmp_path)}, join=False) as ranks:
        found = ranks.results()[0]
    assert found.count(None) == 1
    assert sum("in use by another job" in str(one) for one in found) == 2


@only_on("s3")
def test_a_reader_fetches_only_what_it_needs(store, url, run):
    """The run has 100 attempts and 1,100 files, which take two pages of a listing. Most are stand-ins, never read."""
    state = train(run, 3)[1]
    directory = RunDirectory.open(run)
    first = read_attempt(directory, 0)
    for number in range(1, 99):
        parent = Parent(directory.run_id, number - 1, 3, 3, 0)
        write_attempt(directory, replace(first, number=number, parent=parent, first_step=3, first_serial=3))
    train(run, 30, state)
    write_attempt(directory, replace(read_attempt(directory, 99), parent=Parent(directory.run_id, 98, 3, 3, 0)))
    store.upload(run, url)
    for number in range(10, int(os.environ.get("LEDGER_TEST_FILES", 1110))):
        store.put(f"{url}/metrics/{number:06d}-a0-e0-0-s0-0-{number:016x}.arrow", b"-")
    for has_log in False, True:
        with store.requests() as to_open:
            opened = ledger.open(url)
            assert opened.steps == range(33)
        with store.requests() as for_a_step:
            assert len(opened.batches(step=1)) == 1
        with store.requests() as for_all_about_it:
            step = describe_step(opened._history, 20)
        assert step.batches[0].keys == [KEYS[index] for index in step.batches[0].indices]
        assert step.batches[0].sample_metrics
        assert any("continuation-token" in line for line in to_open) is not has_log
        assert len([line for line in to_open if "list-type" not in line]) <= 10, to_open
        assert len(for_a_step) == (1 if has_log else 2), "a copy of a folder has the peeks as files of their own"
        assert len(for_all_about_it) == 3, "the logged values, the list of lookups, and the keys"
        print(f"log: {has_log}; {len(to_open)} requests, {sum('list-type' in one for one in to_open)} lists")
        if not has_log:
            with pytest.raises(SystemExit):
                main(["recover", url])


def test_a_resume_waits_for_the_bucket_to_take_its_parent(store, url):
    state = train(url, 5)[1]
    with told(), ledger.record(plain(), url, seed=1, keys=KEYS, local=True) as loader:
        with ThreadPoolExecutor(1) as pool, store.outage():
            load = pool.submit(loader.load_state_dict, state)
            assert not wait([load], 2.5).done
        assert read_attempt(RunDirectory.open(url), 1).parent.step == 5


def test_a_copy_leaves_the_spool_alone_and_a_cleaner_does_no_harm(store, url, run, tmp_path):
    state = train(url, 5)[1]
    store.upload(store.download(url, tmp_path / "copy"), f"{url}-copy")
    with ledger.record(plain(), url, seed=1, keys=KEYS) as loader:
        loader.load_state_dict(state)
        take(loader, 19)
        spool = upload_of(loader).spool
        left = shutil.copytree(spool, tmp_path / "left")
        for name in "attempts/000000.json", "ledger.json", "uploaded.json":
            (spool / name).unlink()
        wait_for((spool / "uploaded.json").exists, "the files to be written again")
        take(loader, 6)
    shutil.move(left, spool.parent.mkdir() or spool)  # as a killed job leaves it
    train(f"{url}-copy", 1, state)
    assert spool.exists()
    assert len(ledger.open(f"{url}-copy").attempts) == 2
    train(run, 30)
    assert answers(url) == answers(run)


@pytest.mark.parametrize("kind", ["refuses", "hangs"])
def test_start_up_waits_out_an_outage(store, url, kind):
    with ThreadPoolExecutor(1) as pool, store.outage(kind):
        job = pool.submit(train, url, 2, seeding="off")
        assert not wait([job], 2.5).done
    assert len(job.result()[0]) == len(ledger.open(url).batches()) == 2


@pytest.mark.parametrize("refused", [".claim", "writers", "attempts", ".entry", ".arrow", "ledger.json"])
def test_start_up_survives_a_refusal_of_any_kind_of_request(store, url, run, refused):
    state = train(url, 3)[1]
    with store.refusing(refused, times=5), told():
        train(url, 3, state)
    train(run, 6)
    assert answers(url) == answers(run)


def test_start_up_gives_up_at_its_deadline(store, url, monkeypatch):
    monkeypatch.setenv("LEDGER_TIMEOUT", "1")
    with store.outage(), pytest.raises(ledger.LedgerError, match=r"Cannot list .*Unavailable"):
        train(url, 1)


def test_the_spool_of_a_job_that_published_nothing_is_removed_whatever_its_id(url, tmp_path):
    with ledger.record(plain(), url, local=True) as loader:
        spool = upload_of(loader).spool
    for own_id in "0" * 16, "f" * 16:  # each has the generation that the next job gets
        (left := spool.with_name(f"000001-{own_id}")).mkdir(parents=True)
        (left / "starting").touch()
    train(url, 1)
    assert not os.listdir(tmp_path / "spool")


def test_the_spool_is_private(url, tmp_path, monkeypatch, request):
    monkeypatch.delenv("LEDGER_SPOOL")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr("tempfile.tempdir", None)
    request.addfinalizer(partial(os.umask, os.umask(0o022)))
    (default := tmp_path / f"ledger-spool-{os.getuid()}").mkdir()  # as release 0.2.0 has left it
    for root in default, tmp_path / "chosen":
        with told(), ledger.record(plain(), url, keys=KEYS) as loader:
            take(loader, 2)
            assert [path.stat().st_mode & 0o777 for path in root.iterdir()] == [0o700]
        monkeypatch.setenv("LEDGER_SPOOL", str(tmp_path / "chosen"))
    assert default.stat().st_mode & 0o777 == 0o700


def test_a_run_opens_after_the_main_thread_has_ended(url):
    train(url, 3)
    program = f"import atexit, ledger; ledger.open({url!r}); atexit.register(lambda: print(ledger.open({url!r}).steps))"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60)
    assert (done.stdout, done.stderr) == ("range(0, 3)\n", "")
