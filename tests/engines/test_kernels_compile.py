"""Every kind of CUDA kernel compiles, for old and new cards. This needs NVRTC but no GPU."""

import os
import re
import uuid
from functools import cache

import numpy as np
import pytest
from forests import DESCENT, LEAVES, TABLES, WALK, Run, chain_forest, complete_forest, effects_of

from skshap_gpu._engines._cuda import _kernels
from skshap_gpu._layout._curves import lay_out_curves

pytestmark = pytest.mark.slow

# Compute capability: shared memory per multiprocessor, and the most for one block.
CARDS = {
    60: (65_536, 49_152),
    61: (98_304, 49_152),
    75: (65_536, 65_536),
    86: (102_400, 101_376),
    90: (233_472, 232_448),
}
ADDED_BY_CUPY = ("-ftz=true", "--device-as-default-execution-space")
# It takes the index of a loop over one part for unused.
HARMLESS_IN_NVRTC_12 = ("--diag-suppress=177",)
ROWS = np.zeros((3, 8))
# The forest, the background and the pairs.
CASES = {
    "shallow": lambda: (complete_forest(0, 3, 6, 8), None, ()),
    "stumps": lambda: (complete_forest(0, 3, 1, 8), None, ()),
    "categories": lambda: (complete_forest(0, 3, 8, 8, categorical=[1]), None, ()),
    "wide": lambda: (complete_forest(0, 9, 8, 2000), None, ()),
    "deep": lambda: (chain_forest(0, 1500, 16), None, ()),
    "pairs": lambda: (chain_forest(0, 16, 16), None, "matrix"),
    "vector": lambda: (complete_forest(0, 2, 7, 8, n_outputs=4, width=4), None, "all"),
    "background": lambda: (complete_forest(0, 3, 6, 8), ROWS, "all"),
}


def program_of(kind, tuning):
    forest, background, pairs = CASES[kind]()
    (program,) = Run(forest, "cpu", background, tuning=tuning).programs(pairs)
    return program


@pytest.fixture(scope="module")
def nvrtc():
    try:
        from cupy.cuda import nvrtc

        nvrtc.getVersion()
    except Exception as error:
        if os.environ.get("SKSHAP_GPU_REQUIRE_NVRTC"):
            raise
        pytest.skip(f"needs CuPy and NVRTC: {error}")
    return nvrtc


@pytest.mark.parametrize("capability", CARDS)
@pytest.mark.parametrize("kind", CASES)
def test_each_walk_compiles(kind, capability, nvrtc):
    assert_compiles_within_shared_memory(program_of(kind, WALK), capability, nvrtc)


@pytest.mark.parametrize(
    ("kind", "capability"), [("categories", 60), ("wide", 75), ("shallow", 90)]
)
def test_the_leaf_walk_compiles(kind, capability, nvrtc):
    assert_compiles_within_shared_memory(program_of(kind, LEAVES), capability, nvrtc)


@pytest.mark.parametrize("capability", CARDS)
def test_the_prediction_compiles(capability, nvrtc):
    (planner,) = Run(complete_forest(0, 3, 6, 8), "cpu").solver.planners
    assert_compiles_within_shared_memory(planner.ordered.prediction, capability, nvrtc)


@pytest.mark.parametrize("kind", ["shallow", "deep", "pairs", "vector"])
def test_the_walk_of_a_first_call_compiles(kind, nvrtc):
    assert_compiles_within_shared_memory(program_of(kind, WALK), 75, nvrtc, quick=True)


@pytest.mark.parametrize("capability", CARDS)
@pytest.mark.parametrize("kind", ["shallow", "deep", "pairs"])
def test_the_tables_compile_alone_and_beside_a_walk(kind, capability, nvrtc):
    program = program_of(kind, TABLES)
    assert program.methods[0].name == "tables"
    assert_compiles_within_shared_memory(program, capability, nvrtc)


@pytest.mark.parametrize("capability", [60, 75, 90])
@pytest.mark.parametrize(("depth", "pairs"), [(6, ()), (6, "all"), (1500, ())])
def test_the_descent_compiles(depth, pairs, capability, nvrtc):
    forest = (
        chain_forest(0, depth, 8) if depth > 6 else complete_forest(0, 3, 6, 8, categorical=[1])
    )
    (program,) = Run(forest, "cpu", ROWS, tuning=DESCENT).programs(pairs)
    assert_compiles_within_shared_memory(program, capability, nvrtc)


@pytest.mark.parametrize("capability", [60, 90])
@pytest.mark.parametrize("n_outputs", [1, 40])
def test_cubes_chains_and_curves_compile(n_outputs, capability, nvrtc):
    forest = complete_forest(0, 3, 6, 8, n_outputs=n_outputs, categorical=[1] * (n_outputs > 1))
    run = Run(forest, "cpu", ROWS, probability=True, link_method="exact")
    (cubes,) = run.solver._enumerator.programs(run.columns())
    assert_compiles_within_shared_memory(cubes, capability, nvrtc)
    assert_compiles_within_shared_memory(
        run.solver._sampler.program(run.columns()), capability, nvrtc
    )
    laid_out = effects_of(forest, ROWS)._laid_out
    curves = lay_out_curves(laid_out.trees, laid_out.model, np.ones(8, bool), ROWS, laid_out.scales)
    assert_compiles_within_shared_memory(curves, capability, nvrtc)


@cache
def compile_log(module, capability, nvrtc):
    # New code keeps the driver's cache from answering, which would leave the log empty.
    novelty = f'extern "C" __global__ void only_{uuid.uuid4().hex}() {{}}\n'
    unit = nvrtc.createProgram(module.source() + novelty, module.file, [], [])
    quiet = HARMLESS_IN_NVRTC_12 if nvrtc.getVersion() < (13, 0) else ()
    options = [*_kernels.FLAGS, f"-arch=sm_{capability}", *quiet, *ADDED_BY_CUPY]
    try:
        nvrtc.compileProgram(unit, [*options, "--ptxas-options=-v"])
    except nvrtc.NVRTCError:
        pytest.fail(nvrtc.getProgramLog(unit))
    assert nvrtc.getCUBIN(unit)
    return nvrtc.getProgramLog(unit)


def assert_compiles_within_shared_memory(program, capability, nvrtc, quick=False):
    if capability not in nvrtc.getSupportedArchs():
        pytest.skip("CUDA 13 does not compile for this card")
    shared, block_limit = CARDS[capability]
    shape = _kernels.Shape.of(program, card := _kernels.Card(40, shared, block_limit))
    if quick:
        shape = shape.quick_to_compile
    modules = {module for n in (1, 10**6) for _, module in shape.kernels(program, n).values()}
    log = "".join(compile_log(module, capability, nvrtc) for module in modules)
    assert "warning" not in re.sub(r"nvrtc: warning: Architectures prior .*", "", log)

    def declared_bytes(kernel):
        usage = re.search(rf"for {kernel}\n.*\n.*Used (.*)", log)[1]
        return sum(map(int, re.findall(r"(\d+) bytes smem", usage)))

    for method, fitted in zip(program.methods, shape.methods, strict=True):
        if method.name == "tables":
            assert declared_bytes("read_tables") + fitted.shared_bytes <= block_limit
        elif isinstance(fitted, _kernels.RowShape):
            grid = fitted.grid(method, program.encoding, 1, card, lambda *_: 1)
            assert declared_bytes(fitted.name) + grid.shared_bytes <= block_limit
        else:
            memory = _kernels.WarpMemory.of(program.encoding, method, fitted)
            assert declared_bytes("walk_chunks") <= fitted.block_warps * memory.fixed
            assert fitted.block_warps * (memory.fixed + memory.shared(fitted)[-1]) <= block_limit
