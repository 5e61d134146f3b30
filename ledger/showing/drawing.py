"""Turning a sample's fields into the text and pictures of its card, within a size.

A sample shows up to 24 fields, 6 pictures and 20,000 characters. Of a video or a volume, the picture is the middle
slice.
"""

import io
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from ledger.reading.queries.cards import Part
from ledger.reading.text.wording import shown, visible, visible_lines
from ledger.showing import pictures
from ledger.showing.leaves import MOST_FIELDS, Leaves
from ledger.showing.named import Decode, described

_SIDE = 180
_MOST_NUMBERS = 16
_MOST_TEXTS = 16
"""Of one field, such as the choices of a question."""
_NOT_TOKENS = re.compile("mask|pos|type|segment|len|index|indices|offset|doc|shape|size|tags|box", re.IGNORECASE)
_PICTURE_FORMATS = "JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF"


@dataclass(frozen=True)
class Drawing:
    """How samples are drawn. One has at most that many characters of text, and that many pictures."""

    decode: Decode | None
    characters: int
    most_pictures: int

    def parts(self, leaves: Leaves) -> list[Part]:
        parts, room, decoded = list[Part](), self.characters, dict[str, str]()
        for name, value in leaves[:MOST_FIELDS]:
            may_draw = sum(bool(part.picture) for part in parts) < self.most_pictures
            try:
                part = self._part(name, value, may_draw)._replace(name=_heading(name))
            except Exception as error:  # one odd field must not cost the whole page
                part = Part(_heading(name), note=f"{type(value).__name__}, which cannot be shown: {described(error)}")
            is_text = len(part.text) > 40 or part.note.endswith(" tokens")
            if is_text and decoded.setdefault(part.text, part.name) != part.name:
                part = part._replace(text=f"the same as {decoded[part.text]}")
            text = visible_lines(part.text[: max(room, 80)])
            if len(text) > (most := max(room, 80)) or len(part.text) > most:
                part = part._replace(note=f"{part.note} (the start of {len(part.text):,} characters)")
            parts.append(part._replace(text=text[:most]))
            room -= len(parts[-1].text)
        return parts + [Part("", note="It has more fields.")] * (len(leaves) > MOST_FIELDS)

    def _part(self, name: str, value: Any, may_draw: bool) -> Part:
        if isinstance(value, bytes):
            value = _from_bytes(value)
        if isinstance(value, Image.Image):
            note = f"{value.mode} {value.width}x{value.height}"
            is_mask = value.mode == "L" and np.asarray(value).max(initial=0) <= pictures.MOST_CLASSES
            if value.mode.startswith(("I", "F")) or is_mask:  # these need stretching
                return self._array(name, np.asarray(value), may_draw)
            picture = pictures.from_image(value, _SIDE) if may_draw and value.width * value.height else ""
            return Part(name, picture=picture, note=note)
        if isinstance(value, np.ndarray):
            return self._array(name, value, may_draw)
        if isinstance(value, bytes):
            return Part(name, value[:_MOST_NUMBERS].hex(" "), note=f"{len(value):,} bytes")
        return Part(name, _text(value))

    def _array(self, name: str, array: np.ndarray, may_draw: bool) -> Part:
        if array.size == 1:
            return self._part(name, array.item(), may_draw)
        note = _described(array)
        if self.decode is not None and _may_be_tokens(name, array):
            # A label that the loss leaves out is negative.
            rows = [row[row >= 0].tolist() for row in np.atleast_2d(array.squeeze())[:_MOST_TEXTS]]
            try:
                return Part(name, "\n\n".join(map(self.decode, rows)), note=f"{array.size:,} tokens")
            except Exception as error:
                note += f", which the tokenizer cannot read ({type(error).__name__})"
        elif may_draw and pictures.is_picture(array) and not _are_boxes(name, array):
            picture, done = pictures.from_array(array, _SIDE)
            return Part(name, picture=picture, note=f"{note}, {done}" if done else note)
        first = " ".join(map(_text, array.flat[:_MOST_NUMBERS].tolist()))
        return Part(name, first + " ..." * (array.size > _MOST_NUMBERS), note=note)


def _heading(name: str) -> str:
    return visible(re.sub(r"^\[([0-9]+)\]", r"field \1", name)[:80])


def _text(value: Any) -> str:
    return f"{value:.7g}" if isinstance(value, float | np.floating) else str(value)


def _are_boxes(name: str, array: np.ndarray) -> bool:
    """Rows of four coordinates. A picture that is four pixels wide is square, or says what it is."""
    return array.ndim == 2 and array.shape[1] == 4 and (len(array) != 4 or "box" in name.lower())


def _may_be_tokens(name: str, array: np.ndarray) -> bool:
    field = name.rpartition(".")[2]
    if array.dtype.kind not in "iu" or not array.size or (_NOT_TOKENS.search(field) and "input_ids" not in field):
        return False
    is_a_picture = array.dtype == np.uint8 and pictures.is_picture(array)
    return array.squeeze().ndim <= 2 and array.max() > 1 and not is_a_picture


def _described(array: np.ndarray) -> str:
    text = f"{array.dtype} {list(array.shape)}"
    if array.dtype.kind not in "iuf":
        return text
    finite = array[np.isfinite(array)]
    if finite.size:
        text += f", {shown(finite.min().item())} to {shown(finite.max().item())}"
    return f"{text}, {array.size - finite.size:,} not finite" if finite.size < array.size else text


def _from_bytes(data: bytes) -> Image.Image | str | bytes:
    """A sample that has not been decoded, as in a tar shard."""
    with suppress(OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        return Image.open(io.BytesIO(data), formats=_PICTURE_FORMATS).copy()
    with suppress(UnicodeError):
        return data.decode()
    return data
