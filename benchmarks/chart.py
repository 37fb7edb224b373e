"""A bar chart of ratios with their intervals, as self-contained SVG."""

import math
from collections.abc import Iterator, Mapping
from html import escape

from conrod.inspect.bench import Ratio

_CAPTION = "The fastest peer's time over Conrod's, with 95% intervals. Longer is better."

# Mid-tones, which read on white and on near-black alike: an image cannot know the page behind it.
_INK, _AHEAD, _BEHIND = "#757d87", "#4c9be8", "#e08a3c"
_WIDTH, _LEFT, _RIGHT, _ROW, _BAR = 640, 130, 580, 20, 13
_TOP, _BOTTOM = 30, 20


def draw(groups: Mapping[str, Mapping[str, Ratio]]) -> str:
    """One bar for each ratio, under the heading of its group."""
    longest = max(1, *(ratio.high for ratios in groups.values() for ratio in ratios.values()))
    step = 0.5 * 2 ** max(0, math.ceil(math.log2(longest / 4)))
    ticks = [index * step for index in range(math.ceil(longest / step) + 1)]
    unit = (_RIGHT - _LEFT) / ticks[-1]

    body, y = [_text(0, 12, _CAPTION)], _TOP
    for heading, ratios in groups.items():
        body.append(_text(0, y + _ROW // 2, heading, 'font-weight="600"'))
        top = y + _ROW + 2
        y = top + len(ratios) * _ROW
        body += [_line(_LEFT + tick * unit, top, _LEFT + tick * unit, y, 'opacity="0.25"') for tick in ticks]
        for index, (name, ratio) in enumerate(ratios.items()):
            body += _bar(name, ratio, top + index * _ROW + _ROW // 2, unit)
        body.append(_line(_LEFT + unit, top, _LEFT + unit, y, 'stroke-dasharray="3 2"'))
        y += 8
    body += [_text(_LEFT + tick * unit, y + 4, f"{tick:g}×", 'text-anchor="middle"') for tick in ticks]

    height = y + _BOTTOM
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}" viewBox="0 0 {_WIDTH} {height}"'
        f' role="img" font-family="system-ui, sans-serif" font-size="13" fill="{_INK}">'
    )
    return "\n".join([opening, f"<title>{escape(_CAPTION)}</title>", *body, "</svg>\n"])


def _bar(name: str, ratio: Ratio, y: int, unit: float) -> Iterator[str]:
    colour = _AHEAD if ratio.median >= 1 else _BEHIND
    low, high = _LEFT + ratio.low * unit, _LEFT + ratio.high * unit
    yield _text(_LEFT - 10, y, name, 'text-anchor="end"')
    yield f'<rect x="{_LEFT}" y="{y - _BAR / 2}" width="{ratio.median * unit:.1f}" height="{_BAR}" fill="{colour}"/>'
    yield f'<path d="M{low:.1f} {y - 4}v8m0 -4H{high:.1f}m0 -4v8" fill="none" stroke="{_INK}" stroke-width="1.5"/>'
    yield _text(_WIDTH - 2, y, f"{ratio.median:.2f}×", 'text-anchor="end"')


def _text(x: float, middle: int, content: str, attributes: str = "") -> str:
    return f'<text x="{x:.1f}" y="{middle + 4}" {attributes}>{escape(content)}</text>'


def _line(x1: float, y1: int, x2: float, y2: int, attributes: str) -> str:
    return f'<path d="M{x1:.1f} {y1}L{x2:.1f} {y2}" stroke="{_INK}" {attributes}/>'
