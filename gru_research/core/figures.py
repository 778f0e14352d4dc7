"""The style of every figure, and figures as files."""

import contextlib
import io
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import matplotlib
from matplotlib import font_manager
from matplotlib.figure import Figure

from gru_research.core.errors import UserError

_CHINESE_FONTS = ("Noto Sans CJK SC", "Noto Sans CJK JP", "WenQuanYi Zen Hei", "Hiragino Sans GB", "Microsoft YaHei")
_STYLE: Any = {
    "font.family": ["sans-serif", *(name for name in _CHINESE_FONTS if name in font_manager.get_font_names())],
    # Names and words come from users, and a dollar sign in them is no formula.
    "text.parse_math": False,
    "svg.fonttype": "none",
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
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(max(size[0] * columns, 6), size[1] * rows + 0.3), layout="constrained")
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


def drawable(words: Sequence[str]) -> list[str]:
    """A word that matplotlib's fonts lack would be drawn as boxes, so its position stands in for it."""
    families = _STYLE["font.family"]
    fonts = [
        font_manager.get_font(font_manager.findfont(font_manager.FontProperties(family=[name]))) for name in families
    ]
    known = {chr(code) for font in fonts for code in font.get_charmap()}
    return [word if known.issuperset(word) else f"#{k}" for k, word in enumerate(words, 1)]
