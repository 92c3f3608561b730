//! Starting a job on awkward networks and hosts, each staged in namespaces by a short script.

use crate::{BYWAY, Outcome, assert_has, command, run};

/// Runs a script that has the functions of `hosts.sh`, and the hosts `a` and `b`.
fn stage(script: &str) -> Outcome {
    let script = format!("byway=$0\n{}\nhosts a b\n{script}", include_str!("hosts.sh"));
    let mut unshare = command("unshare", &[("PATH", "/usr/sbin:/usr/bin:/sbin:/bin")]);
    run(unshare.args(["--map-root-user", "--net", "--mount", "sh", "-c", &script, BYWAY]))
}

/// Checks that the script runs this many jobs to their end, over `transport`.
#[track_caller]
fn assert_jobs_run(count: usize, transport: &str, script: &str) -> Outcome {
    let outcome = stage(script).expect(0);
    let jobs = outcome.stdout.matches(&format!("ranks over {transport}")).count();
    assert_eq!([jobs, outcome.stdout.matches("passed").count()], [count; 2], "{}", outcome.stdout);
    outcome
}

#[test]
fn a_rank_waits_for_the_roots_name_which_the_root_itself_need_not_know() {
    let script = "cable 10.9.0.1/24 10.9.0.2/24; BYWAY_ROOT=leader:7000
        rank 0 a; rank 1 b; sleep 1; echo 10.9.0.1 leader > names.b; finish";
    assert_jobs_run(1, "tcp", script);
}

#[test]
fn a_name_that_never_resolves_is_called_that() {
    let outcome =
        stage("BYWAY_ROOT=leader:7000 BYWAY_JOIN_TIMEOUT=0.3; rank 1 b; finish").expect(1);
    assert_has(&outcome.stderr, &["the name leader does not resolve", "BYWAY_JOIN_TIMEOUT"]);
}

#[test]
fn the_root_is_reached_over_ipv6_whatever_it_takes_its_own_name_to_mean() {
    let script = "cable fd09::1/64 fd09::2/64; BYWAY_ROOT=leader:7000
        echo 127.0.1.1 leader > names.a; echo fd09::1 leader > names.b; rank 0 a; rank 1 b; finish";
    assert_jobs_run(1, "tcp", script);
}

#[test]
fn an_address_of_the_roots_that_swallows_calls_holds_nothing_up() {
    let script = "cable '10.9.0.1/24' '10.9.0.2/24 fd09::2/64'; BYWAY_ROOT=leader:7000
        ip -n b neighbour add fd09::1 lladdr 02:00:00:00:00:99 dev eth0
        printf 'fd09::1 leader\\n10.9.0.1 leader\\n' > names.b; rank 0 a; rank 1 b; finish";
    assert_jobs_run(1, "tcp", script);
}

#[test]
fn the_roots_address_may_come_after_the_ranks() {
    let script =
        "cable '' 10.9.0.2/24; rank 0 a; rank 1 b; sleep 1; plug a eth0 10.9.0.1/24; finish";
    assert_jobs_run(1, "tcp", script);
}

#[test]
fn a_waiting_rank_does_not_answer_its_own_call_and_so_take_the_roots_port() {
    let script = "on a sh -c 'echo 40000 40007 > /proc/sys/net/ipv4/ip_local_port_range'
        BYWAY_ROOT=127.0.0.1:40002; rank 1 a; sleep 3; rank 0 a; finish";
    assert_jobs_run(1, "sm", script);
}

#[test]
fn hosts_with_only_link_local_addresses_connect() {
    let script = "cable 169.254.7.1/16 169.254.7.2/16; BYWAY_ROOT=169.254.7.1:7000
        rank 0 a; rank 1 b; finish; launch; launch env BYWAY_BTL=tcp:eth0";
    assert_jobs_run(3, "tcp", script);
    let script = "cable fe80::1/64 fe80::2/64; BYWAY_ROOT='[fe80::1%eth0]:7000'
        rank 0 a; rank 1 b; finish; launch";
    assert_jobs_run(2, "tcp", script);
}

#[test]
fn the_network_that_two_hosts_share_is_found_among_many() {
    let script = "for host in a b; do
            dead_end $host six fd17::1/64
            for n in 1 2 3 4 5 6 7 8; do dead_end $host net$n 172.2$n.0.1/16; done
        done
        cable 10.9.0.1/24 10.9.0.2/24; rank 0 a; rank 1 b; finish; launch";
    assert_jobs_run(2, "tcp", script);
}

/// Collectives then go within each host, and across through a leader. An ordered one cannot if the ranks alternate.
#[test]
fn check_passes_with_several_ranks_on_each_host() {
    let script = "cable 10.9.0.1/24 10.9.0.2/24; BYWAY_SIZE=4
        rank 0 a; rank 1 b; rank 2 b; rank 3 b; finish
        rank 0 a; rank 1 b; rank 2 a; rank 3 b; finish";
    assert_jobs_run(2, "sm, tcp", script);
}

/// Runs a command that sees the same boot id and network namespace on every host.
const AS_CLONE: &str = r#"touch same; mkdir real; cat > clone <<'END'
mount --rbind /proc /run/real; mount -t tmpfs none /proc; mkdir -p /proc/thread-self/ns
ln -s /run/real/self /run/real/sys /proc; ln -s /run/same /proc/thread-self/ns/net; exec "$@"
END
"#;

#[test]
fn hosts_that_were_restored_from_one_snapshot_are_told_apart() {
    let script = "cable 10.9.0.1/24 10.9.0.2/24
        rank 0 a sh clone; rank 1 b sh clone; finish; launch sh clone";
    assert_jobs_run(2, "tcp", &[AS_CLONE, script].concat());
}

#[test]
fn a_job_needs_no_proc_and_on_one_host_no_interface() {
    let script = r#"ip -n a link set lo down
        on a sh -c 'mount -t tmpfs none /proc; exec "$@"' - \
            "$byway" run -n 2 -- "$byway" check --seconds 0"#;
    assert_jobs_run(1, "sm", script);
}

#[test]
fn every_listener_keeps_to_the_ports_that_are_named() {
    let script = "cable 10.9.0.1/24 10.9.0.2/24; export BYWAY_PORTS=7001-7002
        seconds=2; rank 0 a; rank 1 b
        until [ $( (on a ss -Hltn; on b ss -Hltn) | grep -c ':700[12] ') = 3 ]; do sleep 0.05; done
        (on a ss -Hltn; on b ss -Hltn) | grep -v ':700[012] ' && exit 1; finish";
    assert_jobs_run(1, "tcp", script);
}

#[test]
fn a_range_of_ports_that_is_used_up_is_named_at_every_rank() {
    let script = "cable 10.9.0.1/24 10.9.0.2/24; export BYWAY_PORTS=7001 BYWAY_SIZE=3
        rank 0 a; rank 1 b; rank 2 b; finish";
    assert_eq!(stage(script).expect(1).stderr.matches("widen BYWAY_PORTS").count(), 3);
}

#[test]
fn a_switch_that_drops_jumbo_frames_is_named_and_worked_around() {
    let script = "hosts switch; ip -n switch link add bridge0 up type bridge; n=0
        for host in a b; do
            n=$((n + 1)); ip -n $host link add eth0 mtu 9000 type veth peer name port$n netns switch
            ip -n $host link set eth0 gso_max_segs 1; plug $host eth0 10.9.0.$n/24
            ip -n switch link set port$n mtu 1500 master bridge0 up
        done
        export BYWAY_LOG=warn; rank 0 a; rank 1 b; finish";
    assert_has(&assert_jobs_run(1, "tcp", script).stderr, &["smaller MTU than the two hosts"]);
}

#[test]
fn a_peer_that_no_route_leads_to_is_named_with_its_addresses_and_the_remedies() {
    let script = "dead_end a eth0 10.9.0.1/24; dead_end b eth0 10.8.0.1/24; sleep 1.2
        launch env BYWAY_SILENCE_TIMEOUT=4";
    assert_has(&stage(script).expect(1).stderr, &[".0.1:", "unreachable", "BYWAY_LISTEN"]);
}
