"""Making an in-toto statement that ties a checkpoint's files to the data that it has had, and checking one."""

import base64
import hashlib
import json
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.compute as pc

from ledger.errors import LedgerError, disk
from ledger.format.attempts import Attempt, Parent
from ledger.format.tables import BATCHES, SKIPS
from ledger.reading.numbers.flat import Flat, list_lengths
from ledger.reading.numbers.index_set import IndexSet
from ledger.reading.queries import seen, seen_keys
from ledger.reading.queries.attempts import weights_of
from ledger.reading.queries.samples import present_indices
from ledger.reading.scan.checkpoint_files import files_of
from ledger.reading.scan.checkpoints import tied_files
from ledger.reading.scan.details import were_trained_on
from ledger.reading.scan.gaps import find_gaps, warn_of_gaps
from ledger.reading.scan.history import History
from ledger.reading.scan.row_keys import key_columns, steps_of_other_data

STATEMENT, PREDICATE = "https://in-toto.io/Statement/v1", "urn:index-ledger:training-data:v1"
_MOST_KEYS, _MOST_INDICES, _MOST_BYTES, _MOST_DIFFERENCES = 1_000_000, 1 << 32, 1 << 30, 20

Json = dict[str, Any]


def attest(history: History, checkpoint: Path) -> Json:
    """`history` is the one behind that checkpoint. The statement stays the same while the run goes on."""
    attempt, cut = history.ancestors[-1]
    assert cut is not None
    files = files_of(checkpoint)
    tied = tied_files(history.snapshot, files, history.is_watched)
    samples, sources = _samples_and_sources(history, attempt)
    if gaps := list(_gaps(history)):
        warn_of_gaps(history)
    predicate = {
        "run": history.snapshot.directory.run_id,
        "loader": attempt.loader,
        "step": cut.step,
        "tiedBy": "state" if attempt.watched is None else "mark",
        "tiedFiles": [_name(path, checkpoint) for path in tied],
        "attempts": [_attempt(history, *ancestor) for ancestor in history.ancestors],
        "samples": samples,
        "sources": sources,
        "gaps": gaps,
    }
    subject = _subject(checkpoint, files)
    return {"_type": STATEMENT, "subject": subject, "predicateType": PREDICATE, "predicate": predicate}


def _name(path: Path, checkpoint: Path) -> str:
    return path.name if path == checkpoint else path.relative_to(checkpoint).as_posix()


def _subject(checkpoint: Path, files: Sequence[Path]) -> list[Json]:
    found = []
    for path in files:
        with disk("read", path), path.open("rb") as file:
            found.append(
                {"name": _name(path, checkpoint), "digest": {"sha256": hashlib.file_digest(file, "sha256").hexdigest()}}
            )
    return found


def _attempt(history: History, attempt: Attempt, cut: Parent | None) -> Json:
    assert cut is not None
    fingerprints = {"keys": attempt.keys_fingerprint, "subset": attempt.subset, "rows": attempt.rows}
    return {
        "number": attempt.number,
        "id": attempt.id,
        "started": attempt.started,
        "steps": {"start": attempt.first_step, "stop": cut.step},
        "ranks": attempt.world_size,
        "sampler": attempt.sampler,
        "dataset": {
            "class": attempt.watched.journals[0].facts.dataset if attempt.watched else None,
            "length": None if attempt.stream else attempt.dataset_length,
            "lengthOnEachRank": attempt.parts or None,
            "fingerprints": fingerprints,
            "change": attempt.change and attempt.change.what,
        },
        "excluded": [*history.excluded(attempt).tolist(), *history.excluded_keys(attempt)],
        "weights": [{"fromSample": start, "weights": weights} for start, weights in weights_of(attempt)],
    }


def _samples_and_sources(history: History, last: Attempt) -> tuple[Json, list[Json]]:
    """Both from one scan. The sources are the parts of the last `ConcatDataset`, or else the whole dataset."""
    # Each column has a hash of its own, so that the result does not depend on how the rows are cut into pieces.
    hashes = {name: hashlib.sha256() for name in ("step", "rank", "size", "indices", "keys", "digest")}
    tally, untrained = seen.Tally(history), 0
    parts = () if history.is_stream else last.sampling.sources or ((None, last.dataset_length),)
    ends, received = np.cumsum([length for _, length in parts]), np.zeros(len(parts) + 1, np.int64)
    columns = ["step", "rank", "indices", "attempt", "seq", "digest", *key_columns(history)]
    for rows in history.scan(BATCHES, columns=columns):
        sizes, digests = list_lengths(rows["indices"]), rows["digest"].fill_null(-1)
        numbers = {"step": rows["step"], "rank": rows["rank"], "size": sizes, "digest": digests}
        for name, column in (*numbers.items(), ("indices", Flat.of(rows["indices"]).values)):
            hashes[name].update(np.asarray(column, "<i8").tobytes())
        if history.records_keys:
            hashes["keys"].update(_lines(pc.list_flatten(rows["keys"]).to_pylist()))
        untrained += int(sizes[~were_trained_on(history, rows, False)].sum())
        tally.add(rows)
        indices = present_indices(history, rows)
        received += np.bincount(ends.searchsorted(indices[indices >= 0], "right"), minlength=len(received))
    totals, skips = tally.totals(history.steps.stop), history.read(SKIPS, columns=["indices"])
    samples = {
        "received": totals.received,
        "notTrainedOn": untrained,
        "skipped": int(list_lengths(skips["indices"]).sum()),
        "distinct": totals.seen,
        "moreThanOnce": totals.more_than_once,
        "never": totals.unseen,
        "recordSha256": hashlib.sha256(b"".join(one.digest() for one in hashes.values())).hexdigest(),
        "seen": _seen(history, tally.met),
    }
    names = dict(enumerate(last.sampling.names))
    return samples, [
        {"source": at, "name": names.get(at), "class": kind, "length": length, "received": int(received[at])}
        for at, (kind, length) in enumerate(parts)
    ]


def _lines(keys: list[str | None]) -> bytes:
    return "".join(f"{json.dumps(key)}\n" for key in keys).encode()


def _seen(history: History, met: IndexSet) -> Json | None:
    """`data` is unpacked before it is compared, since another zlib may compress it otherwise."""
    if history.goes_by_keys and met.count <= _MOST_KEYS:
        form, data = "keys", _lines(seen_keys.counts(history, history.steps)["key"].to_pylist())
    elif not history.counts_keys and history.dataset_length <= _MOST_INDICES:
        bits = np.zeros((history.dataset_length + 7) // 8, np.uint8)
        for indices in met.listed(True):
            np.add.at(bits, indices >> 3, (1 << (indices & 7)).astype(np.uint8))
        form, data = "bitmap", bits.tobytes()
    else:
        return None
    packed = base64.b64encode(zlib.compress(data, 1)).decode()
    return {"form": form, "sha256": hashlib.sha256(data).hexdigest(), "data": packed}


def _gaps(history: History) -> Iterator[Json]:
    """All that the weights may have had, and the record does not show."""
    first = history.ancestors[0].attempt
    if first.first_step or first.parent or first.joined:
        what = "The history begins within a training that this run has no record of."
        yield {"rank": None, "first_step": 0, "last_step": max(0, first.first_step - 1), "what": what}
    if first.watched and first.watched.loaded and not first.parent:
        what = "The job began by loading weights or other tensors that this run did not save."
        yield {"rank": None, "first_step": 0, "last_step": 0, "what": what}
    cut = history.ancestors[-1].cut
    assert cut is not None
    for gap in find_gaps(history, range(first.first_step, cut.step)):
        yield {"rank": gap.rank, "first_step": gap.first_step, "last_step": gap.last_step, "what": f"{gap}."}
    for steps in history.steps_without_keys:
        yield {"rank": None, "first_step": steps[0], "last_step": steps[-1], "what": "These steps have no keys."}
    for steps in steps_of_other_data(history).values():
        what = "The dataset has changed since these steps, and it has no keys. Their samples count only as received."
        yield {"rank": None, "first_step": steps[0], "last_step": steps[-1], "what": what}


def read_statement(path: Path) -> Json:
    """It may be in the envelope that a signing tool has put around it. The signature is that tool's to check."""
    with disk("read", path), path.open("rb") as file:
        text = file.read(_MOST_BYTES + 1)
    try:
        if len(text) > _MOST_BYTES:
            raise ValueError("it is larger than 1 GiB")
        found = json.loads(text)
        envelope = found.get("dsseEnvelope", found)
        found = json.loads(base64.b64decode(envelope["payload"])) if "payload" in envelope else found
        if (found["_type"], found["predicateType"]) != (STATEMENT, PREDICATE):
            raise ValueError(f"it is of the type {found['predicateType']!r:.100}")
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise LedgerError(
            f"{path} is no statement of `ledger attest` ({error!r:.200}). Give the file that it wrote."
        ) from None
    return dict(found)


def differences(given: Json, true: Json) -> list[str]:
    """What a statement says otherwise than the checkpoint and the run do. A lone file may have been renamed."""
    true = json.loads(json.dumps(true))
    found = list(_differences("", _comparable(given), _comparable(true)))
    more = len(found) - _MOST_DIFFERENCES
    return found[:_MOST_DIFFERENCES] + [f"And {more:,} more."] * (more > 0)


def _comparable(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_comparable, value))
    if not isinstance(value, dict):
        return value
    if isinstance(files := value.get("subject"), list) and len(files) == 1 and isinstance(files[0], dict):
        value = value | {"subject": [files[0] | {"name": None}]}
        if isinstance(predicate := value.get("predicate"), dict):
            value["predicate"] = predicate | {"tiedFiles": None}
    if "data" in value:
        value = value | {"data": _hash_of_packed(value["data"])}
    return {name: _comparable(member) for name, member in value.items()}


def _hash_of_packed(text: Any) -> str:
    try:
        return hashlib.sha256(zlib.decompressobj().decompress(base64.b64decode(text), _MOST_BYTES)).hexdigest()
    except (ValueError, TypeError, zlib.error):
        return "something that cannot be unpacked"


def _differences(where: str, given: Any, true: Any) -> Iterator[str]:
    if isinstance(given, dict) and isinstance(true, dict) and given.keys() == true.keys():
        for name in true:
            yield from _differences(f"{where}.{name}".removeprefix("."), given[name], true[name])
    elif isinstance(given, list) and isinstance(true, list) and len(given) == len(true):
        for at, pair in enumerate(zip(given, true, strict=True)):
            yield from _differences(f"{where}[{at}]", *pair)
    elif given != true:
        yield f"{where or 'The statement'} is {json.dumps(given):.200}, and should be {json.dumps(true):.200}."
