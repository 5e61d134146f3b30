"""The scripts in launch/, with real torchrun agents on loopback."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import ledger
from tests.helpers.audited_jobs import findings
from tests.helpers.nodes import FIRST, SPARE, machine, run_on_two_nodes
from tests.helpers.trainer_jobs import DEADLINE, ROOT, SMALL, Gate, history, script, train, wait_for

LAUNCH = ROOT / "launch"


def test_the_demo_restarts_by_itself_and_ends_with_equal_weights(tmp_path):
    # As many samples as the digits, without importing scikit-learn in eight more ranks.
    with script(tmp_path, [sys.executable, LAUNCH / "demo.py", "data=synthetic", "data.samples=1797"]) as demo:
        assert demo.wait() == 0, demo.output
    endings = re.findall(r"finished at step 342, weights sha256 (\w+)", demo.output)
    assert endings == endings[:1] * 3 != []
    assert re.search(r"kill -9 .*resuming from step [1-9]", demo.output, re.DOTALL)
    plain, watched = re.findall(r"finished, weights sha256 (\w+)", demo.output)
    assert plain == watched
    assert " 1234" in demo.output.partition("$ ledger step runs/demo/watched")[2].partition("==")[0]
    killed = tmp_path / "runs/demo/killed"
    assert history(killed) == history(tmp_path / "runs/demo/undisturbed")
    assert not ledger.open(killed).verify()
    assert findings(killed) == []

    step, answer = re.search(r"at step (\d+), when it was killed\?(.*)When was", demo.output, re.DOTALL).groups()
    (indices,) = ledger.open(killed).batches(step=int(step), rank=1)["indices"].to_pylist()
    assert set(indices) <= {int(number) for number in re.findall(r"\d+", answer)}


def test_a_job_outlives_a_node(tmp_path, port):
    folders = [tmp_path / "node0", tmp_path / "node1"]
    for folder in folders:
        folder.mkdir()
    gates = [Gate(folder, 7) for folder in folders]
    command = [LAUNCH / "several_nodes.sh", "run_dir=run", *SMALL]
    job = {"HEAD": "127.0.0.1", "PORT": port, "NODES": "1:2", "RANKS": 1}
    job["RDZV_CONF"] = "last_call_timeout=10,keep_alive_interval=1,keep_alive_max_attempt=6"
    # Node 1 starts first: its lower process id would make it rank 0, were that left to torchrun.
    with (
        script(folders[1], command, NODE=1, **job) as other,
        script(folders[0], command, NODE=0, **job) as head,
    ):
        assert list(gates[0].pids(1, head.alive)) == [0]
        rank_1 = gates[1].pids(1, other.alive)[1]
        other.process.kill()
        os.kill(rank_1, signal.SIGKILL)
        gates[0].open()
        assert head.wait() == 0, head.output
    assert "resuming from step 5\n" in head.output
    assert not (folders[1] / "run/checkpoints").exists()

    run = folders[0] / "run"
    recover = [sys.executable, "-m", "ledger", "recover", run, folders[1] / "run"]
    subprocess.run(recover, check=True, timeout=DEADLINE)
    recorded = ledger.open(run)
    assert not recorded.verify()
    assert recorded.seen().tolist() == [2] * 96
    assert [row["rank"] for row in history(run)] == [0, 1] * 5 + [0] * (14 + 24)
    assert ledger.open(run, attempt=0).batches(rank=1)["step"].to_pylist() == list(range(8))


SEVERAL_NODES = [LAUNCH / "several_nodes.sh", "run_dir=run", *SMALL]
TWO_NODES = {"NODES": 2, "RANKS": 1, "RESTARTS": 0}


@pytest.mark.parametrize(("head", "more"), [("node0", "true"), ("10.9.0.1", SPARE)], ids=["name", "address"])
def test_nodes_whose_names_map_to_loopback_train_together(tmp_path, head, more):
    run_on_two_nodes(tmp_path, SEVERAL_NODES, more, HEAD=head, **TWO_NODES)
    recorded = ledger.open(tmp_path / "node0/run")
    assert [process.host for process in recorded.attempts[0].processes] == ["node0", "node1"]
    assert recorded.seen().tolist() == [2] * 96


def test_a_node_that_cannot_tell_its_interface_says_so(tmp_path):
    wiring = f"{SPARE}; ip link add name wire type veth"
    with machine(tmp_path, 0, FIRST, wiring, SEVERAL_NODES, HEAD="node0", **TWO_NODES) as job:
        assert job.wait() == 2
    assert "found: spare, wire). Set GLOO_SOCKET_IFNAME" in job.output


STAND_INS = {
    "srun": 'echo $$ > step.pid; SLURM_NODEID=0 exec "$@"',
    "scancel": 'echo "$@" > scancel.called; kill -TERM "$(cat step.pid)"',
    "scontrol": '[ "$1" = show ] && printf "127.0.0.1\\nunused\\n" || echo "$@" > scontrol.called',
}


def slurm(folder):
    """A one-node allocation, with small scripts in place of Slurm's commands."""
    (folder / "launch").symlink_to(LAUNCH)
    (folder / "bin").mkdir()
    for name, body in STAND_INS.items():
        (folder / "bin" / name).write_text(f"#!/bin/sh\n{body}\n")
        (folder / "bin" / name).chmod(0o755)
    path = os.pathsep.join([str(folder / "bin"), os.path.dirname(sys.executable), os.environ["PATH"]])
    return {"PATH": path, "SLURM_JOB_NODELIST": "node[0-1]", "SLURM_JOB_NUM_NODES": 1, "SLURM_JOB_ID": 77}


def test_at_the_time_limit_torchrun_gets_sigterm_and_the_trainer_saves(tmp_path, port):
    gate = Gate(tmp_path, 6)
    command = [LAUNCH / "slurm.sh", "run_dir='a run'", *SMALL, "workers=2", "accumulate=2", "epochs=50"]
    with script(tmp_path, command, RANKS=1, PORT=port, **slurm(tmp_path)) as job:
        pid = gate.pids(1, job.alive)[0]
        grace = re.search(r"TORCH_ELASTIC_SHUTDOWN_TIMEOUT=(\d+)", Path(f"/proc/{pid}/environ").read_text())
        reserved = re.search(r"--signal=B:USR1@(\d+)", (LAUNCH / "slurm.sh").read_text())
        assert 0 < int(reserved[1]) - int(grace[1]) <= 30, "torchrun must give the ranks most of the reserved time"
        job.process.send_signal(signal.SIGUSR1)
        wait_for(lambda: f"Sending process {pid} closing signal SIGTERM" in job.output, "torchrun's signal")
        gate.open()
        assert job.wait() == 0, job.output
    assert (tmp_path / "scancel.called").read_text() == "--signal=TERM 77.0\n"
    assert (tmp_path / "scontrol.called").read_text() == "requeue 77\n"
    # torchrun announces the signal just before it sends it, so the step is the next one or soon after.
    step = int(re.search(r"stopped by SIGTERM at step (\d+),", job.output)[1])
    assert (tmp_path / f"a run/checkpoints/step-{step:08d}.pt").exists()
    assert ledger.open(tmp_path / "a run").steps == range(step)


def test_a_replay_that_runs_out_of_time_is_not_requeued(tmp_path, port):
    train(tmp_path, "run_dir=a", *SMALL)
    gate = Gate(tmp_path, 6)
    with script(tmp_path, [LAUNCH / "slurm.sh", "replay=a"], RANKS=1, PORT=port, **slurm(tmp_path)) as job:
        pid = gate.pids(1, job.alive)[0]
        job.process.send_signal(signal.SIGUSR1)
        wait_for(lambda: f"Sending process {pid} closing signal SIGTERM" in job.output, "torchrun's signal")
        gate.open()
        assert job.wait() != 0, job.output
    assert not (tmp_path / "scontrol.called").exists()
    assert re.search(r"stopped by SIGTERM at step \d+.*The replay ran out of time.*start=", job.output, re.DOTALL)


def test_a_step_that_finishes_at_the_time_limit_is_not_requeued(tmp_path):
    variables = slurm(tmp_path)
    (tmp_path / "bin/srun").write_text("#!/bin/sh\nkill -USR1 $PPID\nuntil [ -e cancelled ]; do sleep 0.05; done\n")
    (tmp_path / "bin/scancel").write_text("#!/bin/sh\ntouch cancelled\n")
    with script(tmp_path, [LAUNCH / "slurm.sh", "run_dir=a"], **variables) as job:
        assert job.wait() == 0, job.output
    assert not (tmp_path / "scontrol.called").exists()


def test_a_failed_slurm_step_fails_the_job(tmp_path):
    variables = slurm(tmp_path)
    (tmp_path / "bin/srun").write_text("#!/bin/sh\nexit 9\n")
    with script(tmp_path, [LAUNCH / "slurm.sh", "run_dir=a"], **variables) as job:
        assert job.wait() == 9
    assert not (tmp_path / "scontrol.called").exists()


def test_several_nodes_names_what_is_missing(tmp_path):
    with script(tmp_path, [LAUNCH / "several_nodes.sh"], HEAD="127.0.0.1", NODES=2, NODE="") as job:
        assert job.wait() != 0
    assert "set NODE to the number of this node" in job.output
