"""A least-squares model of one step, fitted to a sample of rows. It shows where resets are.

Distances between rows cannot: under a bang-bang policy a row is closer to the one after next than
to the next. On observations that it cannot predict, such as noise, the model is inconclusive.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from loopdt.data.readers.segmentation.table import StepTable, subsample
from loopdt.data.readers.vocabulary import Role
from loopdt.specs.arrays import Array

_SAMPLE_ROWS = 1024
_MIN_ROWS = 12
_MAX_CANDIDATE_FEATURES, _MAX_FEATURES, _MAX_ACTION_FEATURES = 256, 32, 8
_MAX_QUADRATIC_FEATURES = 6
_MIN_ROWS_PER_FEATURE, _MIN_ROWS_PER_QUADRATIC_TERM = 4, 8
_MAX_Z_SCORE = 10
_RIDGE = 1e-6
# The fit is repeated without the worst rows, which may be unmarked resets.
_INLIER_QUANTILE, _REFIT_COUNT = 0.8, 2
# In standard deviations. Errors below this are all equally ordinary.
_ERROR_FLOOR = 0.05
# A feature is predictable if its error is below this share of its mean absolute deviation.
_MAX_PREDICTABLE_ERROR = 0.35


@dataclass(frozen=True, eq=False)
class Standardizer:
    """Z-scores for the columns that vary, from statistics that outliers do not move."""

    indices: Array
    center: Array
    scale: Array

    @classmethod
    def fit(cls, values: Array, indices: Array, max_count: int) -> Self:
        """`values` holds the columns with these `indices`."""
        values = np.nan_to_num(values).clip(-1e30, 1e30)
        low, center, high = np.quantile(values, [0.01, 0.5, 0.99], axis=0, method="nearest")
        kept = subsample(np.flatnonzero(low < high), max_count)
        scale = np.maximum(values.clip(low, high).std(0), np.finfo(np.float32).tiny)
        return cls(indices[kept], center[kept], scale[kept])

    def transform(self, values: Array) -> Array:
        with np.errstate(over="ignore"):
            z_scores = (values - self.center) / self.scale
        return np.nan_to_num(z_scores).clip(-_MAX_Z_SCORE, _MAX_Z_SCORE)


@dataclass(frozen=True, eq=False)
class FeatureSampler:
    """Reads a bounded number of standardized observation and action features from any rows."""

    table: StepTable
    observations: Standardizer
    actions: Standardizer
    is_continuous: Array
    """(features,) false for a feature with only integer values."""

    @classmethod
    def fit(cls, table: StepTable) -> Self | None:
        """None if there are too few rows, or no observation feature varies."""
        if len(table) < _MIN_ROWS or not table.feature_count:
            return None
        generator = np.random.default_rng(0)
        rows = generator.choice(len(table), min(len(table), _SAMPLE_ROWS), replace=False)
        candidates = subsample(np.arange(table.feature_count), _MAX_CANDIDATE_FEATURES)
        max_count = min(_MAX_FEATURES, len(rows) // _MIN_ROWS_PER_FEATURE)
        observations = Standardizer.fit(table.get_features(rows, candidates), candidates, max_count)
        if not len(observations.indices):
            return None
        values = table.columns[Role.ACTION][rows].reshape(len(rows), -1).astype(np.float64)
        actions = Standardizer.fit(values, np.arange(values.shape[1]), _MAX_ACTION_FEATURES)
        values = table.get_features(rows, observations.indices)
        return cls(table, observations, actions, (np.floor(values) < values).any(0))

    def get_observations(self, rows: Array) -> Array:
        return self.observations.transform(self.table.get_features(rows, self.observations.indices))

    def get_inputs(self, rows: Array, *, quadratic: bool = False) -> Array:
        """The design matrix: an intercept, the observation and the action."""
        observations = self.get_observations(rows)
        actions = self.table.columns[Role.ACTION].reshape(len(self.table), -1)
        terms = [
            np.ones((len(rows), 1)),
            observations,
            self.actions.transform(actions[rows[:, None], self.actions.indices]),
        ]
        if quadratic:
            left, right = np.triu_indices(observations.shape[1])
            terms.append(observations[:, left] * observations[:, right])
        return np.concatenate(terms, 1)


@dataclass(frozen=True, eq=False)
class DynamicsModel:
    """Predicts the change of the standardized observation from a row to the next."""

    features: FeatureSampler
    weights: Array
    is_quadratic: bool
    residuals: Array
    """(sampled rows, features) absolute residuals of the fit."""
    is_predictive: bool
    """Whether most features follow from the previous row."""

    @classmethod
    def fit(cls, table: StepTable, rows: Array) -> Self | None:
        """Fits the transitions from `rows` to `rows + 1`. None if there are too few."""
        features = FeatureSampler.fit(table)
        if features is None:
            return None
        rows = subsample(rows, _SAMPLE_ROWS)
        count = len(features.is_continuous)
        if len(rows) < max(_MIN_ROWS, 2 * (count + len(features.actions.indices) + 1)):
            return None
        term_count = (count + 1) * (count + 2) // 2
        is_quadratic = (
            count <= _MAX_QUADRATIC_FEATURES
            and len(rows) >= _MIN_ROWS_PER_QUADRATIC_TERM * term_count
            and bool(features.is_continuous.all())
        )
        inputs = features.get_inputs(rows, quadratic=is_quadratic)
        observations = features.get_observations(rows)
        targets = features.get_observations(rows + 1) - observations
        weights = solve_least_squares(inputs, targets)
        for _ in range(_REFIT_COUNT):
            errors = abs(targets - inputs @ weights).sum(1)
            inliers = errors <= np.quantile(errors, _INLIER_QUANTILE)
            weights = solve_least_squares(inputs[inliers], targets[inliers])
        residuals = abs(targets - inputs @ weights)
        spread = abs(observations - np.median(observations, axis=0)).mean(0)
        is_predictive = (residuals.mean(0) < _MAX_PREDICTABLE_ERROR * spread).mean() >= 0.5
        return cls(features, weights, is_quadratic, residuals, bool(is_predictive))

    @property
    def typical_score(self) -> float:
        """The upper quartile of `compute_scores` on the fitted transitions, and at least 1."""
        return max(float(np.quantile(self._score_residuals(self.residuals), 0.75)), 1.0)

    def compute_changes(self, rows: Array, next_rows: Array) -> Array:
        return self.features.get_observations(next_rows) - self.features.get_observations(rows)

    def compute_residuals(self, rows: Array, next_rows: Array) -> Array:
        inputs = self.features.get_inputs(rows, quadratic=self.is_quadratic)
        return abs(self.compute_changes(rows, next_rows) - inputs @ self.weights)

    def compute_scores(self, rows: Array, next_rows: Array) -> Array:
        """(rows,) each transition's prediction error, relative to the features' usual errors."""
        return self._score_residuals(self.compute_residuals(rows, next_rows))

    def _score_residuals(self, residuals: Array) -> Array:
        relative = residuals / (self.residuals.mean(0) + _ERROR_FLOOR)
        return np.sqrt(np.square(relative).mean(1))


def solve_least_squares(inputs: Array, targets: Array) -> Array:
    """Ridge regression, so that a constant input gets a weight of zero."""
    gram = inputs.T @ inputs + _RIDGE * len(inputs) * np.eye(inputs.shape[1])
    return np.linalg.solve(gram, inputs.T @ targets)


def compute_prediction_error(table: StepTable) -> float:
    """The median one-step error in the table's row order, or NaN if no model can be fitted."""
    model = DynamicsModel.fit(table, np.flatnonzero(~table.end_flags[:-1]))
    return np.nan if model is None else float(np.median(model.residuals.mean(1))) + _ERROR_FLOOR
