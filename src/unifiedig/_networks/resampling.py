"""Separable linear filters on the last two axes of images and heat maps."""

from collections.abc import Callable

import numpy as np
from scipy.fft import dctn, idctn

from unifiedig._ir import Array

#: The standard deviation of the baseline's blur, as a fraction of the image's shorter side. Under a weaker blur, a
#: network still responds to an object's outline and color, and the map then omits that evidence.
_BASELINE_SIGMA_FRACTION = 0.25


def blur_images(images: Array) -> Array:
    """Return `images` (..., height, width) under a Gaussian filter with reflecting boundaries."""
    sigma = _BASELINE_SIGMA_FRACTION * min(images.shape[-2:])
    # The filter is diagonal in the cosine basis, so its cost does not depend on sigma.
    vertical, horizontal = (np.exp(-0.5 * (sigma * np.pi * np.arange(side) / side) ** 2) for side in images.shape[-2:])
    coefficients = dctn(images.astype(np.result_type(images.dtype, np.float32), copy=False), axes=(-2, -1))
    coefficients *= np.outer(vertical, horizontal)
    return idctn(coefficients, axes=(-2, -1), overwrite_x=True)


def spread_patches(patches: Array, shape: tuple[int, ...], extent: tuple[int, int] | None) -> Array:
    """Divide each value of `patches` (..., height, width) equally among its pixels, and return (..., *shape).

    `extent` is the height and width, from the top left corner, that the patches cover; None for the whole image.
    """
    return _spread_values(patches, shape, extent, _compute_overlaps)


def spread_cells(cells: Array, shape: tuple[int, ...], extent: tuple[int, int] | None) -> Array:
    """Like `spread_patches`, but divide each value of a feature map in proportion to its bilinear weights."""
    return _spread_values(cells, shape, extent, _compute_linear_weights)


def _spread_values(
    values: Array, shape: tuple[int, ...], extent: tuple[int, int] | None, compute_kernel: Callable[[int, int], Array]
) -> Array:
    """Divide each of `values` among the pixels, in proportion to a separable kernel."""
    vertical, horizontal = (
        np.pad(compute_kernel(cell_count, covered), ((0, side - covered), (0, 0)))
        for cell_count, covered, side in zip(values.shape[-2:], extent or shape, shape, strict=True)
    )
    return (vertical / vertical.sum(axis=0)) @ values @ (horizontal / horizontal.sum(axis=0)).T


def _compute_overlaps(cell_count: int, pixel_count: int) -> Array:
    """Return the fraction of each pixel that lies in each cell along one axis, (pixels, cells)."""
    cell_edges = np.linspace(0, pixel_count, cell_count + 1)
    return np.diff((cell_edges - np.arange(pixel_count)[:, None]).clip(0, 1), axis=1)


def _compute_linear_weights(cell_count: int, pixel_count: int) -> Array:
    """Return the weights (pixels, cells) of linear interpolation between the cells' centers along one axis."""
    if cell_count > pixel_count:  # Interpolation would skip some cells.
        return _compute_overlaps(cell_count, pixel_count)
    positions = (np.arange(pixel_count) + 0.5) * cell_count / pixel_count - 0.5
    return (1 - np.abs(positions.clip(0, cell_count - 1)[:, None] - np.arange(cell_count))).clip(min=0)
