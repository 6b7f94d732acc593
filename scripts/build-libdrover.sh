#!/bin/bash
# Builds libdrover.so, and puts drover.h beside it. It needs Go and a C compiler.
#
#   scripts/build-libdrover.sh DIR
set -euo pipefail
[ $# -eq 1 ] || { sed -n '2,4s/^# \?//p' "$0" >&2; exit 2; }
mkdir -p "$1"
dir=$(realpath "$1")
cd "$(dirname "$0")/.."
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# Only the header's functions are exported, so that nothing else can clash with the program's symbols.
names=$(sed -nE 's/^[a-z][a-z_ ]*[ *](drover_[a-z_]+)\(.*/\1;/p' worker/capi/drover.h | tr '\n' ' ')
echo "{ global: $names local: *; };" >"$work/exports"
go build -buildmode=c-shared -o "$work/libdrover.so" \
  -ldflags="-s -w -extldflags '-Wl,--version-script=$work/exports -Wl,-soname,libdrover.so'" ./worker/capi
install -m 755 "$work/libdrover.so" "$dir"
install -m 644 worker/capi/drover.h "$dir"
