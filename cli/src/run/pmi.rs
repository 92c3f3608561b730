//! The server side of PMI-1: a key-value space and a barrier, with a thread for each rank.

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

const MAX_KEY: usize = 64;
const MAX_VALUE: usize = 1024;
const MAX_LINE: u64 = 4096;
const MAX_ENTRIES: usize = 1 << 16;
const SPACE: &str = "byway";

#[derive(Clone)]
pub struct Server(Arc<Shared>);

struct Shared {
    size: u32,
    state: Mutex<State>,
    barrier_changed: Condvar,
    /// Is told of each rank that asks to end the job, and of the exit status that it gives.
    on_abort: Box<dyn Fn(u32, u8) + Send + Sync>,
}

#[derive(Default)]
struct State {
    values: HashMap<String, String>,
    /// The barriers that are over, and the ranks in the present one.
    barriers: u64,
    arrived: u32,
    /// The first rank to have ended, after which no barrier can complete.
    departed: Option<u32>,
}

impl Server {
    pub fn new(size: u32, on_abort: impl Fn(u32, u8) + Send + Sync + 'static) -> Self {
        let (state, on_abort) = (Mutex::default(), Box::new(on_abort));
        Self(Arc::new(Shared { size, state, barrier_changed: Condvar::new(), on_abort }))
    }

    /// Starts to serve a rank, and returns its end of the connection.
    pub fn serve(&self, rank: u32) -> io::Result<UnixStream> {
        let ((ours, theirs), server) = (UnixStream::pair()?, self.clone());
        let thread = std::thread::Builder::new().name(format!("pmi-{rank}")).stack_size(128 << 10);
        // However the conversation ends, the rank sees its socket close.
        thread.spawn(move || server.converse(rank, &ours))?;
        Ok(theirs)
    }

    /// Notes that a rank has ended, and fails those that would wait for it in vain.
    pub fn mourn(&self, rank: u32) {
        self.state().departed.get_or_insert(rank);
        self.0.barrier_changed.notify_all();
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn converse(&self, rank: u32, mut socket: &UnixStream) -> io::Result<()> {
        let (mut reader, mut line) = (BufReader::new(socket), String::new());
        while reader.by_ref().take(MAX_LINE).read_line(&mut line)? > 0 && line.ends_with('\n') {
            socket.write_all(format!("cmd={}\n", self.answer(rank, &line)).as_bytes())?;
            line.clear();
        }
        Ok(())
    }

    fn answer(&self, rank: u32, request: &str) -> String {
        let words: HashMap<_, _> =
            request.split_whitespace().filter_map(|word| word.split_once('=')).collect();
        let [command, key, value] = ["cmd", "key", "value"].map(|it| *words.get(it).unwrap_or(&""));
        match command {
            "init" => "response_to_init pmi_version=1 pmi_subversion=1 rc=0".into(),
            "get_maxes" => {
                format!("maxes rc=0 kvsname_max=256 keylen_max={MAX_KEY} vallen_max={MAX_VALUE}")
            }
            "get_appnum" => "appnum rc=0 appnum=0".into(),
            "get_universe_size" => format!("universe_size rc=0 size={}", self.0.size),
            "get_my_kvsname" => format!("my_kvsname rc=0 kvsname={SPACE}"),
            "put" => format!("put_result {}", self.put(key, value)),
            "get" => match self.state().values.get(key) {
                Some(value) => format!("get_result rc=0 msg=success value={value}"),
                None => "get_result rc=-1 msg=no_such_key".into(),
            },
            "barrier_in" => match self.barrier() {
                Ok(()) => "barrier_out rc=0".into(),
                Err(rank) => format!("barrier_out rc=-1 msg=rank_{rank}_ended_without_joining"),
            },
            "abort" => {
                let code = words.get("exitcode").and_then(|it| it.parse::<i64>().ok());
                (self.0.on_abort)(rank, code.map_or(1, |code| code as u8));
                "abort_ack rc=0".into()
            }
            "finalize" => "finalize_ack rc=0".into(),
            _ => "error rc=-1 msg=unknown_command".into(),
        }
    }

    fn put(&self, key: &str, value: &str) -> &'static str {
        let values = &mut self.state().values;
        if key.len() > MAX_KEY || value.len() > MAX_VALUE || values.len() == MAX_ENTRIES {
            return "rc=-1 msg=too_much_data";
        }
        values.insert(key.into(), value.into());
        "rc=0 msg=success"
    }

    /// The error is a rank that will never come.
    fn barrier(&self) -> Result<(), u32> {
        let mut state = self.state();
        let ours = state.barriers;
        state.arrived += 1;
        if state.arrived == self.0.size {
            (state.barriers, state.arrived) = (ours + 1, 0);
            self.0.barrier_changed.notify_all();
        }
        let is_open = |state: &mut State| state.barriers == ours && state.departed.is_none();
        let state = self.0.barrier_changed.wait_while(state, is_open);
        let state = state.unwrap_or_else(PoisonError::into_inner);
        state.departed.filter(|_| state.barriers == ours).map_or(Ok(()), Err)
    }
}
