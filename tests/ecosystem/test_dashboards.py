"""The lines of docs/dashboards.md for W&B and MLflow run, with no server and no telemetry."""

import json
import os
import struct

import pytest

from tests.project.test_docs import blocks

PAGE = "docs/dashboards.md"
OFFLINE = {
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    # Its system monitor would ask a cloud's metadata service about the machine.
    "WANDB__DISABLE_STATS": "true",
    "WANDB__DISABLE_META": "true",
    "WANDB__DISABLE_MACHINE_INFO": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "true",
}


@pytest.fixture
def page(tmp_path, monkeypatch):
    """The page's names, once its job has run."""
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_"))]:
        monkeypatch.delenv(name)
    folders = {f"WANDB_{kind}DIR": str(tmp_path) for kind in ("", "CACHE_", "CONFIG_", "DATA_")}
    for name, value in (OFFLINE | folders | {"MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/mlflow.db"}).items():
        monkeypatch.setenv(name, value)
    namespace = {}
    exec("\n".join(text for language, text in blocks(PAGE) if language == "python"), namespace)
    return namespace


def run_lines_for(package, page):
    (lines,) = (text for language, text in blocks(PAGE) if language == "py" and f"import {package}" in text)
    exec(lines, page)


def records_in(log):
    """An offline run is a header and a LevelDB log: blocks of 32 KiB, with pieces of records that have 7-byte heads."""
    at, record = 7, b""
    while at < len(log):
        if (room := -at % 32768) in range(1, 7):
            at += room
            continue
        size, kind = struct.unpack_from("<4xHB", log, at)
        at, record = at + 7 + size, record + log[at + 7 : at + 7 + size]
        if kind in (1, 4):  # a whole record, or the last piece
            yield record
            record = b""


def test_wandb_gets_each_value_at_its_step_and_the_spikes(page, tmp_path):
    import wandb
    from wandb.proto.wandb_internal_pb2 import Record

    settings = wandb.Settings()
    settings.update_from_env_vars(os.environ)
    assert (settings.mode, settings.x_disable_stats, settings.x_disable_meta) == ("offline", True, True)
    try:
        run_lines_for("wandb", page)
    finally:
        wandb.teardown()
    history = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in Record.FromString(data).history.item}
        for data in records_in(next(tmp_path.glob("wandb/offline-run-*/*.wandb")).read_bytes())
    ]
    logged = {(row.get("train/global_step"), name): value for row in history for name, value in row.items()}
    numbers = [row for row in page["rows"] if row["text"] is None]
    assert [logged[row["step"], row["name"]] for row in numbers] == [row["value"] for row in numbers]
    ((step, text),) = json.loads(next(tmp_path.glob("wandb/offline-run-*/**/*.table.json")).read_text())["data"]
    assert (step, text.splitlines()[3]) == (9, "index 77  loss 90")


def test_mlflow_gets_each_value_at_its_step_and_the_spikes(page):
    import mlflow

    page["rows"].append({"step": 3, "name": "loss by source/c++ (new)", "value": 1.0, "text": None})
    run_lines_for("mlflow", page)
    info = mlflow.last_active_run().info
    for name in "mean/loss", "loss by source/Tensor-1":
        logged = [(one.step, one.value) for one in mlflow.MlflowClient().get_metric_history(info.run_id, name)]
        assert sorted(logged) == [(row["step"], row["value"]) for row in page["rows"] if row["name"] == name] != []
    assert "index 77  loss 90" in mlflow.artifacts.load_text(f"{info.artifact_uri}/spikes/9.txt")
