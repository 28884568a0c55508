"""What the commands' pictures share: drawing a user's text as it is, and saving."""

from functools import cache
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, get_font

from moekit.io.messages import RunError

# Keywords for any text that a user chose, in which a dollar sign starts no formula.
# matplotlib's `wrap=True` parses formulas even so: use textwrap.
LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}


def drawable(text: str, max_length: int | None = None) -> str:
    """One line, in which a character that the font lacks is spelt as its escape. A longer text loses its middle."""
    known = _glyphs(tuple(FontProperties().get_family()))
    shown = "".join(char if ord(char) in known else char.encode("unicode_escape").decode() for char in text)
    if max_length is None or len(shown) <= max_length:
        return shown
    half = (max_length - 3) // 2
    return f"{shown[:half]}...{shown[-half:]}"


def save_report(figure: Figure, folder: Path) -> Path:
    picture = folder / "report.png"
    try:
        figure.savefig(picture, dpi=110)
    except OSError as error:
        raise RunError(f"Cannot write {picture}: {error.strerror}.") from None
    return picture


def name_report(figure: Figure, folder: Path) -> None:
    figure.suptitle(drawable(folder.resolve().name, 100), fontweight="bold", **LITERAL)


@cache
def _glyphs(families: tuple[str, ...]) -> set[int]:
    """The characters that can be drawn both plain and bold. matplotlib tries each of the families in turn."""

    def of_weight(weight: str) -> set[int]:
        fonts = (get_font(findfont(FontProperties(family=[family], weight=weight))) for family in families)
        return {code for font in fonts for code in font.get_charmap()}

    return of_weight("normal") & of_weight("bold")
