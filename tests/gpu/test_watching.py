"""What only a GPU can show of a watched job."""

import torch

import ledger
from tests.helpers.watched_jobs import Net, assert_recorded, loader_of, seed_all, values_of


def on_gpu(rank):
    seed_all(0)
    net, loader = Net().cuda(), loader_of(num_workers=1, pin_memory=True)
    optimizer, scaler = net.optimizer(), torch.amp.GradScaler("cuda", 4.0)
    for batch in loader:
        assert all(part.is_pinned() for part in batch)
        optimizer.zero_grad()
        scaler.scale(net(*(part.cuda(non_blocking=True) for part in batch))).backward()
        scaler.step(optimizer)
        scaler.update()
    return net.outcome(), net.losses


def test_pinned_batches_and_losses_on_a_gpu(watch, run):
    [(outcome, losses)] = plain = watch(None, 1, on_gpu)
    assert watch(run, 1, on_gpu) == plain
    assert_recorded(run, [outcome["fed"]])
    assert values_of(ledger.open(run), "loss") == losses


def behind_a_long_kernel(rank):
    weight, has_waited = torch.ones(4, device="cuda", requires_grad=True), []
    optimizer = torch.optim.SGD([weight], 0.1)
    for x, _, _ in loader_of(pin_memory=True):
        torch.cuda._sleep(400_000_000)
        (free := torch.cuda.Event()).record()
        (weight * x.cuda(non_blocking=True)).sum().backward()
        optimizer.step()
        has_waited.append(free.query())
        torch.cuda.synchronize()
    return has_waited


def classify_behind_a_long_kernel(rank):
    net, has_waited, expected = torch.nn.Linear(4, 5).cuda(), [], []
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    for batch in loader_of([(torch.randn(4), at % 5) for at in range(80)], 8, pin_memory=True):
        torch.cuda._sleep(400_000_000)
        (free := torch.cuda.Event()).record()
        x, labels = (part.cuda(non_blocking=True) for part in batch)
        torch.nn.functional.cross_entropy(logits := net(x), labels).backward()
        optimizer.step()
        has_waited.append(free.query())
        expected.append(torch.nn.functional.cross_entropy(logits, labels, reduction="none").tolist())
    return has_waited, expected


def test_each_samples_loss_is_taken_without_waiting(watch, run):
    [(has_waited, expected)] = watch(run, 1, classify_behind_a_long_kernel)
    assert has_waited[2:] == [False] * 8
    assert ledger.open(run).metrics("loss")["values"].to_pylist() == expected


def test_after_its_first_steps_nothing_waits_for_the_gpu(watch, run):
    assert watch(run, 1, behind_a_long_kernel)[0][2:] == [False] * 7
    assert len(values_of(ledger.open(run), "loss")) == 9
