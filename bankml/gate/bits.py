"""Comparing float32 arrays by their bits, or to rounding."""

import numpy as np


def same_bits(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """For each value. The two zeros differ, and a NaN matches any other NaN."""
    if ours.shape != theirs.shape or not ours.dtype == theirs.dtype == np.float32:
        raise ValueError(f"cannot compare {ours.dtype} {ours.shape} with {theirs.dtype} {theirs.shape}")
    same = ours.view(np.uint32) == theirs.view(np.uint32)
    return same if same.all() else same | np.isnan(ours) & np.isnan(theirs)


def same_rows(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """For each row along the last axis."""
    return np.asarray(same_bits(ours, theirs).all(axis=-1))


def relative_errors(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """For each row along the last axis, the length of the difference over that of `theirs`."""
    return np.asarray(np.linalg.norm(ours - theirs, axis=-1) / np.linalg.norm(theirs, axis=-1))


def ulps(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """Each value's error in units of last place: 0 for the same bits, and otherwise at least 1.

    A value smaller than its row's root mean square is measured in the last place of that. Otherwise a sum
    that happens to cancel would turn one rounding into millions of units, and look like a bug.
    """
    with np.errstate(all="ignore"):
        sizes = np.abs(np.nan_to_num(theirs, nan=0, posinf=0, neginf=0), dtype=np.float64)
        typical = np.sqrt(np.mean(sizes**2, axis=-1, keepdims=True))
        errors = np.abs(ours.astype(np.float64) - theirs) / np.spacing(np.float32(np.maximum(sizes, typical)))
    errors = np.where(np.isnan(errors), np.inf, np.ceil(errors).clip(min=1))
    return np.where(same_bits(ours, theirs), 0.0, errors)
