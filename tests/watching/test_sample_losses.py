"""A watched job has a loss for each sample. The oracle is the same loss function with `reduction="none"`."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils.rnn import pad_sequence
from torch.utils._pytree import tree_map
from torch.utils.checkpoint import checkpoint

import ledger
from ledger.cli import main
from tests.helpers.devices import DEVICE
from tests.helpers.watched_jobs import both_ways, loader_of, seed_all

SIZE, WORDS = 62, 11


def tokens_of(index, length=None):
    return torch.randint(1, WORDS, (length or 3 + index % 5,), generator=torch.Generator().manual_seed(index))


class Classifier:
    """Each job gives the loss to train on, and for each sample or document the loss that is expected."""

    collate, smoothing, weight, tokens = None, 0, None, None

    def model(self):
        return nn.Sequential(nn.Conv2d(1, 2, 3), nn.Dropout(0.2), nn.Flatten(), nn.Linear(18, 5))

    def sample(self, index):
        return torch.randn(1, 5, 5), index % 5

    def losses(self, model, batch):
        weight = None if self.weight is None else self.weight.to(DEVICE)
        loss = partial(F.cross_entropy, model(batch[0]), batch[1], weight, label_smoothing=self.smoothing)
        return loss(), loss(reduction="none")


class Smoothed(Classifier):
    smoothing, weight = 0.1, torch.arange(1.0, 6)


class Distilled(Classifier):
    """Its graph is much like that of label smoothing."""

    def losses(self, model, batch):
        given = model(batch[0]).log_softmax(1)
        soft = -(torch.rand_like(given).softmax(1) * given).sum(1).mean()
        return 0.1 * F.nll_loss(given, batch[1]) + 0.9 * soft, F.nll_loss(given, batch[1], reduction="none")


class Regularised(Classifier):
    def losses(self, model, batch):
        loss, each = super().losses(model, batch)
        return loss - 0.01 * sum(weight.square().sum() for weight in model.parameters()), each


class InBfloat16(Classifier):
    def losses(self, model, batch):
        with torch.autocast(DEVICE, torch.bfloat16):
            return super().losses(model, batch)


class Regression(Classifier):
    function = staticmethod(F.mse_loss)

    def sample(self, index):
        return {"image": torch.randn(1, 5, 5), "wanted": torch.rand(5)}

    def losses(self, model, batch):
        given = model(batch["image"]).sigmoid(), batch["wanted"]
        return self.function(*given), self.function(*given, reduction="none").mean(1)


class MaskedRegression(Classifier):
    def sample(self, index):
        return torch.randn(1, 5, 5), torch.rand(3, 5), (torch.arange(3) <= index % 3)[:, None]

    def losses(self, model, batch):
        losses = F.mse_loss(model(batch[0])[:, None].expand(-1, 3, -1), batch[1], reduction="none") * batch[2]
        return losses.sum() / batch[2].sum(), losses.sum((1, 2)) / batch[2].sum((1, 2)) / 5


class Huber(Regression):
    function = staticmethod(partial(F.huber_loss, delta=0.2))


class SmoothL1(Regression):
    function = staticmethod(partial(F.smooth_l1_loss, beta=0.2))


class Binary(Regression):
    function = staticmethod(F.binary_cross_entropy)


class BinaryWithLogits(Regression):
    function = staticmethod(nn.functional.binary_cross_entropy_with_logits)


class Segmentation(Classifier):
    """Its targets are too large to be kept whole."""

    def model(self):
        return nn.Conv2d(1, 3, 1)

    def sample(self, index):
        return torch.randn(1, 160, 160), torch.randint(4, (160, 160))

    def losses(self, model, batch):
        given = model(batch[0]), batch[1]
        each = F.cross_entropy(*given, ignore_index=3, reduction="none").sum((1, 2)) / batch[1].ne(3).sum((1, 2))
        return F.cross_entropy(*given, ignore_index=3), each


class Padded(Classifier):
    def model(self):
        return nn.Sequential(nn.Embedding(WORDS, 4), nn.Dropout(0.2), nn.Linear(4, WORDS))

    def sample(self, index):
        return tokens_of(index)

    def collate(self, rows):
        labels = pad_sequence(rows, batch_first=True, padding_value=-100)
        return {"input_ids": labels.clamp(min=0), "labels": labels}

    def losses(self, model, batch):
        logits, labels = model(batch["input_ids"])[:, :-1], batch["labels"][:, 1:]
        self.tokens = labels.ne(-100).sum(1)
        each = F.cross_entropy(logits.mT, labels, reduction="none").sum(1) / self.tokens
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten()), each


class Masked(Padded):
    def losses(self, model, batch):
        logits, labels = model(batch["input_ids"])[:, :-1], batch["input_ids"][:, 1:]
        losses = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none") * labels.ne(0).flatten()
        self.tokens = labels.ne(0).sum(1)
        return losses.sum() / self.tokens.sum(), losses.view(labels.shape).sum(1) / self.tokens


class PaddingFree(Padded):
    def collate(self, rows):
        positions = torch.cat([torch.arange(len(row)) for row in rows])[None]
        return {"labels": torch.cat(rows)[None].masked_fill(positions == 0, -100), "position_ids": positions}

    def losses(self, model, batch):
        starts = batch["position_ids"][0].eq(0).nonzero().flatten()[1:].cpu()
        logits, labels = model(batch["labels"].clamp(min=0))[0], F.pad(batch["labels"][0, 1:], (0, 1), value=-100)
        pieces = F.cross_entropy(logits, labels, reduction="none").tensor_split(starts)
        self.tokens = torch.tensor([len(piece) - 1 for piece in pieces], device=DEVICE)
        return F.cross_entropy(logits, labels), torch.stack([piece.sum() for piece in pieces]) / self.tokens


class Packed(Padded):
    """Each sample is two documents, which it names."""

    def sample(self, index):
        ledger.note([f"{index}a", f"{index}b"])
        rows = tokens_of(index), tokens_of(index + SIZE, 7 - index % 5)
        return {name: value[0] for name, value in PaddingFree().collate(rows).items()}

    collate = None

    def losses(self, model, batch):
        logits, labels = model(batch["labels"].clamp(min=0))[:, :-1], batch["labels"][:, 1:]
        losses = F.cross_entropy(logits.mT, labels, reduction="none")
        is_second = batch["position_ids"].eq(0).cumsum(1)[:, 1:] == 2
        masks = [labels.ne(-100) & (is_second == wanted) for wanted in (False, True)]
        self.tokens, self.documents = labels.ne(-100).sum(1), [(losses * mask).sum(1) / mask.sum(1) for mask in masks]
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten()), losses.sum(1) / self.tokens


class Samples(torch.utils.data.Dataset):
    def __init__(self, job):
        self.job = job

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        return self.job.sample(index)


def train(rank, kind, accumulate=1, scales=False):
    seed_all(0)
    torch.backends.cudnn.deterministic = True
    job, expected = kind(), {"loss": [], "tokens": [], "total": [], "documents": []}
    model = job.model().to(DEVICE)
    model = DistributedDataParallel(model) if dist.is_initialized() else model
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler(DEVICE, enabled=scales)
    for at, batch in enumerate(loader_of(Samples(job), 4, collate_fn=job.collate)):
        loss, each = job.losses(model, tree_map(lambda part: part.to(DEVICE), batch))
        scaler.scale(loss / accumulate).backward()
        if (at + 1) % accumulate == 0:
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        expected["total"].append(loss.item() / accumulate)
        expected["loss"].append(None if each is None else each.tolist())
        expected["tokens"] += [] if job.tokens is None else [job.tokens.tolist()]
        expected["documents"] += torch.stack(job.documents, 1).flatten().tolist() if kind is Packed else []
    return expected, [weight.tolist() for weight in model.parameters()]


def summary(run, capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["summary", str(run)])
    return " ".join(capsys.readouterr().out.split())


def assert_has(run, rank, expected):
    for name in "loss", "tokens":
        found = run.metrics(rank=rank).to_pylist()
        found = [row["values"] for row in found if row["name"] == name]
        assert found == [pytest.approx(values, rel=1e-5) for values in expected[name]]
    assert run.metrics("loss", rank=rank)["value"].to_pylist() == pytest.approx(expected["total"])


@pytest.mark.parametrize(
    "kind",
    [
        Smoothed,
        Distilled,
        Regularised,
        InBfloat16,
        Regression,
        MaskedRegression,
        Huber,
        SmoothL1,
        Binary,
        BinaryWithLogits,
        Segmentation,
        Masked,
        PaddingFree,
    ],
)
def test_each_sample_has_its_own_loss(watch, run, capsys, kind):
    [(expected, _)] = watch(run, 1, train, kind)
    for opened in both_ways(run):
        assert_has(opened, 0, expected)
    assert "no value for each sample" not in summary(run, capsys)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("kind", [Classifier, Padded, Packed])
def test_with_accumulation_and_a_scaler_no_number_changes(watch, run, kind, ranks):
    results = watch(run, ranks, train, kind, 2, True)
    assert results == watch(None, ranks, train, kind, 2, True)
    opened = ledger.open(run)
    for rank, (expected, _) in enumerate(results):
        assert_has(opened, rank, expected)
    if kind is Packed:
        worst = [row["mean"] for row in opened.worst(top=SIZE * 2).to_pylist()]
        assert sorted(worst) == pytest.approx(sorted(loss for one, _ in results for loss in one["documents"]))


class Mixup(Classifier):
    def losses(self, model, batch):
        logits = model(0.7 * batch[0] + 0.3 * batch[0].flip(0))
        return 0.7 * F.cross_entropy(logits, batch[1]) + 0.3 * F.cross_entropy(logits, batch[1].flip(0)), None


class Reordered(Regression):
    def losses(self, model, batch):
        return super().losses(model, {name: value.flip(0) for name, value in batch.items()})


class SortedWithRareLabels(Classifier):
    """Most of its batches have the same labels after the sort as before."""

    def sample(self, index):
        return torch.randn(1, 5, 5), int(index % 12 == 0)

    def losses(self, model, batch):
        return super().losses(model, [field.flip(0) for field in batch])


class OneClass(Classifier):
    def sample(self, index):
        return torch.randn(1, 5, 5), 0

    def losses(self, model, batch):
        return super().losses(model, [torch.randn_like(batch[0]), torch.zeros_like(batch[1])])


class SoftTargets(Classifier):
    def losses(self, model, batch):
        return F.cross_entropy(model(batch[0]), F.one_hot(batch[1], 5).float()), None


class Compiled(Classifier):
    def losses(self, model, batch):
        return torch.compile(F.cross_entropy, backend="aot_eager")(model(batch[0]), batch[1]), None


class Checkpointed(Classifier):
    """To read what the graph has saved would run the forward pass again."""

    def losses(self, model, batch):
        return checkpoint(super().losses, model, batch, use_reentrant=False)


@pytest.mark.parametrize(
    ("kind", "why"),
    [
        (Mixup, "several losses"),
        (Reordered, "not its targets among"),
        (SortedWithRareLabels, "not its targets among"),
        (OneClass, "too much alike"),
        (SoftTargets, "fused or compiled"),
        (Compiled, "fused or compiled"),
        (Checkpointed, "fused or compiled"),
    ],
)
def test_what_is_not_certain_has_the_batchs_loss_alone_and_summary_says_why(watch, run, capsys, kind, why):
    [(expected, _)] = watch(run, 1, train, kind)
    for opened in both_ways(run):
        losses = opened.metrics("loss")
        assert losses["values"].null_count == len(losses)
        assert np.allclose(losses["value"], expected["total"])
        assert why in summary(run, capsys)
