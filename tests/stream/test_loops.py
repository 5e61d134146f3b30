"""What loops do with a stream besides iterating over it, and what streams do to loops."""

import itertools
import random
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

import ledger
from tests.helpers.streams import Buffered, Files, Forgetful, Job, Packs, Stateful, Told, as_lists, keys_in, seed_all

LONG = Job(Stateful, (300, 200), 2, noisy=False, epochs=1)


class Plain(IterableDataset):
    def __init__(self, make):
        self.make = make

    def __iter__(self):
        return iter(self.make())


def test_current_has_ordinals_and_keys(run):
    with ledger.record(Job(Packs, (3,), 2).loader(), run, accumulate=2) as loader:
        seen = [(loader.current.indices, loader.current.keys, loader.current.ends_step) for _ in loader]
        assert seen == [([0, 1], [["0/0", "0/1", "0/2"], ["0/2"]], True)]
    with ledger.record(DataLoader(Plain(lambda: range(5)), 2), run / "keyless") as loader:
        assert [(loader.current.indices, loader.current.keys) for _ in loader][1:] == [([2, 3], None), ([4], None)]
        with pytest.raises(TypeError):
            len(loader)
    with ledger.record(
        DataLoader(Plain(lambda: np.arange(3)), 2), run / "numbers", key_of=lambda one: one * 5
    ) as loader:
        assert [loader.current.keys for _ in loader] == [["0", "5"], ["10"]]


@pytest.mark.parametrize(("kind", "most_read"), [(Stateful, 2 * 26), (Files, 2 * 222), (Forgetful, 2 * 250 + 12)])
def test_only_a_sound_state_spares_reading_again(run, monkeypatch, kind, most_read):
    job, made = LONG.but(kind=kind), []
    batches, states = job.run(run)
    with ledger.record(job.loader(), run) as loader:
        monkeypatch.setattr(
            "tests.helpers.streams.sample", lambda key, _: made.append(key) or {"__key__": key, "x": torch.zeros(3)}
        )
        loader.load_state_dict(states[220])
        assert (kind is Stateful or len(made) >= 2 * 221) and len(made) <= most_read  # noqa: PT018
        assert list(loader) == batches[221:]
        assert list(loader) == batches, "the next pass starts from the snapshot"


class StatefulIterator:
    def __init__(self):
        self.at = 0

    def __iter__(self):
        return self

    def __next__(self):
        self.at += 1
        StatefulIterator.calls += 1
        return self.at

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


def test_the_state_of_an_iterator(run):
    StatefulIterator.calls = 0
    with ledger.record(DataLoader(Plain(StatefulIterator)), run) as loader:
        state = [loader.state_dict() for _ in itertools.islice(loader, 200)][-1]
    with ledger.record(DataLoader(Plain(StatefulIterator)), run) as loader:
        loader.load_state_dict(state)
        assert next(iter(loader)) == 201
    assert StatefulIterator.calls < 240


class Jittered(Stateful):
    """Its augmentation has a generator that neither its state nor the ledger holds."""

    seed = 0

    def __iter__(self):
        rng = random.Random(self.seed)
        return (one | {"y": rng.random()} for one in super().__iter__())


class Unseeded(Jittered):
    seed = None


def test_a_state_that_gives_other_content_is_not_enough(run):
    batches, states = LONG.but(kind=Jittered).run(run)
    assert LONG.but(kind=Jittered).run(run, states[99])[0] == batches[100:]
    batches, states = LONG.but(kind=Unseeded).run(run / "unseeded")
    with pytest.warns(ledger.LedgerWarning, match="other content"):
        assert keys_in(LONG.but(kind=Unseeded).run(run / "unseeded", states[99])[0]) == keys_in(batches[100:])


@pytest.mark.parametrize(("key_of", "start"), [("id", 0), ("id", 3), (None, 0), (None, 3)])
def test_a_replay_with_other_content_is_refused_unless_it_need_not_be_exact(run, key_of, start):
    def make(changed=None):
        return DataLoader(Plain(lambda: ({"id": n, "x": n + (n == changed)} for n in range(12))), 2, collate_fn=list)

    def replayed(plain, **options):
        with ledger.replay(plain, run, start=start, **options) as loader:
            return list(loader)

    with ledger.record(make(), run, key_of=key_of) as loader:
        batches = list(loader)
    assert replayed(make()) == batches[start:]
    for changed in 1, 9:
        with pytest.raises(ledger.LedgerError, match=r"other content.*pass exact=False"):
            replayed(make(changed))
        assert replayed(make(changed), exact=False) == list(make(changed))[start:]
    with ledger.record(make(9), run / "changed", key_of=key_of) as loader:
        list(loader)
    assert ledger.open(run).diff(run / "changed").step == 4


class Replaced(Files):
    def keys(self):
        return [key.replace("0/150", "new") for key in Files.keys(self)]


def test_a_stream_that_differs_is_refused_with_the_first_key(run):
    job = LONG.but(kind=Files)
    batches, states = job.run(run)
    with ledger.record(job.but(kind=Replaced).loader(), run) as loader:
        rng = torch.get_rng_state()
        with pytest.raises(ledger.LedgerError, match=r"step 75, had the key '0/150', where .* 'new'.*adapt"):
            loader.load_state_dict(states[200])
        assert ledger.open(run).steps == range(250)
        assert torch.equal(rng, torch.get_rng_state())
        assert loader.step == 0
    with pytest.raises(ledger.LedgerError, match=r"had the key '0/20', and the stream now ends"):
        job.but(lengths=(20,)).run(run, states[200])
    with pytest.raises(ledger.LedgerError, match=r"had the key '0/150'"):
        job.but(kind=Replaced).replay(run, start=70)
    with pytest.warns(ledger.LedgerWarning) as said:
        rest = job.but(kind=Replaced).run(run, states[200], resume="adapt")[0]
    assert "without the 402 keys" in str(said[0].message)
    assert "came to such a key 401 times" in str(said[1].message)
    assert keys_in(rest) == ["new", *keys_in(batches[201:])]


def test_a_stream_without_keys_is_checked_by_its_content(run):
    with ledger.record(DataLoader(Plain(lambda: range(20)), 2), run) as loader:
        state = [loader.state_dict() for _ in loader][5]
    with ledger.record(DataLoader(Plain(lambda: [0, 1, 3, 2, *range(4, 20)]), 2), run) as loader:  # noqa: SIM117
        with pytest.raises(
            ledger.LedgerError, match=r"batch 1 of epoch 0, at step 1, had other content.*load_state_dict\."
        ):
            loader.load_state_dict(state)
    with ledger.record(DataLoader(Plain(lambda: range(20)), 4), run, resume="adapt") as loader:
        with pytest.raises(ledger.LedgerError, match=r"no keys.*start_at\(epoch=1, batch=0, step=6\)"):
            loader.load_state_dict(state)
        with pytest.warns(ledger.LedgerWarning, match="joining the job anew"):
            loader.start_at(epoch=1, batch=0, step=6)
        assert (loader.epoch, loader.step, len(list(loader))) == (1, 6, 5)


@pytest.mark.parametrize(("workers", "restores"), [(0, "before"), (0, "after"), (1, "after")])
def test_a_model_that_draws_too(run, workers, restores):
    """Its draws are not the stream's, and both go on as they would have, also in the next epoch."""

    def train(state=None):
        loader, done = ledger.record(Job(Buffered, workers=workers).loader(), run), []
        for when in "before", "load", "after" if state else ():
            if state and when == restores:
                torch.set_rng_state(state[1])
            elif state and when == "load":
                loader.load_state_dict(state[0])
        for _ in range(loader.epoch, 2):
            for batch in loader:
                done.append(((batch, torch.rand(()).item()), (loader.state_dict(), torch.get_rng_state())))
        loader.close()
        return [one for one, _ in done], [state for _, state in done]

    steps, states = train()
    assert {draw for _, draw in steps}.isdisjoint(x[0] for (samples, _), _ in steps for _, x, _ in samples)
    for done in 1, 9, len(steps) // 2:
        assert train(states[done - 1])[0] == steps[done:]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stream_that_draws_nothing_leaves_the_model_its_draws(run, workers):
    def draws(loader):
        return [torch.rand(()).item() for _ in range(2) for _ in loader]

    job = Job(noisy=False, workers=workers)
    with ledger.record(job.loader(), run) as loader:
        assert draws(loader) == draws(job.loader())


@pytest.mark.parametrize("job", [Job(Buffered, workers=2, epochs=1), LONG.but(workers=2), Job(Packs, epochs=1)])
def test_exclusions_that_come_with_a_resume(run, job):
    """The sample that comes next is left out, and the later resume and the replay know from where on."""
    batches, states = job.run(run)
    at, flat = len(batches) // 2, lambda some: [key for one in keys_in(some) for key in np.atleast_1d(one)]
    bad = [flat(batches[:1])[0], flat(batches[at : at + 1])[-1], flat(batches)[-2]]
    rest, later = job.run(run, states[at - 1], exclude=bad)
    assert set(bad).isdisjoint(flat(rest))
    if job.kind is not Packs:  # a pack that was half made goes with its document
        assert sorted(flat(rest) + bad[1:]) == sorted(flat(batches[at:]))
    assert job.run(run, later[2], exclude=bad)[0] == rest[3:]
    assert job.replay(run) == batches[:at] + rest
    with pytest.warns(ledger.LedgerWarning, match="excludes nothing"):
        job.run(run, later[2], stop=0)


def test_unseen_on_a_thread_of_the_dataset(run):
    def ahead():
        with ThreadPoolExecutor(1) as pool:
            answers = [pool.submit(lambda key: time.sleep(0.002) or ledger.unseen(key), key) for key in range(9)]
            yield from ([key] for key, answer in enumerate(answers) if answer.result())

    with ledger.record(DataLoader(Plain(ahead)), run, key_of=list, exclude=[7]) as loader:
        seen = [time.sleep(0.01) or (loader.current.keys, ledger.unseen(7)) for _ in loader]
    assert seen == [([[str(key)]], True) for key in range(9) if key != 7]


def test_packs_need_unseen(run, monkeypatch):
    assert ledger.unseen("0/1")
    assert "0/1" not in str(Job(Packs).run(run, exclude=["0/1"])[0])
    monkeypatch.setattr(Packs, "asks", False)
    with pytest.raises(ledger.LedgerError, match=r"ledger.unseen"):
        Job(Packs).run(run / "other", exclude=["5/1"], stop=1)


@pytest.mark.parametrize("workers", [0, 2])
def test_skip_peek_and_rollback(run, workers):
    job = Job(Told, workers=workers, noisy=False, epochs=1)
    plain = job.plain()
    with ledger.record(job.loader(), run) as loader:
        assert list(loader.unrecorded()) == plain
        next(iter(loader))
        batches = iter(loader)
        received = [next(batches), next(batches)]
        state = loader.state_dict()
        next(batches)
        loader.load_state_dict(state)
        assert next(iter(loader)) == plain[2]
        loader.skip(3)
        for batch in loader:
            received.append(batch)
            loader.log(loss=torch.ones(len(batch[0])))
            state = loader.state_dict() if loader.step == 4 else state
    assert received == plain[:2] + plain[5:] == job.replay(run)
    assert job.run(run, state)[0] == plain[7:]
    assert ledger.open(run).skips()["batch"].to_pylist() == [2, 3, 4]


def fussy(samples):
    if any(one["__key__"] == "0/4" for one in samples):
        raise KeyError("a bad sample")
    return as_lists(samples)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_loop_that_catches_errors(run, workers):
    def make():
        seed_all(0)
        return DataLoader(Files(), 3, collate_fn=fussy, num_workers=workers)

    def survive(loader, states):
        batches, found = iter(loader), []
        while True:
            try:
                found.append(next(batches))
                states.append(getattr(loader, "state_dict", dict)())
            except KeyError:
                found.append("failed")
            except StopIteration:
                return found

    plain, states = survive(make(), []), []
    with ledger.record(make(), run) as loader:
        assert survive(loader, states) == plain
    with ledger.record(make(), run) as loader:
        loader.load_state_dict(states[5])
        assert list(loader) == plain[7:]
    assert list(ledger.replay(make(), run)) == [batch for batch in plain if batch != "failed"]


def test_a_dataset_that_fills_one_buffer_again_and_again(run):
    def refilled():
        buffer = np.zeros(2)
        for value in range(4):
            buffer[:] = value
            yield buffer

    with ledger.record(DataLoader(Plain(refilled), batch_size=None), run) as loader:
        assert [batch.tolist() for batch in loader] == [[value, value] for value in range(4)]


def test_samples_that_are_none(run):
    plain = DataLoader(Plain(lambda: ["a", None, "b", "c"]), 3, collate_fn=lambda some: list(filter(None, some)))
    with ledger.record(plain, run, key_of=str.upper) as loader:
        seen = [(loader.current.indices, loader.current.keys) for _ in loader]
    assert seen == [([0, 2], ["A", "B"]), ([3], ["C"])]
    with pytest.raises(ledger.LedgerError, match="function as key_of"):
        ledger.replay(plain, run)
    with ledger.replay(plain, run, key_of=str.upper, into=run / "again") as loader:
        assert [(loader.current.indices, loader.current.keys) for _ in loader] == seen
    assert ledger.open(run).diff(run / "again") is None


class ReadsAhead:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        held = []
        for batch in self.loader:
            held.append(list(batch))
            yield from held[-2:-1]
        yield from held[-1:]


def test_a_wrapper_that_reads_ahead(run):
    job = Job(Buffered, workers=2)
    plain = list(ReadsAhead(job.loader()))
    with ledger.record(ReadsAhead(job.loader()), run) as loader:
        steps = [(batch, loader.current.keys, loader.state_dict()) for batch in loader]
    assert [(batch, keys) for batch, keys, _ in steps] == [(batch, keys_in([batch])) for batch in plain]
    with ledger.record(ReadsAhead(job.loader()), run) as loader:
        loader.load_state_dict(steps[6][2])
        assert list(loader) == plain[7:]


def test_joining_a_job(run):
    job = Job(Told, noisy=False)
    with ledger.record(job.loader(), run) as loader:
        with pytest.warns(ledger.LedgerWarning, match="no record shows"):
            loader.start_at(epoch=1, batch=4, step=24)
        steps = [(batch, loader.state_dict()) for batch in job.passes(loader, loader.epoch)]
    assert [batch for batch, _ in steps] == job.plain()[24:] == job.replay(run)
    assert job.run(run, steps[2][1])[0] == job.plain()[27:]


@pytest.mark.parametrize("steps", [None, 50])
def test_a_record_that_has_lost_its_end(run, steps):
    """The state is ahead of the record, under `forever` by more than the rest of an epoch."""
    job = Job(Buffered, steps=steps)
    plain, done = job.plain(), 12 if steps is None else 25
    with ledger.record(job.loader(), run / "live") as loader:
        for count, _ in enumerate(itertools.islice(loader.forever() if steps else loader, done), 1):
            if count == 8:
                shutil.copytree(run / "live", run / "left")
        state = loader.state_dict()
    rest, states = job.run(run / "left", state)
    assert rest == plain[done:]
    assert job.run(run / "left", states[1])[0] == plain[done + 2 :]
    assert job.run(run / "elsewhere", state)[0] == plain[done:]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"keys": ["a"]}, "key_of"),
        ({"seeding": "sample"}, "not seeded for each sample"),
        ({"exclude": "0/1"}, "list of keys"),
        ({"key_of": 3}, "name of a field"),
        ({"uneven": "pad"}, '"raise" or "stop"'),
        ({"key_of": "id"}, "with the fields .'__key__', 'x'"),
        ({"key_of": lambda one: (1, 2)}, "Join the parts"),
    ],
)
def test_bad_arguments(run, options, cause):
    with pytest.raises(ledger.LedgerError, match=cause):
        Job().run(run, **options)


def test_what_a_stream_cannot_do(run):
    with ledger.record(DataLoader(range(4)), run / "sampled") as sampled, ledger.record(Job().loader(), run) as loader:
        list(loader)
        for call, cause in [
            (lambda: loader.fetch([0]), "ledger.replay"),
            (lambda: loader.set_order([0]), "one order"),
            (lambda: loader.load_state_dict(sampled.state_dict()), "start_at"),
            (lambda: sampled.load_state_dict(loader.state_dict()), "that of a stream"),
            (lambda: ledger.replay(sampled, run), "recorded from a stream"),
        ]:
            with pytest.raises(ledger.LedgerError, match=cause):
                call()


def test_check():
    assert ledger.check(Job(Buffered, workers=2).loader)
    assert ledger.check(Job(Packs).loader, exclude=["0/1"], key_of=lambda one: one["__key__"])
    unseeded = ledger.check(lambda: DataLoader(Plain(lambda: random.Random().sample(range(99), 99)), 4), key_of=int)
    assert "Give each shuffle of the stream the same seed" in unseeded.findings[0]
    unsplit = ledger.check(lambda: DataLoader(Plain(partial(range, 99)), 4, num_workers=2), key_of=int)
    assert "split itself among the workers" in unsplit.findings[0]


class Mixed(list):
    """It mixes another sample into each, and says which."""

    def __getitem__(self, index):
        other = random.randrange(len(self))
        return {"x": index + other, "sources": [f"s{index}", f"s{other}"]}


def test_key_of_with_indices(run):
    plain = DataLoader(Mixed(range(10)), 4, collate_fn=lambda samples: [one.pop("sources") for one in samples])
    with ledger.record(plain, run, key_of="sources") as loader:
        steps = [(batch, loader.current.keys) for batch in loader]
    assert all(batch == keys for batch, keys in steps)
    with ledger.replay(plain, run) as loader:
        assert [(batch, loader.current.keys) for batch in loader] == steps
    with pytest.raises(ledger.LedgerError, match="had the keys"):
        list(ledger.replay(DataLoader(Mixed(range(10)), 4), run, key_of="x"))
    with ledger.record(DataLoader(range(3), 2), run / "named", keys=list("abc")) as loader:
        assert [loader.current.keys for _ in loader] == [["a", "b"], ["c"]]


class Cursor(IterableDataset):
    """Each pass goes on where the last one stopped, and takes over its leftover tokens. It holds what has no copy."""

    def __init__(self, file):
        self.at, self.tokens, self.scale, self.file = 0, [], 1, np.memmap(file, "u1", "w+", shape=(1,))

    def __iter__(self):
        while True:
            self.at += 1
            self.tokens += [self.at * self.scale] * 3
            while len(self.tokens) >= 2:
                pair, self.tokens = self.tokens[:2], self.tokens[2:]
                yield pair
            if not self.at % 41:
                return

    def state_dict(self):
        return {"at": self.at, "tokens": self.tokens}

    def load_state_dict(self, state):
        self.at, self.tokens = state["at"], state["tokens"]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_dataset_that_goes_on_from_pass_to_pass(run, tmp_path, workers):
    def make():
        return DataLoader(Cursor(tmp_path / "file"), collate_fn=list, num_workers=workers, persistent_workers=workers)

    def train(state=None):
        with ledger.record(make(), run) as loader:
            if state:
                loader.load_state_dict(state)
            return [(batch, loader.state_dict()) for _ in range(loader.epoch, 3) for batch in loader]

    plain, steps = make(), train()
    plain = [batch for _ in range(3) for batch in plain]
    for done in 61, 64, 110:
        assert [batch for batch, _ in train(steps[done - 1][1])] == plain[done:]
    assert list(ledger.replay(make(), run, start=70).forever()) == plain[70:]


def test_a_pass_that_is_left_early_loses_no_batch(run, tmp_path):
    def stretches(loader):
        return [list(itertools.islice(loader, 18)) for _ in range(3)]

    def make():
        return DataLoader(Cursor(tmp_path / "file"), collate_fn=list)

    with ledger.record(make(), run) as loader:
        assert stretches(loader) == stretches(make())
        state = loader.state_dict()
        loader.set_epoch(3)
        between = loader.state_dict()
    with ledger.record(make(), run) as loader:
        loader.load_state_dict(state)
        loader.dataset.scale = -1
        assert max(list(loader)[-1][0]) < 0, "the loop reads a copy of the dataset"
    with ledger.record(make(), run) as loader:
        loader.load_state_dict(between)
        plain = make()
        stretches(plain)
        assert list(loader) == list(plain)
    shared = Plain(None)
    shared.make, shared.numbers = lambda: shared.numbers, itertools.count()
    with ledger.record(DataLoader(shared), run / "shared") as loader:
        assert torch.cat([batch for some in stretches(loader) for batch in some]).diff().tolist() == [1] * 53


def test_a_state_that_lacks_the_count_of_islice_is_not_used(run):
    class Cut(Stateful):
        def __iter__(self):
            return itertools.islice(super().__iter__(), 200)

    batches, states = LONG.but(kind=Cut).run(run)
    assert LONG.but(kind=Cut).run(run, states[59])[0] == batches[60:]


class Indexed(IterableDataset):
    """It keeps its place in an attribute, and the state that it was given out of sight, as `datasets` does."""

    at, given, files = 0, None, (60,)

    def __iter__(self):
        self.at = self.given[0] if self.given else 0
        while self.at < self.files[0]:
            self.at += 1
            yield self.at

    def state_dict(self):
        return (self.at,)

    def load_state_dict(self, state):
        self.given = state


def test_loading_twice_in_one_pass_without_workers(run):
    with ledger.record(DataLoader(Indexed(), None), run) as loader:
        states = [loader.state_dict() for _ in itertools.islice(loader, 40)]
        for done in 40, 30, 20:
            loader.load_state_dict(states[done - 1])
            assert list(itertools.islice(loader, 3)) == [done + 1, done + 2, done + 3]
        loader.load_state_dict(states[29])
        assert (list(loader), list(loader)) == (list(range(31, 61)), list(range(1, 61)))
        running = iter(loader)
        assert [next(running), next(running)] == [1, 2]
        loader.dataset.files = (10,)
        with pytest.raises(ledger.LedgerError, match="does not give what it gave"):
            loader.load_state_dict(states[29])
        with pytest.raises(ledger.LedgerError, match="A load that failed"):
            list(running)


class GoesOn(IterableDataset):
    at = 0

    def __iter__(self):
        for _ in range(3):
            self.at += 1
            yield self.at

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


def test_a_cursor_is_followed_in_a_package_whose_name_begins_like_torchs(run):
    kind = type("GoesOn", (GoesOn,), {"__module__": "torchtitan.data"})
    with ledger.record(DataLoader(kind(), 3), run) as loader:
        list(loader)
        state = loader.state_dict()
    with ledger.record(DataLoader(kind(), 3), run) as loader:
        loader.load_state_dict(state)
        assert [batch.tolist() for batch in loader] == [[4, 5, 6]]


class BuiltAtEpoch(IterableDataset):
    def __init__(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(random.Random(self.epoch).sample(range(8), 8))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stream_that_each_launch_builds_at_its_first_epoch_replays_whole(run, workers):
    state, batches = None, []
    for epoch in 0, 1:
        with ledger.record(DataLoader(BuiltAtEpoch(epoch), 2, num_workers=workers), run) as loader:
            if state:
                loader.load_state_dict(state)
            loader.dataset.epoch = epoch
            batches += [batch.tolist() for batch in loader]
            state = loader.state_dict()
    assert batches[:4] != batches[4:]
    for epoch in 0, 1:
        with ledger.replay(DataLoader(BuiltAtEpoch(epoch), 2), run) as loader:
            assert [batch.tolist() for batch in loader.forever()] == batches
