//! The harness for a launcher's replies. It follows the rules in [`byway_btl::testing::fuzz`].

use std::io::Write;
use std::os::unix::net::UnixStream;

use byway_btl::testing::fuzz::{Result, Unstructured, sometimes_mangle};

use super::{Deadline, MAX_LINE, Pmi, Seat, Store};
use crate::Address;

/// A rank joins a job and gets two values. An error must not quote one, since they hold secrets.
pub fn pmi_client(input: &mut Unstructured) -> Result<usize> {
    let own = [0x5e; Address::LEN];
    let value = hex::encode(own);
    let got = format!("get_result rc=0 value={value} msg=success");
    let long = format!("put_result rc=0 msg={}", "a".repeat(MAX_LINE - 40));
    let put = input.choose(&["put_result rc=0", &long])?.to_string();
    let (hello, space) = ("response_to_init pmi_version=1 rc=0", "my_kvsname kvsname=job");
    let (mut launcher, socket) = UnixStream::pair().expect("a socket pair");
    for reply in [hello, space, &put, "barrier_out", &got, &got, "finalize_ack"] {
        let mut line = format!("cmd={reply}\n").into_bytes();
        sometimes_mangle(input, 8, &mut line)?;
        launcher.write_all(&line).expect("the socket has room");
    }
    launcher.shutdown(std::net::Shutdown::Write).expect("the socket is connected");
    let (seat, by) = (Seat { rank: 0, size: 2 }, Deadline::farewell());
    let joined = Pmi::greet(socket, seat, by).and_then(|mut pmi| {
        pmi.put("address", &own, by).and_then(|()| pmi.fence(by))?;
        pmi.commit();
        Ok([pmi.get(0, "address", by)?, pmi.get(1, "address", by)?])
    });
    match joined {
        Ok(values) => assert!(values.iter().flatten().all(|it| it.len() < MAX_LINE / 2)),
        Err(error) => {
            assert!(!error.to_string().contains(&format!("value={value}")), "{error}");
            return Ok(0);
        }
    }
    Ok(1)
}

#[test]
fn damaged_replies_give_values_or_an_error_that_quotes_none() {
    assert!(byway_btl::testing::fuzz::seeded(2000, pmi_client) > 500);
}
