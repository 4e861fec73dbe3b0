#!/usr/bin/env bash
# sbatch [--nodes N] [--gpus-per-node N] deploy/train.sbatch SCRIPT [ARG...]
#
# Submit it from a folder that all nodes share, with flodl on the PATH. It stores a checkpoint when it
# is cancelled or requeued, and two minutes before its time limit. The same command then resumes.
#SBATCH --job-name=flodl
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=4
#SBATCH --time=1:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --no-kill
#SBATCH --open-mode=append
set -euo pipefail
: "${1:?name the training script}"

ranks_per_node=${RANKS_PER_NODE:-${SLURM_GPUS_ON_NODE:-1}}
state=${FLODL_STATE:-flodl-state}
port=$((20000 + SLURM_JOB_ID % 10000)) # jobs may share a node
export FLODL_CONTROLLER=$SLURMD_NODENAME:$port
export FLODL_RESCUE_DIR=${FLODL_RESCUE_DIR:-$state} # for when the controller's node is lost

# In a file, so that `flodl status` can use it from a login node.
if [[ -z ${FLODL_SALT:-}${FLODL_SALT_FILE:-} ]]; then
  mkdir -p "$state"
  export FLODL_SALT_FILE=$state/salt
  [[ -s $FLODL_SALT_FILE ]] || (umask 077 && od -An -N16 -tx1 /dev/urandom >"$FLODL_SALT_FILE")
fi
echo "The controller is at $FLODL_CONTROLLER."

# The ranks of an earlier job are gone, but one that lost its first node still lists them.
rm -f "$state/controller.json"

# Slurm sends SIGTERM to every process at once, but the ranks need the controller to save.
(
  trap '' TERM
  exec flodl controller --world-size $((SLURM_JOB_NUM_NODES * ranks_per_node)) \
    --listen "0.0.0.0:$port" --state "$state"
) &
controller=$!
trap 'kill -INT "$controller" && wait "$controller" || true' EXIT

# The first three options keep Slurm from ending the other nodes' tasks when one is lost.
# The grace is long because Slurm has its own, KillWait.
srun --no-kill --kill-on-bad-exit=0 --wait=0 --cpus-per-task="$SLURM_CPUS_PER_TASK" \
  flodl run -n "$ranks_per_node" --max-restarts 3 --stop-grace 600 "$@" &
ranks=$!

trap 'trap "" USR1 TERM; flodl stop || true; wait "$ranks"; exit $?' USR1 TERM
wait "$ranks"
