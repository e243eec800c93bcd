#!/usr/bin/env bash
# Run a command on a two-host test cluster inside this machine. Needs root and iproute2.
#
#   launch/local-cluster.sh distcomm run -n 4 --hosts host1:2,host2:2 train.py
#
# host1 and host2 are network namespaces, joined by one link that each calls eth0, and cut off from every other
# network. The command runs on host1. When it ends, so does whatever still runs on either host.
set -euo pipefail

if [[ $# -eq 0 || $EUID -ne 0 ]]; then
    echo "usage, as root: $0 COMMAND [ARGUMENT ...]" >&2
    exit 2
fi

folder=$(mktemp -d -t local-cluster.XXXXXX)
cluster=${folder##*/}
namespaces=()

clean_up() {
    for namespace in "${namespaces[@]}"; do
        ip netns pids "$namespace" | xargs --no-run-if-empty kill -KILL 2>/dev/null || true
        ip netns delete "$namespace"
    done
    rm -r "$folder"
}
trap clean_up EXIT

echo "127.0.0.1 localhost" >"$folder/hosts"
for number in 1 2; do
    ip netns add "$cluster-host$number"
    namespaces+=("$cluster-host$number")
    echo "10.0.0.$number host$number" >>"$folder/hosts"
done
ip link add eth0 netns "$cluster-host1" type veth peer eth0 netns "$cluster-host2"
for number in 1 2; do
    ip -netns "$cluster-host$number" -batch - <<END
address add 10.0.0.$number/24 dev eth0
link set eth0 addrgenmode none
link set eth0 up
link set lo up
END
done
# The kernel takes up to a second to report the link as running, and until then MPI passes it over.
for namespace in "${namespaces[@]}"; do
    until [[ $(ip -netns "$namespace" link show eth0) == *"state UP"* ]]; do sleep 0.1; done
done

# `on HOST COMMAND...`. Left alone, UCX sees that the hosts share a kernel and bypasses the link,
# and Open MPI does not see that they share cores and spins.
cat >"$folder/on" <<'END'
#!/bin/sh
folder=${0%/*}
exec ip netns exec "${folder##*/}-$1" unshare --uts --mount sh -ec '
    hostname "$1"; mount --bind "$0/hosts" /etc/hosts; shift
    UCX_TLS=tcp,self OMPI_MCA_mpi_yield_when_idle=1 exec "$@"' "$folder" "$@"
END

# Launchers find this ssh first on PATH. Like the real one, it passes on next to none of the environment,
# and runs the command in bash, the usual login shell.
cat >"$folder/ssh" <<'END'
#!/bin/sh
while [ "${1#-}" != "$1" ]; do shift; done
host=$1
shift
exec env -i PATH="$PATH" HOME="$HOME" "${0%/*}/on" "$host" bash -c "$*"
END
chmod +x "$folder/on" "$folder/ssh"

# In the background, because bash acts on a signal during `wait` but not during a foreground command.
PATH=$folder:$PATH env --default-signal=INT "$folder/on" host1 "$@" <&0 &
wait $!
