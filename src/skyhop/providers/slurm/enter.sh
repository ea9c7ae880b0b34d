#!/bin/sh
# Runs a command as the supervisor runs: in its container, if it has one.
# Arguments: the allocation's folder, the node's, its home, and the command.
# shellcheck disable=SC1091,SC2154

. "$1/plan.sh" || exit 1
node=$2
export SKYHOP_NODE_ROOT="$node/root"

# Slurm can overlook a machine's restart if a step arrives just then, and go on calling the job running.
is_abandoned() {
    [ -e "$node/root/ready" ] || return 1
    case $(LC_ALL=C dd if=/dev/null of="$node/root/wake" oflag=nonblock conv=nocreat 2>&1) in
        *'No such device or address'*) ! grep -qsF "$folder/node.sh" /proc/[0-9]*/cmdline ;;
        *) return 1 ;;
    esac
}
if is_abandoned; then
    start=${node%/*} start=${start##*-}
    # A batch script that lives knows the cause better.
    sleep 2
    # Not with `write_status`, which the plan.sh of an allocation from 0.2.0 lacks.
    cd "$folder/news" && [ ! -e "$start.over" ] && echo "NODE FAILURE" >".$start.over" && mv ".$start.over" "$start.over"
    echo "the node has restarted, and nothing of the cluster runs there" >&2
    exit 1
fi

cd "$3" && shift 3 && contain "$@"
