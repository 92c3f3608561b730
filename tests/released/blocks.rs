//! A Tokio service that streams large blocks to client processes, some of which are killed.
//!
//! With no arguments it starts its own clients, and checks that they leave nothing behind.

use std::io::{Read, Write};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use byway::{Address, Config, Endpoint, Event, Pattern, Peer, SharedEndpoint, Status, Tag};
use tokio::task::{JoinSet, spawn_blocking};

/// Asks for blocks, until the client goes.
const SUBSCRIBE: Tag = Tag(1);
const BLOCK: Tag = Tag(2);

/// The 64-bit words in a block: 4 MiB.
const WORDS: u64 = 1 << 19;
const CLIENTS: usize = 6;

/// The blocks that the service sends in turn. No word occurs twice.
fn catalogue() -> [Arc<[u64]>; 3] {
    [0, 1, 2].map(|block| (block * WORDS..(block + 1) * WORDS).collect())
}

/// Gives each subscriber a task, and returns once `CLIENTS` have gone and their tasks have ended.
async fn serve(endpoint: &SharedEndpoint, blocks: &[Arc<[u64]>]) -> Result<()> {
    let mut streams = JoinSet::new();
    let mut gone = 0;
    while gone < CLIENTS || !streams.is_empty() {
        // Each of these futures sleeps while it waits, and loses nothing if another wins.
        tokio::select! {
            // A message that nobody receives outlasts its sender, so take them all.
            request = endpoint.recv_vec_async(Pattern::ANY, 0) => match request {
                Ok((_, Status { tag: SUBSCRIBE, source, .. })) => {
                    streams.spawn(stream(endpoint.clone(), source, blocks.to_vec()));
                }
                // One client's fault must not end the service.
                other => eprintln!("bad request: {other:?}"),
            },
            event = endpoint.event_async() => match event {
                Event::Joined(client) => println!("{client} has joined"),
                // Byway forgets a client that has gone, so there is nothing to remove.
                Event::Left(_, reason) => {
                    println!("{reason}");
                    gone += 1;
                }
                _ => {}
            },
            Some(ended) = streams.join_next() => ended?,
        }
    }
    Ok(())
}

/// Sends blocks until the client goes.
///
/// A long send waits for its receive, so a slow client slows only its own stream.
/// All streams send from the same memory.
async fn stream(endpoint: SharedEndpoint, client: Peer, blocks: Vec<Arc<[u64]>>) {
    for block in blocks.iter().cycle() {
        let (outcome, _) = endpoint.start_send((client, BLOCK), block.clone()).await;
        if let Err(error) = outcome {
            if error.gone_peer().is_none() {
                eprintln!("{error}");
                endpoint.cut_off(client);
            }
            break;
        }
    }
}

/// Receives and verifies `count` blocks, from the service whose address is on standard input.
fn client(count: usize) -> Result<()> {
    let mut address = [0; Address::LEN];
    std::io::stdin().read_exact(&mut address)?;
    let expected = catalogue();

    let endpoint = Endpoint::open(&Config::from_env()?)?;
    let service = endpoint.add_peer(&Address::from_bytes(&address)?);
    endpoint.send((service, SUBSCRIBE), &[0_u8; 0])?;

    let mut block = vec![0_u64; WORDS as usize];
    for (index, expected) in expected.iter().cycle().take(count).enumerate() {
        endpoint.recv((service, BLOCK), &mut block)?;
        assert!(block[..] == expected[..], "block {index} is damaged");
        if index == 0 {
            println!("streaming");
        }
    }
    Ok(endpoint.close()?)
}

/// Runs a client process, to its end or until it is killed in mid-stream.
fn run_client(service: Address, is_doomed: bool) -> Result<()> {
    let count = if is_doomed { usize::MAX } else { 8 };
    let mut child = Command::new(std::env::current_exe()?)
        .arg(count.to_string())
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()?;
    // An address holds the secret, so it goes by a pipe and not in an argument.
    child.stdin.as_mut().expect("it is piped").write_all(&service.to_bytes())?;
    child.stdout.as_mut().expect("it is piped").read_exact(&mut [0])?;
    if is_doomed {
        std::thread::sleep(Duration::from_millis(20));
        child.kill()?;
    }
    // A client that was killed has no exit code.
    let status = child.wait()?;
    assert_eq!(status.code(), (!is_doomed).then_some(0), "a client ended with {status}");
    Ok(())
}

#[tokio::main]
async fn demonstrate() -> Result<()> {
    let endpoint = Endpoint::open(&Config::from_env()?)?.share();
    let (address, blocks) = (endpoint.address(), catalogue());

    let clients = async {
        let start = |number| spawn_blocking(move || run_client(address, number % 2 == 1));
        for client in Vec::from_iter((0..CLIENTS).map(start)) {
            client.await??;
        }
        Ok(())
    };
    tokio::try_join!(serve(&endpoint, &blocks), clients)?;

    assert!(blocks.iter().all(|block| Arc::strong_count(block) == 1), "a send kept its block");
    println!("{CLIENTS} clients came and went, and every block is back");
    Ok(())
}

fn main() -> Result<()> {
    match std::env::args().nth(1) {
        Some(count) => client(count.parse()?),
        None => demonstrate(),
    }
}
