//! Denying system calls to the test's own process, as a container runtime does.

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, c_long, sock_filter};

fn step(code: u32, jf: u8, k: u32) -> sock_filter {
    sock_filter { code: code as u16, jt: 0, jf, k }
}

fn load(offset: usize) -> sock_filter {
    step(BPF_LD | BPF_W | BPF_ABS, 0, offset as u32)
}

/// Skips this many steps unless what was loaded is `value`.
fn expect(value: u32, skips: u8) -> sock_filter {
    step(BPF_JMP | BPF_JEQ | BPF_K, skips, value)
}

fn fail_with(errno: i32) -> sock_filter {
    step(BPF_RET | BPF_K, 0, libc::SECCOMP_RET_ERRNO | errno as u32)
}

/// Makes `calls` fail with `EPERM` on every thread, for good.
pub fn deny(calls: &[c_long]) {
    let refusals = calls.iter().flat_map(|&call| [expect(call as u32, 1), fail_with(libc::EPERM)]);
    install([load(0)].into_iter().chain(refusals).collect());
}

/// Refuses every socket of an address family, as systemd's `RestrictAddressFamilies` does.
pub fn deny_family(family: i32) {
    install(vec![
        load(0),
        expect(libc::SYS_socket as u32, 3),
        load(std::mem::offset_of!(libc::seccomp_data, args)),
        expect(family as u32, 1),
        fail_with(libc::EAFNOSUPPORT),
    ]);
}

fn install(mut steps: Vec<sock_filter>) {
    steps.push(step(BPF_RET | BPF_K, 0, libc::SECCOMP_RET_ALLOW));
    rustix::thread::set_no_new_privs(true).unwrap();
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    let (mode, flags) = (libc::SECCOMP_SET_MODE_FILTER, libc::SECCOMP_FILTER_FLAG_TSYNC);
    // SAFETY: the program points to as many steps as it says, and the kernel copies them.
    let outcome = unsafe { libc::syscall(libc::SYS_seccomp, mode, flags, &raw const program) };
    assert_eq!(outcome, 0, "{}", std::io::Error::last_os_error());
}
