"""``accelerate_shap``, which makes shap's classes run on this package's engine."""

from __future__ import annotations

from skshap_gpu._explain._explanation import import_shap


class Acceleration:
    """The handle that ends an acceleration. A ``with`` block restores shap's earlier state."""

    def __init__(self, was_on: bool) -> None:
        self._was_on = was_on

    def __enter__(self) -> Acceleration:
        return self

    def __exit__(self, *_: object) -> None:
        if not self._was_on:
            self.undo()

    def undo(self) -> None:
        """Give shap its own code back, however often it was accelerated."""
        from skshap_gpu._shap._patches import switch

        switch(on=False)


def accelerate_shap() -> Acceleration:
    """Run ``shap.TreeExplainer`` and ``shap.Explainer`` on this package's engine.

    This speeds up every library that is built on shap, whenever that was imported. It applies in
    this process and in joblib's local workers, which scikit-learn's ``n_jobs`` uses too. shap's
    defaults stay as they are. Whatever this package would refuse, or answer differently, is left to
    shap's own code.

    Returns
    -------
    acceleration : context manager
        The acceleration ends with its ``with`` block, or at its ``undo()``. Explainers that were
        made meanwhile stay as they are.

    Examples
    --------
    >>> import shap
    >>> from sklearn.tree import DecisionTreeRegressor
    >>> from skshap_gpu import TreeExplainer, accelerate_shap
    >>> model = DecisionTreeRegressor().fit([[0], [1]], [0, 1])
    >>> with accelerate_shap():
    ...     isinstance(shap.Explainer(model), TreeExplainer)
    True
    """
    import_shap("accelerate_shap")
    from skshap_gpu._shap._patches import switch

    return Acceleration(was_on=switch(on=True))
