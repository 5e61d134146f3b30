"""Train a language model on a packed stream, kill it, resume it, and name the worst documents.

python examples/packed_stream.py [OUTPUT_DIR]
"""

import argparse
import itertools
import json
import os
import random
import signal
import string
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import ledger

OUTPUT = Path("runs/packed_stream")
LENGTH, STEPS, SAVE_EVERY, KILLED_AT = 48, 90, 20, 50
WHO = "The farmer", "My sister", "The old captain", "Our neighbour", "A stranger"
WHAT = "walked to the market", "read a long letter", "made soup for everyone", "mended the fence"
WHEN = "in the morning.", "after dark.", "on Sunday."


def write_corpus(folder: Path) -> None:
    """Four JSON Lines files of 60 documents. One is what a broken scraper leaves behind."""
    folder.mkdir(parents=True, exist_ok=True)
    rng, sentences = random.Random(0), [" ".join(parts) for parts in itertools.product(WHO, WHAT, WHEN)]
    for shard in range(4):
        texts = [" ".join(rng.sample(sentences, rng.randint(1, 2))) for _ in range(60)]
        if shard == 2:
            texts[17] = "".join(rng.choices(string.ascii_uppercase + string.digits + "#&%", k=LENGTH))
        (folder / f"part-{shard}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))


def documents(files: list[Path]) -> Iterator[tuple[str, str]]:
    for file in files:
        with file.open() as lines:
            for number, line in enumerate(lines, 1):
                yield f"{file.name}:{number}", json.loads(line)["text"]


class Packed(IterableDataset):
    """Joins documents and cuts them into sequences of one length. A token is a byte. It has no state to save."""

    def __init__(self, folder: Path) -> None:
        self.files = sorted(folder.glob("*.jsonl"))

    def __iter__(self) -> Iterator[dict]:
        worker = get_worker_info()
        files = self.files[worker.id :: worker.num_workers] if worker else self.files
        tokens, sources = [], []
        for key, text in documents(random.sample(files, len(files))):
            if not ledger.unseen(key):  # this lets exclude= and resume="adapt" leave a document out
                continue
            tokens += f"{text}\n".encode()
            sources += [key] * (len(tokens) - len(sources))
            while len(tokens) >= LENGTH:
                yield {"tokens": torch.tensor(tokens[:LENGTH]), "documents": list(dict.fromkeys(sources[:LENGTH]))}
                del tokens[:LENGTH], sources[:LENGTH]


def collate(packs: list[dict]) -> torch.Tensor:
    return torch.stack([pack["tokens"] for pack in packs])


def make_loader(corpus: Path = OUTPUT / "corpus") -> DataLoader:
    """Also for `ledger show --data examples/packed_stream.py:make_loader`."""
    return DataLoader(Packed(corpus), batch_size=8, num_workers=2, collate_fn=collate)


class LanguageModel(nn.Module):
    def __init__(self, width: int = 48) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(256, width), nn.Embedding(LENGTH, width)
        self.block = nn.TransformerEncoderLayer(width, 2, 2 * width, batch_first=True)
        self.head = nn.Linear(width, 256)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        """The loss of each sequence."""
        inputs, targets = tokens[:, :-1], tokens[:, 1:]
        mask = nn.Transformer.generate_square_subsequent_mask(LENGTH - 1)
        hidden = self.block(self.tokens(inputs) + self.places.weight[:-1], mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(hidden).transpose(1, 2), targets, reduction="none").mean(1)


def train(corpus: Path, folder: Path, killed_at: int | None = None) -> torch.Tensor:
    """Train from the checkpoint in `folder`, if it has one. Returns the weights."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = LanguageModel()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    checkpoint = folder / "checkpoint.pt"
    with ledger.record(make_loader(corpus), folder / "ledger", key_of="documents") as loader:
        if checkpoint.exists():
            saved = torch.load(checkpoint)
            model.load_state_dict(saved["model"])
            optimizer.load_state_dict(saved["optimizer"])
            loader.load_state_dict(saved["data"])
            print(f"Resuming at step {loader.step}.")
        for tokens in loader.forever():
            torch.manual_seed(loader.current.seed)  # for dropout
            losses = model(tokens)
            optimizer.zero_grad()
            losses.mean().backward()
            optimizer.step()
            loader.log(loss=losses)
            if loader.step % SAVE_EVERY == 0:
                state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "data": loader.state_dict()}
                torch.save(state, folder / "draft.pt")
                (folder / "draft.pt").replace(checkpoint)
            if loader.step == killed_at:  # stands in for a node that fails, with all its processes
                os.killpg(0, signal.SIGKILL)
            if loader.step == STEPS:
                break
    return nn.utils.parameters_to_vector(model.parameters())


def report(corpus: Path, run: Path) -> None:
    print("The documents with the highest loss for their time in training:")
    texts = dict(documents(Packed(corpus).files))
    for row in ledger.open(run).worst(top=3).to_pylist():
        print(f"  {row['key']:<16} {row['score']:.2f}  {texts[row['key']]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output", nargs="?", type=Path, default=OUTPUT)
    parser.add_argument("--doomed", action="store_true", help="be the first launch, which is killed")
    options = parser.parse_args()
    corpus, killed = options.output / "corpus", options.output / "killed"
    if options.doomed:
        os.setpgid(0, 0)  # so that the kill takes this launch and its workers alone
        train(corpus, killed, KILLED_AT)
        return
    if killed.exists():
        parser.error(f"{options.output} has a run already. Delete it, or name another directory.")
    write_corpus(corpus)
    status = subprocess.run([sys.executable, __file__, "--doomed", options.output]).returncode
    if status != -signal.SIGKILL:
        sys.exit(f"The first launch ended with status {status} before it could be killed.")
    print(f"Killed at step {KILLED_AT}.")
    if not torch.equal(train(corpus, killed), train(corpus, options.output / "unbroken")):
        sys.exit("The weights differ from those of an unbroken run.")
    print("The weights are bit for bit those of an unbroken run.")
    report(corpus, killed / "ledger")


if __name__ == "__main__":
    main()
