"""`ledger run` stands between a job and whoever starts it, and neither may notice."""

import os
import pty
import shutil
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch
from torch.utils.data import DataLoader

import ledger
from tests.helpers.trainer_jobs import DEADLINE, ROOT, environment, script, wait_for
from tests.helpers.watched_jobs import Augmented, Net, learn, loader_of, seed_all, trained, watching

RUN = [sys.executable, "-m", "ledger", "run", "run", "--"]
SECRET = "hunter2-hunter2"


def finish(folder, *command, given=None, **variables):
    options = {"capture_output": True, "text": True, "timeout": DEADLINE, "input": given}
    return subprocess.run([*RUN, *command], cwd=folder, env=environment(**variables), **options)


def test_the_words_the_streams_and_the_status_pass_through(tmp_path):
    words = ["$HOME; touch made", "--help", "--", "*", "--replay"]
    code = "import sys; print(sys.argv[1:], input()); sys.exit(7)"
    ended = finish(tmp_path, "python", "-c", code, *words, given="typed\n")
    assert (ended.returncode, ended.stdout) == (7, f"{words} typed\n")
    assert "Nothing was recorded. No Python with index-ledger imported torch" in ended.stderr
    assert list(tmp_path.iterdir()) == []


def test_a_process_without_torch_loads_nothing_and_runs_its_own_sitecustomize(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import os; os.environ['OWN'] = 'has run'")
    code = "import os, sys; print(os.environ['OWN'], sorted(sys.modules), sys.path)"
    paths = f"{tmp_path}{os.pathsep}{ROOT}"
    plain = subprocess.check_output(["python", "-c", code], env=environment(PYTHONPATH=paths), text=True)
    assert finish(tmp_path, "python", "-c", code, PYTHONPATH=paths).stdout == plain


def test_a_command_that_is_not_there(tmp_path):
    ended = finish(tmp_path, "no-such-command")
    assert (ended.returncode, ended.stderr) == (127, "ledger: Cannot run no-such-command: No such file or directory.\n")


def test_without_a_command_or_a_run_to_replay(command, tmp_path):
    assert "after two dashes" in command("run", tmp_path, status=2).err
    assert "missing" in command("run", tmp_path, "--replay", tmp_path / "missing", "--", "true", status=2).err


def test_a_run_that_cannot_be_written_does_not_stop_the_job(tmp_path):
    (tmp_path / "run").touch()
    ended = finish(tmp_path, "echo", "trained")
    assert (ended.returncode, ended.stdout) == (0, "trained\n")
    assert "The job runs without being recorded." in ended.stderr


COUNTING = """
import os, signal, sys, time
for number in signal.SIGINT, signal.SIGTERM, signal.SIGUSR1:
    signal.signal(number, lambda number, _: print("got", number, flush=True))
signal.signal(signal.SIGUSR2, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
print("ready", os.getpid(), flush=True)
time.sleep(100)
"""


def test_each_signal_arrives_once_and_the_end_is_the_jobs(tmp_path):
    with script(tmp_path, [*RUN, "python", "-c", COUNTING]) as job:
        wait_for(lambda: "ready" in job.output, "the job")
        sent = [(os.kill, signal.SIGTERM), (os.killpg, signal.SIGINT), (os.killpg, signal.SIGUSR1)]
        for send, number in sent:
            send(job.process.pid, number)
            wait_for(lambda number=number: f"got {number}" in job.output, "the signal")
        os.kill(job.process.pid, signal.SIGUSR2)
        assert job.wait() == -signal.SIGKILL
    assert [line for line in job.output.splitlines() if "got" in line] == [f"got {number}" for _, number in sent]


def test_signals_that_the_command_handles_late_and_at_once_are_not_repeated(tmp_path):
    with script(tmp_path, [*RUN, "python", "-c", COUNTING]) as job:
        wait_for(lambda: "ready" in job.output, "the job")
        job.process.send_signal(signal.SIGSTOP)  # as on a machine under load
        for number in signal.SIGINT, signal.SIGUSR1:
            os.killpg(job.process.pid, number)
            wait_for(lambda number=number: f"got {number}" in job.output, "the signal")
        time.sleep(1.5)
        job.process.send_signal(signal.SIGCONT)
        job.process.send_signal(signal.SIGUSR2)
        assert job.wait() == -signal.SIGKILL
    assert job.output.count("got") == 2


def test_a_signal_to_the_commands_children_does_not_hide_a_later_one_to_itself(tmp_path):
    with script(tmp_path, [*RUN, "python", "-c", COUNTING]) as job:
        wait_for(lambda: "ready" in job.output, "the job")
        for child in psutil.Process(job.process.pid).children():
            child.terminate()
        time.sleep(3)
        job.process.terminate()
        wait_for(lambda: job.output.count("got") == 2, "both signals")
        job.process.send_signal(signal.SIGUSR2)
        assert job.wait() == -signal.SIGKILL


def test_to_kill_the_command_kills_the_job(tmp_path):
    with script(tmp_path, [*RUN, "python", "-c", COUNTING]) as job:
        wait_for(lambda: "ready" in job.output and job.output.endswith("\n"), "the job")
        process = psutil.Process(int(job.output.split()[1]))
        job.process.kill()
        wait_for(lambda: not process.is_running() or process.status() == psutil.STATUS_ZOMBIE, "the job's end")


def test_the_job_has_the_terminal(tmp_path):
    ours, theirs = pty.openpty()
    command = [*RUN, "python", "-c", "import os; open('answer', 'w').write(str([*map(os.isatty, range(3))]))"]
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    subprocess.run(command, cwd=tmp_path, env=environment(), timeout=DEADLINE, check=True, **streams)
    os.close(ours), os.close(theirs)
    assert (tmp_path / "answer").read_text() == "[True, True, True]"


PRIVATE = f"""
import torch
texts = ["{SECRET} " + str(index) for index in range(4)]
weight = torch.ones(1, requires_grad=True)
for batch in torch.utils.data.DataLoader(texts, 2):
    (weight * len(batch)).sum().backward()
"""


def test_no_content_and_no_secret_goes_into_the_run(tmp_path):
    ended = finish(tmp_path, "python", "-c", PRIVATE, f"--token={SECRET}", HF_TOKEN=SECRET, MASTER_ADDR=SECRET)
    assert trained(ledger.open(tmp_path / "run")) == [(0, [0, 1]), (1, [2, 3])]
    assert SECRET not in ended.stderr
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()]


def test_a_job_without_a_loader_is_told_so(tmp_path):
    assert "The job iterated over no DataLoader" in finish(tmp_path, "python", "-c", "import torch").stderr


def test_another_torch_than_expected(tmp_path):
    (tmp_path / "torch.py").write_text("")
    ended = finish(tmp_path, "sh", "-c", "python -c 'import torch' && python -c 'import torch; print(1)'")
    assert (ended.returncode, ended.stdout) == (0, "1\n")
    assert ended.stderr.count("Recording has stopped, and the job goes on without it.") == 1
    assert "Recording failed, as the message above says." in ended.stderr


def fail(*_, **__):
    raise RuntimeError("a fault of the ledger's")


FAULTS = [
    "tap.small_digest_of",
    "watcher.Watcher.open_pass",
    "rows.encode_batch",
    "timeline.Timeline.backward",
    "timeline.Timeline.step",
    "timeline.Timeline.run_out",
    "checkpoints.mark_of",
    "origins.Origins.standing",
]


def with_fault(rank, path, fault, workers):
    seed_all(0)
    net, patch, said = Net(), pytest.MonkeyPatch(), path and path.with_name("said")
    optimizer, loader = net.optimizer(), loader_of(num_workers=workers)
    with watching(path, must_last=False):
        for epoch in range(3):
            if epoch == 1 and path:
                patch.setattr(f"ledger.watching.{fault}", fail)
                patch.setattr(sys, "stderr", said.open("w"))
            for batch in loader:
                learn(net, optimizer, batch)
            torch.save(net.state_dict(), os.devnull if path is None else path.with_name("checkpoint"))
    return net.outcome(), said and said.read_text()


@pytest.mark.parametrize(("fault", "workers"), [*((fault, 0) for fault in FAULTS), (FAULTS[0], 1), (FAULTS[2], 1)])
def test_a_hook_that_fails_says_so_once_and_stands_aside(launch, run, fault, workers):
    [(plain, _)], [(watched, said)] = (launch(1, with_fault, path, fault, workers) for path in (None, run))
    assert watched == plain
    assert said.count("ledger: ") == said.count("a fault of the ledger's") == 1
    assert trained(ledger.open(run))[:9] == plain["fed"][:9]
    assert "recording failed on rank 0" in str(ledger.open(run).verify())


def losing_the_disk(rank, path, how):
    net, patch = Net(), pytest.MonkeyPatch()
    optimizer = net.optimizer()

    def is_full(*_):
        raise OSError(28, "No space left on device")

    for batch in DataLoader(Augmented(), 3):
        if net.steps == 3 and how == "removed":
            shutil.rmtree(path, ignore_errors=True)  # the ledger may be writing a file again already
        elif net.steps == 3:
            patch.setattr(os, "write", is_full)
        if net.steps == 6:
            patch.undo()
        learn(net, optimizer, batch)
    return net.fed


@pytest.mark.parametrize("how", ["full", "removed"])
def test_the_job_and_its_record_outlast_trouble_with_the_disk(watch, run, how):
    [fed] = watch(run, 1, losing_the_disk, run, how)
    assert len(fed) == 9
    assert trained(ledger.open(run)) == fed


RELAUNCHED = """
import sys, torch
weight = torch.load("last")["weight"] if "resume" in sys.argv else torch.ones(1, requires_grad=True)
for batch in () if "test" in sys.argv else torch.utils.data.DataLoader(range(6), 2):
    (weight * batch).sum().backward()
list(torch.utils.data.DataLoader(range(4), 2))
torch.save({"weight": weight}, "last")
"""


def test_the_last_lines_say_what_this_launch_has_added(tmp_path):
    launches = [], ["resume"], ["resume", "test"], []
    first, resumed, tested, anew = (finish(tmp_path, "python", "-c", RELAUNCHED, *words).stderr for words in launches)
    assert "Recorded steps 0 to 2 of the loader train" in first
    assert "Attempt" not in first + tested
    assert "Recorded steps 3 to 5 of the loader train" in resumed
    assert "Attempt 2 went on from step 3 of attempt 0." in resumed
    assert "of the loader range-4 (range of 4 samples) on 1 rank" in tested
    assert "The job did not train on it." in tested
    assert "began a history of its own. For the one before it, add --attempt 2." in anew
