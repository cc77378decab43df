"""The checks call other libraries safely from several threads, and after a fork."""

import os
import subprocess
import sys
import threading
import warnings

import pytest

from skshap_gpu._models._foreign_calls import silenced

AFTER_A_FORK = """
import os, signal
import numpy as np
from lightgbm import LGBMClassifier
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import HistGradientBoostingClassifier
from skshap_gpu import ShapTransformer

X = np.random.default_rng(0).normal(size=(300, 3))
y, light = X[:, 0] > 0, LGBMClassifier(n_estimators=2, n_jobs=2, verbose=-1)
models = [light, CalibratedClassifierCV(light, cv=2), HistGradientBoostingClassifier(max_iter=2)]
expected = [model.fit(X, y).predict_proba(X)[:, 1] for model in models]
fitted = [ShapTransformer(model, background=3).fit(X) for model in models]
if (child := os.fork()) == 0:
    signal.alarm(60)
    for transformer, shares in zip(fitted, expected):
        assert np.allclose(transformer.predict_output(X, "probability"), shares, atol=1e-5)
        transformer.fit(X).loss_values(X[:3], y[:3])
    os._exit(0)
raise SystemExit(os.waitpid(child, 0)[1] != 0)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="GNU OpenMP is what does not survive a fork.")
def test_probabilities_and_losses_after_a_fork():
    environment = os.environ | {"OMP_NUM_THREADS": "2"}
    subprocess.run([sys.executable, "-c", AFTER_A_FORK], env=environment, check=True)


def test_threads_that_overlap_silence_only_themselves():
    has_entered, may_leave = threading.Event(), threading.Event()

    def other_thread():
        with silenced():
            has_entered.set()
            may_leave.wait()
            warnings.warn("hidden", stacklevel=1)

    with warnings.catch_warnings(record=True, action="always") as caught:
        before = list(warnings.filters)
        with silenced():
            (thread := threading.Thread(target=other_thread)).start()
            has_entered.wait()
        warnings.warn("shown", stacklevel=1)
        may_leave.set()
        thread.join()
        assert warnings.filters == before
    assert [str(warning.message) for warning in caught] == ["shown"]
