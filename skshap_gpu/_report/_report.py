"""``ShapReport``, which checks its arguments and holds the finished page."""

from __future__ import annotations

import html
import importlib
import os
from pathlib import Path

from skshap_gpu._common import is_integer
from skshap_gpu._models._unwrap import thaw
from skshap_gpu._report._page import write_page
from skshap_gpu._report._study import Study
from skshap_gpu._sklearn._contract import runtime_of
from skshap_gpu._sklearn._transformer import ShapTransformer
from skshap_gpu._types import ColumnKey, TableLike, Target, VectorLike


class ShapReport:
    """An HTML page about a model, which opens with nothing installed and no network.

    The page holds some of your data: three rows with their index and leading values, and a dot
    for each of up to 1,000 rows. The report shows itself in a notebook. It keeps only the finished
    page, which is all that a pickle of it holds. It needs the ``plots`` extra.

    Parameters
    ----------
    transformer : ShapTransformer
        A fitted transformer. The page follows its ``model_output``, background, groups and outputs.
    X : table of shape (n_samples, n_features)
        The rows to report on. Importances and segments use all of them, and the other parts a
        sample, whose size the page gives.
    y : array-like of shape (n_samples,), default=None
        The true labels. With them, the page also shows which features are behind the model's
        errors. Those are best judged on rows that the model was not trained on.
    by : array-like of shape (n_samples,), name or list of names, default=None
        Segments to compare, as for ``ShapTransformer.summarize``.
    max_features : int, default=12
        How many of the leading features are shown.
    title : str, default=None
        The page's heading. None names the model.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from skshap_gpu import ShapReport, ShapTransformer
    >>> X, y = load_diabetes(return_X_y=True, as_frame=True)
    >>> report = ShapReport(ShapTransformer().fit(X, y), X, max_features=1)
    >>> report.save("report.html")
    """

    def __init__(
        self,
        transformer: ShapTransformer,
        X: TableLike,
        y: Target | None = None,
        *,
        by: VectorLike | ColumnKey | None = None,
        max_features: int = 12,
        title: str | None = None,
    ) -> None:
        if not isinstance(transformer := thaw(transformer), ShapTransformer):
            raise TypeError(
                f"ShapReport takes a fitted ShapTransformer, and got a {type(transformer).__name__}"
                ". For a fitted model, pass ShapTransformer(model).fit(X)."
            )
        if not is_integer(max_features) or max_features < 1:
            raise ValueError(f"max_features must be a positive integer; got {max_features!r}.")
        if not isinstance(title, str | None):
            raise TypeError(f"title must be text or None; got {title!r}.")
        table = transformer._check_input(X)
        _check_extra()
        explainer, runtime = transformer._explainer, runtime_of(transformer)
        study = Study(explainer, transformer.model_output, runtime, table, y, by, max_features)
        self._page = write_page(study, title)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the page as a single HTML file.

        Parameters
        ----------
        path : str or path
            The file to write, or to replace.
        """
        Path(path).write_text(self._page, encoding="utf-8")

    def _repr_html_(self) -> str:
        """A frame keeps the page's styles and the notebook's apart."""
        return (
            f'<iframe title="SHAP report" sandbox srcdoc="{html.escape(self._page)}" '
            'style="width: 100%; height: 800px; border: 1px solid #d8dee4"></iframe>'
        )


def _check_extra() -> None:
    for package in ("jinja2", "matplotlib", "shap"):
        try:
            importlib.import_module(package)
        except ImportError as error:
            raise ImportError(
                f"ShapReport needs {package}. Install the `plots` extra, or run "
                "`pip install jinja2 matplotlib shap`."
            ) from error


# Pickles then name the class by its public path, which will not change.
ShapReport.__module__ = "skshap_gpu"
