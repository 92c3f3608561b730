//! Tagged messages and one-sided access over RDMA, shared memory and TCP.
//!
//! An [`Endpoint`] talks to any number of [`Peer`]s, which it knows by their [`Address`].
//!
//! ```
//! use byway::{Config, Endpoint, Tag};
//!
//! let config = Config::default();
//! let (left, right) = (Endpoint::open(&config)?, Endpoint::open(&config)?);
//! left.send((left.add_peer(&right.address()), Tag(7)), &[1.5_f64, 2.5])?;
//!
//! let mut numbers = [0.0; 2];
//! let status = right.recv(Tag(7), &mut numbers)?;
//! assert_eq!((numbers, status.len), ([1.5, 2.5], 16));
//! # Ok::<(), byway::Error>(())
//! ```
//!
//! | To | Use |
//! |---|---|
//! | Join the job that a launcher started | [`Job::join`] |
//! | Send and receive | [`Endpoint::send`], [`Endpoint::recv`], [`Endpoint::claim`] |
//! | Overlap operations on borrowed buffers | [`Endpoint::scope`] |
//! | Overlap or await operations on owned ones | [`Endpoint::start_send`], [`Request`] |
//! | Broadcast, gather and reduce | [`Collective`], [`Group`] |
//! | Call a handler at the peer | [`Handlers`] |
//! | Put, get and accumulate | [`Window`], [`Endpoint::attach`], [`GroupWindow`] |
//! | Move scattered pages, as of a KV cache | [`Pages`], [`Transfer`] |
//! | Use a GPU's memory | [`Gpu`], [`GpuBuffer`] |
//! | Register buffers once | [`Endpoint::pool`], [`Registered`] |
//! | Bound a wait | [`Endpoint::within`] |
//! | Use many threads or tasks | [`Endpoint::share`] |
//! | Await any call that can block | The methods of [`SharedEndpoint`] |
//! | Reach a service by `host:port` | [`Endpoint::connect`] |
//! | See traffic, errors and queues, or export them to Prometheus | [`Endpoint::telemetry`] |
//! | Add a transport of your own | [`Transport::external`] |

mod buffer;
mod collective;
mod config;
mod endpoint;
mod error;
mod job;
mod log;
mod message;
mod registered;
mod request;
pub mod telemetry;
mod transport;
mod window;

pub use byway_btl::control::{Address, AddressError, Listen, Secret};
pub use byway_btl::verbs::PortOptions;
pub use byway_btl::{
    Element, Error as TransportError, LayoutError, Placement, Source, Strided, Target,
};
pub use byway_gpu::{After, Detector, Gpu, GpuBuffer, OwnedStream, RdmaSupport, Stream};
pub use byway_pml::{
    Atomics, Counters, Envelope, Error, Event, Group, LockKind, MAX_OUTSTANDING, Number, Op,
    PageIndex, Pages, Paging, Parts, Pattern, Peer, Place, Protocols, RailChoice, RailCounters,
    RailState, Rank, Result, Rights, Status, Tag, Telemetry,
};
pub use byway_pml::{Locatable, Located, bf16, f16};
pub use byway_verbs::Subnets;

/// The crate whose traits make a type an [`Element`].
pub use zerocopy;

pub use self::buffer::{Buffer, BufferMut, Ownable, Section};
pub use self::collective::{Borrowed, Collective, Input, Output, Owned, Pair, Reduction};
pub use self::config::{Config, External, Transport, read_secret, secret_from_text};
pub use self::endpoint::{
    AsyncWindowLock, Endpoint, GroupWindow, Handlers, Monitor, NoBuffer, SharedEndpoint, Timed,
    Transfer, WindowLock,
};
pub use self::error::{SettingError, StartError};
pub use self::job::Job;
#[cfg(feature = "testing")]
pub use self::job::pmi_client;
pub use self::log::LogLevel;
pub use self::message::{Message, OwnedMessage};
pub use self::registered::{Pool, Registered};
pub use self::request::{Completion, Landing, Request, Scope};
pub use self::window::{Key, Operands, RemoteWindow, Window};

/// The transports of [`Endpoint::worker`], which is for bindings.
pub type Transports = transport::AnyBtl;

/// Compiles and runs the manual's samples.
#[cfg(doctest)]
#[doc = include_str!("../README.md")]
#[doc = include_str!("../docs/messaging.md")]
#[doc = include_str!("../docs/collectives.md")]
#[doc = include_str!("../docs/one-sided.md")]
#[doc = include_str!("../docs/pages.md")]
#[doc = include_str!("../docs/gpu.md")]
#[doc = include_str!("../docs/telemetry.md")]
#[doc = include_str!("../docs/writing-a-btl.md")]
struct Manual;

#[cfg(doctest)]
#[doc = include_str!("../tests/released/manual.md")]
struct ReleasedManual;

#[cfg(doctest)]
#[doc = include_str!("../tests/misuse.md")]
struct Misuse;
