"""The kernels' tests again, on a build with AddressSanitizer and UBSan."""

import importlib.util
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.support.engines import NATIVE
from tests.support.paths import ROOT

AVX512 = [
    f"-m{name}" for name in ["fma", "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512bf16", "avx512vnni"]
]
FLAGS = {"amx": AVX512, "avx512": AVX512, "avx2": ["-mavx2", "-mfma"]}
# The two kinds of source: with the dot products, and without.
BUILDS = [
    next((name for name in NATIVE if name in FLAGS and name != "avx2"), "avx512_emulated"),
    "avx2" if "avx2" in NATIVE else "portable",
]
SANITIZE = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]


def build(name, folder):
    import nanobind

    source = Path(nanobind.source_dir())
    includes = [
        sysconfig.get_path("include"),
        nanobind.include_dir(),
        source.parent / "ext/robin_map/include",
    ]
    common = [
        "g++",
        "-std=c++20",
        "-fPIC",
        "-fvisibility=hidden",
        "-fno-strict-aliasing",
        "-w",
        *(f"-I{each}" for each in includes),
    ]
    subprocess.run([*common, "-c", source / "nb_combined.cpp", "-o", folder / "nanobind.o"], check=True)
    defines = [f"-DAVIARY_{name.upper()}", f"-DAVIARY_ISA={name}", f"-DAVIARY_MODULE=_cpu_{name}"]
    own = [
        "-Og",
        "-ffp-contract=off",
        *SANITIZE,
        *FLAGS.get(name, ()),
        *defines,
        "-shared",
        ROOT / "csrc/module.cpp",
    ]
    subprocess.run([*common, *own, folder / "nanobind.o", "-o", folder / "kernels.so"], check=True)


def library(name):
    return subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", BUILDS)
def test_no_kernel_reads_or_writes_what_it_should_not(name, tmp_path):
    if not Path(asan := library("libasan.so")).is_absolute():
        pytest.skip("needs GCC's libasan")
    build(name, tmp_path)
    # Python leaks by design, and the runtime must find C++'s exceptions before any module is loaded.
    env = os.environ | {"LD_PRELOAD": f"{asan} {library('libstdc++.so')}", "ASAN_OPTIONS": "detect_leaks=0"}
    command = [sys.executable, "-m", "tests.kernels.test_sanitizers", name, tmp_path / "kernels.so"]
    ended = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert ended.returncode == 0, (ended.stdout + ended.stderr)[-6000:]


if __name__ == "__main__":
    name, path = sys.argv[1:]
    spec = importlib.util.spec_from_file_location(f"aviary.kernels._cpu_{name}", path)
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])
    chosen = name if name.endswith("emulated") else f"{name} and not emulated"
    sys.exit(
        pytest.main(
            [
                "tests/kernels",
                "-qxs",
                "-m",
                "not slow",
                "-k",
                f"{chosen} and not 8000",
                "-p",
                "no:cacheprovider",
            ]
        )
    )
