#!/usr/bin/env bash
# Trains shipped models from their recipes, and copies the weights into the package.
#   train/rebuild.sh [NAME...]     default: every shipped model. Runs are kept in ${RUNS:-runs}.
set -euo pipefail
shipped="$(dirname "$0")/../jaxcam/weights"
if [ $# -eq 0 ]; then
  for path in "$shipped"/*.safetensors; do set -- "$@" "$(basename "$path" .safetensors)"; done
fi
for name in "$@"; do
  data=()
  if [[ $name == stabilization || $name == interpolation || $name == homography ]]; then
    : "${FOOTAGE:?must name a directory that contains train and val; see docs/weights.md}"
    key=$([[ $name == stabilization ]] && echo videos || echo data)
    data=(--set "task.$key=$FOOTAGE/train" --set "task.validation_videos=$FOOTAGE/val")
  fi
  run="${RUNS:-runs}/$name"
  jaxcam train "$name" --workdir "$run" "${data[@]}"
  if [[ $name == interpolation ]]; then
    jaxcam train interpolation_tuned --workdir "${run}_tuned" --init "$run" "${data[@]}"
    run+=_tuned
  fi
  cp "$run/weights.safetensors" "$shipped/$name.safetensors"
done
