"""What the messages of a loader advise does mend the job."""

import fcntl
import itertools
import multiprocessing.dummy
import pickle
import random
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from torch.utils.data import BatchSampler, ConcatDataset, DataLoader, Dataset, IterableDataset, random_split

import ledger
from ledger.format import documents
from tests.helpers.loops import Watched, new_step_count_expected, told
from tests.remedies.table import Case, Table

TABLE = Table()
row = TABLE.row
NUMBERS = list(range(6))
PAIRS = [[0, 1], [2, 3], [4, 5]]
NAMES = list("abcdef")


def pairs(data=NUMBERS, **settings):
    return DataLoader(data, 2, **{"collate_fn": list} | settings)


def one_pass(plain, path, state=None, **options):
    with ledger.record(plain, path, **options) as loader:
        if state is not None:
            loader.load_state_dict(state)
        return list(loader)


def state_after(count, plain, path, **options):
    with ledger.record(plain, path, **options) as loader:
        list(itertools.islice(loader, count))
        return loader.state_dict()


def replayed(plain, path, **options):
    with ledger.replay(plain, path, **options) as loader:
        return list(loader.forever())


class Stream(IterableDataset):
    def __init__(self, samples=NUMBERS):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


class Whole(Dataset):
    """It puts each batch together itself."""

    def __len__(self):
        return 6

    def __getitems__(self, indices):
        return tuple(indices)


class Threads(multiprocessing.context.BaseContext):
    Process = multiprocessing.dummy.Process


class Hides:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        return iter(self.loader)


def option(message, wrong, right, expected=PAIRS, make=pairs):
    """A row in which only the options of `record` change."""
    TABLE[" ".join(map(str, (*wrong, len(TABLE))))] = Case(
        message, lambda path, mends: one_pass(make(), path, **(right if mends else wrong)), expected
    )


def setting(message, wrong, right, expected=PAIRS, **options):
    """A row in which only the settings of the plain loader change."""
    TABLE[" ".join(map(str, (*wrong, len(TABLE))))] = Case(
        message, lambda path, mends: one_pass(pairs(**(right if mends else wrong)), path, **options), expected
    )


WITHOUT_1 = [[0, 2], [3, 4], [5]]
option("accumulate must be a whole number of at least 1", {"accumulate": 0}, {"accumulate": 1})
option("Pass one of them", {"local": True, "group": object()}, {"local": True})
option("keys must be a sequence", {"keys": 3}, {"keys": str})
option("Give one each", {"keys": NAMES[1:]}, {"keys": NAMES})
option("needs a list of indices or keys", {"exclude": 1}, {"exclude": [1]}, WITHOUT_1)
option("Give indices only", {"exclude": [1, 6]}, {"exclude": [1]}, WITHOUT_1)
option("has no keys. Pass keys=", {"exclude": ["b"]}, {"exclude": ["b"], "keys": NAMES}, WITHOUT_1)
option("Keys look like 'a'", {"exclude": ["B"], "keys": NAMES}, {"exclude": ["b"], "keys": NAMES}, WITHOUT_1)
option("must be the name of a field, or a function", {"key_of": 3}, {"key_of": str})
option("or give key_of a function", {"key_of": "id"}, {"key_of": str})
option("Join the parts", {"key_of": lambda one: divmod(one, 4)}, {"key_of": lambda one: f"{one // 4}/{one % 4}"})
option("a list with an entry for each", {"key_of": str}, {"key_of": list}, make=lambda: pairs(Whole()))
option('Use seeding="batch"', {"seeding": "sample"}, {"seeding": "batch"}, make=lambda: pairs(Whole()))
option("Pass key_of=", {"keys": NAMES}, {"key_of": str}, make=lambda: pairs(Stream()))
option('Use "batch"', {"seeding": "sample"}, {"seeding": "batch"}, make=lambda: pairs(Stream()))
option("a list of keys", {"exclude": "1"}, {"exclude": ["1"], "key_of": str}, WITHOUT_1, lambda: pairs(Stream()))
option("exclude= leaves a bad sample out", {}, {"exclude": [1]}, WITHOUT_1, lambda: pairs(Watched(6, broken=[1])))
option(
    'one by one. Use "batch"',
    *({"seeding": "sample"}, {"seeding": "batch"}),
    make=lambda: DataLoader(
        torch.arange(6), None, sampler=BatchSampler(NUMBERS, 2, False), collate_fn=torch.Tensor.tolist
    ),
)
setting("Leave in_order at True", {"num_workers": 1, "in_order": False}, {"num_workers": 1, "in_order": True})
setting("Use worker processes", {"num_workers": 2, "multiprocessing_context": Threads()}, {"num_workers": 2})
setting(
    "share one stream. Use worker processes",
    {"data": Stream(), "num_workers": 1, "multiprocessing_context": Threads()},
    {"data": Stream(), "num_workers": 1},
)
setting("Let collate_fn return tensors", {"collate_fn": iter}, {"collate_fn": list}, digest=True)


@row("Wrap the dataset in a DataLoader", PAIRS)
def a_bare_dataset(path, mends):
    return one_pass(pairs() if mends else torch.utils.data.Subset(NUMBERS, [0]), path)


@row("or record the wrapper around the plain loader", PAIRS)
def a_wrapper_around_a_recorded_loader(path, mends):
    with ledger.record(pairs(), path / "inner") as inner:
        return one_pass(Hides(pairs() if mends else inner), path / "outer")


@row("records already. Use one of them", PAIRS)
def both_ways_in(path, mends):
    with ledger.LedgerSampler(NUMBERS, path / "sampler", 2, dataset=NUMBERS) as sampler:
        plain = DataLoader(NUMBERS, batch_sampler=sampler, collate_fn=list)
        return list(sampler.track(plain)) if mends else one_pass(plain, path / "loader")


@row("Pass dataset=", PAIRS)
def a_sampler_without_a_dataset(path, mends):
    with ledger.LedgerSampler(NUMBERS, path, 2, dataset=NUMBERS if mends else None) as sampler:
        return list(sampler.track(DataLoader(NUMBERS, batch_sampler=sampler, collate_fn=list)))


@row("or pass local=True for a loader that one rank uses alone", PAIRS)
def no_process_group(path, mends):
    with patch.dict("os.environ", WORLD_SIZE="2"):
        return one_pass(pairs(), path, local=mends, shard=None if mends else True)


@row("Wait for that job to end, or use another directory", PAIRS)
def a_directory_in_use(path, mends):
    one_pass(pairs(), path)
    with open(path / "ledger.lock") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        return one_pass(pairs(), path / "other" if mends else path)


class Draws(list):
    def __init__(self, count):
        super().__init__([0])
        self.generators = [random.Random(0) for _ in range(count)]


@row("put its parts in a ConcatDataset", [[0, 0]] * 20)
def many_generators(path, mends):
    parts = [Draws(30) for _ in range(40)]
    whole = Draws(0)
    whole.parts, whole[:] = [SimpleNamespace(one=one.generators) for one in parts], [0] * 40
    return one_pass(pairs(ConcatDataset(parts) if mends else whole), path)


def refusing(number):
    if number == 1:
        raise ValueError("a bad sample")
    return number


@row("let the dataset pass over it", WITHOUT_1)
def a_stream_that_raises(path, mends):
    class Decodes(Stream):
        def __iter__(self):
            return map(refusing, filter(ledger.unseen, NUMBERS) if mends else NUMBERS)

    return one_pass(pairs(Decodes()), path, key_of=str, exclude=["1"])


# In the loop.


@row("Make the iterator once", PAIRS * 4)
def a_new_iterator_for_each_step(path, mends):
    with ledger.record(pairs(), path) as loader:
        batches = loader.forever()
        return [next(batches if mends else iter(loader)) for _ in range(12)]


@row("Lower the batch size", NUMBERS)
def no_batch(path, mends):
    with ledger.record(DataLoader(NUMBERS, 6 if mends else 7, collate_fn=list, drop_last=True), path) as loader:
        return next(loader.forever())


@row("out of date.*Make a new one", PAIRS[1])
def an_iterator_from_before_a_load(path, mends):
    with ledger.record(pairs(), path) as loader:
        next(batches := iter(loader))
        loader.load_state_dict(loader.state_dict())
        return next(iter(loader) if mends else batches)


@row("is closed.*Make a new one", PAIRS)
def a_closed_loader(path, mends):
    (loader := ledger.record(pairs(), path)).close()
    return one_pass(pairs(), path) if mends else list(loader)


@row(r"Save loader\.state_dict\(\)", PAIRS[2:])
def a_pickled_loader(path, mends):
    with ledger.record(pairs(), path) as loader:
        list(itertools.islice(loader, 2))
        saved = pickle.dumps(loader.state_dict() if mends else loader)
    return one_pass(pairs(), path, pickle.loads(saved))


@row(r"so use loader\.forever\(\)", [0, 1, 2, 3])
def logging_under_cycle(path, mends):
    with ledger.record(pairs(), path) as loader:
        for step, _ in enumerate(itertools.islice(loader.forever() if mends else itertools.cycle(loader), 4)):
            loader.log(loss=step)
    return ledger.open(path).metrics()["value"].to_pylist()


def logged(message, wrong, right):
    def job(path, mends):
        with ledger.record(pairs(), path) as loader:
            for _ in loader:
                (right if mends else wrong)(loader.log)
        return ledger.open(path).metrics()["value"].to_pylist()

    TABLE[message] = Case(message, job, [1] * 3)


logged("one value per sample", lambda log: log(loss=torch.ones(3)), lambda log: log(loss=torch.ones(2)))
logged("dense tensor", lambda log: log(loss=torch.ones(2).to_sparse()), lambda log: log(loss=torch.ones(2)))
logged("needs numbers or a tensor", lambda log: log(loss="high"), lambda log: log(loss=1))
logged("needs a name for each value", lambda log: log({"loss": 1}), lambda log: log(loss=1))
logged("must have 1 to", lambda log: log(**{"": 1}), lambda log: log(loss=1))


@row("pass the batches in one as accumulate=", [0, 0, 1, 1, 2, 2])
def steps_that_the_loop_reads(path, mends):
    weight = torch.zeros((), requires_grad=True)
    optimizer = torch.optim.SGD([weight], 0.1)
    with ledger.record(DataLoader(NUMBERS), path, accumulate=2 if mends else None) as loader:
        for batch in loader:
            (weight * batch).sum().backward()
            if loader.current.step % 2 or (mends and loader.current.ends_step):
                optimizer.step()
    return ledger.open(path).batches()["step"].to_pylist()


@row("Record it to a directory of its own", list(zip(PAIRS, PAIRS, strict=True)))
def zip_with_a_plain_loader(path, mends):
    with ledger.record(pairs(), path / "a") as one, ledger.record(pairs(), path / "b") as other:
        return list(ledger.zip(one, other if mends else pairs()))


def ahead(batches):
    yield from list(batches)


@row("Use them from a pass's first batch on", PAIRS)
def tracking_too_late(path, mends):
    with ledger.record(pairs(), path) as loader:
        batches = iter(loader)
        first = [] if mends else [next(batches)]
        loader.state_dict()
        return first + list(loader.track(batches))


@row(r"break out of the loop over track\(\)", (PAIRS[:2], 2))
def stopping_within_track(path, mends):
    with ledger.record(pairs(), path) as loader:
        batches = (
            itertools.islice(loader.track(ahead(loader)), 2)
            if mends
            else loader.track(itertools.islice(ahead(loader), 2))
        )
        return list(batches), loader.step


@row(r"call track\(\.\.\.\) again on a new reader", PAIRS[1:])
def a_load_within_track(path, mends):
    with ledger.record(pairs(), path) as loader:
        next(batches := loader.track(ahead(loader)))
        loader.load_state_dict(loader.state_dict())
        return list(loader.track(ahead(loader)) if mends else batches)


@row("Call skip before the pass starts", PAIRS[1:])
def a_skip_behind_a_prefetcher(path, mends):
    with ledger.record(pairs(), path) as loader:
        batches = loader.track(ahead(loader))
        if not mends:
            next(batches)
        loader.skip(1)
        return list(batches)


@row("Load a state, or start a new pass", PAIRS[2:])
def an_interrupted_stream(path, mends):
    interrupts = [KeyboardInterrupt]

    class Interrupted(Stream):
        def __iter__(self):
            for number in NUMBERS:
                if number == 4 and interrupts:
                    raise interrupts.pop()
                yield number

    with ledger.record(pairs(Interrupted()), path) as loader:
        next(batches := iter(loader))
        with pytest.raises(KeyboardInterrupt):
            next(batches)
        if mends:
            loader.load_state_dict(loader.state_dict())
        return list(loader if mends else batches)[1:]


# Resuming.


@row("To resume, call load_state_dict", PAIRS[2:])
def a_second_launch(path, mends):
    state = state_after(2, pairs(), path)
    return one_pass(pairs(), path, state if mends else None)


@row(r"Pass what loader\.state_dict\(\) returned", PAIRS[2:])
def the_whole_checkpoint(path, mends):
    checkpoint = {"loader": state_after(2, pairs(), path)}
    return one_pass(pairs(), path, checkpoint["loader"] if mends else checkpoint)


@row("Load the state from a sound checkpoint", PAIRS[2:])
def a_damaged_state(path, mends):
    state = state_after(2, pairs(), path)
    return one_pass(pairs(), path, state if mends else {"ledger": state["ledger"][:-9]})


@row("Load it where it came from", PAIRS[2:])
def the_state_of_a_replay(path, mends):
    one_pass(pairs(), path)
    with ledger.replay(pairs(), path) as replay:
        state = [replay.state_dict() for _ in replay][1]
    with (ledger.replay if mends else ledger.record)(pairs(), path) as loader:
        loader.load_state_dict(state)
        return list(loader)


@row("To change over, call start_at", (PAIRS, 6))
def from_indices_to_a_stream(path, mends):
    state = state_after(None, pairs(), path / "indices")
    with ledger.record(pairs(Stream()), path / "stream") as loader:
        loader.start_at(1, 0, 3) if mends else loader.load_state_dict(state)
        return list(loader), loader.step


@row(r"Use the dataset that was recorded \(exclude= leaves samples out\)", [[4]])
def a_shorter_dataset(path, mends):
    state = state_after(2, pairs(), path)
    return one_pass(pairs(), path, state, exclude=[5]) if mends else one_pass(pairs(NUMBERS[:5]), path, state)


@row("Seed what picks them", NUMBERS)
def another_split(path, mends):
    def split(seed):
        return pairs(random_split(NUMBERS, [6, 0], torch.Generator().manual_seed(seed))[0])

    state = state_after(2, split(0), path)
    return sorted(itertools.chain(*list(split(0))[:2], *one_pass(split(0 if mends else 1), path, state)))


@row("The state was saved with keys, and this loader has none", PAIRS[2:])
def keys_that_are_left_out(path, mends):
    return one_pass(pairs(), path, state_after(2, pairs(), path, keys=NAMES), keys=NAMES if mends else None)


@row("pass the earlier ones to exclude= too", [[2, 3], [4, 5]])
def exclusions_that_are_left_out(path, mends):
    state = state_after(None, pairs(), path, exclude=[0])
    with new_step_count_expected():
        return one_pass(pairs(), path, state, exclude=[0, 1] if mends else [1])


@row("Finish that pass on the saved shape", [[0, 1]])
def another_batch_size_under_set_order(path, mends):
    with ledger.record(pairs(), path) as loader:
        loader.set_order([2, 1, 0])
        list(itertools.islice(loader, 2))
        state = loader.state_dict()
    return one_pass(DataLoader(NUMBERS, 2 if mends else 3, collate_fn=list), path, state)


@row("resume from a checkpoint that has the loader's state", PAIRS[2:])
def joining_twice(path, mends):
    state = state_after(2, pairs(), path)
    with ledger.record(pairs(), path) as loader:
        loader.load_state_dict(state) if mends else loader.start_at(0, 2, 2)
        return list(loader)


@row("resume from a state saved between epochs", [[0, 1, 2], [3, 4, 5]])
def a_stream_on_another_batch_size(path, mends):
    state = state_after(None if mends else 2, pairs(Stream()), path)
    return one_pass(DataLoader(Stream(), 3, collate_fn=list), path, state)


@row("ends after 3 batches.*Check the count", PAIRS[2:])
def joining_a_stream_beyond_its_end(path, mends):
    with told(), ledger.record(pairs(Stream()), path) as loader:
        loader.start_at(0, 2 if mends else 9, 2)
        return list(loader)


@row("Resume once with the earlier dataset and keys=, train a step and save", [[4], [5]])
def a_removed_sample_without_keys(path, mends):
    def adapting(data, has_keys):
        return ledger.record(DataLoader(data, collate_fn=list), path, resume="adapt", keys=data if has_keys else None)

    with told():
        with adapting(NUMBERS, False) as loader:
            state = [loader.state_dict() for _ in itertools.islice(loader, 3)][-1]
        if mends:
            with adapting(NUMBERS, True) as loader:
                loader.load_state_dict(state)
                state = [loader.state_dict() for _ in itertools.islice(loader, 1)][-1]
        with adapting(NUMBERS[1:], mends) as loader:
            loader.load_state_dict(state)
            return list(loader)


@row("Upgrade index-ledger", PAIRS[2:])
def a_run_of_a_newer_release(path, mends):
    state = state_after(2, pairs(), path)
    with patch.object(documents, "VERSION", documents.VERSION - (not mends)):
        return one_pass(pairs(), path, state)


# Replaying.


@row("attempt= reaches superseded steps", PAIRS[2:])
def steps_that_were_rolled_back(path, mends):
    with ledger.record(pairs(), path) as loader:
        states = [loader.state_dict() for _ in loader]
        loader.load_state_dict(states[0])
        next(iter(loader))
        loader.state_dict()
    return replayed(pairs(), path, start=2, attempt=0 if mends else None)


def replay_option(message, wrong, right, expected=PAIRS):
    def job(path, mends):
        one_pass(pairs(), path)
        options = right if mends else wrong
        return replayed(
            pairs(), path, **{name: path / value if name == "into" else value for name, value in options.items()}
        )

    TABLE[message] = Case(message, job, expected)


replay_option("numbered from 0", {"ranks": 1}, {"ranks": 0})
replay_option("Choose among those", {"start": 3}, {"start": 2}, PAIRS[2:])
replay_option("Give the replay a directory of its own", {"into": "."}, {"into": "../again"})


@row("this loader has a stream. Give it the same", PAIRS)
def a_stream_for_a_run_with_indices(path, mends):
    one_pass(pairs(), path)
    return replayed(pairs(NUMBERS if mends else Stream()), path)


@row(r"use `for batch in loader\.forever\(\)`", PAIRS)
def too_many_passes(path, mends):
    one_pass(pairs(), path)
    with ledger.replay(pairs(), path) as loader:
        return list(loader.forever()) if mends else [*loader, *loader]


@row(r"loader\.forever\(\) plays them all", PAIRS * 2)
def too_few_passes(path, mends):
    with ledger.record(pairs(), path) as loader:
        list(itertools.islice(loader.forever(), 6))
    with ledger.replay(pairs(), path) as loader:
        batches = list(loader.forever() if mends else loader)
    return batches


@row(r"Pass start=2 to ledger\.replay", PAIRS[2:])
def start_at_in_a_replay(path, mends):
    one_pass(pairs(), path)
    with ledger.replay(pairs(), path, start=2 * mends) as loader:
        if not mends:
            loader.start_at(0, 2, 2)
        return list(loader)


@row("Record with a sampler that gives numbers, text, tuples", PAIRS)
def items_that_are_objects(path, mends):
    class Takes(list):
        def __getitem__(self, item):
            return index_of(item)

    def index_of(item):
        return item[0] if mends else item.index

    items = [(number, "large") if mends else SimpleNamespace(index=number) for number in NUMBERS]
    one_pass(pairs(Takes(NUMBERS), sampler=items), path, index_of=index_of)
    return replayed(pairs(Takes(NUMBERS), sampler=items), path)


@row("which is now None. Replay with the data as it was", PAIRS)
def a_sample_that_has_become_none(path, mends):
    def whole(samples):
        return [one for one in samples if one is not None]

    one_pass(pairs(collate_fn=whole), path)
    return replayed(pairs(NUMBERS if mends else [*NUMBERS[:5], None], collate_fn=whole), path)


@row(r"needs a function that makes the dataset.*lambda: DataLoader", True)
def check_of_a_loader(path, mends):
    return bool(ledger.check(pairs if mends else pairs()))


@pytest.mark.parametrize("name", TABLE)
def test_the_remedy_mends_the_job(tmp_path, name):
    TABLE[name].check(tmp_path)
