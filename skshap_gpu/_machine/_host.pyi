"""The signatures of csrc/host/module.cpp. The C++ function of the same name says what each does.

A struct is passed as its bytes. A ``std::vector`` comes back as bytes, and any other C++ object as
a capsule, which is typed ``object``.
"""

from collections.abc import Callable
from typing import Any, Protocol, TypeAlias, type_check_only

import numpy as np
from numpy.typing import NDArray

from skshap_gpu._common import Flags, Floats, Indices

Records: TypeAlias = NDArray[np.void]  # an array of one of the structs of a records.h
Words: TypeAlias = NDArray[np.uint32]
_NodeNumbers: TypeAlias = NDArray[np.int32]
_NodeField: TypeAlias = list[NDArray[Any]]
_ChunkPairs: TypeAlias = tuple[bytes, bytes]

@type_check_only
class HostModule(Protocol):
    """Reads tables and prepares models, in the same way on every instruction set."""

    # Threads.
    def helpers_address(self) -> int: ...
    def share_out(self, count: int, n_threads: int, work: Callable[[int], object], /) -> None: ...

    # Tables and copies.
    def address_of(self, array: NDArray[Any], /) -> int: ...
    def start_pool(self, n_threads: int, output: NDArray[Any] | None, /) -> object: ...
    def stop_pool(self, pool: object, /) -> None: ...
    def concatenate(
        self,
        pool: object,
        pieces: tuple[NDArray[Any] | tuple[object, int, int], ...],
        target: NDArray[Any],
        /,
    ) -> dict[int, bytes]: ...
    def pick_columns(
        self, pool: object, wide: NDArray[Any], places: Indices, narrow: NDArray[Any], /
    ) -> None: ...
    def spread_columns(
        self, pool: object, narrow: NDArray[Any], places: Indices, wide: NDArray[Any], /
    ) -> None: ...
    def expand_columns(
        self, pool: object, narrow: NDArray[Any], cells: Records, wide: NDArray[Any], /
    ) -> None: ...
    def memo_of_cells(self, column: NDArray[Any], /) -> object: ...
    def memo_of_text(self, arrow_stream: object, /) -> object | None: ...
    def learn(self, memo: object, rows: Indices, numbers: Floats, /) -> None: ...
    def find_ranks(
        self, pool: object, index: bytes, inputs: Floats, ranks: NDArray[np.float32], /
    ) -> None: ...

    # Forests.
    def read_ubjson(
        self, data: bytes | bytearray, make_array: Callable[..., object], table_key: str | None, /
    ) -> Any: ...
    def join_numbers(
        self,
        data: bytes | bytearray,
        places: Indices,
        starts: Indices,
        width: int,
        numbers: NDArray[np.uint8],
        n_threads: int,
        /,
    ) -> None: ...
    def join_trees(
        self,
        forest: bytes,
        lefts: _NodeField,
        rights: _NodeField,
        features: _NodeField,
        thresholds: _NodeField,
        missing_lefts: _NodeField,
        covers: _NodeField,
        values: _NodeField,
        value_columns: Indices,
        scale: float,
        is_strict: bool,
        sums_covers: bool,
        n_threads: int,
        /,
    ) -> None: ...
    def survey_forest(self, forest: bytes, summaries: Floats, n_threads: int, /) -> int: ...
    def sort_splits_by_feature(
        self, forest: bytes, feature_bound: int, nodes: _NodeNumbers, n_threads: int, /
    ) -> tuple[bytes, bytes]: ...
    def find_leaves(
        self,
        forest: bytes,
        values: Floats,
        n_columns: int,
        column_of: Words,
        leaves: _NodeNumbers,
        n_threads: int,
        /,
    ) -> None: ...

    # What the layouts of all methods share.
    def rank_thresholds(
        self,
        forest: bytes,
        features: Indices,
        starts: Indices,
        splits: _NodeNumbers,
        players: Indices,
        n_threads: int,
        /,
    ) -> tuple[object, bytes, bytes, bytes, int]: ...
    def order_splits(self, keys: object, trees: Records, n_threads: int, /) -> object: ...
    def clear_leaves(
        self, trees: Records, first_splits: Indices, is_cleared: Flags, n_threads: int, /
    ) -> object: ...
    def count_leaves(self, trees: Records, counts: Indices, n_threads: int, /) -> None: ...
    def find_pairs(
        self, trees: Records, choice: bytes, n_partners: Indices, n_threads: int, /
    ) -> bytes: ...

    # The path-dependent walk.
    def write_narrow_splits(
        self, trees: Records, first_splits: Indices, records: Records, n_threads: int, /
    ) -> None: ...
    def write_wide_splits(
        self, trees: Records, first_splits: Indices, records: Records, n_threads: int, /
    ) -> None: ...
    def write_partners(
        self,
        trees: Records,
        choice: bytes,
        n_key_columns: int,
        first_trees: Indices,
        first_partners: Indices,
        records: Records,
        n_threads: int,
        /,
    ) -> _ChunkPairs: ...

    # The leaf walk.
    def weigh_leaves(
        self,
        trees: Records,
        rules: Records,
        first_forks: Indices,
        first_leaves: Indices,
        first_features: Indices,
        all_forks: Records,
        all_leaves: Records,
        all_features: Records,
        n_threads: int,
        /,
    ) -> None: ...

    # The background walk.
    def count_pair_terms(self, trees: Records, choice: bytes, n_threads: int, /) -> bytes: ...
    def write_leaves(
        self,
        trees: Records,
        choice: bytes,
        n_key_columns: int,
        first_trees: Indices,
        starts: Records,
        all_forks: Records,
        all_leaves: Records,
        all_edges: Words,
        all_terms: Records,
        n_threads: int,
        /,
    ) -> _ChunkPairs: ...

    # The descent.
    def link_splits(
        self, trees: Records, roots: Words, factors: Floats, records: Records, n_threads: int, /
    ) -> None: ...
    def write_partners_above(
        self,
        trees: Records,
        choice: bytes,
        n_key_columns: int,
        first_trees: Indices,
        roots: Words,
        tree_starts: Indices,
        split_starts: Words,
        records: Records,
        n_threads: int,
        /,
    ) -> _ChunkPairs: ...
    def weigh_pairs(
        self,
        stages: Floats,
        targets: Floats,
        n_outputs: int,
        shares: Floats,
        weights: NDArray[np.float32],
        scales: Floats,
        /,
    ) -> None: ...

    # Predictions and curves.
    def write_nodes(
        self, trees: Records, roots: Words, nodes: Records, n_threads: int, /
    ) -> None: ...
    def send_points(
        self,
        walk: bytes,
        nodes: Records,
        is_varied: Flags,
        keys: Words,
        n_points: int,
        go_first: Records,
        /,
    ) -> None: ...
