#!/usr/bin/env bash
# Builds the Arm kernels on an x86 Debian machine, and runs their tests on Arm's own Python and torch in QEMU.
# It needs the packages g++-aarch64-linux-gnu, mmdebstrap and qemu-user.
set -euo pipefail
cd "$(dirname "$0")/../.."
work=$PWD/build/arm
root=$work/root

if [[ ! -e $work/ready ]]; then
  rm -rf "$work"
  mkdir -p "$work"
  mmdebstrap --quiet --variant=extract --architectures=arm64 --skip=check/qemu \
    --include=python3,libpython3-dev,libstdc++6,libgomp1 bookworm "$root"
  # Later releases of torch for Arm bring CUDA.
  .venv/bin/pip install --quiet --target "$work/packages" --only-binary=:all: --python-version 3.11 \
    --platform manylinux_2_28_aarch64 --platform manylinux_2_27_aarch64 --platform manylinux2014_aarch64 \
    torch==2.9.1 hypothesis llguidance nanobind psutil pydantic pytest pytest-timeout pytest-xdist scipy transformers
  touch "$work/ready"
fi

for isa in arm portable; do
  aarch64-linux-gnu-g++ -std=c++20 -O3 -ffp-contract=off -fno-strict-aliasing -Wall -shared -fPIC -fvisibility=hidden \
    -march="$([[ $isa == arm ]] && echo armv8.2-a+fp16+dotprod+bf16 || echo armv8-a)" \
    -DAVIARY_MODULE=_cpu_$isa -DAVIARY_ISA=$isa -DAVIARY_${isa^^} \
    -I"$root/usr/include/python3.11" -idirafter "$root/usr/include" \
    -I"$work/packages/nanobind/include" -I"$work/packages/nanobind/ext/robin_map/include" \
    csrc/module.cpp "$work/packages/nanobind/src/nb_combined.cpp" \
    -o aviary/kernels/_cpu_$isa.cpython-311-aarch64-linux-gnu.so
done
trap 'rm aviary/kernels/*aarch64-linux-gnu.so' EXIT

PYTHONHOME=$root/usr PYTHONPATH=$work/packages OMP_NUM_THREADS=1 \
  qemu-aarch64 -cpu max,sve=off,sme=off,pauth-impdef=on -L "$root" "$root/usr/bin/python3.11" \
  -m pytest --timeout 3600 -m 'not slow' -k 'not avx512 and not amx' tests/kernels "$@"
