"""One format for each matrix, for the least loss within budgets: a multiple-choice knapsack."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import optimize, sparse

_GAP, _SECONDS = 1e-4, 30
_SLACK = 1e-6  # of a budget, since the solver's own tolerance could overspend it


class Budget(NamedTuple):
    costs: np.ndarray  # (matrices, formats)
    most: float

    def spent(self, choice: np.ndarray) -> float:
        return total(self.costs, choice)


def total(table: np.ndarray, choice: np.ndarray) -> float:
    return float(table[np.arange(len(choice)), choice].sum())


def cheapest(costs: np.ndarray, allowed: np.ndarray) -> np.ndarray:
    return np.where(allowed, costs, np.inf).argmin(axis=1)


def allocate(losses: np.ndarray, budgets: Sequence[Budget]) -> np.ndarray | None:
    """Each matrix's column, or None if no choice fits. A loss is infinite where a format is not allowed."""
    allowed = np.isfinite(losses)
    rows, columns = np.nonzero(allowed)
    one_each = sparse.csr_array((np.ones(len(rows)), (rows, np.arange(len(rows)))))
    limits = [optimize.LinearConstraint(each.costs[allowed] / each.most, ub=1 - _SLACK) for each in budgets]
    result = optimize.milp(
        losses[allowed] / (np.median(losses[allowed]) or 1),
        integrality=1,
        bounds=(0, 1),
        constraints=[optimize.LinearConstraint(one_each, 1, 1), *limits],
        options={"mip_rel_gap": _GAP, "time_limit": _SECONDS},
    )
    found = [] if result.x is None else [columns[result.x > 0.5]]
    # A budget of just the least that is possible leaves the solver no slack.
    choices = [*found, *(cheapest(each.costs, allowed) for each in budgets)]
    return next((c for c in choices if all(each.spent(c) <= each.most for each in budgets)), None)


def frontier(losses: np.ndarray, costs: np.ndarray) -> np.ndarray:
    """Rows of (cost, the least loss at that cost), from pricing a unit of cost at each of many losses."""
    finite = np.isfinite(losses)
    prices = np.median(losses[finite] / np.maximum(costs[finite], 1e-12)) * np.geomspace(1e-3, 1e3, 120)
    choices = ((losses + price * costs).argmin(axis=1) for price in prices)
    return np.unique([(total(costs, choice), total(losses, choice)) for choice in choices], axis=0)
