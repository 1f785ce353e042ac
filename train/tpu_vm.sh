#!/usr/bin/env bash
# One process on each host of a TPU slice. Every host needs jaxcam on its path, and the config.
#   train/tpu_vm.sh TPU_NAME ZONE CONFIG --workdir gs://BUCKET/RUN
#   train/tpu_vm.sh TPU_NAME ZONE stabilize /shared/clips -o /shared/steady     or another command
set -euo pipefail
name=${1:?the name of the TPU} zone=${2:?the zone of the TPU}
shift 2
[[ " $*" == *" --workdir"* ]] && set -- train "$@"
# Quoted, because a shell on each host parses it again.
command=$(printf '%q ' jaxcam "$@" --distributed)
exec gcloud compute tpus tpu-vm ssh "$name" --zone "$zone" --worker all --command "$command"
