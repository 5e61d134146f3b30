"""A tiny language model under a Trainer, which notes what it is fed."""

import datasets
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence
from transformers import GPT2Config, GPT2LMHeadModel, TrainerCallback, TrainingArguments

from ledger.integrations.transformers import LedgerTrainer
from tests.helpers.framework_oracle import SIZE, Fed, flat, since

STEPS = 7  # an epoch's, on one rank: 13 batches in twos
# A row's first token is its index. The model takes no "text", so the Trainer has to remove that column.
ROWS = [{"input_ids": [at, *range(at % 5, 2 * (at % 5) + 2)], "text": f"row {at}"} for at in range(SIZE)]


def collate(rows):
    assert all(list(row) == ["input_ids"] for row in rows)
    labels = pad_sequence([torch.tensor(row["input_ids"]) for row in rows], batch_first=True, padding_value=-100)
    return {"input_ids": labels.clamp(min=0), "labels": labels}


def language_model(dropout=0.1):
    sizes = {"vocab_size": SIZE, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 1}
    rates = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], dropout)
    return GPT2LMHeadModel(GPT2Config(**sizes, **rates, bos_token_id=0, eos_token_id=0))


def token_loss(logits, labels):
    return torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


class AtStep(TrainerCallback):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == self.step:
            self.action(control)


def build(folder, kind=LedgerTrainer, *, make=language_model, loss=token_loss, trainer=None, **arguments):
    """A trainer whose `fed` is filled in by a hook on the model."""
    transformers.set_seed(0)
    model = make()
    usual = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "num_train_epochs": 3}
    usual |= {"learning_rate": 0.01, "save_strategy": "no", "use_cpu": True, "disable_tqdm": True, "report_to": []}
    parts = {"train_dataset": datasets.Dataset.from_list(ROWS), "data_collator": collate} | (trainer or {})
    made = kind(model, TrainingArguments(str(folder), **usual | arguments), **parts)
    made.fed = []

    def note(module, args, inputs, output):
        if module.training:
            value = loss(output.logits, inputs["labels"]).item()
            made.fed.append(Fed(made.state.global_step, inputs["input_ids"][:, 0].tolist(), value))

    model.register_forward_hook(note, with_kwargs=True)
    return made


def train(folder, *args, resume=None, **settings):
    trainer = build(folder, *args, **settings)
    trainer.train(resume and str(resume))
    return trainer


def saving(steps):
    return {"save_strategy": "steps", "save_steps": steps}


def assert_goes_on(whole, resumed, step):
    assert resumed.fed == since(whole.fed, step)
    assert flat(resumed.model) == flat(whole.model)
    assert resumed.state.epoch == whole.state.epoch
