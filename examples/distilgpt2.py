"""Fine-tune distilgpt2, kill it with SIGKILL, resume it, and print the text behind the highest loss.

pip install '.[transformers]' datasets
python examples/distilgpt2.py [OUTPUT_DIR]
"""

import argparse
import itertools
import os
import signal
import subprocess
import sys
from pathlib import Path

from datasets import Dataset
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    TrainerCallback,
    TrainingArguments,
)

import ledger
from ledger.integrations.transformers import LedgerTrainer

MODEL = "distilbert/distilgpt2"
WHO = "The farmer", "My sister", "The old captain", "Our neighbour"
WHAT = "walked to the market early in the morning.", "read a long letter by the window.", "made soup for everyone."


def texts() -> Dataset:
    rows = [f"{who} {what}" for who, what in itertools.product(WHO, WHAT)]
    rows[7] = "zq Vx7 plimb &&& orth kkj 0x3f wug"  # what a broken scraper leaves behind
    return Dataset.from_dict({"text": rows})


class Kill(TrainerCallback):
    """Stands in for a node that fails."""

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == 5:
            os.kill(os.getpid(), signal.SIGKILL)


def train(output: Path, *, resume: bool, callbacks: list[TrainerCallback]) -> None:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.pad_token = tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(MODEL)
    # Only the last block learns, which keeps the example quick on a CPU.
    model.requires_grad_(False)
    model.transformer.h[-1].requires_grad_(True)
    arguments = TrainingArguments(
        str(output),
        num_train_epochs=1,
        per_device_train_batch_size=1,  # so that a batch's loss is one text's
        gradient_accumulation_steps=2,
        save_steps=4,
        save_total_limit=1,
        dataloader_pin_memory=False,
    )
    LedgerTrainer(
        model,
        arguments,
        train_dataset=texts().map(lambda row: tokenizer(row["text"])),
        data_collator=DataCollatorForLanguageModeling(tokenizer, mlm=False),
        callbacks=callbacks,
    ).train(resume_from_checkpoint=resume)


def report(output: Path) -> None:
    run = ledger.open(output / "ledger")
    repeated = run.batches(superseded=True).num_rows - run.batches().num_rows
    print(f"\n{len(run.steps)} steps in {len(run.attempts)} attempts; the resume repeated {repeated} batches.")
    worst = max(run.metrics("loss").to_pylist(), key=lambda row: row["value"])
    print(f"The highest loss was {worst['value']:.2f}, at step {worst['step']}:")
    for sample in run.samples(step=worst["step"], rank=worst["rank"]).to_pylist():
        if sample["batch"] == worst["batch"]:
            print(f"  row {sample['index']}: {texts()[sample['index']]['text']}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output", nargs="?", type=Path, default=Path("runs/distilgpt2"))
    parser.add_argument("--doomed", action="store_true", help="be the first launch, which is killed")
    options = parser.parse_args()
    if options.doomed:
        train(options.output, resume=False, callbacks=[Kill()])
        return
    if (options.output / "ledger").exists():
        parser.error(f"{options.output} has a run already. Delete it, or name another directory.")
    status = subprocess.run([sys.executable, __file__, "--doomed", options.output]).returncode
    if status != -signal.SIGKILL:
        sys.exit(f"The first launch ended with status {status} before it could be killed.")
    print("\nKilled at step 5. Resuming from the checkpoint of step 4.", flush=True)
    train(options.output, resume=True, callbacks=[])
    report(options.output)


if __name__ == "__main__":
    main()
