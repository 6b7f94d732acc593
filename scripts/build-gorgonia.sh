#!/usr/bin/env bash
# Builds examples/gorgonia as OUTPUT, and the tests of device/gorgonia as
# OUTPUT.test, after vetting both. It needs no GPU.
#
# CUDA12 is a CUDA 12 toolkit or conda prefix; only cuda.h and the driver's stub
# library are used. The binaries link libcuda.so.1 and nothing else of CUDA's.
set -euo pipefail

usage='usage: [CUDA12=PREFIX] scripts/build-gorgonia.sh OUTPUT [PREFIX]'
remedy='micromamba create -p PREFIX -c conda-forge cuda-version=12.1 cuda-cudart-dev cuda-driver-dev'
fail() {
	printf '%s\n' "$@" >&2
	exit 2
}

[[ ($# -eq 1 || $# -eq 2) && $1 != -* ]] || fail "$usage"
output=$(realpath -m "$1")
prefix=$(realpath -m "${2:-${CUDA12:-/usr/local/cuda}}")

# folder_of FILE prints the first of the prefix's usual folders that holds FILE.
folder_of() {
	local dir
	for dir in "$prefix"{/targets/*,}/{include,lib/stubs,lib64/stubs}; do
		if [[ -f $dir/$1 ]]; then
			echo "$dir"
			return
		fi
	done
	fail "$prefix has no $1. Name a CUDA 12 prefix, or make one:" "  $remedy" "$usage"
}
include=$(folder_of cuda.h)
stubs=$(folder_of libcuda.so)
grep -Eq '^#define CUDA_VERSION 12[0-9]{3}' "$include/cuda.h" ||
	fail "$include/cuda.h is not CUDA 12's, which gorgonia.org/cu needs. Make a prefix:" "  $remedy"

# Not CGO_CFLAGS, since a change to that has Go compile every package with C again.
export C_INCLUDE_PATH=$include${C_INCLUDE_PATH:+:$C_INCLUDE_PATH}
export LIBRARY_PATH=$stubs${LIBRARY_PATH:+:$LIBRARY_PATH}
cd "$(dirname "$0")/.."
go vet -tags gorgonia ./device/gorgonia ./examples/gorgonia
go build -tags gorgonia -o "$output" ./examples/gorgonia
go test -tags gorgonia -c -o "$output.test" ./device/gorgonia
