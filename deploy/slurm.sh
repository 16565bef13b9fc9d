#!/usr/bin/env bash
# Never run. sbatch deploy/slurm.sh MODEL OUT --config deepseek-v3
# A job that is requeued resumes. MODEL and OUT must be on storage that all nodes see.
#SBATCH --job-name=rayquant
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --mem=0
#SBATCH --time=12:00:00
#SBATCH --requeue
set -euo pipefail

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
port=$((20000 + SLURM_JOB_ID % 10000))
# Short, because Ray's socket paths lie below it.
export RAY_TMPDIR="/tmp/rq$SLURM_JOB_ID" RAY_USAGE_STATS_ENABLED=0 RAY_AUTH_MODE=token
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN
# Where this file is missing, Ray asks cloud metadata servers where it runs.
[ -e ~/ray_bootstrap_config.yaml ] || echo '{}' > ~/ray_bootstrap_config.yaml

start() {
    srun --nodes=1 --ntasks=1 --nodelist="$1" --overlap --no-kill ray start --block "${@:2}" \
        --num-cpus="$SLURM_CPUS_PER_TASK" --num-gpus="$SLURM_GPUS_PER_NODE" --object-store-memory=200000000000 &
}
start "${nodes[0]}" --head --port="$port" --include-dashboard=false
for _ in $(seq 60); do
    (exec 3<> "/dev/tcp/${nodes[0]}/$port") 2> /dev/null && break
    sleep 2
done
for node in "${nodes[@]:1}"; do
    start "$node" --address="${nodes[0]}:$port"
done

# Slurm ends the nodes' steps when this script does.
rayquant quantize "$@" --address "${nodes[0]}:$port" --device cuda \
    --workers $((SLURM_JOB_NUM_NODES * SLURM_GPUS_PER_NODE)) --wait-for-nodes 600
