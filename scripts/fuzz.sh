#!/bin/bash
# Runs every fuzz test, each for as long as the argument says: 30s, or 2000x for so many inputs.
set -euo pipefail
cd "$(dirname "$0")/.."
grep -rHo --include='*_test.go' '^func Fuzz\w*' -- * | while IFS=': ' read -r file _ name; do
  echo "$name"
  go test -run '^$' -fuzz "^$name\$" -fuzztime "${1:-30s}" -fuzzminimizetime 1s "./$(dirname "$file")" | tail -n 30 | grep -v '^fuzz:'
done
