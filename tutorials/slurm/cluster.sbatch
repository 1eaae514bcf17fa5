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
head=$(hostname):6379 # This script runs on the job's first machine. Slurm ends the nodes with the job.

ray start --head --port=6379 --include-dashboard=false
if [ "$SLURM_NNODES" -gt 1 ]; then
  others=$((SLURM_NNODES - 1))
  srun --exclude="$SLURMD_NODENAME" --nodes=$others --ntasks=$others --whole --no-kill --kill-on-bad-exit=0 \
    ray start --address="$head" --block &
fi

# The run is planned for the nodes that have joined, so wait for all of them, but not for ever.
python - "$head" "$SLURM_NNODES" "${JOIN_TIMEOUT_S:-300}" <<'END'
import sys, time, ray

ray.init(sys.argv[1], logging_level="ERROR")
wanted, deadline = int(sys.argv[2]), time.monotonic() + int(sys.argv[3])
while (joined := sum(node["Alive"] for node in ray.nodes())) < wanted:
    if time.monotonic() > deadline:
        sys.exit(f"only {joined} of {wanted} machines joined the Ray cluster within {sys.argv[3]} s")
    time.sleep(1)
END

curator-exec run "$@" --address "$head"
