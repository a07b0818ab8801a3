#!/usr/bin/env bash
# Runs tests on the lowest version that each dependency's range allows, and on the newest with Python 3.13.
set -euo pipefail
cd "$(dirname "$0")/../.."
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
.venv/bin/pip install --quiet --target "$work/tools" uv
uv=$work/tools/bin/uv
git clone --quiet . "$work/checkout"

check() {
  local python=$1 resolution=$2
  echo "Checking $python with the $resolution versions"
  rm -rf "$work/venv"
  "$uv" venv --quiet --no-python-downloads --python "$python" "$work/venv"
  "$uv" pip install --quiet --python "$work/venv" --resolution "$resolution" "$work/checkout[audio,vision]" \
    --requirements pyproject.toml --extra audio --extra vision
  INSTALLED=$work/venv .venv/bin/pytest --quiet tests/install/check.py
}

check .venv/bin/python lowest-direct
check "${NEWEST_PYTHON:-python3.13}" highest
