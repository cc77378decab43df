"""shap's interface to the core: ``TreeExplainer``, and ``accelerate_shap`` with its patches."""
