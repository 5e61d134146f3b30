"""Small pictures of arrays and of images, whatever range their values have."""

import base64
import io

import numpy as np
from PIL import Image

MOST_CLASSES = 32
"""Bytes that stay below this are taken for the classes of a mask, which would look black."""
_LEAST_SIDE = 4
_CHANNELS = 3, 1, 4
_NOT_FINITE = 255, 0, 255
_LARGEST_PNG = 8_000
"""Bytes. A photograph goes as a JPEG instead."""


def is_picture(array: np.ndarray) -> bool:
    return array.dtype.kind in "biuf" and array.size > 0 and sum(side >= _LEAST_SIDE for side in array.shape) >= 2


def from_array(array: np.ndarray, side: int) -> tuple[str, str]:
    """A `data:` URL, and what was done to get it."""
    pixels, notes = _plane(array)
    stride = max(1, min(pixels.shape[:2]) // (4 * side))
    pixels = pixels[::stride, ::stride].astype(np.float64)
    finite = np.isfinite(pixels)
    low, high = pixels.min(where=finite, initial=np.inf), pixels.max(where=finite, initial=-np.inf)
    if array.dtype == np.uint8 and high > MOST_CLASSES:
        low, high = 0.0, 255.0
    elif low >= 0 and 0.1 < high <= 1:
        low, high = 0.0, 1.0
    elif low < high:  # normalised, or a mask of a few classes
        notes.append("stretched")
    else:
        low, high = 0.0, max(1.0, high)
    with np.errstate(all="ignore"):
        shades = (
            np.nan_to_num((pixels / 2 - low / 2) / (high / 2 - low / 2) * 255).clip(0, 255).round().astype(np.uint8)
        )
    if not finite.all():
        shades = np.where(finite.all(2, keepdims=True), shades, np.array(_NOT_FINITE, np.uint8))
        notes.append("magenta where not finite")
    return from_image(Image.fromarray(shades[..., 0] if shades.shape[2] == 1 else shades), side), ", ".join(notes)


def _plane(array: np.ndarray) -> tuple[np.ndarray, list[str]]:
    """Rows, columns, and one channel or three. Of a video or a volume it is the middle."""
    notes = []
    array = array.squeeze()
    while array.ndim > 3 or (array.ndim == 3 and not {array.shape[0], array.shape[2]} & set(_CHANNELS)):
        # The longest two axes are the picture's, and one of three or four is its colours.
        others = sorted(range(array.ndim), key=lambda axis: array.shape[axis])[:-2]
        axis = min(others, key=lambda axis: array.shape[axis] in _CHANNELS)
        notes.append(f"slice {array.shape[axis] // 2} of {array.shape[axis]}")
        array = array.take(array.shape[axis] // 2, axis)
    if array.ndim == 2:
        return array[..., None], notes
    has_channels_first = array.shape[0] in _CHANNELS and array.shape[0] <= array.shape[2]
    if has_channels_first or array.shape[2] not in _CHANNELS:
        array = np.moveaxis(array, 0, 2)
    return array[..., :3], notes


def from_image(image: Image.Image, side: int) -> str:
    if image.has_transparency_data:  # on grey, where both black and white strokes show
        image = Image.alpha_composite(Image.new("RGBA", image.size, "#bbb"), image.convert("RGBA"))
    image = image.convert("L" if image.mode in ("1", "L") else "RGB")
    image.thumbnail((side, side))
    kind, data = "png", io.BytesIO()
    image.save(data, kind)
    if data.tell() > _LARGEST_PNG:
        kind, data = "jpeg", io.BytesIO()
        image.save(data, kind, quality=80)
    return f"data:image/{kind};base64,{base64.b64encode(data.getvalue()).decode()}"
