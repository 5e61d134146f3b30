"""The soak's rounds with a bucket. Each node has a spool, any node can be rank 0's, and a kill can wipe disks.

All through a round, a reader checks that the run never has less than before, and that no rank's batches have a hole.
"""

import os
import random
import re
import shutil
import signal
import time
import warnings
from collections import Counter
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial

import pytest

import ledger
from ledger.format.spooled_storage import read_uploaded
from ledger.loader.mixin import session_of
from ledger.recording.options import OPTIONS
from ledger.recording.recovery import recover
from tests.helpers import soak
from tests.helpers.fault_jobs import Job, journals_in, launch, wait_until
from tests.helpers.stores import Server
from tests.helpers.troubles import Troubles, freeze, helpers_of, is_running, signal_all
from tests.helpers.watching import Watcher

NODES = range(3)
UPLOADER = b"ledger.buckets.remote"
_PUTS = ".entry", ".entry", ".arrow", ".claim"
_OPTIONS = {"upload_seconds": 0.1, "lease_seconds": 2.0, "linger_seconds": 20.0}


def _comes_true(condition, seconds=0.6):
    with suppress(AssertionError):
        wait_until(condition, seconds)
    return condition()


@dataclass(frozen=True)
class BucketJob(Job):
    """A node's directory is its LEDGER_SPOOL."""

    url: str = ""
    environment: dict[str, str] | None = None
    is_last: bool = False
    is_purged: bool = False
    """Whether its spools are removed while it trains. Its segments then stay open for a while, as a real job's do."""

    @property
    def run(self):
        return self.url

    def record(self, rank, **options):
        os.environ |= self.environment | {"LEDGER_SPOOL": str(self.directory(self.nodes[rank]))}
        OPTIONS.segment_bytes *= 30 if self.is_purged else 1
        options |= {"keys": self.keys, "resume": "adapt"} if self.keys else {}
        loader = ledger.record(self.plain(rank), self.url, accumulate=self.accumulate, **options)
        soak.mark(self, f"attempt-{session_of(loader).writer.recording.attempt}-of").touch()
        return loader

    def attempts(self):
        """Those of this launch and the earlier ones that got through start-up."""
        marks = (path.name.split("-") for path in self.home.glob("attempt-*"))
        return sorted(int(attempt) for _, attempt, _, launch in marks if int(launch) <= self.launch)

    def count_files(self):
        return len(list((self.home / "bucket").rglob("*.arrow")))


def train(rank, job):
    for name, value in _OPTIONS.items():
        setattr(OPTIONS, name, value)
    warnings.filterwarnings("ignore", "(?s).*(until the bucket takes it|The upload to .* has caught up)")
    warnings.filterwarnings("ignore", ".* holds batches that .* lacks")  # the round ends with that `recover`
    warnings.filterwarnings("ignore", "(?s).* Start-up goes on trying")
    warnings.filterwarnings("ignore", ".* was removed by another program")
    epoch_seconds = 0 if job.is_last else 2.0  # so that no job ends while its kill waits for a put
    soak.train(rank, job, pause=epoch_seconds * job.batch_size * len(job.nodes) / max(job.size, 60))


class BucketTroubles(Troubles):
    """Outages come at any time, and the rest once training has begun."""

    def __init__(self, ranks, seed, job, server, wipe):
        super().__init__(ranks, seed, most_pause=1.5)
        self._job, self._server, self._wipe = job, server, wipe

    def _kinds(self):
        if not self._job.notes(0):
            return [self._refuse, self._hang, *[lambda: "calm spells in start-up"] * 8]
        # With the uploader dead, nothing has the complete segments of a removed spool.
        more = [self._purge] if self._job.is_purged else [self._kill_uploader, self._pause_uploader, self._kill_in_put]
        return [self._refuse, self._hang, *more]

    def _purge(self):
        self._wipe(self._job, [self._rng.choice(self._job.nodes)])
        return "spools removed under a live job"

    def _kill_in_put(self):
        with self._server.holding(self._rng.choice(_PUTS), arrives=self._rng.random() < 0.7) as is_held:
            if not _comes_true(is_held):
                return "puts that did not come"
            self._kill_uploader()
            self._over.wait(self._rng.uniform(0, 1.5))
        return "uploaders killed within a put"

    def _outage(self, kind):
        with self._server.outage(kind):
            self._over.wait(self._rng.uniform(0, 1.5))
        return f"outages: the bucket {kind}"

    def _refuse(self):
        return self._outage("refuses")

    def _hang(self):
        return self._outage("hangs")

    def _kill_uploader(self):
        if soak.mark(self._job, "close").exists() and self.made["uploaders killed"]:
            return "uploaders spared"  # `close` gives up, with a warning, if each is killed as it starts
        os.kill(helpers_of(self._pids[0], UPLOADER)[0], signal.SIGKILL)
        return "uploaders killed"

    def _pause_uploader(self):
        os.kill(pid := helpers_of(self._pids[0], UPLOADER)[0], signal.SIGSTOP)
        self._over.wait(self._rng.uniform(0, 0.5))
        os.kill(pid, signal.SIGCONT)
        return "processes paused"


class Round:
    """One run, which is killed several times and then ends."""

    def __init__(self, server, seed):
        self.figures, self._server, self._rng = Counter(rounds=1), server, random.Random(seed)
        self.wiped_attempts = set()
        self._survivors = []
        """Uploaders and helpers that have outlived their job. The next launch does not wait for them."""

    def placed(self, job):
        job, turn = soak.reshaped(job, self._rng), self._rng.choice([0, 0, 1, 2])
        nodes = tuple((node + turn) % len(NODES) for node in job.nodes)
        return replace(job, nodes=nodes, is_purged=not job.keys and self._rng.random() < 0.25)

    @contextmanager
    def troubled(self, job, ranks):
        with (
            Troubles(ranks, self._rng.random(), most_pause=2.5) as usual,
            BucketTroubles(ranks, self._rng.random(), job, self._server, self._wipe) as more,
        ):
            yield
        self.figures.update(usual.made + more.made)

    def kill(self, job):
        rng, everyone = self._rng, range(len(job.nodes))
        victims, due, delay, grace = soak.aim(job, rng)
        # The rest of a changed epoch is worked out from its whole record, so those rounds keep their disks.
        lost = () if job.keys else rng.choice([(), (), NODES, NODES, [job.nodes[0]], [rng.choice(job.nodes)]])
        kills_all, outage = rng.random() < 0.4, rng.choice([None, None, None, "refuses", "hangs"])
        delay += 0 if outage or rng.random() < 0.5 else rng.uniform(0, 0.3)
        with launch(job, train) as ranks, ExitStack() as during:
            with self.troubled(job, ranks):
                wait_until(lambda: time.sleep(0.02) or due() or any(map(ranks.settled, everyone)), 90)
                time.sleep(delay)
            if in_outage := bool(outage and job.notes(0)):
                during.enter_context(self._server.outage(outage))
                time.sleep(grace)
            holds_put = not outage and rng.random() < 0.6
            is_held = holds_put and during.enter_context(self._server.holding(rng.choice(_PUTS), rng.random() < 0.7))
            in_put = is_held and _comes_true(is_held)
            if any(map(ranks.settled, everyone)):
                during.close()
                ranks.results()
                return
            self.figures.update(["kills", f"kills in {soak.phase_of(job)}"])
            self.figures["kills during an outage"] += in_outage
            self.figures["kills within a put"] += in_put
            pids = [process.pid for process in ranks.processes]
            if not kills_all:
                self._kill_ranks([pids[victim] for victim in victims])
                time.sleep(grace)  # a launcher takes a moment to stop the others
                self._kill_ranks(pids)
            else:
                signal_all(family := freeze(*pids), signal.SIGKILL)
                wait_until(lambda: not any(map(is_running, family)))
                self.figures["kills of the uploader too"] += 1
            ranks.kill()
            self._count_uploads(job)
            has_uploader = any(map(is_running, self._survivors))
            self.figures["spools removed under a live uploader"] += has_uploader and job.nodes[0] in lost
            self._wipe(job, lost)
        self.figures["launches while an uploader lives on"] += any(map(is_running, self._survivors))

    def _count_uploads(self, job):
        """These figures show that the uploader got as far as it does in a long run."""
        for spool in sorted(job.directory(job.nodes[0]).glob("*/*"))[-1:] if job.notes(0) else ():
            own = [name for name in read_uploaded(spool) if f"-a{job.attempts()[-1]}-" in name]
            self.figures["files evicted before a kill"] += sum(not (spool / name).exists() for name in own)

    def _kill_ranks(self, pids):
        family = freeze(*pids)
        beside = [one for pid in pids for one in helpers_of(pid) + helpers_of(pid, UPLOADER)]
        spared = [*beside, *(one for pid in beside for one in helpers_of(pid, b""))]
        signal_all(spared, signal.SIGCONT)
        signal_all([pid for pid in family if pid not in spared], signal.SIGKILL)
        self._survivors += spared

    def wait_for_survivors(self):
        wait_until(lambda: not any(map(is_running, self._survivors)))
        self._survivors = []

    def _wipe(self, job, nodes):
        for disk in filter(os.path.exists, map(job.directory, nodes)):
            names = (re.search(r"\ba(\d+)-[ep]", name) for _, _, files in os.walk(disk) for name in files)
            self.wiped_attempts |= {int(name[1]) for name in names if name} | set(job.attempts()[-1:])
            shutil.rmtree(disk, ignore_errors=True)
            self.figures["disks wiped"] += 1

    def recover(self, job, nodes):
        """Returns whether those nodes had anything left."""
        self.wait_for_survivors()
        spools = [path.parent for node in nodes for path in job.directory(node).glob("*/*/*")]
        spools = [spool for spool in sorted(set(spools)) if journals_in(spool) or any(spool.glob("*/*-a*.arrow"))]
        assert not spools or not job.attempts() or recover(job.url, spools).problems == []
        return bool(spools)


def play(server, home, seed, kills):
    """Returns the launches, what stands behind the last, those that had something on a lost disk, and figures."""
    rng, one = random.Random(f"data {seed}"), Round(server, seed)
    url, size = f"{server.new_bucket()}/run", rng.randint(60, 200)
    keys = tuple(f"first-{number}" for number in range(size)) if seed % 3 == 2 else None
    job = one.placed(BucketJob(home, size=size, epochs=5, keys=keys, url=url, environment=server.environment))
    launches = []
    with ExitStack() as stack:
        stack.callback(server.download, url, home / "bucket")  # for whoever looks into a round that fails
        reader = stack.enter_context(Watcher(server, url, pause=0.2))
        for _ in range(kills):
            one.kill(job)
            launches.append((job, job.attempts()))
            job = one.placed(job.next())
            if job.keys:
                one.recover(job, set(NODES) - {job.nodes[0]})
                job = soak.with_other_data(job, rng) if rng.random() < 0.7 else job
        job = replace(job, is_purged=False, is_last=True)
        behind = (job.saved() or {"behind": []})["behind"]
        with launch(job, train) as ranks, one.troubled(job, ranks):
            ranks.results()
        launches.append((job, job.attempts()))
        assert not journals_in(job.directory(job.nodes[0])), "journals were left"
        one.figures["rounds that needed recover"] += one.recover(job, NODES)
    one.figures["views that the reader checked"] += reader.views
    new = [set(after) - set(before) for (_, before), (_, after) in zip([(job, []), *launches], launches, strict=False)]
    wiped = {number for number, attempts in enumerate(new) if attempts & one.wiped_attempts}
    one.figures["launches that lost a disk"] += len(wiped)
    return launches, [*behind, [job.launch, None]], wiped, one.figures


@contextmanager
def rounds():
    """Starts the server, sets this process up to reach it, and gives the function that plays a round."""
    with closing(Server()) as server, pytest.MonkeyPatch.context() as patch:
        for name, value in (server.environment | {"LEDGER_SPOOL": str(server.folder / "spool")}).items():
            patch.setenv(name, value)
        for name, value in _OPTIONS.items():
            patch.setattr(OPTIONS, name, value)
        yield partial(play, server)
