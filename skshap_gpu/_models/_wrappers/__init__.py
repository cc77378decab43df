"""Models that are made of other models: which are taken, and how their members are blended."""
