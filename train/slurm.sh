#!/usr/bin/env bash
# A node's GPUs are divided among its tasks. Training saves and requeues itself before the time limit.
#   sbatch --nodes 4 --ntasks-per-node 8 --gpus-per-node 8 --cpus-per-task 8 \
#     train/slurm.sh CONFIG --workdir DIR
#   sbatch ... train/slurm.sh stabilize clips -o steady     or another command
#SBATCH --job-name=jaxcam
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=TERM@120
set -u

run_task() {
  local gpus tasks
  IFS=, read -ra gpus <<<"${CUDA_VISIBLE_DEVICES:-}"
  IFS=, read -ra tasks <<<"$SLURM_GTIDS"
  # With GPU binding, Slurm has already hidden the other tasks' GPUs.
  [[ -n ${SLURM_GPUS_PER_TASK:-} ]] || ((${#gpus[@]} < ${SLURM_GPUS_ON_NODE:-0})) && gpus=()
  if ((${#gpus[@]} % ${#tasks[@]})); then
    echo "jaxcam: ${#gpus[@]} GPUs on $SLURMD_NODENAME cannot be divided among ${#tasks[@]} tasks" >&2
    exit 2
  fi
  local gpu_count=$((${#gpus[@]} / ${#tasks[@]}))
  if ((gpu_count)); then
    local first=$((SLURM_LOCALID * gpu_count))
    JAX_LOCAL_DEVICE_IDS=$(seq -s, "$first" $((first + gpu_count - 1)))
    export JAX_LOCAL_DEVICE_IDS
  fi
  exec jaxcam "$@" --processes "$SLURM_STEP_NUM_TASKS" --process-id "$SLURM_PROCID"
}

# Task 0 runs on the first node.
host=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
((SLURM_JOB_NUM_NODES == 1)) && host=127.0.0.1
set -- "$@" --coordinator "$host:${PORT:-$((20000 + SLURM_JOB_ID % 10000))}"
options=()
# In Slurm 22.05, srun does not inherit this from sbatch.
[[ -n ${SLURM_CPUS_PER_TASK:-} ]] && options+=(--cpus-per-task "$SLURM_CPUS_PER_TASK")
task=(bash -c "$(declare -f run_task); run_task \"\$@\"" run_task)

if [[ " $*" != *" --workdir"* ]]; then
  # A process that fails on a file, or finishes early, must not stop the others.
  exec srun "${options[@]}" --kill-on-bad-exit=0 --wait=0 "${task[@]}" "$@"
fi
srun "${options[@]}" --kill-on-bad-exit "${task[@]}" train "$@"
exit_code=$?
# The run saved a checkpoint on SIGTERM. --requeue alone covers only preemption and node failure.
((exit_code == 143)) && scontrol requeue "$SLURM_JOB_ID"
exit "$exit_code"
