#!/bin/bash
# Builds the Python package's wheel, with libdrover.so inside, and prints its path. It downloads nothing.
#
#   scripts/build-python.sh DIR
#
# It needs Go, a C compiler, and a $PYTHON (by default python3) with pip and setuptools 77 or later.
# $DROVER_LIBRARY names a libdrover.so that has been built already.
set -euo pipefail
[ $# -eq 1 ] || { sed -n '2,7s/^# \?//p' "$0" >&2; exit 2; }
mkdir -p "$1"
dir=$(realpath "$1")
root=$(realpath "$(dirname "$0")/..")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# setuptools leaves its files beside the source, and would pack stale ones next time.
mkdir -p "$work/python/src/drover" "$work/worker/capi"
cp "$root"/python/{pyproject.toml,setup.py,README.md} "$root/LICENSE" "$work/python"
cp "$root"/python/src/drover/{*.py,py.typed} "$work/python/src/drover"
cp "$root/worker/capi/drover.h" "$work/worker/capi"
ln -s "$root/scripts" "$work/scripts"
if [ -z "${DROVER_LIBRARY:-}" ]; then
  "$root/scripts/build-libdrover.sh" "$work/lib"
  DROVER_LIBRARY=$work/lib/libdrover.so
fi
DROVER_LIBRARY=$(realpath "$DROVER_LIBRARY") "${PYTHON:-python3}" -m pip wheel --quiet --no-deps --no-index --no-build-isolation \
  --wheel-dir "$work/wheel" "$work/python" >&2
wheel=$(basename "$work"/wheel/*.whl)
mv "$work/wheel/$wheel" "$dir"
echo "$dir/$wheel"
