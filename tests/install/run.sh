#!/usr/bin/env bash
# Installs the last commit as a wheel, as an sdist, from git and with no compiler, and serves a model from each.
# The wheel goes in through the image's own scripts. The others share its dependencies, and nothing else.
set -euo pipefail
cd "$(dirname "$0")/../.."
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export INSTALLED=$work/venv PIP_QUIET=1

check() {
  echo "Checking $1"
  ${PYTEST:-.venv/bin/pytest} --quiet tests/install/check.py
  "$INSTALLED/bin/pip" uninstall --yes aviary-serve
}

git clone --quiet . "$work/checkout"
.venv/bin/python -m build --sdist --outdir "$work" "$work/checkout"

# The image's build sees only what .dockerignore lets through.
mkdir "$work/context"
mapfile -t context < <(sed -n 's/^!//p' .dockerignore)
git archive HEAD -- "${context[@]}" | tar --extract --directory "$work/context"
"$work/context/docker/install-torch.sh" "$INSTALLED"
"$work/context/docker/install-aviary.sh" "$INSTALLED"
# The tpu extra is this and libtpu, which only a TPU can use.
"$INSTALLED/bin/pip" install --constraint constraints.txt jax
rm -r "$work/context"
WITH_EXTRAS=1 check "the wheel"

"$INSTALLED/bin/pip" install --no-cache-dir "$work"/aviary_serve-*.tar.gz
check "the sdist"

"$INSTALLED/bin/pip" install --no-cache-dir "git+file://$work/checkout"
check "the git URL"

CXX=false "$INSTALLED/bin/pip" install --no-cache-dir "$work"/aviary_serve-*.tar.gz
KERNELS=torch check "the sdist, with no compiler"
