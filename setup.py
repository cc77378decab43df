"""Builds the native modules. The rest of the packaging is in pyproject.toml."""

import copy
import os
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from glob import glob

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

# One wheel serves Python 3.11 and later, except where it is free-threaded.
HAS_STABLE_ABI = not sysconfig.get_config_var("Py_GIL_DISABLED")

PLATFORM = sysconfig.get_platform()  # of the target, where that is not this machine
IS_WINDOWS = PLATFORM.startswith("win")
# The SIMD engines use GCC's vector extensions, which Microsoft's compiler lacks. With CXX set to
# clang-cl, Windows gets them too.
USES_CLANG_CL = IS_WINDOWS and "clang-cl" in os.environ.get("CXX", "")

# Name: (bytes per vector or 0 for scalars, vectors per tile, flags).
INSTRUCTION_SETS = {"scalar": (0, 4, [])}

if IS_WINDOWS and not USES_CLANG_CL:
    FLAGS = ["/std:c++17", "/fp:precise"]
    HOST_FLAGS: list[str] = []
else:
    FLAGS = [
        "-std=c++17",
        "-O2",  # the walk is unrolled by hand, so -O3 only takes longer
        "-g0",  # debug information would be most of the wheel
        "-ffp-contract=off",  # the same bits in every lane: see lanes.h
        "-fno-tree-slp-vectorize",  # packing the walk's scalars into vectors only slows it
        "-Wno-psabi",  # about passing wide vectors between modules, which never happens
    ]
    if not IS_WINDOWS:
        FLAGS += [
            # Without this GCC copies lanes through the stack, which costs a third of the speed.
            "--param=sra-max-scalarization-size-Ospeed=4096",
            "-fvisibility=hidden",  # the modules define the same names with different code
        ]
    if PLATFORM.startswith("macosx"):
        FLAGS.append("-mmacosx-version-min=10.14")  # for aligned new; Python may ask for 10.9
    HOST_FLAGS = ["-O3"]  # its loops over a leaf's outputs are left to the compiler's vectorizer
    INSTRUCTION_SETS["simd128"] = (16, 4, [])  # SSE2 or NEON
    if PLATFORM.endswith(("x86_64", "amd64")):
        # With the default tuning GCC copies lanes 16 bytes at a time, and the wider loads that
        # follow have to wait for those stores. Tuning adds no instruction sets.
        INSTRUCTION_SETS["avx2"] = (32, 2, ["-mavx2", "-mfma", "-mtune=skylake-avx512"])
        INSTRUCTION_SETS["avx512"] = (64, 2, ["-mavx512f", "-mavx512dq", "-mavx512bw", "-mfma"])

# A slow build, such as one with sanitizers, can list the only sets that it will run.
if only := os.environ.get("SKSHAP_GPU_BUILD_ONLY"):
    INSTRUCTION_SETS = {name: INSTRUCTION_SETS[name] for name in only.split()}


def extension(name: str, source: str, flags: list[str], **macros: int) -> Extension:
    return Extension(
        f"skshap_gpu._machine.{name}",
        sources=[source],
        include_dirs=["csrc"],
        depends=sorted(glob("csrc/**/*.h", recursive=True)),
        define_macros=[
            *[("Py_LIMITED_API", "0x030B0000")] * HAS_STABLE_ABI,
            ("PY_SSIZE_T_CLEAN", None),
            ("MODULE_INIT", f"PyInit_{name}"),
            *((macro, str(value)) for macro, value in macros.items()),
        ],
        extra_compile_args=[f"/clang:{flag}" if USES_CLANG_CL else flag for flag in FLAGS + flags],
        py_limited_api=HAS_STABLE_ABI,
    )


CPU_MODULES = [
    extension(f"_cpu_{name}", "csrc/cpu/module.cpp", flags, VECTOR_BYTES=size, LANE_PARTS=parts)
    for name, (size, parts, flags) in INSTRUCTION_SETS.items()
]
HOST_MODULE = extension("_host", "csrc/host/module.cpp", HOST_FLAGS, VECTOR_BYTES=0, LANE_PARTS=1)


class BuildApart(build_ext):
    """The CPU modules share a source file, so each needs its own folder for the object file."""

    def build_extensions(self) -> None:
        if IS_WINDOWS:
            self.compiler.initialize()  # which finds Visual Studio, and is not safe in threads
        if USES_CLANG_CL:
            self.compiler.cc = os.environ["CXX"]
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(self.build_extension, self.extensions))

    def build_extension(self, ext: Extension) -> None:
        command = copy.copy(self)
        command.build_temp = os.path.join(self.build_temp, ext.name)
        build_ext.build_extension(command, ext)


setup(
    # The C++ sources ship too: CUDA's are compiled on the user's machine, and Python reads the
    # records from the headers.
    packages=[*find_packages(include=["skshap_gpu*"]), "skshap_gpu.csrc"],
    package_dir={"skshap_gpu": "skshap_gpu", "skshap_gpu.csrc": "csrc"},
    package_data={
        "skshap_gpu": ["py.typed"],
        "skshap_gpu._machine": ["*.pyi"],
        "skshap_gpu._report": ["*.jinja"],
        "skshap_gpu.csrc": ["**/*.h", "**/*.cu"],
    },
    include_package_data=False,
    ext_modules=[*CPU_MODULES, HOST_MODULE],
    cmdclass={"build_ext": BuildApart},
    options={"bdist_wheel": {"py_limited_api": "cp311"}} if HAS_STABLE_ABI else {},
)
