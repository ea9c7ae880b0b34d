#!/bin/sh
# The batch script. It starts in the allocation's folder, whose files folder.py describes.
# shellcheck disable=SC1091,SC2154,SC2317,SC2329

. ./plan.sh || exit 1
trap 'signalled=yes; write_status "$start.ending"; requeue_if_evicted' TERM
signalled=
start=0

requeue() {
    [ -n "$unattended" ] && [ ! -e news/cancelled ] && [ ! -e finished ] && scontrol requeue "$SLURM_JOB_ID"
    unattended=
}

# slurmstepd writes its cause before it signals. A plain scancel gives none, and must not be undone.
eviction() { sed -n 's/.*[*][*][*] JOB .* DUE TO \([A-Z ]*[A-Z]\).*/\1/p' slurm.out | tail -n 1; }

requeue_if_evicted() {
    case $(eviction) in "TIME LIMIT" | PREEMPTION) requeue ;; esac
}

# Reading a folder makes NFS drop its cache of it.
: ./* news/*
{ [ ! -e news/cancelled ] && [ ! -e finished ]; } || exit 0
until mkdir "start-$start" 2>/dev/null; do
    # An administrator may requeue any job, but only an unattended cluster comes back.
    { [ -d "start-$start" ] && [ -n "$unattended" ]; } || exit 1
    start=$((start + 1))
done
write_status "$start.begun" "$SLURM_JOB_ID $SLURM_JOB_NODELIST"

# With --whole, the supervisors have all that the allocation has.
unset SLURM_CPUS_PER_TASK SLURM_TRES_PER_TASK
{
    pull_image && launch_step --nodes="$nodes" --ntasks="$nodes" --ntasks-per-node=1 --whole --overlap \
        --cpu-bind=none --mpi=none --export=ALL --kill-on-bad-exit=1 --wait=0 --job-name=skyhop-node \
        sh "$folder/node.sh" "$folder" "$start"
} </dev/null &
step=$!
until wait "$step"; code=$?; ! kill -0 "$step" 2>/dev/null; do :; done

: news/*
read -r ending _ 2>/dev/null <"news/$start.0.ended" || ending=
# Where a preempted job gets a grace time, Slurm signals the steps and not this script.
if [ "$ending" = 0 ]; then : >finished; elif [ "$ending" = 143 ] && [ -z "$signalled" ]; then requeue; fi

cause=$(eviction)
[ -n "$cause" ] || [ -z "$signalled" ] || cause=CANCELLED
[ -n "$cause" ] || ! grep -qi 'oom[-_]kill\|out of memory' slurm.out || cause="OUT OF MEMORY"
[ -n "$cause" ] || [ "$code" = 0 ] || cause="FAILED $(tail -n 6 slurm.out | tr '\n' ' ' | tail -c 600)"
write_status "$start.over" "$cause"
exit "$code"
