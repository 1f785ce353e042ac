#!/usr/bin/env bash
# Several processes on this machine, over loopback. With GPUs, process i takes GPU i.
#   [PORT=29400] train/local.sh PROCESSES CONFIG --workdir DIR
#   [PORT=29400] train/local.sh PROCESSES stabilize clips -o steady     or another command
set -uo pipefail
processes=${1:?the number of processes}
shift
# Only training has a workdir. The first argument is ambiguous: focus is a recipe and a command.
[[ " $*" == *" --workdir"* ]] && set -- train "$@"
pids=()
for ((id = 0; id < processes; id++)); do
  JAX_LOCAL_DEVICE_IDS=$id jaxcam "$@" \
    --coordinator "127.0.0.1:${PORT:-29400}" --processes "$processes" --process-id "$id" &
  pids+=($!)
done
trap 'kill -TERM "${pids[@]}" 2>/dev/null' TERM INT

exit_code=0
for pid in "${pids[@]}"; do
  # A signal interrupts `wait`, while the process is still saving.
  while wait "$pid"; code=$?; kill -0 "$pid" 2>/dev/null; do :; done
  ((code)) && exit_code=$code
done
exit "$exit_code"
