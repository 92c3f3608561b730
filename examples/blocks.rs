//! A Tokio service that streams large blocks to client processes, and shuts down gracefully.
//!
//! With no arguments it starts its own clients. It times a hundred of them twice: alone, and while ten
//! others are stopped part-way through a block.

use std::collections::HashSet;
use std::io::Read;
use std::process::Stdio;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use byway::{
    Address, Config, Endpoint, Envelope, Event, Pattern, Peer, SharedEndpoint, Status, Tag,
};
use rustix::process::{Signal, getpid, kill_process};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::process::{Child, Command};
use tokio::sync::oneshot;
use tokio::task::JoinSet;
use tokio::time::timeout;

/// Asks for as many blocks as its data says.
const SUBSCRIBE: Tag = Tag(1);
const BLOCK: Tag = Tag(2);
/// The 64-bit words in a block: 4 MiB.
const WORDS: u64 = 1 << 19;
/// The different blocks, which the service sends in turn.
const CATALOGUE: u64 = 3;
/// How long the streams that are under way get to end, once the service is shutting down.
const GRACE: Duration = Duration::from_millis(500);

const HEALTHY: usize = 100;
const STOPPED: usize = 10;
const BLOCKS_EACH: u64 = 6;

/// The words of the `n`th block of a stream. No word occurs in two different blocks.
fn words(n: u64) -> std::ops::Range<u64> {
    n % CATALOGUE * WORDS..(n % CATALOGUE + 1) * WORDS
}

/// Gives each subscriber a task, until `shutdown` comes. It gives the clients that it had to cut off.
async fn serve(
    endpoint: SharedEndpoint,
    blocks: Vec<Arc<[u64]>>,
    mut shutdown: oneshot::Receiver<()>,
) -> Result<usize> {
    let (mut streams, mut clients) = (JoinSet::new(), HashSet::new());
    loop {
        // Each of these futures sleeps while it waits, and loses nothing if another wins.
        tokio::select! {
            // A message that nobody receives would take up room, so take them all.
            request = endpoint.recv_vec_async(Pattern::ANY, 0) => match request {
                Ok((_, Status { tag: SUBSCRIBE, source, data: Some(count), .. })) => {
                    clients.insert(source);
                    streams.spawn(stream(endpoint.clone(), source, blocks.clone(), count));
                }
                // One client's fault must not end the service.
                other => eprintln!("bad request: {other:?}"),
            },
            // Byway forgets a client that has gone, so there is nothing to remove there.
            event = endpoint.event_async() => {
                if let Event::Left(client, _) = event {
                    clients.remove(&client);
                }
            }
            Some(ended) = streams.join_next() => {
                clients.remove(&ended?);
            }
            _ = &mut shutdown => break,
        }
    }

    endpoint.stop_accepting();
    let drain = async {
        while let Some(Ok(client)) = streams.join_next().await {
            clients.remove(&client);
        }
    };
    if timeout(GRACE, drain).await.is_err() {
        // Their sends fail, which ends their tasks.
        clients.iter().for_each(|&client| endpoint.cut_off(client));
    }
    streams.shutdown().await;
    endpoint.close_async().await?;
    Ok(clients.len())
}

/// Sends `count` blocks, unless the client goes first.
///
/// A long send waits for its receive, so a slow client slows only its own stream.
/// All streams send from the same memory.
async fn stream(
    endpoint: SharedEndpoint,
    client: Peer,
    blocks: Vec<Arc<[u64]>>,
    count: u64,
) -> Peer {
    for block in blocks.iter().cycle().take(count as usize) {
        let (outcome, _) = endpoint.start_send((client, BLOCK), block.clone()).await;
        if let Err(error) = outcome {
            if error.gone_peer().is_none() {
                eprintln!("{error}");
                endpoint.cut_off(client);
            }
            break;
        }
    }
    client
}

/// Connects to the service whose address is on standard input. It then receives and verifies its
/// blocks, or else stops its own process as the first begins to move.
fn client(is_healthy: bool) -> Result<()> {
    let mut address = [0; Address::LEN];
    std::io::stdin().read_exact(&mut address)?;
    let endpoint = Endpoint::open(&Config::from_env()?)?;
    let service = endpoint.add_peer(&Address::from_bytes(&address)?);
    let mut block = vec![u64::MAX; WORDS as usize];
    endpoint.transports_to(service)?;
    println!();
    std::io::stdin().read_exact(&mut [0])?;

    endpoint.send(Envelope::new(service, SUBSCRIBE).with_data(BLOCKS_EACH), "")?;
    if !is_healthy {
        let _receive = endpoint.claim((service, BLOCK))?.start_recv(block);
        println!();
        return Ok(kill_process(getpid(), Signal::STOP)?);
    }
    for n in 0..BLOCKS_EACH {
        endpoint.recv((service, BLOCK), &mut block)?;
        let differences =
            block.iter().zip(words(n)).fold(0, |all, (found, word)| all | found ^ word);
        ensure!(differences == 0, "block {n} is damaged");
    }
    println!();
    Ok(endpoint.close()?)
}

/// Says `word` to each client, and waits for each to answer.
async fn tell(clients: &mut [Child], word: &[u8]) -> Result<()> {
    for client in &mut *clients {
        client.stdin.as_mut().expect("it is piped").write_all(word).await?;
    }
    for client in clients {
        client.stdout.as_mut().expect("it is piped").read_u8().await?;
    }
    Ok(())
}

/// Starts clients, and returns once they are connected.
async fn start(count: usize, kind: &str, service: Address) -> Result<Vec<Child>> {
    let mut command = Command::new(std::env::current_exe()?);
    command.arg(kind).stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true);
    let mut clients = (0..count).map(|_| command.spawn()).collect::<Result<Vec<_>, _>>()?;
    // An address holds the secret, so it goes by a pipe and not in an argument.
    tell(&mut clients, &service.to_bytes()).await?;
    Ok(clients)
}

/// Runs the healthy clients to their end, and gives the rate at which they were served, in GB/s.
async fn time_healthy_clients(service: Address) -> Result<f64> {
    let mut clients = start(HEALTHY, "healthy", service).await?;
    let began = Instant::now();
    tell(&mut clients, b"\n").await?;
    let took = began.elapsed();
    for mut client in clients {
        ensure!(client.wait().await?.success(), "a client failed");
    }
    Ok((HEALTHY as u64 * BLOCKS_EACH * WORDS * 8) as f64 / took.as_nanos() as f64)
}

#[tokio::main]
async fn demonstrate() -> Result<()> {
    let endpoint = Endpoint::open(&Config::from_env()?)?.share();
    let blocks = Vec::from_iter((0..CATALOGUE).map(|n| Arc::from_iter(words(n))));
    let (address, (shut_down, shutdown)) = (endpoint.address(), oneshot::channel());
    let service = tokio::spawn(serve(endpoint, blocks.clone(), shutdown));

    let alone = time_healthy_clients(address).await?;
    println!("{HEALTHY} clients were served at {alone:.2} GB/s");
    let mut stopped = start(STOPPED, "stopping", address).await?;
    tell(&mut stopped, b"\n").await?;
    let beside = time_healthy_clients(address).await?;
    println!("{HEALTHY} more were served at {beside:.2} GB/s, while {STOPPED} were stopped");

    drop(shut_down);
    let cut_off = service.await??;
    ensure!(blocks.iter().all(|block| Arc::strong_count(block) == 1), "a send kept its block");
    println!("the service cut off {cut_off} clients and closed, and every block is back");
    Ok(())
}

fn main() -> Result<()> {
    match std::env::args().nth(1) {
        Some(kind) => client(kind == "healthy"),
        None => demonstrate(),
    }
}
