"""The signatures of csrc/cpu/module.cpp, which is built once for each instruction set.

The modules are ``_cpu_scalar``, ``_cpu_avx2`` and so on. The conventions are those of _host.pyi.
"""

from typing import Any, Protocol, type_check_only

from numpy.typing import NDArray

from skshap_gpu._common import Flags, Floats, Indices
from skshap_gpu._machine._host import Records, Words

@type_check_only
class CpuModule(Protocol):
    """Runs the methods on the SIMD lanes of one instruction set."""

    FUSES: int  # whether it has fused multiply-add, and so gives the same bits as a GPU
    TILE_ROWS: int

    def wide_instruction_sets(self) -> dict[str, int]: ...
    def use_helpers(self, address: int, /) -> None: ...

    # Programs.
    def explain_rows(
        self,
        program: bytes,
        input: NDArray[Any],
        only_used_features: bool,
        output: NDArray[Any],
        weights: Floats | None,
        n_threads: int,
        /,
    ) -> None: ...
    def order_rows(
        self, program: bytes, input: NDArray[Any], only_used_features: bool, order: Words, /
    ) -> None: ...

    # Backgrounds.
    def encode_background(
        self, encoding: bytes, background: NDArray[Any], keys: Words, /
    ) -> None: ...
    def summarize_chunk(
        self,
        method: bytes,
        all_keys: Words,
        n_rows: int,
        weights: Floats | None,
        index: int,
        /,
    ) -> bytes: ...

    # Tables.
    def plan_tables(
        self,
        source: bytes,
        trees: Records,
        first_splits: Indices,
        first_trees: Indices,
        budget: int,
        least_chunks: float,
        is_tabled: Flags,
        n_threads: int,
        /,
    ) -> tuple[object, bytes, bytes, bytes, bytes, bytes]: ...
    def count_background(
        self,
        tables: bytes,
        encoding: bytes,
        background: NDArray[Any],
        weights: Floats | None,
        counts: Floats,
        n_threads: int,
        /,
    ) -> None: ...
    def fill_tables(
        self,
        plan: object,
        counts: Floats | None,
        entries: Records,
        reached: Floats,
        n_threads: int,
        /,
    ) -> None: ...

    # Partial dependences, for Friedman's H.
    def lay_out_dependences(self, method: bytes, n_threads: int, /) -> None: ...
    def count_dependences(
        self,
        method: bytes,
        begin: int,
        end: int,
        all_keys: Words,
        n_rows: int,
        weight: float,
        weights: Floats | None,
        /,
    ) -> None: ...
    def add_dependences(
        self, method: bytes, begin: int, end: int, all_keys: Words, n_rows: int, block: Floats, /
    ) -> None: ...
    def find_effect_moments(
        self, block: Floats, shares: Floats, n_groups: int, pairs: Indices, moments: Floats, /
    ) -> None: ...

    # Reductions.
    def find_top(self, job: bytes, begin: int, end: int, /) -> None: ...
    def add_totals(self, job: bytes, strip: int, /) -> None: ...
