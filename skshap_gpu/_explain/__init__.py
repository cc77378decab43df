"""The core, which turns a model and settings into values. It imports none of the public classes."""
