"""scikit-image's stereo photograph of a motorcycle, from the Middlebury 2014 stereo benchmark."""

import numpy as np
import skimage.data

# The cameras' calibration, as scikit-image documents it: pixels, and the baseline in metres.
FOCAL_LENGTH, CENTRE_X, CENTRE_Y, CENTRE_SHIFT, BASELINE = 994.978, 311.193, 254.877, 31.086, 0.193


def photographs() -> np.ndarray:
    """The left and right views, `(2, 500, 741, 3)`, from 0 to 1."""
    left, right, _ = skimage.data.stereo_motorcycle()
    return np.stack([left, right]).astype(np.float32) / 255


def point_cloud() -> tuple[np.ndarray, np.ndarray]:
    """The left view's pixels of known depth: points in metres, and their colours."""
    left, _, disparity = skimage.data.stereo_motorcycle()
    row, column = np.nonzero(np.isfinite(disparity))
    depth = FOCAL_LENGTH * BASELINE / (disparity[row, column] + CENTRE_SHIFT)
    rays = np.column_stack([column - CENTRE_X, row - CENTRE_Y, np.full(len(row), FOCAL_LENGTH)])
    return rays * (depth / FOCAL_LENGTH)[:, None], left[row, column] / 255
