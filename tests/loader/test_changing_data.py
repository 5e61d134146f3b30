"""`resume="adapt"`. The oracle is the keys that the loops received."""

import itertools
import json
import shutil
import tempfile
import warnings
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import datasets
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import ConcatDataset, DataLoader, Subset, WeightedRandomSampler

import ledger
from ledger.indexed import samples_so_far
from ledger.recording.recovery import recover
from tests.helpers.changing_data import KINDS, Launch, Permuted, assert_each_once, keys_in, named, train
from tests.helpers.fault_jobs import Job, crash, finish
from tests.helpers.loops import Folder, refusal, seat, told

EPOCHS = 3


@st.composite
def changed(draw, keys, made, has_keys):
    """The next dataset. `made` is how many samples there have been, so that one which was removed can come back."""
    more = named(range(made, made + draw(st.integers(0, 9))))
    if not has_keys or draw(st.booleans()):
        return keys + more
    back = [
        key for key in draw(st.lists(st.sampled_from(named(range(made))), unique=True, max_size=3)) if key not in keys
    ]
    gone = draw(st.sets(st.sampled_from(keys), max_size=len(keys) - 1))
    return draw(st.permutations([key for key in keys if key not in gone] + back + more))


@settings(max_examples=25)
@given(st.data())
def test_each_epoch_has_every_sample_of_its_last_dataset_once(crews, data):
    draw, has_keys = data.draw, data.draw(st.booleans())
    keys = named(range(made := draw(st.integers(4, 40))))
    launch = Launch(keys, draw(st.sampled_from(KINDS)), has_keys=has_keys)
    received, last_dataset, spare, state = defaultdict(list), {}, 0, None
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "run")
        for count in *draw(st.lists(st.integers(0, 5), min_size=2, max_size=5)), None:
            world_size = draw(st.integers(1, 3))
            if state is not None and (place := json.loads(state["ledger"])["place"])["phase"] == "under way":
                last_dataset[place["epoch"]] = launch.keys
            if count is not None and state is not None and draw(st.booleans()):  # a launch that saves nothing
                crews(world_size, train, path, replace(launch, keys=launch.keys + named([999])), 2, state, EPOCHS)
            ranks = crews(world_size, train, path, launch, count, state, EPOCHS)
            assert all(one[1:] == ranks[0][1:] for one in ranks)
            assert len({len(got) for got, *_ in ranks}) == 1
            for epoch, some in itertools.chain(*(got for got, *_ in ranks)):
                assert set(some) <= set(launch.keys)
                received[epoch] += some
                last_dataset[epoch] = launch.keys
            state, spare = ranks[0][1], spare + (world_size - 1) * (launch.kind == "splits itself")
            if draw(st.integers(0, 3)):
                launch = replace(launch, keys=draw(changed(launch.keys, made, has_keys)))
                made = max(made, 1 + max(int(key[1:]) for key in launch.keys))
            other = {"kind": st.sampled_from(KINDS), "seed": st.integers(0, 3), "batch_size": st.integers(1, 6)}
            launch = replace(launch, **{name: draw(how) for name, how in other.items() if not draw(st.integers(0, 2))})
        run = ledger.open(path)
        assert run.verify() == []
        assert sorted(received) == list(range(EPOCHS))
        for epoch, row in enumerate(run.coverage().to_pylist()):
            assert_each_once(received[epoch], last_dataset[epoch], spare)
            assert (row["seen"], row["missed"], row["finished"]) == (len(last_dataset[epoch]), 0, True)
            samples = [one for one in run.samples(epoch=epoch).to_pylist() if not one["padding"]]
            names = [one["key"] if has_keys else f"k{one['index']}" for one in samples]
            assert sorted(names) == sorted(received[epoch])


def test_the_rest_is_the_new_order_without_what_was_had_and_a_later_resume_is_exact(run):
    old, new = Launch(named(range(40))), Launch(named([*range(50, 10, -1), 3]))
    before, state, _ = train(0, run, old, 4)
    rest, _, said = train(0, run, new, None, state)
    assert keys_in(rest) == [key for batch in new.plain() for key in batch if key not in keys_in(before)]
    assert [len(keys) for _, keys in rest[:-1]] == [4] * (len(rest) - 1)
    assert said == [
        "The dataset had 40 samples, and now has 41. By their keys, 11 are new and 10 are gone. Epoch 0 goes on with "
        "the samples that it has not had. An epoch had 10 steps, and now has 11. Check any schedule that counts on it."
    ]
    first, state, _ = train(0, run, new, 2, state)
    assert train(0, run, new, None, state, resume="exact")[::2] == (rest[2:], [])
    assert first == rest[:2]
    assert ledger.open(run).steps == range(4 + len(rest))
    assert [attempt.change is not None for attempt in ledger.open(run).attempts] == [False, True, True, False]


def test_where_nothing_has_changed_it_resumes_exactly_and_says_nothing(run, tmp_path):
    launch = Launch(named(range(40)))
    whole, *_ = train(0, tmp_path / "whole", launch)
    _, state, _ = train(0, run, launch, 4)
    assert train(0, run, launch, None, state)[::2] == (whole[4:], [])


@pytest.mark.parametrize(
    "change", [{"keys": named(range(41))}, {"keys": named(range(1, 41))}, {"seed": 1}, {"kind": "own"}]
)
def test_the_default_refuses_and_names_the_option(run, change):
    _, state, _ = train(0, run, launch := Launch(named(range(40))), 4)
    assert 'record with resume="adapt"' in refusal(
        train, 0, run, replace(launch, **change), None, state, resume="exact"
    )
    assert 'must be "exact" or "adapt"' in refusal(launch.record, run, resume=True)


def test_between_epochs_any_data_starts_also_in_a_new_directory(run, tmp_path):
    _, state, _ = train(0, run, Launch(named(range(20)), has_keys=False))
    new = Launch(named(range(100, 108)), has_keys=False)
    for path in run, tmp_path / "new":
        got, _, said = train(0, path, new, None, state, epochs=2)
        assert sorted(keys_in(got)) == new.keys
        assert "The new data starts with epoch 1" in said[0]
    assert ledger.open(run).coverage().select(["seen", "missed"]).to_pydict() == {"seen": [20, 8], "missed": [0, 0]}
    assert ledger.open(tmp_path / "new").steps == range(5, 7)
    with pytest.warns(ledger.LedgerWarning, match="leaves out steps before 5"):
        assert ledger.open(run).seen().tolist() == [1] * 8


def test_skipped_samples_count_as_had_and_exclusions_follow_their_keys(run):
    old, new = Launch(named(range(24))), Launch(named(range(27, -1, -1)))
    order = [key for batch in old.plain() for key in batch if key != "k5"]
    with old.record(run, exclude=["k5"]) as loader:
        loader.skip(1)
        list(itertools.islice(loader, 2))
        state = loader.state_dict()
    got, _, said = train(0, run, new, None, state, exclude=["k5"])
    assert sorted(keys_in(got)) == sorted(set(new.keys) - {"k5", *order[:12]})
    assert len(said) == 1
    row = ledger.open(run).coverage().to_pylist()[0]
    assert (row["seen"], row["skipped"], row["excluded"], row["missed"]) == (23, 4, 1, 0)
    assert "trained on again, such as [22]" in train(0, run, new, 0, state, exclude=[5])[2][1]


def test_samples_that_share_a_key_pair_off_in_order(run):
    before, state, _ = train(0, run, Launch(named([1, 2, 1, 2, 1, 3]), batch_size=1), 3)
    rest, *_ = train(0, run, new := Launch(named([3, 1, 1, 1, 1, 2, 2]), batch_size=1), None, state)
    assert sorted(keys_in(before + rest)) == sorted(new.keys)


def test_files_are_followed_into_another_root_and_one_that_moved_among_them_is_new(run):
    def go(root, names, state=None, count=None):
        data = Folder(root, names)
        with ledger.record(DataLoader(data, 2), run, resume="adapt") as loader:
            if state:
                with pytest.warns(ledger.LedgerWarning, match="1 is new and 1 is gone"):
                    loader.load_state_dict(state)
            return [names[at] for batch in itertools.islice(loader, count) for at in batch], loader.state_dict()

    _, state = go("/old", ["cat/a", "cat/b", "cat/c", "cat/d", "dog/e", "dog/f"], count=2)
    assert go("/new/place", ["cat/a", "cat/c", "cat/d", "dog/b", "dog/e", "dog/f"], state)[0] == [
        "dog/b",
        "dog/e",
        "dog/f",
    ]
    assert ledger.open(run).find("cat/c.png")["index_now"].to_pylist() == [1]


ROWS = datasets.Dataset.from_dict({"x": list(range(30))})
FIRST = ROWS.select(range(20))
WITHOUT_KEYS = {
    "shrunk": (range(20), range(19), False),
    "a longer subset": (Subset(range(99), range(0, 40, 2)), Subset(range(99), range(0, 60, 2)), True),
    "another subset": (Subset(range(99), range(0, 40, 2)), Subset(range(99), range(30)), False),
    "another shard": (
        ConcatDataset([Subset(range(99), range(20))]),
        ConcatDataset([Subset(range(99), range(20)), [50]]),
        True,
    ),
    "a shard after a subset": (Subset(range(99), range(20)), ConcatDataset([Subset(range(99), range(20)), [50]]), True),
    "all of it, and then a subset": (list(range(20)), Subset(range(99), range(29, -1, -1)), False),
    "more rows": (FIRST, ROWS, True),
    "filtered rows after the others": (FIRST, datasets.concatenate_datasets([FIRST, ROWS.select([21, 25, 26])]), True),
    "rows after shuffled ones": (
        FIRST.shuffle(1),
        datasets.concatenate_datasets([FIRST.shuffle(1), ROWS.select(range(20, 30))]),
        True,
    ),
    "more rows, shuffled": (FIRST.shuffle(1), ROWS.shuffle(1), False),
    "more rows, shuffled and mapped": (FIRST.shuffle(1).flatten_indices(), ROWS.shuffle(1).flatten_indices(), False),
}


@pytest.mark.parametrize(("old", "new", "has_grown"), WITHOUT_KEYS.values(), ids=WITHOUT_KEYS)
def test_without_keys_only_growth_at_the_end_is_followed(run, old, new, has_grown):
    def go(data, state=None, count=None, **options):
        with ledger.record(
            DataLoader(data, 4, shuffle=True, collate_fn=list), run, resume="adapt", **options
        ) as loader:
            if state:
                loader.load_state_dict(state)
            return [str(one) for batch in itertools.islice(loader, count) for one in batch], loader.state_dict()

    def keyed(data):
        return {"keys": [str(data[at]) for at in range(len(data))]}

    before, state = go(old, count=2)
    options = {}
    if not has_grown:
        assert "Resume once with the earlier dataset and keys=" in refusal(go, new, state)
        more, state = go(old, state, 1, **keyed(old))
        before, options = before + more, keyed(new)
    with pytest.warns(ledger.LedgerWarning, match="samples that it has not had"):
        rest, _ = go(new, state, **options)
    assert_each_once(before + rest, keyed(new)["keys"])


def weighted(rank, path, weights, length, count=None, state=None):
    sampler = WeightedRandomSampler(weights, length)
    with ledger.record(
        DataLoader(range(len(weights)), 4, sampler=sampler), path, seed=1, shard=True, resume="adapt"
    ) as loader:
        if state:
            with pytest.warns(ledger.LedgerWarning, match="from the same position|leaves nothing"):
                loader.load_state_dict(state)
        return [index for batch in itertools.islice(loader, count) for index in batch.tolist()], loader.state_dict()


def test_a_sampler_that_draws_with_replacement_goes_on_from_the_same_position(crews, run, tmp_path):
    (_, state), _ = crews(2, weighted, run, [1.0] * 10, 64, 3)
    whole, _ = weighted(0, tmp_path / "whole", [0.0] * 5 + [1.0] * 7, 100)
    # It needs no record, and so no keys.
    assert weighted(0, tmp_path / "elsewhere", [0.0] * 5 + [1.0] * 7, 100, None, state)[0] == whole[24:]
    assert weighted(0, run, [1.0] * 10, 20, None, state)[0] == []


class Endless:
    def __init__(self, size):
        self.size, (self.num_replicas, self.rank) = size, seat()

    def __iter__(self):
        return (7 * number % self.size for number in itertools.count(self.rank, self.num_replicas))


def endless(rank, path, size, count, state=None, warning=None):
    with ledger.record(DataLoader(range(size), 2, sampler=Endless(size)), path, seed=1, resume="adapt") as loader:
        if warning:
            with pytest.warns(ledger.LedgerWarning, match=warning):
                loader.load_state_dict(state)
        elif state:
            loader.load_state_dict(state)
        return [index for batch in itertools.islice(loader, count) for index in batch.tolist()], loader.state_dict()


def test_endless_samplers_that_split_themselves_go_on_from_the_same_position_on_another_world_size(crews, run):
    (_, state), _ = crews(2, endless, run, 11, 9)
    first = crews(3, endless, run, 11, 2, state, "had 2 rank.*now has 3.*same position")
    later = crews(3, endless, run, 11, 2, first[0][1])
    for rank in range(3):
        assert first[rank][0] + later[rank][0] == [7 * number % 11 for number in range(36 + rank, 60, 3)]
    assert endless(0, run, 13, 2, later[0][1], "now has 13.*same position")[0] == [7 * n % 13 for n in range(60, 64)]
    assert ledger.open(run).verify() == []


class Buckets:
    """A batch sampler that splits itself, and pads each bucket, so that a sample repeats in the middle of an epoch."""

    order = (0, 1, 2, 3, 4, 5, 0, *range(6, 35))

    def __init__(self):
        self.num_replicas, self.rank = seat()

    def __iter__(self):
        return (list(self.order[start : start + 6][self.rank :: self.num_replicas]) for start in range(0, 36, 6))


def bucketed(rank, path, count, state=None):
    with told() as said, ledger.record(DataLoader(range(35), batch_sampler=Buckets()), path, resume="adapt") as loader:
        if state:
            loader.load_state_dict(state)
        batches, state = [batch.tolist() for batch in itertools.islice(loader, count)], loader.state_dict()
    return batches, state, " ".join(said)


def test_the_same_position_is_counted_in_samples_when_a_batch_sampler_changes_its_size(crews, run, tmp_path):
    steps, state = [], None
    for world_size, count in (3, 2), (1, 1), (2, 2), (3, None):
        ranks = crews(world_size, bucketed, run, count, state)
        steps += [sorted(itertools.chain(*step)) for step in zip(*(batches for batches, *_ in ranks), strict=True)]
        earlier, state = state, ranks[0][1]
    assert steps == [sorted(Buckets.order[start : start + 6]) for start in range(0, 36, 6)]
    assert "does not see to it that each comes once" in ranks[0][2]
    assert "Resume into the run that saved" in refusal(bucketed, 0, tmp_path / "elsewhere", None, earlier)


def test_what_the_record_cannot_say_is_refused_and_the_remedies_work(run, tmp_path, monkeypatch):
    old, new = Launch(named(range(24))), Launch(named(range(30)))
    before, state, _ = train(0, run, old, 3)
    assert "Record to that run's directory or to a copy" in refusal(train, 0, tmp_path / "new", new, None, state)
    shutil.copytree(run, tmp_path / "copy")
    assert_each_once(keys_in(before + train(0, tmp_path / "copy", new, None, state)[0]), new.keys)
    with old.record(tmp_path / "joined") as loader:
        loader.start_at(0, 2, 2)
        list(itertools.islice(loader, 2))
        assert "lacks some of that epoch's 4 batches" in refusal(
            train, 0, tmp_path / "joined", new, None, loader.state_dict()
        )
    with old.record(tmp_path / "ordered") as loader:
        loader.set_order([2, 1])
        assert "set_order would name other" in refusal(train, 0, tmp_path / "ordered", new, None, loader.state_dict())
    monkeypatch.setattr(samples_so_far, "_MOST_SAMPLES", 29)
    assert "up to 29 samples" in refusal(train, 0, run, new, None, state)
    assert ledger.open(run).steps == range(3)


def recut_each_epoch(rank, path, workers):
    data, received = named(range(10)), []
    plain = DataLoader(data, 2, shuffle=True, collate_fn=list, num_workers=workers, persistent_workers=bool(workers))
    with ledger.record(plain, path, keys=data.__getitem__, resume="adapt", seed=0, shard=True) as loader:
        batches, states = loader.forever(), []
        with pytest.warns(ledger.LedgerWarning, match="The new data starts with epoch") as said:  # noqa: PT031
            for cut in range(10), range(4, 18), range(4, 18), range(17, 3, -1), range(6):
                data[:] = named(cut)
                assert len(loader) == len(list(loader.unrecorded())) == -(-len(cut) // 2 // seat()[0])
                states.append(loader.state_dict())
                received.append([])
                for batch in itertools.islice(batches, len(loader)):
                    received[-1] += batch[: len(batch) - loader.current.padding]
        assert [one.category for one in said].count(ledger.LedgerWarning) == 3
    return received, states


@pytest.mark.parametrize(("world_size", "workers"), [(1, 1), (2, 0)])
def test_a_dataset_that_changes_in_a_running_job(crews, run, world_size, workers):
    ranks = crews(world_size, recut_each_epoch, run, workers)
    cuts = range(10), range(4, 18), range(4, 18), range(4, 18), range(6)
    for epoch, cut in enumerate(cuts):
        assert sorted(key for received, _ in ranks for key in received[epoch]) == sorted(named(cut))
    record = ledger.open(run)
    assert record.verify() == []
    assert record.coverage()["seen"].to_pylist() == [len(cut) for cut in cuts]
    assert [(row["epoch"], row["index"]) for row in record.find("k5").to_pylist() if not row["padding"]] == [
        (0, 5), (1, 1), (2, 1), (3, 12), (4, 5)
    ]  # fmt: skip
    # A state from after the change and before the next pass is still that of the earlier data.
    got, _, said = train(0, run, Launch(named(range(4, 18)), "shuffled"), None, ranks[0][1][1], epochs=2, seed=0)
    assert sorted(keys_in(got)) == sorted(named(range(4, 18)))
    assert "had 10 samples, and now has 14" in said[0]


def test_a_change_behind_a_reader_that_has_run_past_the_epochs_end_is_refused(run):
    def one_ahead(batches):
        return (batch for batch, _ in itertools.pairwise(batches))

    data = named(range(6))
    with ledger.record(DataLoader(data, 2), run, keys=data, resume="adapt") as loader:
        batches = loader.track(one_ahead(loader.forever()))
        list(itertools.islice(batches, 2))
        data.reverse()
        assert "with a track(...) for each" in refusal(next, batches)
        with pytest.warns(ledger.LedgerWarning, match="starts with epoch 1"):
            assert [key for batch in loader.track(loader) for key in batch] == data


def test_a_ledger_sampler_takes_the_option(run):
    def go(size, state=None, count=None):
        with ledger.LedgerSampler(torch.utils.data.SequentialSampler(range(size)), run, 4, resume="adapt") as sampler:
            if state:
                with pytest.warns(ledger.LedgerWarning, match="taken to have grown at its end"):
                    sampler.load_state_dict(state)
            batches = sampler.track(DataLoader(range(size), batch_sampler=sampler))
            return [batch.tolist() for batch in itertools.islice(batches, count)], sampler.state_dict()

    assert go(14, go(10, count=2)[1])[0] == [[8, 9, 10, 11], [12, 13]]


def refused_for_the_gap(rank, job):
    with job.record(rank) as loader:
        return refusal(loader.load_state_dict, job.saved()["data"])


def test_a_lost_nodes_batches_are_needed_and_recover_supplies_them(tmp_path):
    job = Job(tmp_path, nodes=(0, 1), epochs=1, keys=tuple(named(range(97))))
    crash(job, 7)
    behind, changed = job.saved()["behind"], job.next(nodes=(0, 2), size=90, keys=tuple(named(range(109, 19, -1))))
    for message in finish(changed, refused_for_the_gap):
        assert "it has a gap: rank 1 has no record of steps 0 to 4" in message
    recover(job.run, [job.directory(1)])
    finish(changed)
    rows = [(job, row) for rank in range(2) for row in job.notes(rank)[: behind[0][1]]]
    rows += [(changed, row) for row in changed.all_notes()]
    assert_each_once(
        [one.keys[at] for one, row in rows for at in row["indices"][: len(row["indices"]) - row["padding"]]],
        changed.keys,
    )


@pytest.mark.parametrize("cuts_first", [True, False])
def test_a_job_that_cuts_its_dataset_for_each_epoch_resumes_exactly(run, cuts_first):
    data = named(range(8))

    def go(state=None, count=None):
        data[:] = named(range(8))
        with ledger.record(DataLoader(data, 2, shuffle=True), run, keys=data, seed=0, resume="adapt") as loader:
            data[:] = named(range(24 if cuts_first and state else 8))
            if state:
                loader.load_state_dict(state)

            def batches():
                for epoch in range(loader.epoch, 3):
                    data[:] = named(range(8 * (epoch + 1)))
                    yield from loader

            return list(itertools.islice(batches(), count)), loader.state_dict()

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The dataset had|.*loaded no state")
        whole, _ = go()
        first, state = go(count=4 + 8 + 9)
        assert first + go(state)[0] == whole
    record = ledger.open(run)
    assert (record.verify(), record.coverage()["seen"].to_pylist()) == ([], [8, 16, 24])


def with_data_of_its_own(rank, path):
    def recorded(size):
        return ledger.record(
            DataLoader(range(size), 2, sampler=Permuted(size, rank)), path, shard=False, seed=0, resume="adapt"
        )

    with recorded(10) as loader:
        list(itertools.islice(loader, 2))
        state = loader.state_dict()
    with recorded(12) as loader:
        return refusal(loader.load_state_dict, state)


def test_ranks_that_may_each_have_a_dataset_of_their_own_are_refused(crews, run):
    assert all("gives all the indices" in message for message in crews(2, with_data_of_its_own, run))


def in_order(path, data, state=None, count=None, **options):
    """The indices that it receives, and the state."""
    with warnings.catch_warnings(), ledger.record(DataLoader(data, 2), path, resume="adapt", **options) as loader:
        warnings.filterwarnings("ignore", "The dataset")
        if state:
            loader.load_state_dict(state)
        return [index for _ in itertools.islice(loader, count) for index in loader.current.indices], loader.state_dict()


def test_samples_without_a_key_among_others_are_followed_only_while_they_are_as_many(run):
    def parts(names, others):
        return ConcatDataset([Folder("/data", names), range(others)])

    _, state = in_order(run, parts("ab", 6), count=2)
    assert in_order(run, parts("acb", 6), state)[0] == [1, 5, 6, 7, 8]
    assert "without a key for each sample" in refusal(in_order, run, parts("acb", 5), state)


def test_paths_are_followed_under_a_root_of_another_depth_and_into_keys_of_ones_own(run):
    files = Folder("/old/cat", "abcdef")
    _, state = in_order(run, files, count=2)
    moved = ConcatDataset([Folder("/new/dog", "xy"), Folder("/new/cat", "abcdef")])
    assert in_order(run, moved, state)[0] == [0, 1, 6, 7]
    assert "change them first" in refusal(in_order, run, Folder("/old/cat", "bcdefg"), state, keys=list("bcdefg"))
    _, state = in_order(run, files, state, 0, keys=list("abcdef"))
    assert in_order(run, Folder("/old/cat", "bcdefg"), state, keys=list("bcdefg"))[0] == [3, 4, 5]


def test_an_excluded_key_that_is_gone_only_warns(run):
    _, state = in_order(run, range(6), count=1, keys=list("abcdef"), exclude=["b", "f"])
    with pytest.warns(ledger.LedgerWarning, match="1 key.* no sample has, such as 'b'"):
        assert in_order(run, range(6), state, keys=list("acdefg"), exclude=["b", "f"])[0] == [2, 3, 5]


class Stored:
    """Its state is its order, and it fills up its last batch."""

    def __init__(self, size):
        self.order = torch.randperm(size, generator=torch.Generator().manual_seed(size)).tolist()

    def state_dict(self):
        return {"order": self.order}

    def load_state_dict(self, state):
        self.order = state["order"]

    def __iter__(self):
        return ((self.order * 2)[at : at + 4] for at in range(0, len(self.order), 4))


def test_a_sampler_that_pads_gives_each_once_and_its_state_does_not_bring_the_old_order_back(run):
    def recorded(size):
        return ledger.record(DataLoader(range(size), batch_sampler=Stored(size)), run, resume="adapt")

    with recorded(24) as loader:
        before, state = torch.cat(list(itertools.islice(loader, 3))).tolist(), loader.state_dict()
    with recorded(39) as loader:
        with pytest.warns(ledger.LedgerWarning, match="samples that it has not had.*shorter"):
            loader.load_state_dict(state)
        assert_each_once(before + torch.cat(list(loader)).tolist(), range(39), spare=1)


def test_find_reaches_what_a_rolled_back_attempt_had_of_its_own_dataset(tmp_path):
    for path, keyed in (tmp_path / "plain", False), (tmp_path / "keyed", True):

        def go(names, state=None, count=None, path=path, keyed=keyed):
            return in_order(path, range(len(names)), state, count, keys=list(names) if keyed else None)[1]

        state = go("abcdef", count=2)
        go("abcdefxy", state)
        go("abcdef", state)
        run = ledger.open(path)
        assert sorted(run.find(5, superseded=True)["superseded"].to_pylist()) == [False, True]
    assert run.find("y", superseded=True)["step"].to_pylist() == [3]
