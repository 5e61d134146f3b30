"""`ledger.show`, and the page that it returns."""

from functools import partial
from typing import Any

from ledger.errors import LedgerError, check_int
from ledger.format.paths import PathLike, expanded
from ledger.reading.queries.cards import Card, Fill, sample_cards, step_cards
from ledger.reading.queries.wanted import Samples, as_list
from ledger.reading.scan.history import History, open_history
from ledger.reading.text.extras import require_extra
from ledger.reading.text.output_files import output_file
from ledger.reading.text.wording import job_name
from ledger.samples.key_of import KeyOfArgument
from ledger.showing.named import decoder_of

LIMIT = 200
_ROOM_IN_SHOW, _ROOM_IN_REPORT, _ROOM_IN_TEXT = (20_000, 6), (2_000, 2), (2_000, 0)
"""The characters and the pictures of one sample."""


class Shown:
    """Samples with their pictures, text and values. A notebook displays them, and `save` writes them as HTML."""

    def __init__(self, title: str, cards: list[Card], count: int, by_keys: bool) -> None:
        self._title, self._cards, self._count, self._by_keys = title, cards, count, by_keys

    def __len__(self) -> int:
        return len(self._cards)

    def __repr__(self) -> str:
        return f"<{self._title}: {len(self)} sample(s). Display this in a notebook, or call .save('samples.html')>"

    def _html(self, is_page: bool) -> str:
        from ledger.reading.report.templates import render

        parts = {"title": self._title, "cards": self._cards, "count": self._count, "by_keys": self._by_keys}
        return render("samples", is_page=is_page, **parts)

    def _repr_html_(self) -> str:
        return self._html(is_page=False)

    def save(self, path: PathLike) -> None:
        """Write one page, which needs no network."""
        with output_file(expanded(path, "the output")) as file:
            file.write(self._html(is_page=True).encode())


def show(
    loader: Any,
    path: PathLike,
    step: int | None = None,
    samples: Samples | None = None,
    *,
    rank: int | None = None,
    attempt: int | None = None,
    tokenizer: Any = None,
    key_of: KeyOfArgument = None,
    limit: int = LIMIT,
    of: str | None = None,
) -> Shown:
    """The samples of a step, worst first, or the given ones as they last came. They have that step's augmentation.

    Args:
        loader: the loader, dataset, iterable or `get_batch` that the run had, or a function that makes one. That is
            given `rank` and `world_size` if it has such parameters, which a stream that splits itself needs.
        samples: indices or keys, or a table such as that of `Run.worst`.
        rank: only what this rank received.
        attempt: the attempt whose history is shown; by default the newest.
        tokenizer: turns token ids into text: an object with `decode`, a function, a model's name, or "bytes".
        key_of: the function that a stream was recorded with, if it was one and `loader` does not have it.
        limit: the most samples to show.
        of: for a watched job, the name of the loader to show; by default the one that it has trained on.
    """
    return show_of(loader, open_history(path, attempt, of), step, samples, rank, tokenizer, key_of, limit)


def show_of(
    data: Any,
    history: History,
    step: int | None,
    samples: Samples | None,
    rank: int | None,
    tokenizer: Any,
    key_of: KeyOfArgument,
    limit: int,
) -> Shown:
    """`show`, of a run that is open already."""
    limit = check_int("limit", limit, 1)
    step, rank = (None if value is None else check_int(name, value) for name, value in (("step", step), ("rank", rank)))
    if samples is not None:
        given = as_list(history, samples)
        found = {id(card): card for some in sample_cards(history, given[:limit], step, rank) for card in some}
        cards, count = list(found.values())[:limit], len(found) + len(given[limit:])
    elif step is not None:
        cards, count = step_cards(history, step, rank, limit)
    else:
        raise LedgerError("Say what to show: a step, or samples such as those of `worst`.")
    _filler(history, data, tokenizer, key_of, _ROOM_IN_SHOW)(cards)
    title = f"Samples of {job_name(history.path)}" + f" at step {step}" * (step is not None)
    return Shown(title, cards, count, history.goes_by_keys)


def brief_filler(history: History, data: Any, tokenizer: Any, key_of: KeyOfArgument, with_pictures: bool) -> Fill:
    """For a report or a dashboard, which have many samples."""
    return _filler(history, data, tokenizer, key_of, _ROOM_IN_REPORT if with_pictures else _ROOM_IN_TEXT)


def _filler(history: History, data: Any, tokenizer: Any, key_of: KeyOfArgument, room: tuple[int, int]) -> Fill:
    require_extra("report", "Showing samples", "jinja2", "PIL")
    from ledger.showing.drawing import Drawing
    from ledger.showing.filling import fill

    return partial(fill, history, data, key_of, Drawing(decoder_of(tokenizer), *room))
