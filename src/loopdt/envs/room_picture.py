"""Draws Key-to-Door's three rooms side by side."""

import numpy as np

from loopdt.specs.arrays import Array

_ROOM_PIXELS, _MARGIN = 144, 12
_LINE, _FLOOR, _DARK_FLOOR = (190, 196, 204), (247, 248, 250), (222, 226, 231)
_KEY, _DOOR, _TOUCHED, _AGENT = (230, 159, 0), (136, 34, 85), (0, 158, 115), (0, 114, 178)


def draw_rooms(size: int, phase: int, position: Array, targets: Array, touched: Array) -> Array:
    """(height, width, 3) bytes. The agent is a disc, and a target turns green once touched."""
    cell = max(_ROOM_PIXELS // size, 4)
    # In cells, with y upward.
    y, x = (np.mgrid[size * cell : -1 : -1, : size * cell + 1] - 0.5) / cell - 0.5
    rooms = []
    for room, color in enumerate((_KEY, None, _DOOR)):
        pixels = np.full((*x.shape, 3), _FLOOR if room == phase else _DARK_FLOOR, np.uint8)
        pixels[::cell] = pixels[:, ::cell] = _LINE
        if color:
            square = np.maximum(abs(x - targets[room, 0]), abs(y - targets[room, 1])) < 0.38
            pixels[square] = _TOUCHED if touched[room] else color
        if room == phase:
            pixels[np.hypot(x - position[0], y - position[1]) < 0.26] = _AGENT
        margins = (_MARGIN, _MARGIN), (_MARGIN, _MARGIN), (0, 0)
        rooms.append(np.pad(pixels, margins, constant_values=255))
    return np.concatenate(rooms, axis=1)
