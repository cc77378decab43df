"""Calls that a user's type checker must accept, and a few that it must reject.

mypy checks this file, and nothing runs it. An ignore comment that is not needed is an error too.
"""

import gzip
from pathlib import Path
from typing import Any

import numpy as np

from skshap_gpu import ShapSelector, ShapTransformer, TreeEffects, TreeExplainer


class GpuArray:
    __cuda_array_interface__: dict[str, Any]


X, y = np.zeros((4, 3)), np.zeros(4)
groups = {"person": ["age", "sex"], "job": [2]}
pairs = [["age", "hours"], [0, 1]]

t = ShapTransformer(Path("model.json"), background=X, feature_groups=groups, interactions=pairs)
ShapTransformer(background=np.int64(100), interactions=5, outputs=["cat"], cv=[([0], [1])])
ShapTransformer(device=["cuda:0", "cuda:1"], random_state=np.random.RandomState(0), cv=None)
t.fit(X, ["a", "b"], sample_weight=y).transform([{"age": 30}])
t.shap_values(GpuArray(), out=GpuArray())
t.top_features([[1.0, None, "text"]], direction="negative", exclude={"age", 0})
t.summarize(X, by="sex", sample_weight=[1, 2.5])
t.get_feature_names_out(np.array(["a", "b"]))
ShapSelector(cv=3, feature_groups=groups).fit(X, y).transform(X)

effects = TreeEffects(t, X, sample_weight=y, model_output="raw")
effects.partial_dependence(("age", 1), kind="both", custom_values={"age": range(9)})
effects.h_statistic(np.array([True, False]))
effects.plot(["age", ("age", "hours")], kind=["ale", "average"], target=1, subsample=0.5)

explainer = TreeExplainer("model.txt", {"mean": y}, "log_loss", feature_names=("a", "b"))
explainer.assert_additivity(explainer.shap_values({"age": 30}, y=1), explainer.model.predict(X))
explainer.save(gzip.open("explainer.gz", "wb"))  # noqa: SIM115

ShapTransformer(attribution="owen")  # type: ignore[arg-type]
TreeExplainer("model.txt", model_output="margin")  # type: ignore[arg-type]
t.transform(3.0)  # type: ignore[arg-type]
