"""The steps of a pipeline that come before its model: running, tracing and testing them."""
