# The steps of the scripts in nic.rs. Both guests run the same script: node 0 sends, node 1 forwards.
set -eu
cd "$TESTBED_OUT"

# A path that any user can reach, wherever the checkout is.
BYWAY=$TMPDIR/byway
touch "$BYWAY"
mount --bind "$BINARY" "$BYWAY"

NIC=0000:00:10.0
PEER=02:00:00:00:01:02
FORWARD="$BYWAY nic forward $NIC --mtu 9000 --json"
PKTGEN="$BYWAY nic pktgen vfio/$NIC --to $PEER --mtu 9000 --timeout 20 --json"

is_sender() { [ "$BYWAY_RANK" = 0 ]; }

as_nobody() { setpriv --reuid nobody --regid nogroup --clear-groups "$@"; }

# step NAME COMMAND...: keeps the command's output and status for the test to judge.
step() {
    record=$1 status=0
    shift
    "$@" >"$record.stdout" 2>"$record.stderr" || status=$?
    echo $status >"$record.status"
}

# Waits until the other node has come as far.
meetings=0
meet() {
    meetings=$((meetings + 1))
    touch "meeting-$meetings-$BYWAY_RANK"
    until [ -e "meeting-$meetings-$((1 - BYWAY_RANK))" ]; do sleep 0.2; done
}

# start_forwarder NAME COMMAND...: returns once the command is forwarding.
start_forwarder() {
    forwarding=$1
    shift
    "$@" >"$forwarding.stdout" 2>"$forwarding.stderr" &
    forwarder=$!
    until grep -qs forwarding "$forwarding.stderr"; do
        kill -0 $forwarder || { cat "$forwarding.stderr" >&2; exit 1; }
        sleep 0.2
    done
}

stop_forwarder() {
    status=0
    kill $forwarder
    wait $forwarder || status=$?
    echo $status >"$forwarding.status"
}

# forward NAME OPTION...: returns once node 1 is forwarding.
forward() {
    forwarding=$1
    shift
    is_sender || start_forwarder "$forwarding" $FORWARD "$@"
    meet
}

stop_forwarding() {
    meet
    is_sender || stop_forwarder
}

# kill_outright PID: QEMU 7.2 aborts if an e1000e loses MSI-X just after an interrupt, so on that
# device the victim is first frozen for a moment, with its rings still running.
kill_outright() {
    if grep -q 0x8086 /sys/bus/pci/devices/$NIC/vendor; then
        kill -s STOP "$1"
        sleep 0.5
    fi
    kill -s KILL "$1"
    wait "$1" || true
}

# exchange NAME OPTION...: 300 frames of every size, with the same options at both ends.
exchange() {
    name=$1
    shift
    forward "$name-forward" "$@"
    if is_sender; then
        step "$name" $PKTGEN --size 60-9014 --count 300 "$@"
    fi
    stop_forwarding
}

# volume NAME OPTION...: 100,000 frames. The short ones alone take both ends past 16-bit indices.
volume() {
    name=$1
    shift
    forward "$name-forward" "$@"
    if is_sender; then
        step "$name-long" $PKTGEN --size 60-9014 --count 2000 "$@"
        step "$name-short" $PKTGEN --size 60-256 --count 98000 "$@"
    fi
    stop_forwarding
}

# survive_kill NAME OPTION...: kills both ends while frames flow, then makes an exchange.
survive_kill() {
    name=$1
    shift
    forward "$name-victim" "$@"
    if is_sender; then
        $PKTGEN --seconds 600 "$@" &
        sender=$!
        # A port that is in use has an interrupt, whose count rises once frames flow.
        until awk "/vfio-msix.*$NIC/ && \$2 > 3 { found = 1 } END { exit !found }" /proc/interrupts
        do
            kill -0 $sender
            sleep 0.2
        done
    fi
    meet
    is_sender || kill_outright $forwarder
    meet
    if is_sender; then
        kill_outright $sender
    fi
    meet
    exchange "$name" "$@"
}

# Gives node 1's NIC back to the kernel, and has that send every frame back.
reflect_in_kernel() {
    if ! is_sender; then
        $BYWAY nic unbind $NIC
        tc qdisc add dev eth1 ingress
        tc filter add dev eth1 ingress protocol ip matchall \
            action skbmod swap mac pipe action mirred egress redirect dev eth1
        ip link set eth1 mtu 9000 up
        until ip link show eth1 | grep -q 'state UP'; do sleep 0.2; done
    fi
    meet
}

# over_veth NAME: 2,000 frames through AF_XDP at both ends of a veth pair, within one node.
over_veth() {
    ip link add near type veth peer far address $PEER
    ip link set near up
    ip link set far up
    start_forwarder "$1-forward" $BYWAY nic forward xdp/far --json
    step "$1" $BYWAY nic pktgen xdp/near --to $PEER --size 60-1514 --count 2000 --timeout 20 --json
    stop_forwarder
}
