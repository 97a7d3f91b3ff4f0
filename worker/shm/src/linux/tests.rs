//! Workers that share weights, as threads of one process.

use std::sync::{Mutex, mpsc};

use spillway_ir::{Buf, Format, Matrix, Mlp, Moe, Op, Program};

use super::*;
use crate::parts::Parts;
use crate::{Kind, present, share};

/// Two experts then have three pieces, and matrices that cross their borders.
const ROWS: usize = 3001;
const BYTES: usize = ROWS * 1000;

/// A layer of two experts for each number, with its own names and `data` in every matrix.
fn program(layers: &[usize], data: &Blob) -> Program {
    let layer = |layer: &usize| {
        let matrix = |name: &str| Matrix {
            names: [format!("{layer}.{name}")].into(),
            ..Matrix::new(Format::F32, ROWS, 250, data.clone(), [].into()).unwrap()
        };
        let experts = ["a", "b"].map(|name| Mlp::new(matrix(name), matrix(name), matrix(name))).into();
        let (input, out, router) = (Buf(0), Buf(1), matrix("router"));
        Op::Moe(Moe::new(input, spillway_ir::Router::softmax(router, 1), experts, out))
    };
    Program { ops: layers.iter().map(layer).collect(), ..Program::default() }
}

fn experts(_: &Matrix, kind: Kind) -> bool {
    kind == Kind::Expert
}

/// Of this process alone.
fn origin() -> Origin<'static> {
    Origin { digest: Sha256::digest(std::process::id().to_string()).into(), verify: &|| Ok(()) }
}

fn pattern() -> Vec<u8> {
    Vec::from_iter(0..251).repeat(BYTES / 251 + 1)[..BYTES].to_vec()
}

/// The pattern, made after `on_read` has seen each read.
fn watched(on_read: impl Fn(usize) + Send + Sync + 'static) -> Blob {
    let bytes = pattern();
    Blob::derived(BYTES, 1, move |start, out| {
        on_read(out.len());
        out.copy_from_slice(&bytes[start..][..out.len()]);
        Ok(())
    })
}

/// Shares some layers, checks their bytes, and says how many matrices' worth it read.
fn load(layers: &[usize]) -> (Program, f64) {
    let read = Arc::new(AtomicUsize::new(0));
    let counted = read.clone();
    let data = watched(move |bytes| _ = counted.fetch_add(bytes, Relaxed));
    let shared = share(&program(layers, &data), origin(), &experts, &|_, _| ()).unwrap();
    expect(&shared.program, &pattern());
    (shared.program, read.load(Relaxed) as f64 / BYTES as f64)
}

fn expect(program: &Program, bytes: &[u8]) {
    for matrix in program.moes().flat_map(|moe| &moe.experts).flat_map(Mlp::matrices) {
        assert!(matrix.data.shared_whole().is_some() && matrix.data.bytes() == bytes);
    }
}

#[test]
fn a_layer_is_read_once_and_lasts_as_long_as_any_worker_has_it() {
    let layers_present = |layers: &[usize]| {
        present(&program(layers, &pattern().into()), origin().digest, &experts) as f64 / (6 * BYTES) as f64
    };
    assert_eq!(layers_present(&[0, 1]), 0.0);
    let (first, read) = load(&[0, 1]);
    assert_eq!((read, layers_present(&[1, 2]).round()), (12.0, 1.0));
    let (second, read) = load(&[1, 2]);
    assert_eq!(read, 6.0);
    drop(first);
    assert_eq!((layers_present(&[0]), load(&[1, 2]).1), (0.0, 0.0));
    drop(second);
    assert_eq!(layers_present(&[0, 1, 2]), 0.0);
}

#[test]
fn what_a_dead_worker_began_is_finished_by_the_next() {
    let program = program(&[3], &pattern().into());
    let parts = Parts::new(&program, &experts).list;
    let (regions, _server, _) = open(&parts, origin().digest).unwrap();
    let pieces: Vec<_> = regions[0].pieces().collect();
    assert!(pieces[0].claim() && pieces[1].claim());
    pieces[0].fill(&parts[0], origin(), &mut Vec::new()).unwrap();
    let left = 6.0 - region::PIECE as f64 / BYTES as f64;
    assert!((load(&[3]).1 - left).abs() < 0.01);
}

#[test]
fn a_worker_that_stalls_in_mid_fill_holds_up_nobody() {
    let (gate, (stalled, stall)) = (Arc::new(Mutex::new(())), mpsc::channel());
    let closed = gate.lock();
    let data = watched({
        let gate = gate.clone();
        move |_| drop((stalled.send(()), gate.lock()))
    });
    thread::scope(|scope| {
        let slow = scope.spawn(|| share(&program(&[4], &data), origin(), &experts, &|_, _| ()).unwrap());
        stall.recv().unwrap();
        let (quick, _) = load(&[4]);
        drop(closed);
        expect(&slow.join().unwrap().program, &pattern());
        expect(&quick, &pattern());
    });
}

#[test]
fn other_weights_are_not_taken_for_these() {
    let held = [1, 2].map(|first| {
        let (bytes, mut origin) = ([&[first], &pattern()[1..]].concat(), origin());
        origin.digest[0] ^= first;
        (share(&program(&[5], &bytes.clone().into()), origin, &experts, &|_, _| ()).unwrap().program, bytes)
    });
    held.iter().for_each(|(program, bytes)| expect(program, bytes));
}

#[test]
fn what_is_read_from_a_file_that_has_changed_reaches_no_other_worker() {
    let (sound, _) = load(&[6]);
    let spoilt = program(&[6], &vec![7; BYTES].into());
    let parts = Parts::new(&spoilt, &experts).list;
    let (regions, _server, _) = open(&parts, origin().digest).unwrap();
    let changed = Origin { verify: &|| Err(Error::Failed("it changed".into())), ..origin() };
    assert!(regions[0].pieces().all(|piece| piece.fill(&parts[0], changed, &mut Vec::new()).is_err()));
    expect(&sound, &pattern());
}
