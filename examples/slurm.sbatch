#!/usr/bin/env bash
# Two nodes of four GPUs. Submit from the checkout: sbatch examples/slurm.sbatch SHARDS RUN
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=6
#SBATCH --time=12:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=TERM@600

# Ten minutes before the limit, Slurm signals the ranks, which save and exit with 143. On
# pre-emption it signals this script too, which must outlive them.
trap : TERM

MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_ADDR MASTER_PORT=29500 WORLD_SIZE=$SLURM_NTASKS LOCAL_WORLD_SIZE=4

srun bash -c 'RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID exec "$@"' - \
    .venv/bin/python trainer/main.py --task combined --data "$1" --out "$2"
status=$?

if ((status == 143)); then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
