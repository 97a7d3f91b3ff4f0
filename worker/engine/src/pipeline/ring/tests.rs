//! Rings of threads, over loopback.

use std::net::TcpListener;
use std::thread;

use spillway_proto::Ping;
use tokio::runtime::Runtime;

use super::*;

struct Group {
    stages: Vec<Neighbours>,
    addresses: watch::Sender<Addresses>,
    _runtime: Runtime,
}

/// Each stage has the credentials and the settings that `vary` leaves it.
fn group(count: usize, vary: impl Fn(&mut StageConfig, &mut Security)) -> Group {
    let (runtime, addresses) = (Runtime::new().unwrap(), watch::Sender::new(Addresses::new()));
    let stage = |index| {
        let (_inside, listener) = (runtime.enter(), TcpListener::bind("127.0.0.1:0").unwrap());
        let address = listener.local_addr().unwrap().to_string();
        addresses.send_modify(|known| _ = known.insert(index as u32, Address { at: address.clone(), is_listed: true }));
        let mut stage =
            StageConfig { group: "g".into(), index, count, address, layer_split: vec![], stream_only: false };
        let mut security = Security { token: "sixteen-or-more-letters".parse().ok(), tls: None };
        vary(&mut stage, &mut security);
        let status = Status::new(String::new(), String::new());
        let (neighbours, service) = Neighbours::new(&stage, &security, &status, addresses.subscribe());
        let server = spillway_proto::server().add_service(security.guard(service));
        runtime.spawn(server.serve_with_incoming(security.incoming(listener).unwrap()));
        neighbours
    };
    Group { stages: (0..count).map(stage).collect(), addresses, _runtime: runtime }
}

/// Passes everything on, until an empty message makes the last stage end the ring.
fn echo(mut neighbours: Neighbours) {
    let Ok(mut ring) = neighbours.join() else { return };
    let (StageConfig { index, count, .. }, spin) = (neighbours.stage, Duration::from_micros(50));
    let why = loop {
        match ring.receive(spin) {
            Ok((_, hidden)) if hidden.is_empty() && index + 1 == count => {
                break RingError::new("it was asked to".into());
            }
            Ok((kind, hidden)) => ring.send(kind, hidden),
            Err(why) => break why,
        }
    };
    ring.end(&why);
}

#[test]
fn messages_keep_their_order_over_memory_and_stream_and_a_break_says_why() {
    for stream_only in [false, true] {
        let mut group = group(3, |stage, _| stage.stream_only = stream_only);
        let later = Vec::from_iter(group.stages.drain(1..).map(|stage| thread::spawn(|| echo(stage))));
        let mut ring = group.stages[0].start().unwrap();
        assert_eq!(ring.shares_memory(), !stream_only);
        // The second is too large for shared memory, and those after it overtake it there.
        let sent = [3, 1_100_000, 1, 70_000, 5].map(|count| Vec::from_iter((0..count).map(|at| (at + count) as f32)));
        sent.iter().for_each(|hidden| ring.send(Kind::Ping(Ping {}), hidden.clone()));
        assert!(sent.iter().all(|hidden| ring.receive(Duration::ZERO).unwrap().1 == *hidden));

        ring.send(Kind::Ping(Ping {}), Vec::new());
        assert_eq!(
            ring.idle_waiter().wait(std::future::pending::<()>()),
            Err(RingError::new("it was asked to".into()))
        );
        later.into_iter().for_each(|stage| stage.join().unwrap());
    }
}

#[test]
fn a_caller_without_the_token_or_of_another_group_is_refused() {
    let refusal = |vary: fn(&mut StageConfig, &mut Security)| group(2, vary).stages[0].start().err().unwrap().why;
    let tokenless = refusal(|stage, security| _ = security.token.take_if(|_| stage.index == 0));
    let stranger = refusal(|stage, _| stage.count = 3 - stage.index);
    assert!(tokenless.starts_with("stage 2 at 127.0.0.1:") && tokenless.contains("cluster token"), "{tokenless}");
    assert!(stranger.ends_with("is stage 2 of 2 in group g, not stage 2 of 3 in group g"), "{stranger}");
}

#[test]
fn wrong_credentials_anywhere_are_a_refusal_unless_the_address_is_out_of_date() {
    for is_listed in [true, false] {
        let mut group = group(3, |stage, security| {
            security.token = if stage.index == 2 { "the-last-has-another".parse().ok() } else { security.token.take() };
        });
        group.addresses.send_modify(|known| known.get_mut(&2).unwrap().is_listed = is_listed);
        let second = group.stages.remove(1);
        let second = thread::spawn(|| echo(second));
        let loss = group.stages[0].start().err().unwrap();
        assert!(loss.why.starts_with("stage 3 at ") && loss.is_refusal == is_listed, "{loss:?}");
        second.join().unwrap();
    }
}
