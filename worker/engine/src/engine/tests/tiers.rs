//! Prefixes that leave the device for RAM or disk, and come back.

use std::fs;
use std::path::{Path, PathBuf};

use spillway_ir::CachePool;
use spillway_proto::PrefixRetention;

use super::prefix_cache::{ask, run};
use super::*;
use crate::PrefixCacheDir;
use crate::status::Status;

/// Whether it is recurrent, and its windows.
const MODELS: [(bool, &[usize]); 4] = [(false, &[]), (true, &[]), (false, &[40, 100]), (true, &[70])];
const PLENTY: u64 = 1 << 20;

/// Room for one conversation.
fn machine((recurrent, windows): (bool, &[usize])) -> (Fake, Limits) {
    let (mut fake, limits) = setup(12, 2, 128, true);
    let backend_config = BackendConfig { state_slots: 4, ..limits.backend_config };
    let limits = Limits { backend_config, recurrent, windows: windows.into(), ..limits };
    fake.configure(&limits);
    (fake, limits)
}

fn open(model: &str, fake: &mut Fake, limits: &Limits, ram: u64, dir: Option<(&Path, u64)>) -> (PrefixTiers, Status) {
    let pools = limits.pools().map(|pool: CachePool| (pool, fake.block_bytes(pool).unwrap())).collect();
    let dir = dir.map(|(path, limit)| PrefixCacheDir { path: path.into(), limit: Some(limit) });
    let status = Status::new("worker".into(), "cpu".into());
    (PrefixTiers::new(blake3::hash(model.as_bytes()), pools, ram, dir.as_ref(), &status).unwrap(), status)
}

fn conversation(token: u32) -> Request {
    ask(&[&[token; 700]], &[], 3)
}

/// Starts a worker on a folder, runs the requests in turn, and stops it. Returns their cached tokens and its warnings.
fn life(name: &str, model: (bool, &[usize]), dir: (&Path, u64), requests: &[Request]) -> (Vec<u32>, Vec<String>) {
    let (mut fake, limits) = machine(model);
    let (mut tiers, status) = open(name, &mut fake, &limits, 0, Some(dir));
    let mut engine = Engine::new(&mut fake, limits).with_tiers(Some(&mut tiers));
    let cached = requests.iter().map(|request| run(&mut engine, [request.clone()]).0[0]).collect();
    engine.persist(|| Ok(())).unwrap();
    (cached, status.watch().borrow().warnings.clone())
}

fn files(dir: &Path) -> Vec<PathBuf> {
    let mut files = Vec::from_iter(fs::read_dir(dir.join("prefixes")).unwrap().map(|entry| entry.unwrap().path()));
    files.sort_by_key(|path| path.metadata().unwrap().modified().unwrap());
    files
}

#[test]
fn conversations_that_evict_each_other_resume_from_ram() {
    for model in MODELS {
        let (mut fake, limits) = machine(model);
        let (mut tiers, _) = open("model", &mut fake, &limits, PLENTY, None);
        let engine = &mut Engine::new(&mut fake, limits).with_tiers(Some(&mut tiers));
        let cached = [1, 2, 3, 1, 2, 3, 1].map(|token| run(engine, [conversation(token)]).0[0]);
        assert_eq!(cached, [0, 0, 0, 640, 640, 640, 640], "{model:?}");
        let salted = Request { cache_scope: vec![9], ..conversation(2) };
        assert_eq!(run(engine, [salted]).0, [0], "another scope");
    }
}

#[test]
fn a_full_tier_loses_a_prefix_from_its_end() {
    let (mut fake, limits) = machine(MODELS[0]);
    let page = fake.block_bytes(CachePool::Pages(None)).unwrap() as u64;
    let (mut tiers, _) = open("model", &mut fake, &limits, 4 * page, None);
    let engine = &mut Engine::new(&mut fake, limits).with_tiers(Some(&mut tiers));
    let whole_cache = ask(&[&[2; 760]], &[], 3);
    assert_eq!([conversation(1), whole_cache, conversation(1)].map(|it| run(engine, [it]).0[0]), [0, 0, 4 * 64]);

    let dir = tempfile::tempdir().unwrap();
    let four_files = (dir.path(), 4 * 4096);
    life("model", MODELS[0], four_files, &[conversation(1)]);
    assert_eq!(files(dir.path()).len(), 4);
    assert_eq!(life("model", MODELS[0], four_files, &[conversation(1)]).0, [4 * 64]);
    life("another", MODELS[0], (dir.path(), 2 * 4096), &[]);
    assert_eq!(files(dir.path()).len(), 2, "the limit is for all models together");
}

#[test]
fn a_stop_writes_what_is_cached_for_the_same_model_alone() {
    for model in MODELS {
        let dir = tempfile::tempdir().unwrap();
        let (dir, requests) = ((dir.path(), PLENTY), [1, 2].map(conversation));
        assert_eq!(life("model", model, dir, &requests), (vec![0, 0], vec![]));
        assert_eq!(life("another", model, dir, &requests), (vec![0, 0], vec![]));
        assert_eq!(life("model", model, dir, &requests), (vec![640, 640], vec![]), "{model:?}");
    }
}

#[test]
fn what_is_not_to_be_found_again_is_not_written() {
    let dir = tempfile::tempdir().unwrap();
    let private = Request { prefix_retention: PrefixRetention::ForChoices.into(), ..conversation(1) };
    life("model", MODELS[1], (dir.path(), PLENTY), &[private]);
    life("model", MODELS[1], (dir.path(), PLENTY), &[ask(&[&[2; 300], &[POISON; 100]], &[], 3)]);
    assert_eq!(files(dir.path()), [""; 0].map(PathBuf::from));
}

#[test]
fn a_recurrent_models_pages_go_only_as_far_as_a_snapshot_that_is_worth_its_copy() {
    for (min_snapshot_tokens, wanted) in [(640, 10 + 1), (641, 0)] {
        let (dir, (mut fake, limits)) = (tempfile::tempdir().unwrap(), machine(MODELS[1]));
        let (mut tiers, _) = open("model", &mut fake, &limits, 0, Some((dir.path(), PLENTY)));
        let mut engine = Engine::new(&mut fake, limits).with_tiers(Some(&mut tiers));
        engine.cache.note_evictions(min_snapshot_tokens);
        run(&mut engine, [conversation(1)]);
        engine.persist(|| Ok(())).unwrap();
        assert_eq!(files(dir.path()).len(), wanted);
    }
}

#[test]
fn a_prefix_that_a_request_failed_on_is_not_restored_again() {
    let (mut fake, limits) = machine(MODELS[0]);
    let (mut tiers, _) = open("model", &mut fake, &limits, PLENTY, None);
    let engine = &mut Engine::new(&mut fake, limits).with_tiers(Some(&mut tiers));
    let failing = ask(&[&[1; 700], &[POISON]], &[], 3);
    let requests = [conversation(1), conversation(2), failing, conversation(1)];
    assert_eq!(requests.map(|request| run(engine, [request]).0[0]), [0, 0, 640, 0]);
}

#[test]
fn any_damage_to_any_file_costs_only_time() {
    let damages: [fn(&mut Vec<u8>); 5] = [
        |bytes| bytes.truncate(bytes.len() - 1),
        Vec::clear,
        |bytes| bytes.push(0),
        |bytes| *bytes.last_mut().unwrap() ^= 1,
        |bytes| bytes[12] = b'2',
    ];
    let (model, requests) = (MODELS[3], [conversation(1)]);
    let mut shortened = 0;
    for victim in 0.. {
        let dir = tempfile::tempdir().unwrap();
        life("model", model, (dir.path(), PLENTY), &requests);
        let Some(path) = files(dir.path()).into_iter().nth(victim) else { break };
        let mut bytes = fs::read(&path).unwrap();
        damages[victim % damages.len()](&mut bytes);
        fs::write(&path, bytes).unwrap();
        let (cached, warnings) = life("model", model, (dir.path(), PLENTY), &requests);
        assert!(cached[0] < 640 && warnings[0].contains(path.to_str().unwrap()), "{cached:?} {warnings:?}");
        assert_eq!(life("model", model, (dir.path(), PLENTY), &requests), (vec![640], vec![]), "it was written anew");
        shortened += 1;
    }
    assert_eq!(shortened, 10 + 2 + 1, "pages, a window and a snapshot");
}

#[test]
fn a_file_under_anothers_name_is_dropped_and_foreign_files_are_left_alone() {
    let dir = tempfile::tempdir().unwrap();
    life("model", MODELS[0], (dir.path(), PLENTY), &[conversation(1)]);
    let [.., second, first] = &files(dir.path())[..] else { panic!("no files") };
    fs::copy(first, second).unwrap();
    let notes = dir.path().join("prefixes/notes.kv");
    fs::write(&notes, "mine").unwrap();
    assert_eq!(life("model", MODELS[0], (dir.path(), PLENTY), &[conversation(1)]).0, [64]);
    life("model", MODELS[0], (dir.path(), 0), &[conversation(1)]);
    assert_eq!(files(dir.path()), [notes]);
}

#[test]
fn a_disk_that_takes_nothing_fails_no_request() {
    let (dir, (mut fake, limits)) = (tempfile::tempdir().unwrap(), machine(MODELS[1]));
    let (mut tiers, status) = open("model", &mut fake, &limits, PLENTY, Some((dir.path(), PLENTY)));
    fs::remove_dir(dir.path().join("prefixes")).unwrap();
    let mut engine = Engine::new(&mut fake, limits).with_tiers(Some(&mut tiers));
    assert_eq!([1, 2, 1].map(|token| run(&mut engine, [conversation(token)]).0[0]), [0, 0, 640]);
    engine.persist(|| Ok(())).unwrap();
    assert!(matches!(&status.watch().borrow().warnings[..], [only] if only.contains("cannot be written")));
}

/// Opening a FIFO blocks, as a disk that hangs does.
#[cfg(unix)]
#[test]
fn steps_go_on_while_a_request_waits_for_the_disk() {
    let dir = tempfile::tempdir().unwrap();
    let short = ask(&[&[1; 100]], &[], 3);
    life("model", MODELS[0], (dir.path(), PLENTY), std::slice::from_ref(&short));
    let (mut fake, limits) = machine(MODELS[0]);
    let (mut tiers, _) = open("model", &mut fake, &limits, 0, Some((dir.path(), PLENTY)));
    let path = files(dir.path()).remove(0);
    fs::remove_file(&path).unwrap();
    assert!(std::process::Command::new("mkfifo").arg(&path).status().unwrap().success());

    let mut engine = Engine::new(&mut fake, limits).with_tiers(Some(&mut tiers));
    apply(&mut engine, admit(0, 1, short));
    apply(&mut engine, admit(1, 1, request(5, 20)));
    let mut run_until_one_ends = || loop {
        if let Some(update) = engine.step().unwrap().updates.into_iter().find(|update| update.finish.is_some()) {
            break (update.request_id, update.finish.unwrap().reason());
        }
    };
    assert_eq!(run_until_one_ends(), (1, FinishReason::Length));
    fs::write(&path, "").unwrap();
    assert_eq!(run_until_one_ends(), (0, FinishReason::Length));
}

proptest! {
    #![proptest_config(crate::seeded(200))]

    #[test]
    fn whatever_the_tiers_hold_each_request_has_the_output_it_would_have_alone(
        requests in vec(any_request(), 2..8),
        (pages, sequences, prefill, ahead) in (8..12usize, 1..5usize, 1..300usize, any::<bool>()),
        (model, spare_slots, elastic_pages) in (0..MODELS.len(), 0..4usize, 0..8usize),
        (lookup, head) in (any::<bool>(), any::<bool>()),
        (ram, disk) in (prop_oneof![Just(PLENTY), 0..4000u64], proptest::option::weighted(0.4, 1..40u64)),
        changes in vec(vec((0..12u8, 0..8u64), 0..60), 2),
    ) {
        let ((mut fake, limits), (recurrent, windows)) = (setup(pages, sequences, prefill, ahead), MODELS[model]);
        let backend_config = BackendConfig { state_slots: sequences + spare_slots, elastic_pages, ..limits.backend_config };
        let drafting = DraftConfig { lookup, head: head && recurrent, depth: Some(3) };
        let limits = Limits { backend_config, recurrent, drafting, windows: windows.into(), ..limits };
        let dir = tempfile::tempdir().unwrap();
        fake.configure(&limits);
        let (mut tiers, _) = open("model", &mut fake, &limits, ram, disk.map(|files| (dir.path(), 4096 * files)));
        for changes in changes {
            run_with_tiers(&mut fake, limits.clone(), Some(&mut tiers), &requests, changes)?;
        }
    }
}
