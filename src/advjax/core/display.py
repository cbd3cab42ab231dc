"""Results as data frames, and as HTML for a notebook."""

import base64
import html
import io
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from PIL import Image

from advjax.core.errors import InputError
from advjax.core.inputs import is_traced, to_unit
from advjax.core.spool import take

if TYPE_CHECKING:
    import pandas as pd

FIRST_ROWS = 5
_PICTURES = 8
_MOST_PIXELS, _SHOWN_PIXELS = 224, 96  # Along a picture's side.


def has_values(*arrays: Any) -> bool:
    """Whether there are entries to show, and not tracers or the shapes that `eval_shape` gives."""
    filled = (isinstance(each, np.ndarray | jax.Array) and each.size for each in arrays)
    return all(filled) and not is_traced(arrays)


def frame(columns: Mapping[str, Any], rows: int | None = None) -> "pd.DataFrame":
    """A row for each image, or for the first `rows`. An axis from `vmap` adds an index level."""
    import pandas as pd  # Slow to import.

    if is_traced(list(columns.values())):
        raise InputError("A traced result has no values yet; call to_frame outside jit and vmap.")
    table = pd.DataFrame({name: np.ravel(values)[:rows] for name, values in columns.items()})
    shape = np.shape(next(iter(columns.values())))
    if len(shape) < 2:
        return table.rename_axis("image")
    places = np.unravel_index(np.arange(len(table)), shape)
    names = [*(f"axis_{axis}" for axis in range(len(shape) - 1)), "image"]
    return table.set_axis(pd.MultiIndex.from_arrays(places, names=names))


def pixels(image: Any) -> np.ndarray:
    """One image in 8 bits: RGB if it has three channels, and otherwise grey."""
    image = np.asarray(to_unit(np.asarray(image)), np.float32)
    image = image if image.shape[-1] == 3 else image.mean(axis=-1)
    return np.round(255 * np.clip(image, 0, 1)).astype(np.uint8)


def block(*parts: str) -> str:
    """Joins what the functions below return. The classes keep MathJax away from dollar signs."""
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def paragraphs(*texts: str) -> str:
    return "".join(f"<p>{html.escape(text)}</p>" for text in texts)


def alerts(texts: Iterable[str]) -> str:
    style = "border-left: 4px solid #e0a000; padding-left: 0.6em"
    return "".join(f'<p style="{style}">{html.escape(text)}</p>' for text in texts)


def table(rows: "pd.DataFrame", number: str = "{:.4g}") -> str:
    cells = rows.to_html(escape=True, border=0, na_rep="–", float_format=number.format)
    return f'<div style="overflow-x: auto">{cells}</div>'


def strip(images: Any, chosen: Any) -> str:
    """The first of the `chosen` images, each above its index. No other image is read."""
    places = [tuple(place.tolist()) for place in np.argwhere(np.asarray(chosen))[:_PICTURES]]
    figures = "".join(_figure(take(images, place), ", ".join(map(str, place))) for place in places)
    return paragraphs("The first examples:") + f"<div>{figures}</div>" if places else ""


def _figure(image: np.ndarray, index: str) -> str:
    picture, png = Image.fromarray(pixels(image)), io.BytesIO()
    picture.thumbnail((_MOST_PIXELS, _MOST_PIXELS))
    picture.save(png, "png")
    scale = _SHOWN_PIXELS / max(picture.size)
    return (
        '<div style="display: inline-block; margin: 0 6px 6px 0; text-align: center">'
        f'<img alt="Example {index}" width="{max(1, round(scale * picture.width))}" '
        f'style="image-rendering: {"pixelated" if scale > 1 else "auto"}" '
        f'src="data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}">'
        f"<br>{index}</div>"
    )
