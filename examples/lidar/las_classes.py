"""What the classes and flags of the LAS 1.4 specification say about the ground.

Point formats 0 to 5 reserve some numbers that formats 6 to 10 define, and the other way round.
Files are converted between them as they are, so each number keeps the one meaning that it has.
"""

import numpy as np

NEVER_CLASSIFIED, UNCLASSIFIED, GROUND = 0, 1, 2
_KEY_POINT, _ROAD_SURFACE, _IGNORED_GROUND = 8, 11, 20
_LOW_NOISE, _HIGH_NOISE, _OVERLAP, _TEMPORAL_EXCLUSION = 7, 18, 12, 22

# Key points are the ground points that a terrain model keeps, and ignored ground those that it
# leaves out beside a breakline.
GROUND_CLASSES = GROUND, _KEY_POINT, _ROAD_SURFACE, _IGNORED_GROUND
# Each flag's bit, where one field holds them all.
FLAG_BITS = {"withheld": 4, "overlap": 8}
# Formats 0 to 5 have the class in the five low bits of a byte, and flags in the rest.
FIRST_WITH_FLAGS = 32


def without_truth(classes: np.ndarray, overlap: np.ndarray) -> dict[str, np.ndarray]:
    """By the reason, the points that are known neither as ground nor as an object."""
    # The flag lets a point keep its class. If it has none, nobody has looked at it, as in class 12.
    unexamined = overlap & np.isin(classes, (NEVER_CLASSIFIED, UNCLASSIFIED))
    return {
        "noise": np.isin(classes, (_LOW_NOISE, _HIGH_NOISE)),
        "overlap": (classes == _OVERLAP) | unexamined,
        "changed over time": classes == _TEMPORAL_EXCLUSION,
    }
