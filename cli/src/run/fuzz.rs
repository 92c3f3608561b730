//! The harness for a rank's PMI requests, which `fuzz/` compiles beside the server. It follows the
//! rules in [`byway_btl::testing::fuzz`].

use std::io::{BufRead, BufReader, Write};

use byway_btl::testing::fuzz::{Result, Unstructured, one_in, sometimes_mangle};

use super::pmi::Server;

const REQUESTS: [&str; 8] = [
    "init pmi_version=1 pmi_subversion=1",
    "get_maxes",
    "get_my_kvsname",
    "put kvsname=byway key=k value=",
    "get kvsname=byway key=k",
    "barrier_in",
    "abort exitcode=",
    "finalize",
];

/// Each line must get one short line in answer, up to the first that is too long or is not text.
pub fn pmi_server(input: &mut Unstructured) -> Result<usize> {
    let mut requests = Vec::new();
    for _ in 0..input.int_in_range(1..=12)? {
        let filling = if one_in(input, 8)? { input.int_in_range(0..=4200)? } else { 0 };
        let mut line = format!("cmd={}{}\n", input.choose(&REQUESTS)?, "v".repeat(filling)).into();
        sometimes_mangle(input, 4, &mut line)?;
        requests.extend(line);
    }
    let is_sound = |line: &&[u8]| line.len() <= 4096 && line.ends_with(b"\n");
    let lines = requests.split_inclusive(|&byte| byte == b'\n').take_while(is_sound);
    let expected = lines.map_while(|line| str::from_utf8(line).ok()).count();

    let mut socket = Server::new(1, |_, _| ()).serve(0).expect("a thread");
    // The server may have hung up.
    let _ = socket.write_all(&requests).and(socket.shutdown(std::net::Shutdown::Write));
    let answers: Vec<String> = BufReader::new(socket).lines().map_while(|it| it.ok()).collect();
    assert!(answers.iter().all(|line| line.starts_with("cmd=") && line.len() < 1100));
    assert_eq!(answers.len(), expected);
    Ok(expected)
}

#[test]
fn every_sound_line_gets_one_answer_however_it_is_damaged() {
    assert!(byway_btl::testing::fuzz::seeded(1000, pmi_server) > 2000);
}
