"""``accelerate_shap`` reaches joblib's workers, and leaves alone whatever does not use shap."""

import sys

import joblib
import numpy as np
import pytest
from joblib.parallel import LokyBackend
from sklearn.model_selection import cross_val_score
from sklearn.tree import DecisionTreeRegressor

from skshap_gpu import accelerate_shap

shap = pytest.importorskip("shap")


def test_workers_follow_the_switch_and_import_only_what_their_tasks_do():
    def imported():
        return {"shap", "skshap_gpu"} & set(sys.modules)

    def is_accelerated(model, *_):
        import shap

        return float(type(shap.TreeExplainer(model)) is not shap.TreeExplainer)

    def scores():
        model, rows = DecisionTreeRegressor(), np.eye(6)
        return set(cross_val_score(model, rows, rows[0], scoring=is_accelerated, cv=3, n_jobs=2))

    # A timeout of their own gives these jobs new workers.
    with joblib.parallel_backend("loky", idle_worker_timeout=299):
        with accelerate_shap():
            assert joblib.Parallel(2)([joblib.delayed(imported)()]) == [set()]
            assert scores() == {1}
        assert scores() == {0}


def test_tasks_are_still_drawn_one_at_a_time():
    class Tasks:
        def __len__(self):
            return 4

        def __iter__(self):
            buffer = np.empty(1)
            for buffer[0] in range(4):
                yield joblib.delayed(np.sum)(buffer)

    with accelerate_shap():
        assert joblib.Parallel(1)(Tasks()) == [0, 1, 2, 3]


@pytest.mark.parametrize("is_earlier", [False, True])
def test_another_librarys_patch_stays(is_earlier, monkeypatch):
    calls, name = [], "supports_model_with_masker"
    for owner, method in ((shap.TreeExplainer, name), (LokyBackend, "submit")):
        monkeypatch.setattr(owner, method, vars(owner)[method])  # to be restored
    switch = None if is_earlier else accelerate_shap()
    inner, submit = getattr(shap.TreeExplainer, name), LokyBackend.submit
    setattr(shap.TreeExplainer, name, staticmethod(lambda *a: calls.append(a) or inner(*a)))
    LokyBackend.submit = theirs = lambda *args, **kwargs: submit(*args, **kwargs)
    switch = switch or accelerate_shap()
    assert not getattr(shap.TreeExplainer, name)(None, None)
    switch.undo()
    assert not getattr(shap.TreeExplainer, name)(None, None)
    assert len(calls) == 2
    assert LokyBackend.submit is theirs
