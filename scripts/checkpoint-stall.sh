#!/usr/bin/env bash
# Measures how long a checkpoint holds training up, in two ways: the stall_ms of
# its event, and what the three steps after it took beyond the median step.
#
# usage: scripts/checkpoint-stall.sh [key=value ...]
#
# It trains GPT-2 124M on random bytes, and needs 5 GB of disk. Environment:
#   LAUNCHER  the binary (default: built from this checkout)
#   EVERY     steps between checkpoints (default 120). They must take longer than
#             the writing, or the stall is the wait for the checkpoint before.
set -euo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
every=${EVERY:-120}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
if [[ -z ${LAUNCHER:-} ]]; then
	LAUNCHER=$work/launcher
	(cd "$root" && go build -o "$LAUNCHER" ./launcher)
fi
head -c 16000000 /dev/urandom >"$work/data"
"$LAUNCHER" -np 1 "$root/examples/gpt2-124m.yaml" "out=$work/out" "data.train=$work/data" data.val_fraction=0 \
	"steps=$((3 * every))" "checkpoint.every=$every" checkpoint.keep=1 "$@" >&2

# shellcheck disable=SC2016 # It is awk's $0.
field='function field(name) { return match($0, "\"" name "\":[-0-9.e+]+") ? substr($0, RSTART + length(name) + 3, RLENGTH - length(name) - 3) + 0 : 0 }'
awk "$field"' /"event":"step"/ { if (last) print field("step"), (field("time") - last) * 1000; last = field("time") }' \
	"$work/out/metrics.jsonl" >"$work/steps"
median=$(sort -g -k2 "$work/steps" | awk '{ ms[NR] = $2 } END { print ms[int((NR + 1) / 2)] }')
awk -v median="$median" "$field"'
	BEGIN { printf "median step: %.2f ms\n%6s %9s %10s %9s %19s\n", median, "step", "MiB", "written s", "stall ms", "next 3 steps, + ms" }
	NR == FNR { ms[$1] = $2; next }
	/"event":"checkpoint"/ && (field("step") + 3) in ms {
		s = field("step")
		printf "%6d %9.0f %10.2f %9.2f %19.2f\n", s, field("bytes") / 2^20, field("seconds"), field("stall_ms"), ms[s+1] + ms[s+2] + ms[s+3] - 3 * median
	}' "$work/steps" "$work/out/metrics.jsonl"
