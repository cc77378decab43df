"""One page about a model, for a reviewer: what is measured, said, drawn and laid out."""
