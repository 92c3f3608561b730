//! The header's constants, without their `BYWAY_`.

use std::ffi::{CStr, c_int};

/// Declares constants, and a table of their names in C and their values.
macro_rules! constants {
    ($(#[$attribute:meta])* $table:ident; $($name:ident: $type:ty = $value:expr;)*) => {
        $(pub const $name: $type = $value;)*
        $(#[$attribute])*
        pub const $table: &[(&CStr, i128)] =
            &[$((c_text(concat!("BYWAY_", stringify!($name), "\0")), $name as i128)),*];
    };
}

pub const fn c_text(text: &'static str) -> &'static CStr {
    match CStr::from_bytes_with_nul(text.as_bytes()) {
        Ok(text) => text,
        Err(_) => panic!("it must end with its only NUL"),
    }
}

constants! {
    RESULTS;
    OK: c_int = 0;
    PENDING: c_int = 1;
    ERR_INVALID: c_int = -1;
    ERR_SETTING: c_int = -2;
    ERR_SYSTEM: c_int = -3;
    ERR_JOIN: c_int = -4;
    ERR_CLOSED: c_int = -5;
    ERR_FORKED: c_int = -6;
    ERR_INTERNAL: c_int = -7;
    ERR_UNKNOWN_PEER: c_int = -10;
    ERR_UNREACHABLE: c_int = -11;
    ERR_PEER_LOST: c_int = -12;
    ERR_PEER_LEFT: c_int = -13;
    ERR_TIMED_OUT: c_int = -20;
    ERR_CANCELLED: c_int = -21;
    ERR_ABORTED: c_int = -22;
    ERR_IN_DOUBT: c_int = -23;
    ERR_UNCERTAIN: c_int = -24;
    ERR_BACKLOG: c_int = -25;
    ERR_TRUNCATED: c_int = -30;
    ERR_WITHDRAWN: c_int = -31;
    ERR_OUTSIDE_WINDOW: c_int = -40;
    ERR_FORBIDDEN: c_int = -41;
    ERR_BAD_KEY: c_int = -42;
    ERR_REVOKED: c_int = -43;
}

constants! {
    #[cfg(test)]
    OTHERS;
    INT8: c_int = 1;
    UINT8: c_int = 2;
    INT16: c_int = 3;
    UINT16: c_int = 4;
    INT32: c_int = 5;
    UINT32: c_int = 6;
    INT64: c_int = 7;
    UINT64: c_int = 8;
    FLOAT: c_int = 9;
    DOUBLE: c_int = 10;
    FLOAT16: c_int = 11;
    BFLOAT16: c_int = 12;

    SUM: c_int = 1;
    PRODUCT: c_int = 2;
    MIN: c_int = 3;
    MAX: c_int = 4;
    AND: c_int = 5;
    OR: c_int = 6;
    XOR: c_int = 7;
    REPLACE: c_int = 8;
    NO_OP: c_int = 9;
    SCALED_SUM: c_int = 10;
    REPLACE_IF: c_int = 11;
    MIN_LOC: c_int = 12;
    MAX_LOC: c_int = 13;
    OWN_ORDERED: c_int = 14;
    OWN_COMMUTATIVE: c_int = 15;

    SHARED: u64 = 1;
    IGNORE_ENVIRONMENT: u64 = 2;
    HOST_BUFFERS: u64 = 4;

    AFTER_NOTHING: usize = usize::MAX;

    ANY_PEER: u64 = u64::MAX;
    ADDRESS_LEN: usize = byway::Address::LEN;
    ADDRESS_TEXT_SIZE: usize = 2 * ADDRESS_LEN + 1;
    NO_REQUEST: u64 = 0;

    JOINED: c_int = 1;
    LEFT: c_int = 2;
    DISCARDED: c_int = 3;
    MISSED: c_int = 4;

    SYNCHRONOUS: u64 = 1;
    CONFIRMED: u64 = 2;
    WITH_DATA: u64 = 4;

    NO_COLOUR: i64 = -1;
    IN_PLACE: usize = usize::MAX;

    BARRIER: c_int = 1;
    BROADCAST: c_int = 2;
    GATHER: c_int = 3;
    GATHERV: c_int = 4;
    SCATTER: c_int = 5;
    SCATTERV: c_int = 6;
    ALLGATHER: c_int = 7;
    ALLGATHERV: c_int = 8;
    ALLTOALL: c_int = 9;
    ALLTOALLV: c_int = 10;
    REDUCE: c_int = 11;
    ALLREDUCE: c_int = 12;
    REDUCE_SCATTER: c_int = 13;
    REDUCE_SCATTERV: c_int = 14;
    SCAN: c_int = 15;
    EXCLUSIVE_SCAN: c_int = 16;

    HUGE_PAGES: u64 = 1;
    ON_NODE: u64 = 2;
    NIC_ATOMICS: u64 = 4;
    ON_GPU: u64 = 8;

    READ: c_int = 1;
    WRITE: c_int = 2;
    ATOMIC: c_int = 4;
}
