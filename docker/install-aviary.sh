#!/usr/bin/env bash
# install-aviary.sh FOLDER [EXTRA]: builds this checkout's wheel, and installs it into that virtual environment.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
wheels=$(mktemp -d)
trap 'rm -r "$wheels"' EXIT

"$1/bin/pip" wheel --no-deps --wheel-dir "$wheels" "$checkout"
wheel=("$wheels"/*.whl)
"$1/bin/pip" install --constraint "$checkout/constraints.txt" "${wheel[0]}[audio,vision${2:+,$2}]"
"$1/bin/pip" check
# A build whose compiler fails still makes a wheel, without the kernels. An image must have them.
"$1/bin/python" -I -c 'import aviary.kernels._cpu_portable'
