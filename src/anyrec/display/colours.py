"""Gives classes colours that are easy to tell apart."""

import colorsys

Colour = tuple[int, int, int]

BLACK = (0, 0, 0)
GOLDEN_RATIO = 0.618034
DISTINCT = [
    (0, 200, 230),
    (225, 30, 45),
    (40, 170, 60),
    (255, 225, 20),
    (40, 80, 235),
    (255, 135, 20),
    (240, 60, 230),
    (130, 80, 30),
    (255, 195, 205),
    (100, 20, 150),
]


def colour_of(number: int) -> Colour:
    """Return an id's colour, which is the same in every sample."""
    if 0 <= number < len(DISTINCT):
        return DISTINCT[number]
    saturation, value = ((0.45, 1), (1, 0.55), (0.4, 0.65))[number % 3]
    red, green, blue = colorsys.hsv_to_rgb(number * GOLDEN_RATIO % 1, saturation, value)
    return round(255 * red), round(255 * green), round(255 * blue)


def as_css(colour: Colour) -> str:
    """Spell a colour as `#rrggbb`."""
    return "#" + bytes(colour).hex()
