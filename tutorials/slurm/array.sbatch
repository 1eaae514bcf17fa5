#!/bin/bash
# Run a pipeline as a job array, without Ray. Each task does its share of the input, and all write to one folder.
# The arguments are those of `curator-exec run`:
#   sbatch --array=0-99 array.sbatch pipeline.yaml --checkpoint-dir state
# If tasks reach their time limit, submit the same array again. Each resumes from its own checkpoint.
#SBATCH --array=0-2 --ntasks=1 --cpus-per-task=2
exec curator-exec run "$@" --backend multiprocess --shard slurm
