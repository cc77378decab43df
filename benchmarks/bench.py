"""What every section is given. A section yields the rows of one table, and checks values first."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import peers
from measure import median_ms
from suite import Models

from skshap_gpu import ShapTransformer

Rows = Iterator[dict[str, Any]]


@dataclass(frozen=True)
class Bench:
    models: Models
    device: str
    threads: int

    @property
    def on_gpu(self) -> bool:
        return self.device != "cpu"

    def ours(self, name: str, **settings: Any) -> ShapTransformer:
        settings = {"device": self.device, "n_jobs": self.threads} | settings
        return ShapTransformer(self.models.model(name), **settings).fit(self.models.features(name))

    def peer(self, name: str) -> peers.Native:
        return peers.Native(self.models.model(name), self.device, self.threads)

    def peer_ms(self, call: Callable[[Any], Any], X: Any, is_linear: bool = True) -> float:
        """Warm, at full size. On one thread that can take minutes, so a peer whose time is linear
        in the rows gets a share of them."""
        n_rows = X.shape[0]
        n_timed = min(n_rows, 256) if is_linear and self.threads == 1 else n_rows
        return median_ms(partial(call, X[:n_timed]), 5, 1) * n_rows / n_timed

    def fewer_on_cpu(self, rows: int, divisor: int) -> int:
        return rows if self.on_gpu else min(rows, max(32, rows // divisor) * self.threads)
