"""The public classes in scikit-learn's style: ShapTransformer, ShapSelector and TreeEffects."""
