#!/bin/bash
# Run a pipeline on a Ray cluster that lasts as long as this job. The arguments are those of `curator-exec run`:
#   sbatch cluster.sbatch pipeline.yaml --checkpoint-dir state
# If the job reaches its time limit, submit it again, and it resumes from the checkpoint.
#SBATCH --nodes=2 --ntasks-per-node=1 --exclusive --mem=0
set -euo pipefail

# Only this job's processes may use its cluster. Before 2.61, Ray ignores the token unless the mode is set.
export RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN
head=$(hostname):6379 # This script runs on the job's first machine.

wait_for_nodes() {
  local deadline=$((SECONDS + 300))
  until timeout 60 python -c "import ray; ray.init('$head'); exit(len(ray.nodes()) < $1)" 2>/dev/null; do
    if [ $SECONDS -gt $deadline ]; then
      echo "the Ray cluster did not get $1 of its $SLURM_NNODES machines within five minutes" >&2
      exit 1
    fi
    sleep 2
  done
}

# With --block the nodes stay children of this job. Otherwise Slurm may lose track of them, and they outlive it.
trap 'kill $(jobs -p) || true; wait' EXIT
trap 'exit 143' TERM # At the time limit, this waits until the run has saved its checkpoint.
ray start --head --port=6379 --include-dashboard=false --block &
wait_for_nodes 1
if [ "$SLURM_NNODES" -gt 1 ]; then
  others=$((SLURM_NNODES - 1))
  srun --exclude="$SLURMD_NODENAME" --nodes=$others --ntasks=$others --whole --no-kill --kill-on-bad-exit=0 \
    ray start --address="$head" --block &
  wait_for_nodes "$SLURM_NNODES" # The run is planned for the nodes that have joined.
fi

curator-exec run "$@" --address "$head"
