#!/usr/bin/env bash
# sbatch deploy/slurm.sh MODEL OUT --config deepseek-v3
# A job that is requeued resumes. MODEL and OUT must be on storage that all nodes see.
# Set RAYQUANT_SCRATCH to a large local disk that each node has under that path. By default it is TMPDIR, or /tmp.
#SBATCH --job-name=rayquant
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --mem=0
#SBATCH --time=12:00:00
#SBATCH --requeue
#SBATCH --no-kill
set -euo pipefail

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
port=$((20000 + SLURM_JOB_ID % 10000))
# The number may follow a type, as in h100:8.
gpus_per_node=${SLURM_GPUS_PER_NODE##*:}
export RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=disabled RAY_AUTH_MODE=token
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN
# Where this file is missing, Ray asks cloud metadata servers where it runs.
[ -e ~/ray_bootstrap_config.yaml ] || echo '{}' > ~/ray_bootstrap_config.yaml

# Ray's socket paths lie below this, so it must be short. On each node it is a link to the scratch folder.
export RAY_TMPDIR="/tmp/rq$SLURM_JOB_ID"

# Runs on each node until the job ends, and then removes its files there.
run_node() {
    scratch="${RAYQUANT_SCRATCH:-${TMPDIR:-/tmp}}/rayquant-$SLURM_JOB_ID"
    mkdir -p "$scratch"
    chmod 700 "$scratch"
    ln -sfT "$scratch" "$RAY_TMPDIR"
    trap 'rm -rf "$scratch" "$RAY_TMPDIR"' EXIT
    # Ray refuses a store that is larger than /dev/shm, which is half of the memory by default.
    store_bytes=$(($(df --block-size=1 --output=avail /dev/shm | tail -n 1) * 9 / 10))
    ray start --block "$@" --object-store-memory="$store_bytes" --object-spilling-directory="$scratch/spill" &
    # Left to itself, Ray takes as long to end as Slurm waits before it kills everything, this cleaning included.
    trap 'kill -KILL $!; exit 0' TERM
    wait $!
}
export -f run_node

start() {
    # Some versions of srun do not inherit --cpus-per-task.
    srun --nodes=1 --ntasks=1 --nodelist="$1" --cpus-per-task="$SLURM_CPUS_PER_TASK" --overlap --no-kill \
        bash -ec 'run_node "$@"' run_node "${@:2}" --num-cpus="$SLURM_CPUS_PER_TASK" --num-gpus="$gpus_per_node" &
}

start "${nodes[0]}" --head --port="$port" --include-dashboard=false
for _ in $(seq 60); do
    (exec 3<> "/dev/tcp/${nodes[0]}/$port") 2> /dev/null && break
    sleep 2
done
for node in "${nodes[@]:1}"; do
    start "$node" --address="${nodes[0]}:$port"
done

# Slurm ends the nodes' steps when this script does. The script's own arguments override these flags.
rayquant quantize --address "${nodes[0]}:$port" --device cuda --workers $((SLURM_JOB_NUM_NODES * gpus_per_node)) \
    --wait-for-nodes 600 "$@"
