"""Slow and obvious float64 answers, straight from the definitions.

A game gives the model's expected output when only some features are known. Brute force plays
every coalition. For paths too long for that, each leaf is a product game with a closed form.
"""

import itertools
import math

import numpy as np

from skshap_gpu._forest._trees import LEAF, ZERO_BAND


def goes_left(forest, node, row):
    x = row[forest.feature[node]]
    with np.errstate(over="ignore"):
        x = float(np.float32(x)) if forest.float32_input else float(x)
    is_zero = forest.zero_is_missing[node] and abs(x) <= ZERO_BAND
    if math.isnan(x) or x == forest.missing_value or is_zero:
        return bool(forest.missing_left[node])
    if not forest.is_categorical[node]:
        return x <= forest.threshold[node]
    listed = forest.categories[forest.category_start[node] : forest.category_start[node + 1]]
    code = np.trunc(x) if forest.truncates_negatives else np.floor(x)
    return code in listed.tolist()


def leaves(forest, rows):
    """Yields each leaf's value by output, and for each feature on its path the share of the
    cover that follows the path, and which rows do."""
    for root, output in zip(forest.tree_start[:-1], forest.tree_output, strict=True):
        pending = [(root, {})]
        while pending:
            node, path = pending.pop()
            if forest.left[node] == LEAF:
                value = np.zeros(forest.n_outputs)
                value[output : output + forest.leaf_width] = forest.value[node]
                yield value, path
                continue
            feature, children = forest.feature[node], (forest.left[node], forest.right[node])
            left = np.array([goes_left(forest, node, row) for row in rows])
            total = forest.cover[children[0]] + forest.cover[children[1]]
            share, follows = path.get(feature, (1.0, True))
            for child, goes in zip(children, (left, ~left), strict=True):
                part = forest.cover[child] / total if total else 0.5
                pending.append((child, path | {feature: (share * part, follows & goes)}))


def coalitions(n_features):
    """Row i says which features are known in coalition i: those of its bits."""
    return (np.arange(2**n_features)[:, None] >> np.arange(n_features) & 1).astype(bool)


def cover_game(forest, rows):
    """(coalitions, rows, outputs): unknown features follow the cover."""
    known = coalitions(forest.n_features)
    game = np.zeros((len(known), len(rows), forest.n_outputs)) + forest.base
    for value, path in leaves(forest, rows):
        chance = np.ones(game.shape[:2])
        for feature, (share, follows) in path.items():
            chance *= np.where(known[:, feature, None], follows, share)
        game += chance[:, :, None] * value
    return game


def predict(forest, rows):
    raw = np.zeros((len(rows), forest.n_outputs)) + forest.base
    for row, outputs in zip(rows, raw, strict=True):
        for node, first in zip(forest.tree_start[:-1], forest.tree_output, strict=True):
            while forest.left[node] != LEAF:
                node = forest.left[node] if goes_left(forest, node, row) else forest.right[node]
            outputs[first : first + forest.leaf_width] += forest.value[node]
    return raw


def mixture_game(predict, rows, background):
    """(coalitions, rows, background rows, outputs): unknown features come from the background."""
    known = coalitions(rows.shape[1])[:, None, None, :]
    mixed = np.where(known, rows[None, :, None, :], background[None, None, :, :])
    return predict(mixed.reshape(-1, rows.shape[1])).reshape(*mixed.shape[:3], -1)


def attribute(game, features, banzhaf=False):
    """The value of one feature, or the interaction index of two, from every coalition."""
    n_features = len(game).bit_length() - 1
    known = coalitions(n_features)
    others = np.flatnonzero(~known[:, list(features)].any(axis=1))
    free = n_features - len(features)
    sizes = known[others].sum(axis=1)
    weights = [0.5**free if banzhaf else 1 / ((free + 1) * math.comb(free, s)) for s in sizes]
    difference = 0
    for size in range(len(features) + 1):
        for joined in itertools.combinations(features, size):
            sign = (-1) ** (len(features) - size)
            difference = difference + sign * game[others + sum(1 << f for f in joined)]
    return np.tensordot(weights, difference, 1)


def brute_values(game, banzhaf=False):
    """(..., outputs, features)"""
    features = range(len(game).bit_length() - 1)
    return np.stack([attribute(game, [f], banzhaf) for f in features], axis=-1)


def brute_matrix(game, banzhaf=False):
    """(..., outputs, features, features)"""
    values = brute_values(game, banzhaf)
    matrix = np.zeros((*values.shape, values.shape[-1]))
    for a, b in itertools.combinations(range(values.shape[-1]), 2):
        matrix[..., a, b] = matrix[..., b, a] = attribute(game, [a, b], banzhaf) / 2
    return with_diagonal(matrix, values)


def with_diagonal(matrix, values):
    index = np.arange(values.shape[-1])
    matrix[..., index, index] = values - matrix.sum(axis=-1)
    return matrix


def _product_game(known, unknown, players):
    """The index of ``players`` when the worth is the product of each feature's known or unknown
    factor. Summing over coalitions by size takes only positive terms, so it stays accurate."""
    mean_by_size = np.ones((1, *known.shape[1:]))
    others = [i for i in range(len(known)) if i not in players]
    for count, other in enumerate(others, 1):
        sizes = np.arange(count + 1).reshape(-1, *[1] * (known.ndim - 1))
        zero = np.zeros_like(mean_by_size[:1])
        mean_by_size = (
            np.concatenate([zero, mean_by_size]) * known[other] * sizes
            + np.concatenate([mean_by_size, zero]) * unknown[other] * (count - sizes)
        ) / count
    return mean_by_size.mean(axis=0) * np.prod([known[i] - unknown[i] for i in players], axis=0)


def by_leaf(forest, rows, wanted, background=None):
    """(rows, outputs, len(wanted)): the index of each wanted feature or pair of features."""
    everyone = rows if background is None else np.vstack([rows, background])
    result = np.zeros((len(rows), forest.n_outputs, len(wanted)))
    alike = {}  # Leaves whose paths have the same features are worked out together.
    for value, path in leaves(forest, everyone):
        if path:
            alike.setdefault(tuple(path), []).append((value, *zip(*path.values(), strict=True)))
    for on_path, group in alike.items():
        values, shares, follows = (np.array(each, float) for each in zip(*group, strict=True))
        # The axes become (features, leaves, rows, background rows).
        shares, follows = shares.T[..., None], follows.swapaxes(0, 1)
        unknown = shares if background is None else follows[..., len(rows) :]
        known, unknown = np.broadcast_arrays(follows[..., : len(rows), None], unknown[:, :, None])
        for column, features in enumerate(wanted):
            if all(feature in on_path for feature in features):
                index = _product_game(known, unknown, list(map(on_path.index, features)))
                result[:, :, column] += index.mean(axis=-1).T @ values
    return result


def assert_close(actual, expected, tolerance=1e-5):
    """Within a share of each output's largest value. Outputs are the second axis."""
    assert actual.shape == expected.shape
    others = (0, *range(2, expected.ndim))
    error = np.abs(actual - expected).max(axis=others)
    scale = np.abs(expected).max(axis=others)
    assert (error <= tolerance * scale + 1e-13).all(), (error, scale)
