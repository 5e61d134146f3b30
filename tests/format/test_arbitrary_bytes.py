"""Any bytes as a journal or a state give the right data or a LedgerError.

Each search runs in a process with a deadline and a limit on its memory.
"""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ledger.format import frames
from tests import conftest  # noqa: F401  (its seeded profile, for those processes)
from tests.helpers.fuzz_targets import (
    EDGES,
    JournalTarget,
    StateTarget,
    StreamJournalTarget,
    bound_memory,
    framed,
    with_json_value,
    with_word,
)
from tests.helpers.ranks import run_ranks

places = st.integers(0, 2**16)
edges = st.sampled_from(EDGES)
splices = st.lists(st.tuples(places, st.integers(0, 200), st.binary(max_size=40)), min_size=1, max_size=3)
orders = st.fixed_dictionaries({"batches": st.lists(edges, max_size=3), "epoch": st.none() | edges})
values = st.one_of(
    edges,
    edges,
    orders,
    st.sampled_from([2**63, 2**64, -(2**70), None, True, 1.5, "", "done", "fresh", "../..", [], {}]),
)


def spliced(data, changes):
    for at, length, other in changes:
        at %= len(data) + 1
        data = data[:at] + other + data[at + length :]
    return data


def damaged_journals(folder):
    target = JournalTarget(folder)

    @given(splices)
    def any_damage(changes):
        rows, sound = target.ask_and_recover(spliced(target.data, changes)), iter(target.rows)
        assert all(row in sound for row in rows or ())

    @given(places, st.integers(0, 7))
    def a_flipped_bit(at, bit):
        at %= len(target.data)
        rows, warned = target.read(spliced(target.data, [(at, 1, bytes([target.data[at] ^ 1 << bit]))]))
        assert warned
        assert rows == target.rows[: len(rows)]

    assert target.read(target.data) == (target.rows, False)
    any_damage()
    a_flipped_bit()


def forged_journals(folder):
    target = JournalTarget(folder)

    @settings(max_examples=80)
    @given(
        st.lists(st.tuples(places, places, edges), max_size=3),
        st.lists(st.tuples(places, st.integers(0, 7), st.integers(0, 255)), max_size=1),
        st.lists(places | st.binary(max_size=130), max_size=2),
    )
    def with_sound_checksums(words, shapes, more):
        header, *payloads = target.payloads
        for which, at, value in words:
            payloads[which % len(payloads)] = with_word(payloads[which % len(payloads)], at, value)
        for which, at, value in shapes:
            payloads[which % len(payloads)] = spliced(payloads[which % len(payloads)], [(at, 1, bytes([value]))])
        payloads += [one if isinstance(one, bytes) else target.payloads[one % len(payloads)] for one in more]
        target.ask_and_recover(b"".join(map(framed, [header, *payloads])))

    assert b"".join(map(framed, target.payloads)) == target.data
    with_sound_checksums()


def forged_journals_of_a_stream(folder):
    target = StreamJournalTarget(folder)
    marks = [at for at, payload in enumerate(target.payloads) if payload[0] == frames.BOOKMARK]
    which = st.sampled_from(marks) | st.integers(1, len(target.payloads) - 1)
    texts = values.map(json.dumps) | st.sampled_from(['["a", "a"]', '"\\ud800"', '"{}"', '"[1]"', '"00"', "["])

    @settings(max_examples=40)
    @given(st.lists(st.tuples(which, places, texts.map(str.encode) | edges), min_size=1, max_size=3))
    def with_sound_checksums(changes):
        payloads = target.payloads.copy()
        for at, place, value in changes:
            payloads[at] = (with_json_value if isinstance(value, bytes) else with_word)(payloads[at], place, value)
        target.ask_and_recover(b"".join(map(framed, payloads)))

    for at in range(1, len(target.payloads)):  # the forgeries get past the parser
        assert frames.parse(framed(with_json_value(target.payloads[at], 0, b'"a longer text"'))).frames
    with_sound_checksums()


def damaged_states(folder):
    target = StateTarget(folder)

    @given(splices.map(lambda changes: spliced(target.text.encode(), changes).decode(errors="surrogateescape")))
    def any_damage(text):
        if (batches := target.load(text)) is not None:
            assert json.loads(text) == json.loads(target.text)
            assert batches == target.rest

    assert target.load(target.text) == target.rest
    any_damage()
    for text in "", "null", "[" * 100_000, '{"a":' * 100_000, '{"version":' + "9" * 100_000 + "}", b"{}", None:
        assert target.load(text) is None


def forged_states(folder, weighted=False):
    target = StateTarget(folder, weighted)
    paths = target.paths()
    moving = [path for path in paths if path[0] in ("place", "seed")]

    @given(st.lists(st.tuples(st.sampled_from(moving) | st.sampled_from(paths), values), min_size=1, max_size=3))
    def with_a_sound_checksum(changes):
        target.load(target.forged(changes))

    assert target.load(target.forged([])) == target.rest
    with_a_sound_checksum()
    for path in moving:
        target.load(target.forged([(path, 2**63 - 1)]))


def forged_states_of_a_weighted_sampler(folder):
    forged_states(folder, weighted=True)


def bounded(_rank, _init, search, folder):
    bound_memory()
    search(folder)


@pytest.mark.parametrize(
    "search",
    [
        damaged_journals,
        forged_journals,
        forged_journals_of_a_stream,
        damaged_states,
        forged_states,
        forged_states_of_a_weighted_sampler,
    ],
)
def test_fuzz(tmp_path, search):
    run_ranks(1, bounded, search, tmp_path, join=False, deadline=180)
