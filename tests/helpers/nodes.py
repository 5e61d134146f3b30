"""Nodes with networks of their own, on one machine. Their host names map to loopback, as Debian has it."""

import subprocess
from contextlib import contextmanager
from functools import cache

import pytest

from tests.helpers.trainer_jobs import DEADLINE, script, wait_for

_ISOLATED = ["unshare", "--net", "--uts", "--mount"]
FIRST = [*_ISOLATED, "--user", "--map-root-user"]
SPARE = "ip link add name spare type veth; ip address add 10.8.0.1/24 dev spare; ip link set spare up"
_AWAIT_WIRE = "until ip link show wire >/dev/null 2>&1; do sleep 0.05; done"


@cache
def _has_namespaces():
    probe = "ip link add type veth && nsenter -V && mount --bind /etc/hosts /etc/hosts"
    return not subprocess.run(["env", *FIRST, "sh", "-c", probe], capture_output=True, timeout=DEADLINE).returncode


@contextmanager
def machine(folder, number, enter, wiring, command, **variables):
    """Run the command on a node at 10.9.0.1 or 10.9.0.2, which has its number in `NODE`."""
    if not _has_namespaces():
        pytest.skip("needs Linux's user and network namespaces, and iproute2")
    (folder := folder / f"node{number}").mkdir()
    other = 1 - number
    (folder / "hosts").write_text(f"127.0.0.1 localhost\n127.0.1.1 node{number}\n10.9.0.{other + 1} node{other}\n")
    boot = f"""
        hostname node{number}; mount --bind hosts /etc/hosts; ip link set lo up; touch booted
        {wiring}
        ip address add 10.9.0.{number + 1}/24 dev wire; ip link set wire up
        exec "$@"
    """
    command = [*enter, "sh", "-ec", boot, "sh", *command]
    with script(folder, command, NODE=number, HOSTNAME=f"node{number}", **variables) as job:
        wait_for(lambda: (folder / "booted").exists() or not job.alive(), "the namespaces")
        yield job


def run_on_two_nodes(folder, command, first_wiring="true", **variables):
    """The command must succeed on both. They work in `node0` and `node1` of that folder."""
    with machine(folder, 0, FIRST, f"{first_wiring}; {_AWAIT_WIRE}", command, **variables) as first:
        beside = ["nsenter", f"--target={first.process.pid}", "--user", "--preserve-credentials", *_ISOLATED]
        wiring = f"{SPARE}; ip link add name wire type veth peer name wire netns {first.process.pid}"
        with machine(folder, 1, beside, wiring, command, **variables) as second:
            assert second.wait() == 0, first.output + second.output
            assert first.wait() == 0, first.output + second.output
