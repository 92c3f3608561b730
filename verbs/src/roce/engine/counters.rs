//! What an engine has seen and done. `docs/roce.md` explains each count.

macro_rules! counters {
    ($($name:ident),* $(,)?) => {
        #[derive(Clone, Copy, Debug, Default)]
        pub struct Counters {
            $(pub $name: u64,)*
        }

        impl Counters {
            pub fn named(&self) -> Vec<(&'static str, u64)> {
                vec![$((stringify!($name), self.$name)),*]
            }
        }
    };
}

counters! {
    packets_sent,
    packets_received,

    // Frames that reach no connection.
    malformed,
    corrupt,
    foreign,

    // The requester's recovery.
    retransmissions,
    timeouts,
    tail_probes,
    sequence_naks,
    not_ready_naks,
    missed_responses,
    stale_responses,

    // The responder's.
    out_of_order,
    duplicates,
    replayed_reads,
    replayed_atomics,
    refused_requests,

    congestion_marks,
    congestion_notices,
}
