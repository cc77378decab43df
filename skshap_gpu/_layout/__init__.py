"""From a ``Forest`` to the flat programs that the engines run."""
