"""The way from a user's table to a model: the pipelines and searches around it, and their steps."""
