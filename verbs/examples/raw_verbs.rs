//! Connects two queue pairs on one RDMA device, and checks a send, a write and a read.
//!
//! Usage: `raw_verbs [DEVICE]`

use std::process::ExitCode;

use byway_verbs::ibv::Ibv;
use byway_verbs::{
    Access, Completion, CompletionQueue, Device, MemoryRegion, Operation, Payload, PortOptions,
    ProtectionDomain, QueuePair, QueuePairConfig, ReceiveCapacity, Receives, SendCapacity,
    SendFlags,
};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const LEN: usize = 8;

/// One end of the connection, with a buffer that the other may read and write.
struct End {
    cq: CompletionQueue<Ibv>,
    qp: QueuePair<Ibv>,
    buffer: MemoryRegion<Ibv>,
}

impl End {
    fn new(device: &Device<Ibv>) -> Result<Self> {
        let domain = ProtectionDomain::new(device)?;
        let cq = CompletionQueue::new(device, 2)?;
        let config = QueuePairConfig::new(
            &cq,
            SendCapacity { depth: 1, entries: 1, inline: 0 },
            Receives::Own(ReceiveCapacity { depth: 1, entries: 1 }),
        );
        let qp = QueuePair::new(&domain, &config)?;
        let buffer = MemoryRegion::new(&domain, LEN, Access::REMOTE_WRITE | Access::REMOTE_READ)?;
        Ok(Self { cq, qp, buffer })
    }

    fn run(&mut self, operation: Operation<'_, '_>) -> Result<()> {
        self.qp.post(0, SendFlags::SIGNALLED, operation)?;
        self.wait()
    }

    fn wait(&mut self) -> Result<()> {
        let mut batch = [Completion::default()];
        while self.cq.poll(&mut batch)? == 0 {}
        if batch[0].succeeded() { Ok(()) } else { Err(batch[0].status().to_string().into()) }
    }

    fn verify(&self, what: &str, expected: &[u8; LEN]) -> Result<()> {
        let mut found = [0; LEN];
        self.buffer.read(0, &mut found)?;
        if &found != expected {
            return Err(format!("{what} delivered {found:?}").into());
        }
        println!("{what}: ok");
        Ok(())
    }
}

fn demonstrate(name: Option<&str>) -> Result<()> {
    let device = Device::open(&Ibv, name, &PortOptions::default())?;
    let (mut a, mut b) = (End::new(&device)?, End::new(&device)?);
    // Between hosts, the two addresses would cross some other channel as bytes.
    let connection = a.qp.connect(&b.qp.address())?;
    b.qp.connect(&a.qp.address())?;
    println!("{}: GID {}, MTU {}", device.name(), device.port().gid, connection.mtu);

    let local = [a.buffer.sge(0, LEN).ok_or("out of range")?];
    let inbox = [b.buffer.sge(0, LEN).ok_or("out of range")?];
    let remote = b.buffer.remote(0).ok_or("out of range")?;
    let data = Payload::Registered(&local);

    // SAFETY: the buffer is writable, and outlives every poll.
    unsafe { b.qp.post_receives([(0, inbox)]) }?;
    a.buffer.write(0, b"by send ")?;
    a.run(Operation::Send { data, immediate: None })?;
    b.wait()?;
    b.verify("send", b"by send ")?;

    a.buffer.write(0, b"by write")?;
    a.run(Operation::Write { data, to: remote, immediate: None })?;
    b.verify("write", b"by write")?;

    b.buffer.write(0, b"by read ")?;
    a.run(Operation::Read { into: &local, from: remote })?;
    a.verify("read", b"by read ")
}

fn main() -> ExitCode {
    match demonstrate(std::env::args().nth(1).as_deref()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("raw_verbs: {error}");
            ExitCode::FAILURE
        }
    }
}
