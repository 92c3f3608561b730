# Hosts that are network namespaces, for a script that runs in namespaces of its own.
set -eu
mount -t tmpfs none /run
cd /run
export BYWAY_SIZE=2 BYWAY_ROOT=10.9.0.1:7000 BYWAY_JOB_KEY=key BYWAY_JOIN_TIMEOUT=30
ranks=

hosts() {
    for host; do
        ip netns add "$host"
        ip netns exec "$host" sh -c 'echo 0 > /proc/sys/net/ipv6/conf/default/accept_dad'
        ip -n "$host" link set lo up
        touch "names.$host"
    done
}

# plug HOST INTERFACE ADDRESS...
plug() {
    host=$1 interface=$2
    shift 2
    for address; do ip -n "$host" address add "$address" dev "$interface"; done
    ip -n "$host" link set "$interface" up
}

# cable ADDRESS ADDRESS: joins the hosts a and b. An empty address is left out.
cable() {
    ip -n a link add eth0 type veth peer name eth0 netns b
    plug a eth0 $1
    plug b eth0 $2
    for host in a b; do
        until ip -n $host link show eth0 | grep -q 'state UP'; do sleep 0.1; done
    done
}

# dead_end HOST INTERFACE ADDRESS...: a network with nobody else on it.
dead_end() {
    ip -n "$1" link add "$2" type veth peer name "$2-end"
    ip -n "$1" link set "$2-end" up
    plug "$@"
}

# on HOST COMMAND...: it resolves names by the file `names.HOST`.
on() {
    ip netns exec "$1" sh -c 'mount --bind "/run/names.$0" /etc/hosts; exec "$@"' "$@"
}

# rank NUMBER HOST [WRAPPER...]: starts a rank of `byway check`.
rank() {
    number=$1 host=$2
    shift 2
    on "$host" env BYWAY_RANK="$number" "$@" "$byway" check --seconds "${seconds:-0}" &
    ranks="$ranks $!"
}

# Waits for the ranks, and fails if any has.
finish() {
    status=0
    for pid in $ranks; do wait "$pid" || status=$?; done
    ranks=
    return $status
}

# launch [WRAPPER...]: has a launcher start a rank on each of the hosts a and b.
launch() {
    "$byway" run -n 2 -- sh -c 'exec ip netns exec "$(echo "$PMI_RANK" | tr 01 ab)" "$@"' - \
        "$@" "$byway" check --seconds 0
}
