"""The scale searches of the GGML types in plain torch: the twin of search.h and uneven.h in kernels/cpu/encode.

Dimension 0 of every tensor runs over the elements of a sub-block, and the other dimensions are independent lanes.
Each float32 operation, and the order of each sum, decides bytes.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

NEGLIGIBLE = 1e-15
DESCENT_PASSES = 5


class Fit(NamedTuple):
    """values ~ scale * codes + offset. Codes are whole numbers held as floats."""

    scale: Tensor
    offset: Tensor
    codes: Tensor


class Sweep(NamedTuple):
    """Trial k stretches a sub-block's range over top + first + k * step levels."""

    first: float
    step: float
    trials: int
    absolute_error: bool = False


def divide(numerator: Tensor | float, denominator: Tensor | float) -> Tensor:
    """A true division. With a Python number on either side, torch may multiply by a reciprocal."""
    if not isinstance(numerator, Tensor):
        assert isinstance(denominator, Tensor)
        numerator = torch.full_like(denominator, numerator)
    if not isinstance(denominator, Tensor):
        denominator = torch.full_like(numerator, denominator)
    return numerator / denominator


def rounded_once(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """A function's value in float64, rounded to float32. Apple's GPUs have no float64, so there the CPU does it."""
    return function((x.cpu() if x.is_mps else x).double()).float().to(x.device)


def root(x: Tensor) -> Tensor:
    """A correctly rounded square root, which torch's float32 one is not on every build."""
    return rounded_once(torch.sqrt, x)


def total(terms: Tensor) -> Tensor:
    """The sum over dimension 0, first to last."""
    result = torch.zeros_like(terms[0])
    for term in terms:
        result += term
    return result


def nearest(x: Tensor) -> Tensor:
    """Rounds ties to even. Beyond 2^22 it wraps around as ggml does, which shows in blocks of tiny values."""
    return (((x + 1.5 * 2**23).view(torch.int32) & 0x7FFFFF) - 2**22).float()


def low_byte(codes: Tensor) -> Tensor:
    return (codes.int() & 0xFF).float()


def extent(x: Tensor) -> tuple[Tensor, Tensor]:
    """The least and the greatest value. Between 0 and -0 the first wins."""
    return x.gather(0, x.argmin(0, keepdim=True))[0], x.gather(0, x.argmax(0, keepdim=True))[0]


def signed_peak(x: Tensor) -> Tensor:
    """The first value of the greatest magnitude, or +0."""
    sizes = torch.where(x.isnan(), 0.0, x.abs())
    peak = x.gather(0, sizes.argmax(0, keepdim=True))[0]
    return torch.where(peak.abs() > 0, peak, 0.0)


def positive_peak(x: Tensor) -> Tensor:
    return torch.where(x > 0, x, 0.0).amax(0)


def _keep(better: Tensor, trial: Fit, best: Fit) -> Fit:
    return Fit(*(torch.where(better, new, old) for new, old in zip(trial, best, strict=True)))


def _tenths(count: int) -> Tensor:
    """-count/10 to count/10 without 0, with float32's rounding."""
    return torch.tensor([k for k in range(-count, count + 1) if k], dtype=torch.float32, device="cpu") * 0.1


def fit_affine(x: Tensor, weights: Tensor, top: int, sweep: Sweep) -> Fit:
    """Codes in [0, top] and an offset of at most 0: each trial rounds on a grid, then solves least squares."""

    def error(fit: Fit) -> Tensor:
        miss = fit.scale * fit.codes + fit.offset - x
        return total(weights * (miss.abs() if sweep.absolute_error else miss * miss))

    low, high = extent(x)
    low = torch.where(low > 0, 0.0, low)
    mass, moment = total(weights), total(weights * x)
    gain = divide(top, high - low)
    best = Fit(divide(1, gain), low, nearest(gain * (x - low)).clamp(0, top))
    least = error(best)
    trials = torch.arange(sweep.trials, dtype=torch.float32, device="cpu")
    for levels in (sweep.first + sweep.step * trials + top).tolist():
        codes = nearest(divide(levels, high - best.offset) * (x - best.offset)).clamp(0, top)
        weighted = weights * codes
        linear, square, cross = total(weighted), total(weighted * codes), total(weighted * x)
        determinant = mass * square - linear * linear
        scale = (mass * cross - moment * linear) / determinant
        offset = (square * moment - linear * cross) / determinant
        trial = Fit(torch.where(offset > 0, cross / square, scale), torch.where(offset > 0, 0.0, offset), codes)
        trial_error = error(trial)
        better = (determinant > 0) & (trial_error < least)
        best, least = _keep(better, trial, best), torch.where(better, trial_error, least)
    return _keep(high == low, Fit(torch.zeros_like(low), low, torch.zeros_like(x)), best)


def _projection(x: Tensor, weights: Tensor, codes: Tensor) -> tuple[Tensor, Tensor]:
    """The two sums whose quotient is the least-squares scale."""
    return total(weights * x * codes), total(weights * codes * codes)


def _centred(peak: Tensor, scale: Tensor, codes: Tensor, half: int) -> Fit:
    """Shifts signed codes up by half. A negligible sub-block gets scale 0 and code 0."""
    blank = peak.abs() < NEGLIGIBLE
    return Fit(torch.where(blank, 0.0, scale), torch.zeros_like(scale), torch.where(blank, 0.0, codes + half))


def fit_symmetric(x: Tensor, weights: Tensor, half: int) -> Fit:
    """Codes in [-half, half), stored plus half, from the best of 19 grids."""
    peak = signed_peak(x)
    codes = nearest(divide(-half, peak) * x).clamp(-half, half - 1)
    cross, square = _projection(x, weights, codes)
    scale = torch.where(square != 0, cross / square, 0.0)
    merit = scale * cross
    for levels in (half + _tenths(9)).tolist():
        trial = nearest(divide(-levels, peak) * x).clamp(-half, half - 1)
        cross, square = _projection(x, weights, trial)
        better = (square > 0) & (cross * cross > merit * square)
        codes, scale = torch.where(better, trial, codes), torch.where(better, cross / square, scale)
        merit = torch.where(better, scale * cross, merit)
    return _centred(peak, scale, codes, half)


def nearest_level(x: Tensor, levels: Tensor) -> Tensor:
    """The index of the nearest of some rising levels. A tie goes up, and so does NaN."""
    midpoints = (levels[:-1] + levels[1:]) / 2
    return torch.bucketize(x.nan_to_num(torch.inf).contiguous(), midpoints, right=True)


def fit_levels(x: Tensor, weights: Tensor, levels: Tensor) -> Tensor:
    """The best of 16 scales that take the peak to near an end of the levels."""

    def project(gain: Tensor) -> tuple[Tensor, Tensor]:
        chosen = levels[nearest_level(gain * x, levels)]
        weighted = weights * chosen
        return total(weighted * x), total(weighted * chosen)

    peak, lowest = signed_peak(x), float(levels[0])
    cross, square = project(divide(1, divide(-peak, lowest)))
    scale = torch.where(square > 0, cross / square, 0.0)
    merit = scale * cross
    for shift in range(-7, 8):
        cross, square = project(divide(shift + lowest, peak))
        better = (square > 0) & (cross * cross > merit * square)
        scale = torch.where(better, cross / square, scale)
        merit = torch.where(better, scale * cross, merit)
    return torch.where(peak.abs() < NEGLIGIBLE, 0.0, scale)


def _descend(x: Tensor, weights: Tensor, codes: Tensor, low: int | None, high: int) -> tuple[Tensor, Tensor]:
    """Moves one code at a time while that improves the fit. With no lower bound, codes are kept as bytes."""
    cross, square = _projection(x, weights, codes)
    codes = low_byte(codes) if low is None else codes.clone()
    for _ in range(DESCENT_PASSES):
        for value, weight, code in zip(x, weights, codes, strict=True):
            rest_cross, rest_square = cross - weight * value * code, square - weight * code * code
            moved = nearest(value * rest_square / rest_cross).clamp(low, high)
            new_cross, new_square = rest_cross + weight * value * moved, rest_square + weight * moved * moved
            sound = (rest_cross > 0) & ((rest_square if low is None else new_square) > 0)
            better = sound & (moved != code) & (new_cross * new_cross * square > cross * cross * new_square)
            code.copy_(torch.where(better, low_byte(moved) if low is None else moved, code))
            cross, square = torch.where(better, new_cross, cross), torch.where(better, new_square, square)
    return torch.where(square > 0, cross / square, 0.0), codes


def fit_by_descent(x: Tensor, half: int) -> Fit:
    """Codes in [-half, half), stored plus half, by coordinate descent from the plain grid."""
    peak = signed_peak(x)
    start = nearest(divide(-half, peak) * x).clamp(-half, half - 1)
    return _centred(peak, *_descend(x, x * x, start, -half, half - 1), half)


def fit_unsigned(x: Tensor, weights: Tensor, top: int) -> Fit:
    """Codes up to top for a block's sub-block scales: the best of 9 grids, then coordinate descent."""

    def error(gain: Tensor, codes: Tensor) -> Tensor:
        miss = x - divide(1, gain) * codes
        return total(weights * miss * miss)

    peak = positive_peak(x)
    gain = divide(top, peak)
    least = error(gain, low_byte(nearest(gain * x)))
    for levels in (top + _tenths(4)).tolist():
        trial = divide(levels, peak)
        trial_error = error(trial, nearest(trial * x).clamp(max=top))
        better = trial_error < least
        gain, least = torch.where(better, trial, gain), torch.where(better, trial_error, least)
    return _centred(peak, *_descend(x, weights, nearest(gain * x).clamp(max=top), None, top), 0)
