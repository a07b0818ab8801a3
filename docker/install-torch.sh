#!/usr/bin/env bash
# install-torch.sh FOLDER [INDEX]: makes a virtual environment that has torch, from that index if one is given.
set -euo pipefail
checkout=$(dirname "$0")/..

"${PYTHON:-python3}" -m venv "$1"
if [[ -n ${2:-} ]]; then
  # Only torch comes from there: the index need not have the pinned versions of its dependencies.
  "$1/bin/pip" install --constraint "$checkout/constraints.txt" --no-deps --index-url "$2" torch
fi
"$1/bin/pip" install --constraint "$checkout/constraints.txt" torch
