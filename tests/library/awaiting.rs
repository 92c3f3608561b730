//! Every call that can block has a future, which can be spawned, and dropped.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Wake, Waker};

use byway::zerocopy::{FromBytes, Immutable, IntoBytes};
use byway::{
    Endpoint, Envelope, Error, Event, Group, Handlers, LockKind, Op, Pattern, Peer, Rank, Rights,
    SharedEndpoint, Tag,
};
use tokio::runtime::Builder;
use tokio::time::timeout;

use crate::rig::{
    MOMENT, Network, assert_fails, config, eventually, loopback, noise, serve, with_secret,
};

between_endpoints!(
    messages_are_probed_claimed_and_served_by_tasks,
    windows_are_used_by_tasks,
    a_dropped_lock_or_request_for_one_lets_the_next_in,
    collectives_and_fences_are_awaited,
    closing_ends_every_wait_of_every_clone,
    a_call_that_a_poll_completes_wakes_the_task,
    a_fence_that_is_dropped_in_its_flush_fails_at_the_others,
);

/// Runs a task on a runtime that has one thread, so that any future which blocked would stall the rest.
fn spawn<T: Send + 'static>(task: impl Future<Output = T> + Send + 'static) -> T {
    let runtime = Builder::new_current_thread().enable_time().build().unwrap();
    runtime.block_on(runtime.spawn(task)).unwrap()
}

/// Two shared endpoints, each with its name for the other.
fn pair(network: &Network) -> [(SharedEndpoint, Peer); 2] {
    let [near, far] = [0, 1].map(|n| network.open(n).share());
    let peers = (near.add_peer(&far.address()), far.add_peer(&near.address()));
    [(near, peers.0), (far, peers.1)]
}

fn messages_are_probed_claimed_and_served_by_tasks(network: Network) {
    let ([(near, to_far), (far, to_near)], len) = (pair(&network), network.long());
    let server = far.clone();
    spawn(async move {
        assert_eq!(near.transports_to_async(to_far).await.unwrap().len(), 1);
        let receive = async {
            assert_eq!(far.probe_async(Tag(1)).await.unwrap().len, len);
            let message = far.claim_async(to_near).await.unwrap();
            tokio::task::yield_now().await;
            let room = vec![0_u8; message.status().len].into_boxed_slice();
            message.recv(room).await.1
        };
        let send = near.start_send((to_far, Tag(1)), bytes::Bytes::from(noise(len))).into_future();
        let (received, (sent, _)) = tokio::join!(receive, send);
        assert!(sent.is_ok() && *received == noise(len));

        let call = near.start_send_active((to_far, Tag(2)), noise(len)).into_future();
        let (heard, _) = tokio::join!(far.recv_active_async(len), call);
        assert!(heard.unwrap().0 == noise(len));
        near.start_send_active((to_far, Tag(3)), String::from("last")).await.0.unwrap();
        near.remove_peer_async(to_far).await.unwrap();
    });
    let mut handlers = Handlers::new(8);
    handlers.on(Tag(3), |_, _, text| (text == b"last").then_some(()).ok_or(Error::Cancelled));
    assert_eq!(pollster::block_on(server.serve_async(&mut handlers)).unwrap().tag, Tag(3));
}

fn windows_are_used_by_tasks(network: Network) {
    let ([(near, to_far), (far, _)], len) = (pair(&network), network.long());
    spawn(async move {
        let mut window = far.window(16 + len).unwrap();
        let key = window.key(.., Rights::all()).unwrap();
        let remote = near.attach_async(key.as_bytes()).await.unwrap();
        assert_eq!(near.attach_by_id_async(to_far, key.id()).await.unwrap().size(), 16 + len);

        let put = near.start_put_signal(&remote, 16, noise(len), (0, Op::Sum, 5)).into_future();
        let (signal, (put, _)) =
            tokio::join!(far.wait_signal_async(&window, 0, |word| word > 0), put);
        assert_eq!((signal, put.map(drop)), (Ok(5), Ok(())));
        let gets = Vec::from_iter((0..600).map(|n| (16 + n, vec![0_u8; 3])));
        let (outcome, gets) = near.get_batch_async(&remote, gets).await;
        let expected = noise(len);
        assert!(
            outcome.is_ok() && gets.iter().all(|(at, bytes)| bytes[..] == expected[at - 16..][..3])
        );

        near.start_accumulate(&remote, 0, Op::Sum, vec![1_u64, 2]).await.0.unwrap();
        assert_eq!(near.fetch_op_async(&remote, 0, Op::Sum, 1_u64).await, Ok(6));
        assert_eq!(
            near.get_accumulate_async(&remote, 0, Op::Max, vec![0_u64, 9]).await,
            Ok(vec![7, 2])
        );
        let (refused, kept) =
            near.put_batch_async(&remote, vec![(0, "never"), (len + 16, "outside")]).await;
        assert!(matches!(refused, Err(Error::OutsideWindow { .. })) && kept.len() == 2);
        near.put_batch_async(&remote, vec![(16, "ab"), (18, "c")]).await.0.unwrap();
        near.flush_local_async(to_far).await.and(near.flush_local_all_async().await).unwrap();
        near.flush_async(to_far).await.and(near.flush_all_async().await).unwrap();

        far.revoke_async(&key).await.and(far.revoke_all_async(&window).await).unwrap();
        assert_eq!(window.slice::<u64>(..16).unwrap(), [7, 9]);
        assert_eq!(window.slice::<u8>(16..19).unwrap(), b"abc");
    });
}

fn a_dropped_lock_or_request_for_one_lets_the_next_in(network: Network) {
    let [(near, _), (far, _)] = pair(&network);
    spawn(async move {
        let window = far.window(8).unwrap();
        let remote =
            near.attach_async(window.key(.., Rights::all()).unwrap().as_bytes()).await.unwrap();
        let lock = || near.lock_async(&remote, LockKind::Exclusive);
        let held = lock().await.unwrap();
        assert!(timeout(MOMENT, lock()).await.is_err());
        drop(held);
        // This one is granted before its future is dropped, and nobody sees that.
        let mut unseen = Box::pin(lock());
        drop(timeout(std::time::Duration::ZERO, &mut unseen).await);
        tokio::time::sleep(MOMENT).await;
        drop(unseen);
        lock().await.unwrap().unlock().await.unwrap();
    });
}

fn collectives_and_fences_are_awaited(network: Network) {
    let (ends, len) = ([0, 1, 2].map(|n| network.open(n).share()), network.long());
    let addresses = ends.each_ref().map(|end| end.address());
    let member = move |(rank, end): (u32, SharedEndpoint)| async move {
        let members = || addresses.iter().map(|address| end.add_peer(address)).collect();
        let group = Group::new(0, members(), Rank(rank)).unwrap();
        end.barrier_async(&group).await.unwrap();
        let data = if rank == 1 { noise(len) } else { vec![0; len] };
        assert!(end.broadcast_async(&group, Rank(1), data).await.unwrap() == noise(len));
        assert_eq!(end.allgather_async(&group, &[rank, 7]).await.unwrap(), [0, 7, 1, 7, 2, 7]);
        let digits = end.allreduce_async(&group, vec![[rank + 1, 10]], |a, b| {
            [a[0] * b[1] + b[0], a[1] * b[1]]
        });
        assert_eq!(digits.await.unwrap(), [[123, 1000]]);

        let mut cells = end.group_window_async(&group, end.window(4).unwrap()).await.unwrap();
        let next = end.window_at_async(&cells, Rank((rank + 1) % 3)).await.unwrap();
        end.start_put(next, 0, vec![rank]).await.0.unwrap();
        end.fence_async(&cells).await.unwrap();
        assert_eq!(
            end.compute_async(&mut cells, |own: &mut [u32]| own[0]).await,
            Ok((rank + 2) % 3)
        );

        // One member drops its call, and the others are not left waiting.
        match rank {
            0 => assert!(
                timeout(MOMENT, end.allreduce_async(&group, vec![0_u8; len], u8::max))
                    .await
                    .is_err()
            ),
            _ => tokio::time::sleep(10 * MOMENT).await,
        }
        assert_fails(end.allreduce_async(&group, vec![0_u8; len], u8::max).await, &["out of step"]);
        end.barrier_async(&Group::new(1, members(), Rank(rank)).unwrap()).await.unwrap();
    };
    spawn(
        async move { tokio::task::JoinSet::from_iter((0..).zip(ends).map(member)).join_all().await },
    );
}

#[derive(Default)]
struct Woken(AtomicBool);

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Ordering::SeqCst);
    }
}

fn a_call_that_a_poll_completes_wakes_the_task(network: Network) {
    let [(near, to_far), (far, to_near)] = pair(&network);
    near.send((to_far, Tag(0)), &[0_u8]).unwrap();
    far.recv(to_near, &mut [0_u8]).unwrap();
    for _ in 0..20 {
        // An empty synchronous call is whole as soon as it is matched.
        let call = Envelope::new(to_far, Tag(1)).synchronous();
        let (call, woken) =
            (near.start_send_active(call, Vec::<u8>::new()), Arc::<Woken>::default());
        let (mut heard, waker) = (pin!(far.recv_active_async(8)), Waker::from(woken.clone()));
        while heard.as_mut().poll(&mut Context::from_waker(&waker)).is_pending() {
            eventually(|| woken.0.swap(false, Ordering::SeqCst));
        }
        call.finish().0.unwrap();
    }
}

#[test]
fn a_dropped_probe_leaves_no_waker_on_an_idle_endpoint() {
    let (endpoint, woken) = (Network::sm().open(0).share(), Arc::<Woken>::default());
    let waker = Waker::from(woken.clone());
    assert!(pin!(endpoint.probe_async(Tag(1))).poll(&mut Context::from_waker(&waker)).is_pending());
    drop(waker);
    assert_eq!(Arc::strong_count(&woken), 1);
}

fn a_fence_that_is_dropped_in_its_flush_fails_at_the_others(network: Network) {
    let ends = [0, 1].map(|n| network.open(n).share());
    let addresses = ends.each_ref().map(|end| end.address());
    let member = |rank: u32| {
        let end = &ends[rank as usize];
        let members = addresses.iter().map(|address| end.add_peer(address)).collect();
        let group = Group::new(0, members, Rank(rank)).unwrap();
        end.group_window(&group, end.window(4).unwrap()).unwrap()
    };
    let (mut ours, mut theirs) = std::thread::scope(|threads| {
        let theirs = threads.spawn(|| member(1));
        (member(0), theirs.join().unwrap())
    });
    ends[0].put(ends[0].window_at(&ours, Rank(1)).unwrap(), 0, &[1_u8]).unwrap();
    let mut task = Context::from_waker(Waker::noop());
    assert!(pin!(ends[0].compute_async(&mut ours, |_: &mut [u8]| ())).poll(&mut task).is_pending());
    assert_fails(ends[1].compute(&mut theirs, |_: &mut [u8]| ()), &["out of step"]);
}

#[test]
fn a_wait_for_a_signal_can_time_out_while_the_word_keeps_changing() {
    let endpoint = Network::sm().open(0).share();
    let window = endpoint.window(8).unwrap();
    let never = |_| window.fetch_op(0, Op::Sum, 1_u64).is_err();
    assert_eq!(endpoint.within(MOMENT).wait_signal(&window, 0, never), Err(Error::TimedOut));
    let runtime = Builder::new_current_thread().enable_time().build().unwrap();
    let wait = async { timeout(MOMENT, endpoint.wait_signal_async(&window, 0, never)).await };
    assert!(runtime.block_on(wait).is_err());
}

fn closing_ends_every_wait_of_every_clone(network: Network) {
    let [(near, to_far), (far, _)] = pair(&network);
    spawn(async move {
        let window = near.window(8).unwrap();
        near.start_send((to_far, Tag(1)), "delivered").await.0.unwrap();
        let receive = near.start_recv(Pattern::ANY, vec![0_u8; 8]).into_future();
        let signal = near.wait_signal_async(&window, 0, |word| word > 0);
        let ((received, _), probed, signal, closed, again) = tokio::join!(
            receive,
            near.probe_async(Tag(9)),
            signal,
            near.close_async(),
            near.close_async()
        );
        assert_eq!(
            [received.err(), probed.err(), signal.err()],
            [const { Some(Error::Closed) }; 3]
        );
        assert_eq!((closed, again), (Ok(()), Ok(())));
        assert_eq!(far.recv_vec_async(Tag(1), 64).await.unwrap().0, b"delivered");

        assert_eq!(near.recv(Pattern::ANY, &mut [0_u8]), Err(Error::Closed));
        assert_eq!(near.send((near.add_peer(&far.address()), Tag(1)), "late"), Err(Error::Closed));
        while !matches!(near.event_async().await, Event::Left(_, Error::Closed)) {}
    });
}

#[test]
fn dropping_a_shared_endpoint_does_not_wait_for_a_slow_peer_and_loses_nothing() {
    let [(near, to_far), (far, _)] = pair(&Network::sm());
    let block = Arc::new(noise(1 << 20));
    drop(near.start_send((to_far, Tag(1)), block.clone()));
    // The receive comes only afterwards, so a drop that waited would time out and lose the message.
    drop(near);
    assert!(far.recv_vec(Tag(1), 1 << 20).unwrap().0 == *block);
    while !matches!(far.event().unwrap(), Event::Left(_, Error::PeerLeft(_))) {}
    eventually(|| Arc::strong_count(&block) == 1);
}

#[test]
fn a_service_that_has_stopped_accepting_serves_only_the_clients_that_it_has() {
    let settings = with_secret(config(&[loopback()]));
    let (server, service) = serve(&settings, "127.0.0.1:0");
    let [early, late] = [(); 2].map(|()| Endpoint::open(&settings).unwrap().share());
    let server = server.share();
    spawn(async move {
        let peer = early.connect_async(&service).await.unwrap();
        server.stop_accepting();
        assert_fails(late.connect_async(&service).await, &["cannot reach", &service]);
        assert_fails(late.connect_async("no port").await, &["host:port"]);
        early.start_send((peer, Tag(1)), "still here").await.0.unwrap();
        assert_eq!(server.recv_vec_async(Tag(1), 64).await.unwrap().0, b"still here");
        assert!(matches!((server.try_event(), server.try_event()), (Some(Event::Joined(_)), None)));
    });
}

#[test]
fn an_endpoint_that_has_stopped_accepting_can_still_call_a_peer_that_it_refused() {
    let [(near, to_far), (far, to_near)] = pair(&Network::sm());
    far.stop_accepting();
    assert!(near.send(Envelope::new(to_far, Tag(1)).synchronous(), "refused").is_err());
    far.send((to_near, Tag(1)), "called back").unwrap();
    assert_eq!(near.recv_vec(Tag(1), 64).unwrap().0, b"called back");
}

#[test]
fn a_claimed_message_is_discarded_if_its_buffer_panics() {
    struct Broken(Vec<u8>);
    // SAFETY: the bytes are on the heap.
    unsafe impl byway::Buffer for Broken {
        fn source(&self) -> byway::Source<'_> {
            (&self.0).into()
        }
    }
    // SAFETY: it lends nothing to write to.
    unsafe impl byway::BufferMut for Broken {
        fn target(&mut self) -> byway::Target<'_> {
            panic!("a broken buffer")
        }
    }

    let [(near, to_far), (far, _)] = pair(&Network::sm());
    let [first, second] = [(); 2].map(|()| near.start_send((to_far, Tag(1)), noise(1 << 20)));
    let (claimed, owned) =
        (far.claim(Tag(1)).unwrap(), pollster::block_on(far.claim_async(Tag(1))));
    assert!(catch_unwind(AssertUnwindSafe(|| drop(claimed.start_recv(Broken(vec![]))))).is_err());
    assert!(catch_unwind(AssertUnwindSafe(|| drop(owned.unwrap().recv(Broken(vec![]))))).is_err());
    assert!(first.finish().0.is_ok() && second.finish().0.is_ok());
}

#[test]
fn a_long_access_on_a_shared_endpoint_is_done_in_steps_between_which_others_can_enter() {
    let (endpoint, len) = (Network::sm().open(0).share(), 32 << 20);
    let window = endpoint.window(len).unwrap();
    let remote = endpoint.attach(window.key(.., Rights::all()).unwrap().as_bytes()).unwrap();
    let put = endpoint.start_put(&remote, 0, noise(len));
    assert!(put.outcome().is_none());
    put.finish().0.unwrap();
    assert!(endpoint.start_get(&remote, 0, vec![0_u8; len]).finish().1 == noise(len));
}

#[test]
fn a_program_needs_no_other_crate_and_one_type_of_error() -> byway::Result<()> {
    #[derive(Clone, Copy, Debug, PartialEq, FromBytes, IntoBytes, Immutable)]
    #[zerocopy(crate = "byway::zerocopy")]
    #[repr(C)]
    struct Point(f32, f32);

    let endpoint = Endpoint::open(&config(&[]))?;
    let peer = endpoint.add_peer(&byway::Address::from_bytes(&endpoint.address().to_bytes())?);
    endpoint.start_send((peer, Tag(1)), Box::<[_]>::from([Point(1.0, 2.0)])).finish().0?;
    let (status, bytes) = endpoint.start_recv(peer, bytes::BytesMut::zeroed(8)).finish();
    assert_eq!((status?.len, Point::read_from_bytes(&bytes)), (8, Ok(Point(1.0, 2.0))));
    assert_fails(endpoint.connect("no port").map_err(Error::from), &["cannot reach no port"]);
    Ok(())
}
