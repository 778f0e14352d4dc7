"""The style of every figure, and figures as files."""

import contextlib
import functools
import io
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import matplotlib
from matplotlib import font_manager
from matplotlib.figure import Figure

from gru_research.core.errors import UserError

FORMATS = ("pdf", "png", "svg")

_CHINESE_FONTS = ("Noto Sans CJK SC", "Noto Sans CJK JP", "WenQuanYi Zen Hei", "Hiragino Sans GB", "Microsoft YaHei")
_STYLE: Any = {
    "font.family": ["sans-serif", *(name for name in _CHINESE_FONTS if name in font_manager.get_font_names())],
    # Names and words come from users, and a dollar sign in them is no formula.
    "text.parse_math": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "gru_research",
    # Publishers refuse the Type 3 fonts that matplotlib embeds by default.
    "pdf.fonttype": 42,
    "font.size": 9,
    "legend.fontsize": 8,
    "legend.edgecolor": "none",
    "axes.spines.top": False,
    "axes.spines.right": False,
}


@contextlib.contextmanager
def grid(rows: int, columns: int, title: str, size: tuple[float, float] = (4.2, 3.0)) -> Iterator[tuple[Figure, Any]]:
    """A figure and its `[rows, columns]` axes, each of `size` inches, to be drawn on inside the block."""
    if not rows or not columns:
        raise UserError("There are no layers to draw.")
    width = max(size[0] * columns, 6 if title else 4.6)
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(width, size[1] * rows + 0.3 * bool(title)), layout="constrained")
        if title:
            figure.suptitle(title)
        yield figure, figure.subplots(rows, columns, squeeze=False)


def render(figure: Figure, kind: str) -> bytes:
    """The content of a "png", "pdf" or "svg" file."""
    content = io.BytesIO()
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        # An SVG holds its words as text, which the viewer draws with fonts of its own.
        warnings.filterwarnings("ignore" if kind == "svg" else "default", "Glyph .* missing from")
        figure.savefig(content, format=kind, dpi=110)
    return content.getvalue()


@functools.cache
def _known_characters() -> set[str]:
    paths = (font_manager.findfont(font_manager.FontProperties(family=[name])) for name in _STYLE["font.family"])
    return {chr(code) for path in paths for code in font_manager.get_font(path).get_charmap()}


def drawable(words: Sequence[str]) -> list[str]:
    """A word that matplotlib's fonts lack would be drawn as boxes, so its position stands in for it."""
    return [word if _known_characters().issuperset(word) else f"#{k}" for k, word in enumerate(words, 1)]
