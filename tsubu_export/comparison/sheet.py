"""A grid of pictures with a heading over each column and a caption beside each row."""

from collections.abc import Sequence
from itertools import accumulate

from PIL import Image, ImageDraw, ImageFont

from tsubu_runtime.bundle.manifest import Size
from tsubu_runtime.errors import RequestError

MAX_PIXELS = 80_000_000
"""Pillow warns of larger files when it opens them."""
_LEAST_COLUMN, _HEADING_LINES = 128, 6
_GREY = "#606060"
type Label = tuple[str, str]
"""A text, and details that follow it in grey."""


class Sheet:
    def __init__(self, headings: Sequence[Label], captions: Sequence[Label], sizes: Sequence[Size]) -> None:
        """`sizes` has one for each row."""
        column = max(_LEAST_COLUMN, *(width for width, _ in sizes))
        points = min(max(column // 24, 12), 32)
        self._font, self._line, gap = ImageFont.load_default(points), round(1.3 * points), points // 2
        margin = 18 * points
        wrapped = [self._lines(heading, column, _HEADING_LINES) for heading in headings]
        heights = [max(height, 3 * self._line) for _, height in sizes]
        top = 2 * gap + self._line * max(map(len, wrapped))
        *self._lefts, width = accumulate([column + gap] * len(headings), initial=margin + 2 * gap)
        *self._tops, height = accumulate([each + gap for each in heights], initial=top)
        if width * height > MAX_PIXELS:
            raise RequestError(
                f"a sheet of {width}x{height} is past the limit of {MAX_PIXELS // 10**6} megapixels; "
                "compare fewer prompts or bundles"
            )
        self.image = Image.new("RGB", (width, height), "#e8e8e8")  # so that a white picture has an edge
        for left, lines in zip(self._lefts, wrapped, strict=True):
            self._write(left, gap, lines)
        for top, caption, room in zip(self._tops, captions, heights, strict=True):
            self._write(gap, top, self._lines(caption, margin, room // self._line))

    def put(self, row: int, column: int, picture: Image.Image) -> None:
        self.image.paste(picture, (self._lefts[column], self._tops[row]))

    def _write(self, left: int, top: int, lines: list[tuple[str, str]]) -> None:
        pen = ImageDraw.Draw(self.image)
        for index, (line, colour) in enumerate(lines):
            pen.text((left, top + index * self._line), line, fill=colour, font=self._font)

    def _lines(self, label: Label, width: int, most: int) -> list[tuple[str, str]]:
        """Each with its colour. The details get their room first."""
        details = self._wrap(label[1], width, most - 1)
        text = self._wrap(label[0], width, most - len(details))
        return [*((line, "black") for line in text), *((line, _GREY) for line in details)]

    def _wrap(self, text: str, width: int, most: int) -> list[str]:
        rest, lines = " ".join(text.split()), list[str]()
        while rest and len(lines) < most:
            end = 1
            while end < min(len(rest), width) and self._font.getlength(rest[: end + 1]) <= width:
                end += 1
            if end < len(rest) and (space := rest.rfind(" ", 0, end + 1)) > 0:
                end = space
            lines.append(rest[:end])
            rest = rest[end:].lstrip()
        if rest:
            lines[-1] = f"{lines[-1][:-3]}..."
        return lines
