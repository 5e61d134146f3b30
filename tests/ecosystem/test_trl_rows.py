"""A row keeps its identity while TRL's `SFTTrainer` filters, shuffles and packs."""

from functools import partial
from itertools import groupby
from statistics import fmean
from unittest.mock import ANY

import pytest
import torch
from datasets import Dataset
from trl import SFTConfig, SFTTrainer

import ledger
from ledger import LedgerError
from tests.ecosystem import tiny, trainers
from tests.ecosystem.trainers import TrainerJob
from tests.helpers.ranks import run_ranks

SIZE, BAD = 60, 37


def tokens(row):
    """Each row begins with its number in two tokens. All but the bad one then repeat one token."""
    rest = [5, 9, 3, 8] if row == BAD else [7] * (2 + row % 4)
    return [2 + row // 8, 2 + row % 8, *rest, tiny.END]


def sft(kind, arguments, stream=False, **options):
    rows = [{"input_ids": tokens(row), "labels": [-100, -100, *tokens(row)[2:]]} for row in range(SIZE)]
    rows[3]["labels"] = [-100] * len(tokens(3))  # TRL drops such a row, unless it packs
    data = Dataset.from_list([row | {"name": f"row-{number // (1 + stream)}"} for number, row in enumerate(rows)])
    data = data.to_iterable_dataset(num_shards=2) if stream else data
    return kind(
        tiny.language_model(), SFTConfig(**arguments), train_dataset=data, processing_class=tiny.tokenizer(), **options
    )


PACKED = {"packing": True, "max_length": 16}
LAYOUTS = {
    "packed": PACKED,
    "shuffled and packed": PACKED | {"shuffle_dataset": True},
    "wrapped": PACKED | {"packing_strategy": "wrapped"},
    "split": {"packing": True, "max_length": 6, "packing_strategy": "bfd_split"},
    "packed without padding": PACKED | {"padding_free": True},
    "shuffled without padding": {"padding_free": True, "max_length": None, "shuffle_dataset": True},
    "filtered": {"max_length": 16},
}


def train(rank, job, folder, checkpoint=None, recording=True):
    trainer = trainers.make_trainer(rank, job, folder, recording)
    trainer.train(checkpoint and str(checkpoint))
    return trainer.fed, trainers.flat(trainer.model)


def job_for(layout, ranks=1, arguments=None, **options):
    return TrainerJob(SFTTrainer, sft, ranks, LAYOUTS[layout] | (arguments or {}), options)


def keys_by_batch(folder, **filters):
    samples = ledger.open(folder / "ledger").samples(**filters).to_pylist()
    found = {}
    for row in samples:
        found.setdefault((row["step"], row["batch"], row["rank"]), []).extend([row["key"]] * (not row["padding"]))
    return found


def in_order(batches):
    return [key for keys in batches.values() for key in keys]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_bad_row_is_found_and_excluded_after_a_rollback(tmp_path, layout):
    job = job_for(layout, log_samples=True)
    [plain] = run_ranks(1, train, job, tmp_path / "plain", None, False)
    assert run_ranks(1, train, job, tmp_path) == [plain]
    run = ledger.open(tmp_path / "ledger")
    is_cut = "packing_strategy" in LAYOUTS[layout]  # then some rows lack their start, and are hard too
    assert str(BAD) in run.worst(top=5 if is_cut else 1)["key"].to_pylist()
    assert set(run.find(BAD)["epoch"].to_pylist()) == {0, 1}
    assert bool(len(run.find(3))) == (layout != "filtered")
    before = keys_by_batch(tmp_path, step=range(1, 999))

    for checkpoint in 1, 3:  # the second goes on from a state that has the exclusion
        job = job_for(layout, log_samples=True, ledger_options={"exclude": [BAD, 11]})
        [(fed, weights)] = run_ranks(1, train, job, tmp_path, tmp_path / f"checkpoint-{checkpoint}")
    kept = {place: [key for key in keys if key not in (str(BAD), "11")] for place, keys in before.items()}
    after = keys_by_batch(tmp_path, step=range(1, 999))
    assert after == kept if "packing" in LAYOUTS[layout] else in_order(after) == in_order(kept)
    assert not any(9 in line for one in fed for line in one.content["labels"])
    assert not ledger.open(tmp_path / "ledger").verify()
    assert not len(ledger.open(tmp_path / "ledger").audit())
    again = job_for(layout, replay=tmp_path / "ledger")
    assert run_ranks(1, train, again, tmp_path / "replay")[0][1] == weights


def rows_of_one_token(kind, arguments, **options):
    data = Dataset.from_dict({"input_ids": [[row] * (3 + row % 6) for row in range(SIZE)]})
    model, config = tiny.language_model(), SFTConfig(**arguments)
    return kind(model, config, train_dataset=data, processing_class=tiny.tokenizer(), **options)


@pytest.mark.parametrize("layout", ["shuffled and packed", "wrapped", "split", "packed without padding"])
def test_each_row_has_the_loss_of_its_own_tokens(tmp_path, layout):
    arguments = LAYOUTS[layout] | {"learning_rate": 0, "num_train_epochs": 1}
    options = {"log_samples": True, "ledger_options": {"exclude": [8, 9]}}
    (fed, weights), _ = run_ranks(2, train, TrainerJob(SFTTrainer, rows_of_one_token, 2, arguments, options), tmp_path)
    model, expected, labelled = tiny.language_model(), [], 0
    torch.nn.utils.vector_to_parameters(torch.tensor(weights), model.parameters())
    for one in fed:
        batch = {name: torch.tensor(one.content[name]) for name in ("input_ids", "position_ids") if name in one.content}
        for line, labels, logits in zip(
            one.content["input_ids"],
            torch.tensor(one.content["labels"]),
            model(**batch, use_cache=False).logits,
            strict=True,
        ):
            losses = [0, *torch.nn.functional.cross_entropy(logits[:-1], labels[1:], reduction="none").tolist()]
            for row, places in groupby(range(len(line)), line.__getitem__):
                own = [losses[place] for place in places if place and labels[place] != -100]
                expected += [(str(row), pytest.approx(fmean(own), rel=1e-4) if own else ANY)] * (row != tiny.PAD)
                labelled += len(own)
    run = ledger.open(tmp_path / "ledger")
    logged = run.metrics("loss", per_sample=True, rank=0).to_pylist()
    assert [(row["key"], row["value"]) for row in logged] == expected
    assert sum(map(sum, run.metrics("tokens", rank=0)["values"].to_pylist())) == labelled
    assert not {"8", "9"} & {key for key, _ in expected}


@pytest.mark.parametrize("naming", [{"key_of": "name"}, {"keys": [f"row-{row}" for row in range(SIZE)]}])
def test_rows_go_by_their_names(tmp_path, naming):
    trained = run_ranks(
        1, train, job_for("packed", log_samples=True, ledger_options=naming | {"exclude": ["row-5", 6]}), tmp_path
    )
    run = ledger.open(tmp_path / "ledger")
    assert run.worst(top=1)["key"].to_pylist() == [f"row-{BAD}"]
    assert set(run.samples()["key"].to_pylist()) == {f"row-{row}" for row in range(SIZE) if row not in (5, 6)}
    with pytest.raises(LedgerError, match="go by the names"):
        run.find(7)
    again = job_for("packed", replay=tmp_path / "ledger", ledger_options=naming if "keys" in naming else {})
    assert run_ranks(1, train, again, tmp_path / "replay") == trained
    with pytest.raises(LedgerError, match=r"'row-60', and the dataset's rows are 0 to 59"):
        train(0, job_for("packed", ledger_options=naming | {"exclude": ["row-60"]}), tmp_path)


def test_a_streams_rows_keep_their_keys_through_packing(tmp_path):
    arguments = PACKED | {"max_steps": 5}
    job = TrainerJob(SFTTrainer, partial(sft, stream=True), 1, arguments, {"ledger_options": {"key_of": "name"}})
    assert run_ranks(1, train, job, tmp_path) == run_ranks(1, train, job, tmp_path / "plain", None, False)
    before = keys_by_batch(tmp_path, step=range(1, 5))
    bad = list(before.values())[3][0]
    job.options["ledger_options"]["exclude"] = [bad]
    run_ranks(1, train, job, tmp_path, tmp_path / "checkpoint-1")
    assert keys_by_batch(tmp_path, step=range(1, 5)) == {
        place: [key for key in keys if key != bad] for place, keys in before.items()
    }


def all_fields(row):
    return " ".join(str(value) for value in row.values())


def texts(kind, arguments, swaps=False, **options):
    numbers = [1, 0, *range(2, 24)] if swaps else range(24)
    data = Dataset.from_list([{"text": tiny.text(number), "name": str(40 + number)} for number in numbers])
    options |= {"train_dataset": data, "eval_dataset": {"train": data.select([0])}, "formatting_func": all_fields}
    trainer = kind(tiny.language_model(), SFTConfig(**arguments), processing_class=tiny.tokenizer(), **options)
    trainer.train_dataset = trainer.train_dataset.map(lambda sample: {"more": 1})
    return trainer


def test_no_function_of_the_users_sees_the_rows_numbers_and_a_later_map_keeps_them(tmp_path):
    job = TrainerJob(SFTTrainer, texts, 1, PACKED)
    assert run_ranks(1, train, job, tmp_path) == run_ranks(1, train, job, tmp_path / "plain", None, False)
    assert sorted(ledger.open(tmp_path / "ledger").seen()["key"].to_pylist(), key=int) == list(map(str, range(24)))


def test_rows_that_are_not_packed_leave_the_order_and_their_keys_guard_a_resume(tmp_path):
    names = [f"row-{number}" for number in range(24)]

    def job(swaps, **options):
        return TrainerJob(
            SFTTrainer, partial(texts, swaps=swaps), 1, {"shuffle_dataset": True}, {"ledger_options": options}
        )

    run_ranks(1, train, job(False, keys=names, exclude=[*range(7), "row-7"]), tmp_path)
    samples = ledger.open(tmp_path / "ledger").samples(epoch=0)
    assert sorted(samples["key"].to_pylist()) == sorted(names[8:])
    with pytest.raises(AssertionError, match="keys had the fingerprint"):
        run_ranks(1, train, job(True, keys=[names[1], names[0], *names[2:]]), tmp_path, tmp_path / "checkpoint-1")
