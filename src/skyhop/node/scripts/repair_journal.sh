#!/bin/sh
# Records again what became of the jobs that the server still follows, after the journal lost lines.
# It goes by the jobs' own files. A line that the journal still has comes first, and so counts.

# print_event FILE EVENT [ARG...]: the event was when the file was written.
print_event() {
    at=$(($(date -r "$dir/$1" +%s || date +%s) + ahead))
    shift
    echo "skyhop1 ${dir#*/} $at $*"
}

exec 2>/dev/null >>journal
# The journal's clock, which session.sh reads, does not follow when the files' is set.
read_clock
# shellcheck disable=SC2154
ahead=$((now - $(date +%s)))
# Half a line is spoilt, so that `exit run 1` is never read for `exit run 137`.
echo '!'
for path in unsent/*; do
    dir=jobs/${path#*/} phase='' code='' outcome=''
    for stage in setup run; do
        ! read -r pid <"$dir/$stage.pid" || print_event "$stage.pid" "$stage" "$pid"
    done
    ! read -r phase _ <"$dir/phase" || [ "$phase" != ready ] || print_event phase ready
    [ -e "$dir/ended" ] || continue
    read -r outcome _ <"$dir/stopping"
    read -r phase code <"$dir/code"
    if [ -n "$outcome" ]; then
        print_event ended "$outcome"
    elif [ "$phase $code" = "setup 0" ] && [ ! -e "$dir/run.sh" ]; then
        print_event ended exit run 0
    elif [ -n "$code" ] && [ "$phase $code" != "setup 0" ]; then
        print_event ended exit "$phase" "$code"
    else
        print_event ended lost
    fi
done
