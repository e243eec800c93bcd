#!/usr/bin/env bash
# Start a job with MPI's own launcher: a starting point for sites that need options `distcomm run` lacks.
#
#   launch/mpirun.sh launch/hostfile train.py --epochs 3
#
# It starts one rank per slot of the hostfile, whose lines are NAME:SLOTS. Activate the Python environment first, so
# that `python` and `mpirun` belong together. Every host needs it, and the program, at the same path.
set -euo pipefail

if [[ $# -lt 2 ]]; then
    echo "usage: $0 HOSTFILE SCRIPT [ARGUMENT ...]" >&2
    exit 2
fi
hosts=$(awk '{ sub(/#.*/, ""); gsub(/[ \t\r]/, "") } $0 { printf "%s%s", comma, $0; comma = "," }' "$1")
shift
if [[ ! ,$hosts =~ ^(,[[:alnum:]][[:alnum:]_.@-]*:[0-9]+)+$ ]]; then
    echo "$0: the hostfile needs lines of NAME:SLOTS, found '$hosts'" >&2
    exit 2
fi
ranks=$(awk -v RS=, -F: '{ total += $2 } END { print total }' <<<"$hosts")

export OMP_NUM_THREADS=${OMP_NUM_THREADS:-1}

if [[ $(mpirun --version) == *"Open MPI"* ]]; then
    # By default it binds a rank to one core, which its background thread would share, and forwards no variables.
    options=(--host "$hosts" --bind-to none)
    for name in OMP_NUM_THREADS "${!DISTCOMM_@}"; do
        options+=(-x "$name")
    done
else
    options=(-hosts "$hosts")
fi

exec "$(command -v mpirun)" -n "$ranks" "${options[@]}" "$(command -v python)" "$@"
