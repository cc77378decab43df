"""Cubes, chains and curves, on forests that no library trains."""

from functools import cache

import numpy as np
import oracle
import pytest
from forests import (
    Run,
    chain_forest,
    changed,
    complete_forest,
    effects_of,
    hard_rows,
    random_forest,
)
from oracle import assert_close

from skshap_gpu._engines._engine import Runtime
from skshap_gpu._explain._grids import axis_at
from skshap_gpu._forest import _links
from skshap_gpu._forest._links import Link, LinkKind, trace
from skshap_gpu._forest._trees import predict_raw
from skshap_gpu._planning._request import Tuning

BENT = (np.array([-1.0, 0, 0.1, 2]), np.array([0.0, 0.2, 0.7, 1]))
LINKS = [
    (_links.Affine(0.7, 0.1), _links.EXPIT),
    _links.SOFTMAX,
    (_links.SOFTPLUS, _links.Normalize()),
    (_links.EXP, _links.Clip(0.1, 0.9), _links.LOGIT, _links.SIGNED_SQUARE),
    (_links.EXP, _links.Affine(1.0, 1.0), _links.LOG),
    "polyline",
]

SAMPLED = {"probability": True, "link_method": "sample"}


@cache
def linked(seed):
    forest, stages = random_forest(seed), LINKS[seed % len(LINKS)]
    stages = (_links.Polyline((BENT,) * forest.n_outputs),) if stages == "polyline" else stages
    forest = changed(forest, link=Link.other("made up", stages))
    return forest, lambda rows: trace(stages, predict_raw(forest, rows))[-1]


@cache
def cube_case(seed):
    forest, predict = linked(seed)
    rows, background = hard_rows(forest, seed, 5), hard_rows(forest, seed + 99, 9)
    background[0], background[1, 1:] = rows[0], rows[0, 1:]  # cubes of no players and of one
    return forest, rows, background, oracle.mixture_game(predict, rows, background).mean(axis=2)


@pytest.mark.parametrize("seed", range(12))
def test_cubes(seed, every_device):
    forest, rows, background, game = cube_case(seed)
    banzhaf = seed % 5 == 4
    run = Run(
        forest, every_device, background, banzhaf=banzhaf, probability=True, link_method="exact"
    )
    assert_close(values := run.values(rows), oracle.brute_values(game, banzhaf))
    np.testing.assert_array_equal(run.values(rows[3:], n_threads=2, most_rows=1), values[3:])

    assert_close(run.matrix(rows), oracle.brute_matrix(game, banzhaf))


def assert_within_errors(values, errors, expected):
    rounding = 1e-5 * abs(expected).max(axis=(1, 2), keepdims=True) + 1e-9
    assert (abs(values - expected) <= 5 * errors + rounding).all()


@pytest.mark.parametrize("seed", range(12))
def test_chains(seed, every_device):
    forest, rows, background, game = cube_case(seed)
    banzhaf = seed % 5 == 4
    run = Run(forest, every_device, background, banzhaf=banzhaf, **SAMPLED)
    (values, errors), expected = run.values_and_errors(rows), oracle.brute_values(game, banzhaf)
    assert_within_errors(values, errors, expected)
    assert (errors.max(axis=(1, 2)) <= 0.01 * abs(values).max(axis=(1, 2))).all()
    if not banzhaf:
        assert_close(values.sum(axis=2), expected.sum(axis=2))
    np.testing.assert_array_equal(run.values(rows[3:], n_threads=2, most_rows=1), values[3:])


@pytest.mark.parametrize("seed", range(6))
def test_every_engine_draws_the_same_chains(seed, every_device, monkeypatch):
    forest, rows, background, _ = cube_case(seed)
    options = SAMPLED | {"banzhaf": seed == 4, "tuning": Tuning(most_control_splits=0)}
    found = Run(forest, every_device, background, **options).values_and_errors(rows)
    monkeypatch.setenv("SKSHAP_GPU_INSTRUCTION_SET", "scalar")
    np.testing.assert_array_equal(
        found, Run(forest, "cpu", background, **options).values_and_errors(rows)
    )


@pytest.mark.parametrize("n_features", [3, 300])
def test_chains_through_a_long_path_give_its_raw_values(n_features, every_device):
    forest = changed(chain_forest(0, 200, n_features), link=Link.other("same", (_links.Affine(1),)))
    rows, background = hard_rows(forest, 0, 2), hard_rows(forest, 1, 3)
    run = Run(forest, every_device, background, tuning=Tuning(most_control_splits=0), **SAMPLED)
    expected = Run(forest, "cpu", background).values(rows)
    assert_within_errors(*run.values_and_errors(rows), expected)


@cache
def large_cube_case(n_outputs):
    forest = complete_forest(0, 12, 4, 17 - n_outputs // 3, n_outputs=n_outputs)
    forest = changed(forest, link=Link(LinkKind.SOFTMAX) if n_outputs > 1 else _links.logistic())
    rows = np.full((1, forest.n_features), 3.0)

    def predict(mixtures):
        return trace(forest.link.stages, predict_raw(forest, mixtures))[-1]

    return forest, rows, oracle.mixture_game(predict, rows, -rows).mean(axis=2)


@pytest.mark.slow
@pytest.mark.parametrize("n_outputs", [1, 9])
def test_a_cube_that_is_worked_out_a_face_at_a_time(n_outputs, every_device):
    forest, rows, game = large_cube_case(n_outputs)
    run = Run(forest, every_device, -rows, probability=True, link_method="exact")
    assert_close(run.values(rows), oracle.brute_values(game))
    last = forest.n_features - 1
    pairs = ((0, 1), (2, last), (last - 1, last), (7, 12))
    expected = [oracle.attribute(game, pair) for pair in pairs]
    assert_close(run.values(rows, pairs)[..., -4:], np.stack(expected, axis=-1))


@pytest.mark.parametrize(("method", "tolerance"), [("exact", 1e-5), ("sample", 0.05)])
def test_a_background_in_several_parts_and_chunks(method, tolerance, device):
    tuning, heard = Tuning(game_part_work=2500, game_chunk_work=1), []
    forest, rows, background, game = cube_case(0)
    run = Run(forest, device, background, probability=True, link_method=method, tuning=tuning)
    assert_close(
        run.values(rows, most_rows=2, advance=heard.append), oracle.brute_values(game), tolerance
    )
    assert len(heard) > 2
    assert sum(heard) == pytest.approx(len(rows))


@pytest.mark.parametrize("seed", range(6))
def test_curves_at_points_on_the_thresholds(seed, every_device):
    forest, predict = linked(seed)
    rows, columns = hard_rows(forest, seed, 37), [[0], [1], [2, 0]][seed % 3]
    points = hard_rows(forest, seed + 1, 131 if len(columns) == 1 else 12)
    effects = effects_of(forest, rows)
    axes = [axis_at(effects.table, column, points[:, column]) for column in columns]
    grid = np.stack(np.meshgrid(*points.T[columns], indexing="ij"), -1).reshape(-1, len(columns))
    varied = np.repeat(rows[:, None], len(grid), axis=1)
    varied[..., columns] = grid
    expected = predict(varied.reshape(-1, rows.shape[1])).reshape(len(rows), len(grid), -1)
    curves = effects.individual(axes, Runtime(every_device, 1))
    assert_close(curves.swapaxes(0, 1), expected.swapaxes(1, 2), 1e-6)
    means = effects.average(axes, Runtime(every_device, 2))
    assert_close(means[None], expected.mean(axis=0).T[None], 1e-6)
