"""`ledger.note` in a watched job."""

import json

import ledger
from tests.watching.test_launchers import LEDGER, finish

WITHOUT_A_LOADER = """
import json, torch, ledger

torch.manual_seed(0)
model = torch.nn.Linear(1, 1)
optimizer, trained = torch.optim.SGD(model.parameters(), lr=1e-6), []

def get_batch():
    starts = torch.randint(1000, (3,))
    ledger.note([[f"doc-{start}", "shared"] for start in starts.tolist()])
    return starts

starts = get_batch()
for step in range(8):
    if step % 3 == 0:
        with torch.no_grad():
            [model(get_batch().float()[:, None]) for _ in range(4)]
    for _ in range(2):
        loss = model(starts.float()[:, None]).mean()
        trained.append([step, starts.tolist(), loss.item()])
        starts = get_batch()
        loss.backward()
    optimizer.step()
    optimizer.zero_grad()
print(json.dumps(trained))
"""

WITH_A_LOADER = """
import torch, ledger

class Rows:
    def __len__(self):
        return 12

    def __getitem__(self, index):
        ledger.note(f"row-{index}")
        return torch.ones(1) * index

model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
Rows()[0]
for batch in torch.utils.data.DataLoader(Rows(), 4, shuffle=True, num_workers=1):
    Rows()[5]
    model(batch).mean().backward()
    optimizer.step()
"""


def test_each_call_is_a_batch_in_a_job_without_a_loader(tmp_path):
    (tmp_path / "job.py").write_text(WITHOUT_A_LOADER)
    plain = finish(tmp_path, ["python", "job.py"])
    assert plain in finish(tmp_path, [*LEDGER, "run", "run", "--", "python", "job.py"])
    run, trained = ledger.open(tmp_path / "run"), json.loads(plain)
    rows = [row for row in run.batches().to_pylist() if row["trained"]]
    assert [(row["step"], row["keys"]) for row in rows] == [
        (step, [key for start in starts for key in (f"doc-{start}", "shared")]) for step, starts, _ in trained
    ]
    assert run.metrics("loss")["value"].to_pylist() == [loss for *_, loss in trained]
    assert not len(run.audit())


def test_a_dataset_names_its_samples(tmp_path):
    (tmp_path / "job.py").write_text(WITH_A_LOADER)
    finish(tmp_path, [*LEDGER, "run", "run", "--", "python", "job.py"])
    samples = ledger.open(tmp_path / "run").samples().to_pydict()
    assert sorted(samples["index"]) == list(range(12))
    assert samples["key"] == [f"row-{index}" for index in samples["index"]]
