"""The style of every figure, and figures as files."""

import contextlib
import functools
import io
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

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
    # With its height given, a title need not be placed by measuring everything else.
    "axes.titley": 1.0,
    "axes.titlesize": 10,
    "legend.fontsize": 8,
    "legend.edgecolor": "none",
    "axes.spines.top": False,
    "axes.spines.right": False,
}


_TITLE_HEIGHT = 0.4


class Margins(NamedTuple):
    """The room around each pair of axes, in inches."""

    left: float = 0.75
    right: float = 0.15
    bottom: float = 0.5
    top: float = 0.3


@contextlib.contextmanager
def axes_grid(
    rows: int, columns: int, title: str, size: tuple[float, float] = (4.2, 3.0), margins: Margins | None = None
) -> Iterator[tuple[Figure, Any]]:
    """A figure and its `[rows, columns]` axes, each of `size` inches, to be drawn on inside the block.

    Without `margins` the layout follows the labels, which doubles the time that drawing takes.
    """
    if not rows or not columns:
        raise UserError("There are no layers to draw.")
    width, height = max(size[0] * columns, 6 if title else 4.6), size[1] * rows + _TITLE_HEIGHT * bool(title)
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(width, height), layout=None if margins else "constrained")
        if title:
            figure.suptitle(title)
        if margins:
            across, down = margins.left + margins.right, margins.top + margins.bottom
            figure.subplots_adjust(
                left=margins.left / width,
                right=1 - margins.right / width,
                bottom=margins.bottom / height,
                top=(size[1] * rows - margins.top) / height,
                wspace=across / (width / columns - across),
                hspace=down / (size[1] - down),
            )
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
