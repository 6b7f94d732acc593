#!/bin/bash
# Runs every fuzz test, each for as long as the argument says: 30s, or 2000x for so many inputs.
#
# Only the package under test guides the search, since "go test -fuzz" would compile all that it imports again.
set -euo pipefail
cd "$(dirname "$0")/.."
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
grep -rHo --include='*_test.go' '^func Fuzz\w*' -- * | while IFS=': ' read -r file _ name; do
  package=./$(dirname "$file")
  go test -c -vet=off -gcflags=-d=libfuzzer -ldflags='-s -w' -o "$work/test" "$package"
  if (cd "$package" && "$work/test" -test.run '^$' -test.fuzz "^$name\$" -test.fuzztime "${1:-30s}" \
    -test.fuzzminimizetime 1s -test.fuzzcachedir "$(go env GOCACHE)/fuzz/drover/$package") >"$work/log" 2>&1; then
    echo "ok    $name, $(grep -o 'execs: .*' "$work/log" | tail -n 1)"
  else
    echo "FAIL  $name"
    tail -n 40 "$work/log"
    exit 1
  fi
done
