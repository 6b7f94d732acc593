#!/usr/bin/env bash
# Measures weak scaling: trains a config on more and more ranks, each with the same
# number of sequences, and prints the median step with overlap on and off.
set -euo pipefail

usage() {
	cat >&2 <<'END'
usage: scripts/scaling.sh train.yaml BATCH_PER_RANK RANKS [key=value ...]

  scripts/scaling.sh examples/gpt2-124m.yaml 32 2,4,8 'data.train=tokens/*.bin'

One rank is always measured first, as the base. Environment:
  LAUNCHER    the binary (default: built from this checkout)
  STEPS       steps in each run; the first third are not counted (default 60)
  FLAGS       more flags for runs of several ranks, such as "-hostfile hosts"
  PLAN_FLAGS  the links, for a prediction beside each row, such as "-link 370GB/s",
              and for several hosts also "-ranks-per-host 8 -network 400Gbit/s"
END
	exit 2
}
steps=${STEPS:-60}
[[ $# -ge 3 && $2 =~ ^[1-9][0-9]*$ && $3 =~ ^[1-9][0-9]*(,[1-9][0-9]*)*$ && $steps =~ ^[1-9][0-9]+$ ]] || usage
config=$1 batch=$2 worlds=${3//,/ }
shift 3
overrides=("$@")
read -ra flags <<<"${FLAGS:-}"
read -ra plan_flags <<<"${PLAN_FLAGS:-}"

# Under the working directory, which other hosts are likelier to share than /tmp.
work=$(mktemp -d "$PWD/scaling.XXXXXX")
trap 'rm -rf "$work"' EXIT
launcher=${LAUNCHER:-$work/launcher}
[[ -n ${LAUNCHER:-} ]] || go -C "$(dirname "$0")/.." build -o "$launcher" ./launcher

# field NAME prints that number from each line of JSON.
field() { sed -n "s/.*\"$1\": *\([0-9.eE+-]*\).*/\1/p"; }
median() { sort -g | awk '{ v[NR] = $1 } END { print (v[int((NR + 1) / 2)] + v[int(NR / 2) + 1]) / 2 }'; }

# measure WORLD OVERLAP [FLAG ...] prints the median step in milliseconds.
measure() {
	local world=$1 overlap=$2 out=$work/$1-$2
	shift 2
	if ! "$launcher" -np "$world" -max-restarts 0 "$@" "$config" "${overrides[@]}" out="$out" steps="$steps" \
		data.batch=$((batch * world)) overlap="$overlap" eval.every=0 eval.windows=1 checkpoint.every="$steps" >"$work/log" 2>&1; then
		tail -n 20 "$work/log" >&2
		return 1
	fi
	grep '"event": *"step"' "$out/metrics.jsonl" | field time |
		awk -v skip=$((steps / 3)) 'NR > skip { print 1000 * ($1 - last) } { last = $1 }' | median
	rm -rf "$out"
}

# predict WORLD COMPUTE_MS prints the predicted step in milliseconds, or "-" if none is wanted.
predict() {
	local world=$1 links=("${plan_flags[@]}") ms
	[[ ${#links[@]} -gt 0 ]] || { echo -; return; }
	if [[ ${links[*]} =~ -ranks-per-host[=\ ]([0-9]+) ]] && ((world <= BASH_REMATCH[1])); then
		# These ranks fit on one host, for which the launcher refuses a network.
		read -ra links < <(sed -E 's/--?(ranks-per-host|network)[= ][^ ]+//g' <<<"${links[*]}")
	fi
	ms=$("$launcher" plan -json -np "$world" -compute "$2ms" "${links[@]}" \
		"$config" "${overrides[@]}" data.batch=$((batch * world)) | field step_ms) || return
	printf '%.2f\n' "$ms"
}

row() { printf '%5s %10s %11s %16s %13s\n' "$@"; }
export LC_ALL=C
for world in $worlds; do predict "$world" 1 >/dev/null; done # a mistake shows before anything is measured
base=$(measure 1 true)
row ranks 'step ms' efficiency 'no overlap, ms' 'predicted ms'
row 1 "$(printf %.2f "$base")" 100% - -
for world in $worlds; do
	[[ $world -gt 1 ]] || continue
	predicted=$(predict "$world" "$base")
	on=$(measure "$world" true "${flags[@]}")
	off=$(measure "$world" false "${flags[@]}")
	row "$world" "$(printf %.2f "$on")" "$(awk "BEGIN { printf \"%.0f%%\", 100 * $base / $on }")" "$(printf %.2f "$off")" "$predicted"
done
