//! Checks the binding against the installed rdma-core. Every layout, constant and signature becomes
//! an assertion in C, which is compiled with the real header.
//!
//! That covers the crate's requests and completions, which cross to the library with no translation.
//! The compiler is Debian's for this test's architecture, native or cross, unless `CC` names another.

use std::ffi::{CStr, CString};
use std::io::Write;
use std::process::{Command, Stdio};

use super::library::{self, FUNCTIONS};
use super::sys::{CONSTANTS, STRUCTURES};
use crate::provider::{ReceiveRequest, SendRequest};
use crate::send::{self, Atomic, Rdma, opcode};
use crate::{Access, Completion, Opcode, SendFlags, Sge, Status};

/// A Rust structure, and the C one that it stands for.
pub(super) struct Structure {
    pub name: &'static str,
    /// How much of the C one it covers: `whole`, `prefix` or `suffix`.
    pub extent: &'static str,
    pub size: usize,
    pub align: usize,
    /// Each field's name in C, offset and size.
    pub fields: &'static [(&'static str, usize, usize)],
}

/// A function, with its types as Rust spells them.
pub(super) struct Function {
    pub name: &'static str,
    pub version: &'static CStr,
    pub arguments: &'static [&'static str],
    pub result: &'static str,
}

pub(super) const fn size_of_field<Whole, Field>(_: fn(&Whole) -> &Field) -> usize {
    size_of::<Field>()
}

macro_rules! structure {
    ($extent:ident $ours:ident as $theirs:ident, $($our_field:ident = $their_field:ident),*) => {
        $crate::ibv::layout::Structure {
            name: stringify!($theirs),
            extent: stringify!($extent),
            size: size_of::<$ours>(),
            align: align_of::<$ours>(),
            fields: &[$((
                stringify!($their_field),
                std::mem::offset_of!($ours, $our_field),
                $crate::ibv::layout::size_of_field(|whole: &$ours| &whole.$our_field),
            )),*],
        }
    };
}
pub(super) use structure;

macro_rules! values {
    ($($ours:expr => $theirs:ident,)*) => { &[$((stringify!($theirs), $ours as i64)),*] };
}

/// The header leaves two members of a union without a type's name, so these lines give them one.
const PRELUDE: &str = "\
    #include <infiniband/verbs.h>\n\
    typedef __typeof__(((struct ibv_send_wr *)0)->wr.rdma) rdma;\n\
    typedef __typeof__(((struct ibv_send_wr *)0)->wr.atomic) atomic;\n";

const OUR_STRUCTURES: &[Structure] = &[
    structure!(whole Sge as ibv_sge, address = addr, len = length, key = lkey),
    structure!(whole Rdma as rdma, address = remote_addr, key = rkey),
    structure!(
        whole Atomic as atomic,
        address = remote_addr, compare_or_add = compare_add, swap = swap, key = rkey
    ),
    structure!(
        whole ReceiveRequest as ibv_recv_wr,
        id = wr_id, next = next, entries = sg_list, entry_count = num_sge
    ),
    structure!(
        whole SendRequest as ibv_send_wr,
        id = wr_id, next = next, entries = sg_list, entry_count = num_sge, opcode = opcode,
        flags = send_flags, immediate = imm_data, target = wr
    ),
    structure!(
        whole Completion as ibv_wc,
        id = wr_id, status = status, opcode = opcode, vendor_error = vendor_err, len = byte_len,
        immediate = imm_data, qp = qp_num, flags = wc_flags
    ),
];

const OUR_CONSTANTS: &[(&str, i64)] = values! {
    Access::LOCAL_WRITE.bits() => IBV_ACCESS_LOCAL_WRITE,
    Access::REMOTE_WRITE.bits() => IBV_ACCESS_REMOTE_WRITE,
    Access::REMOTE_READ.bits() => IBV_ACCESS_REMOTE_READ,
    Access::REMOTE_ATOMIC.bits() => IBV_ACCESS_REMOTE_ATOMIC,
    Access::ON_DEMAND.bits() => IBV_ACCESS_ON_DEMAND,
    Access::RELAXED_ORDERING.bits() => IBV_ACCESS_RELAXED_ORDERING,

    SendFlags::FENCE.bits() => IBV_SEND_FENCE,
    SendFlags::SIGNALLED.bits() => IBV_SEND_SIGNALED,
    SendFlags::SOLICITED.bits() => IBV_SEND_SOLICITED,
    send::INLINE => IBV_SEND_INLINE,

    opcode::WRITE => IBV_WR_RDMA_WRITE,
    opcode::WRITE_IMMEDIATE => IBV_WR_RDMA_WRITE_WITH_IMM,
    opcode::SEND => IBV_WR_SEND,
    opcode::SEND_IMMEDIATE => IBV_WR_SEND_WITH_IMM,
    opcode::READ => IBV_WR_RDMA_READ,
    opcode::COMPARE_SWAP => IBV_WR_ATOMIC_CMP_AND_SWP,
    opcode::FETCH_ADD => IBV_WR_ATOMIC_FETCH_AND_ADD,

    Completion::WITH_IMMEDIATE => IBV_WC_WITH_IMM,

    Opcode::Send => IBV_WC_SEND,
    Opcode::Write => IBV_WC_RDMA_WRITE,
    Opcode::Read => IBV_WC_RDMA_READ,
    Opcode::CompareSwap => IBV_WC_COMP_SWAP,
    Opcode::FetchAdd => IBV_WC_FETCH_ADD,
    Opcode::Receive => IBV_WC_RECV,
    Opcode::ReceiveWrite => IBV_WC_RECV_RDMA_WITH_IMM,

    Status::Success => IBV_WC_SUCCESS,
    Status::LocalLength => IBV_WC_LOC_LEN_ERR,
    Status::LocalOperation => IBV_WC_LOC_QP_OP_ERR,
    Status::LocalProtection => IBV_WC_LOC_PROT_ERR,
    Status::Flushed => IBV_WC_WR_FLUSH_ERR,
    Status::BadResponse => IBV_WC_BAD_RESP_ERR,
    Status::LocalAccess => IBV_WC_LOC_ACCESS_ERR,
    Status::RemoteInvalidRequest => IBV_WC_REM_INV_REQ_ERR,
    Status::RemoteAccess => IBV_WC_REM_ACCESS_ERR,
    Status::RemoteOperation => IBV_WC_REM_OP_ERR,
    Status::RetryExceeded => IBV_WC_RETRY_EXC_ERR,
    Status::RnrRetryExceeded => IBV_WC_RNR_RETRY_EXC_ERR,
    Status::RemoteAborted => IBV_WC_REM_ABORT_ERR,
    Status::Fatal => IBV_WC_FATAL_ERR,
    Status::ResponseTimeout => IBV_WC_RESP_TIMEOUT_ERR,
    Status::Other => IBV_WC_GENERAL_ERR,
};

/// The last field of `ibv_port_attr`, which older headers lack. There it must lie just past the end.
const NEW_FIELD: &str = "active_speed_ex";

/// Runs the compiler on the prelude and `source`, and gives what it prints.
fn compile(mode: &str, source: &str) -> String {
    let compiler =
        std::env::var("CC").unwrap_or(format!("{}-linux-gnu-gcc", std::env::consts::ARCH));
    let mut child = Command::new(&compiler)
        .args([mode, "-Werror", "-xc", "-idirafter", "/usr/include", "-"])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap_or_else(|error| panic!("cannot run {compiler}: {error}"));
    child.stdin.take().unwrap().write_all(format!("{PRELUDE}{source}").as_bytes()).unwrap();
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn assert_in_c(claims: impl Iterator<Item = String>) {
    let lines = claims.map(|claim| format!("_Static_assert({claim}, \"{claim}\");\n"));
    compile("-fsyntax-only", &lines.collect::<String>());
}

impl Structure {
    fn claims(&self, has_new_field: bool) -> Vec<String> {
        let &Self { name, extent, mut size, align, fields } = self;
        let c = if name.contains('_') { format!("struct {name}") } else { name.into() };
        let start = if extent == "suffix" { format!("sizeof({c}) - {size}") } else { "0".into() };
        let mut claims = vec![format!("_Alignof({c}) == {align}")];
        for &(field, offset, len) in fields.iter().filter(|field| !field.0.starts_with('_')) {
            if field == NEW_FIELD && !has_new_field {
                size = offset;
                continue;
            }
            claims.push(format!("offsetof({c}, {field}) == {start} + {offset}"));
            claims.push(format!("sizeof((({c} *)0)->{field}) == {len}"));
        }
        claims.push(format!("sizeof({c}) {} {size}", if extent == "whole" { "==" } else { ">=" }));
        claims
    }
}

impl Function {
    fn claim(&self) -> String {
        // The library has its own name for the attributes of a port, and fills only their start.
        let argument = |rust: &&str| c_type(rust).replace("ibv_port", "_compat_ibv_port");
        let arguments: Vec<_> = self.arguments.iter().map(argument).collect();
        let arguments = if arguments.is_empty() { "void".into() } else { arguments.join(", ") };
        let (name, result) = (self.name, c_type(self.result));
        format!("__builtin_types_compatible_p(__typeof__({name}), {result} ({arguments}))")
    }
}

fn c_type(rust: &str) -> String {
    if let Some(target) = rust.strip_prefix("*mut ") {
        return format!("{} *", c_type(target));
    }
    match rust {
        "" | "c_void" => "void".into(),
        "c_int" => "int".into(),
        "usize" => "size_t".into(),
        "u8" | "u16" | "u32" | "u64" => format!("uint{}_t", &rust[1..]),
        name => format!("struct {name}"),
    }
}

#[test]
fn every_layout_is_the_headers() {
    let has_new_field = compile("-E", "").contains(NEW_FIELD);
    let structures = STRUCTURES.iter().chain(OUR_STRUCTURES);
    assert_in_c(structures.flat_map(|structure| structure.claims(has_new_field)));
}

#[test]
fn every_constant_is_the_headers() {
    let constants = CONSTANTS.iter().chain(OUR_CONSTANTS);
    assert_in_c(constants.map(|(name, value)| format!("(long)({name}) == {value}")));
}

#[test]
fn every_signature_is_the_headers() {
    assert_in_c(FUNCTIONS.iter().map(Function::claim));
}

/// The default version is the one that the header describes. A cross build has no library to load.
#[test]
#[cfg_attr(not(target_arch = "x86_64"), ignore = "needs libibverbs for this architecture")]
fn every_version_is_the_librarys_default() {
    // SAFETY: its initialisers ask nothing of us.
    let handle = unsafe { libloading::os::unix::Library::new(library::NAME) }.unwrap().into_raw();
    for function in FUNCTIONS {
        let name = CString::new(function.name).unwrap();
        let versioned = library::versioned_symbol(handle, &name, function.version);
        // SAFETY: the library stays loaded, and the name is a C string.
        let default = unsafe { libc::dlsym(handle, name.as_ptr()) };
        assert_eq!(versioned.map(|address| address.as_ptr()), Some(default), "{name:?}");
    }
}
