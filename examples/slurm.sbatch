#!/usr/bin/env bash
# Two nodes of four GPUs. In the activated environment, submit it with the training flags:
#   sbatch examples/slurm.sbatch --task combined --data SHARDS --out RUN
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

# `sbatch examples/slurm.sbatch SHARDS RUN` from a checkout is short for the command above.
[[ $1 == -* ]] || set -- --task combined --data "$1" --out "$2" "${@:3}"
[[ -d .venv ]] && PATH=$PWD/.venv/bin:$PATH

srun --kill-on-bad-exit python -m trainer.main "$@"
status=$?

if ((status == 143)); then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
