import numpy as np
import pandas as pd
import pytest
from sklearn.utils.estimator_checks import parametrize_with_checks

import sdpmean as sm
from sdpmean.integrations.sklearn import RobustCovariance, RobustMean, RobustRegressor


@parametrize_with_checks(
    [RobustMean(), RobustMean("sdp_mean", nan_policy="omit"), RobustCovariance(), RobustRegressor()]
)
def test_estimators_pass_scikit_learn_checks(estimator, check):
    check(estimator)


def test_robust_mean_options_are_forwarded(X):
    frame = pd.DataFrame(X, columns=list("abcd"))
    model = RobustMean("trimmed_mean", contamination=0.1, random_state=3).fit(frame)
    np.testing.assert_array_equal(model.location_, sm.trimmed_mean(X, contamination=0.1, rng=3))
    assert model.estimate_.columns == tuple("abcd")


def test_robust_covariance_sample_weight_is_forwarded(X):
    weights = 0.99 ** np.arange(len(X))
    expected = sm.covariance(X, weights=weights).matrix
    model = RobustCovariance().fit(X, sample_weight=weights)
    np.testing.assert_allclose(model.precision_, np.linalg.inv(expected))


def test_robust_mean_unsupported_sample_weight_raises(X):
    with pytest.raises(ValueError, match="takes no sample_weight"):
        RobustMean("trimmed_mean").fit(X, sample_weight=np.ones(len(X)))


def test_robust_mean_serial_is_forwarded_or_refused(X):
    assert RobustMean(serial=True).fit(X).estimate_.evidence.sampling.serial
    with pytest.raises(ValueError, match="takes no serial"):
        RobustMean("trimmed_mean", serial=True).fit(X)


def test_robust_covariance_shrinkage_and_missing_cells_are_forwarded(X):
    X[:100, 0] = np.nan
    options = {"shrinkage": 0.3, "nan_policy": "cells"}
    model = RobustCovariance(**options).fit(X)
    np.testing.assert_array_equal(model.covariance_, sm.covariance(X, **options))
    assert model.shrinkage_ == 0.3


def test_robust_covariance_mahalanobis_is_independent_of_units(X):
    scaled = X * [1e-9, 1, 1e9, 1]
    actual = RobustCovariance().fit(scaled).mahalanobis(scaled)
    np.testing.assert_allclose(actual, RobustCovariance().fit(X).mahalanobis(X), rtol=1e-6)


def test_robust_regressor_options_are_forwarded():
    rng = np.random.default_rng(0)
    X, weights = rng.normal(size=(300, 3)), rng.uniform(1, 2, 300)
    y = X.sum(axis=1) + rng.normal(size=300)
    y[:20] += 15
    model = RobustRegressor(contamination=0.1, fit_intercept=False).fit(X, y, weights)
    expected = sm.fit_regression(X, y, contamination=0.1, weights=weights, intercept=False)
    np.testing.assert_array_equal(model.coef_, expected.coefficients)
    np.testing.assert_allclose(model.predict(X), expected.predict(X))
