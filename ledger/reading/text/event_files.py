"""Writing numbers and texts as an event file of TensorBoard. It needs the `tensorboard` extra."""

import re
import time
from pathlib import Path
from typing import Any

import pyarrow as pa
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from ledger.errors import disk
from ledger.format.paths import expanded
from ledger.reading.text.output_files import output_file, refuse_runs_own

# A running TensorBoard notices only a new name, and may follow only the last of a folder's names. With the 0, ours
# sort before that of a job which is still writing there.
_NAME = "events.out.tfevents.0.{}.ledger"


def write_events(folder: Path, rows: pa.Table) -> None:
    """The rows have `step`, `time`, `name`, and a `value` or a `text`. They replace what an earlier call wrote."""
    folder = expanded(folder, "the output")
    refuse_runs_own(folder)
    with disk("write to", folder):
        folder.mkdir(parents=True, exist_ok=True)
        earlier = list(folder.glob(_NAME.format("*")))
        with output_file(folder / _NAME.format(time.time_ns())) as file:
            writer = RecordWriter(file)
            writer.write(Event(wall_time=rows["time"][0].as_py(), file_version="brain.Event:2").SerializeToString())
            for row in (row for some in rows.to_batches(1024) for row in some.to_pylist()):
                event = Event(wall_time=row["time"], step=row["step"], summary=_summary(row))
                writer.write(event.SerializeToString())
        for path in earlier:
            path.unlink(missing_ok=True)


def _summary(row: dict[str, Any]) -> Any:
    if row["text"] is None:
        return Summary(value=[Summary.Value(tag=row["name"], simple_value=row["value"])])
    return text_pb(row["name"], _as_code(row["text"]))


def _as_code(text: str) -> str:
    """TensorBoard renders Markdown, but for what is inside a fence that nothing in the text can close."""
    fence = "`" * (1 + max(map(len, re.findall("```+", text)), default=2))
    return f"{fence}\n{text}\n{fence}"
