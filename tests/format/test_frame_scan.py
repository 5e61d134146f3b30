"""Scanning a journal with arrays finds what the frame-by-frame parser finds, whatever the bytes."""

import struct

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ledger.format import frame_scan, frames


def batch(step, flags=0, values=bytes(16), text=b"", kind=frames.BATCH):
    return frames.encode(kind, flags, (step // 7, step, *range(11)), values, text)


def words(*numbers):
    return struct.pack(f"<{len(numbers)}q", *numbers)


def sound(step):
    """Each kind, and frames that start at odd bytes."""
    others = (frames.DETAILS, words(1)), (frames.BOOKMARK, words(1, 2)), (frames.PEEK, b"")
    return b"".join(
        [
            batch(step, values=words(*range(step % 5 + 1))),
            batch(step, frames.HAS_POSITIONS | frames.HAS_EXTRAS, words(-1, 2) + frames.as_extras(b"[null]")),
            batch(step, frames.HAS_DROPPED, b"", kind=frames.SKIP),
            frames.encode(frames.METRIC, 0, (0, step, 0, 0, 0), words(-5), b"n" * (step % 9)),
            *(frames.encode(kind, 0, [step] * len(frames.FIELDS[kind]), values) for kind, values in others),
        ]
    )


BEFORE, AFTER = b"".join(map(sound, range(30))), sound(30)


def agrees(data):
    found, parsed = frame_scan.scan(data, 100), frames.parse(data, 100)
    assert (found.end, found.damaged) == (parsed.end, parsed.damaged)
    assert list(zip(found.offsets.tolist(), frame_scan.payloads_of(found.frames), strict=True)) == parsed.frames
    heads = [struct.unpack_from("<B7xqq", frame.payload) for frame in parsed.frames]
    assert found.heads[["kind", "epoch", "step"]].tolist() == heads
    return parsed


def test_a_sound_journal_is_not_left_to_the_parser(monkeypatch):
    assert len(agrees(BEFORE).frames) == 210
    parse, given_to_it = frames.parse, []
    monkeypatch.setattr(frames, "parse", lambda data, offset: given_to_it.append(data) or parse(data, offset))
    frame_scan.scan(BEFORE + AFTER[:50])
    assert given_to_it == [AFTER[:50]]


def test_values_that_look_like_a_frame_are_values():
    assert len(agrees(BEFORE + batch(1, values=batch(2)) + AFTER).frames) == 218


@pytest.mark.parametrize("end", [b"", bytes(3), bytes(100), bytes(100) + b"x", AFTER[:15], AFTER[:16], AFTER[:-1]])
def test_ends(end):
    agrees(end)
    agrees(BEFORE + end)
    agrees(bytes(len(BEFORE)) + end)


@pytest.mark.parametrize("kind", range(8))
def test_any_shape_under_a_sound_checksum(kind):
    fields = len(frames.FIELDS.get(kind, "abc"))
    flags = [0, frames.HAS_POSITIONS, frames.HAS_DROPPED, frames.HAS_EXTRAS, 0xFF, 0xFF ^ frames.HAS_DROPPED]
    values = [(), (0,), (1, 1), (1, 0), (1, 1, 0), (1, -1), (1, 2), (1, 2**63 - 1), (1, -(2**63))]
    shapes = [(flag, text, some, [1] * fields) for flag in flags for text in (b"", b"t") for some in values]
    shapes += [(0, b"", some, [-(at == n) for n in range(fields)]) for at in range(fields) for some in values[:2]]
    for flag, text, some, own in shapes:
        payload = struct.pack("<BBHI", kind, flag, len(text), len(some)) + words(*own) + text + words(*some)
        agrees(BEFORE + frames.enclose(payload) + AFTER)


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(st.integers(0, len(BEFORE)), st.integers(0, 200), st.binary(max_size=40), st.integers(0, 7))
def test_any_damage(at, length, other, bit):
    data = BEFORE + AFTER
    agrees(data[:at] + other + data[at + length :])
    assert agrees(data[:at] + bytes([data[at] ^ 1 << bit]) + data[at + 1 :]).damaged
