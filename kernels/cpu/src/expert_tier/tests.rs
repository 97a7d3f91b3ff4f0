use std::io::Write;
use std::sync::mpsc::channel;

use spillway_ir::{Format, Matrix};
use tempfile::NamedTempFile;

use super::*;

const PER_LAYER: usize = 12;
/// A header of odd length, so that no matrix is aligned in the file.
const HEADER: usize = 1001;

/// Two layers in a file. The second's experts are larger, and have no gate.
fn checkpoint() -> (NamedTempFile, [Vec<Mlp>; 2]) {
    let (mut file, mut rng) = (NamedTempFile::new().unwrap(), fastrand::Rng::with_seed(1));
    let mut bytes = vec![0; HEADER + PER_LAYER * 4 * (3 * 100 * 100 + 2 * 400 * 400)];
    rng.fill(&mut bytes);
    file.write_all(&bytes).unwrap();
    let (whole, mut end) = (Blob::open(file.path()).unwrap(), HEADER);
    let mut matrix = |side: usize| {
        end += 4 * side * side;
        Matrix::new(Format::F32, side, side, whole.slice(end - 4 * side * side..end).unwrap(), [].into()).unwrap()
    };
    let small = (0..PER_LAYER).map(|_| Mlp::new(matrix(100), matrix(100), matrix(100))).collect();
    (file, [small, (0..PER_LAYER).map(|_| Mlp::ungated(matrix(400), matrix(400))).collect()])
}

/// With this many of each layer's experts in RAM.
fn tier(layers: &[Vec<Mlp>], cached: usize) -> ExpertTier {
    let numbered = Vec::from_iter((0..).step_by(PER_LAYER).zip(layers.iter().map(Vec::as_slice)));
    let ram_bytes = layers.iter().map(|layer| (cached * layer[0].packed_layout().1) as u64).sum();
    let tier = ExpertTier::new(TierLayout::new(&numbered, ram_bytes), &numbered).unwrap();
    tier.fill(&|_| ()).unwrap();
    tier
}

/// Checks that each expert comes once, with the file's bytes. Returns how many bytes were read.
fn visit(tier: &ExpertTier, layers: &[Vec<Mlp>], experts: &[usize], mode: Misses) -> usize {
    let (before, mut seen) = (tier.read_bytes(), Vec::new());
    let check = |ready: &[(usize, &[u8])]| {
        for &(index, bytes) in ready {
            let mlp = &layers[experts[index] / PER_LAYER][experts[index] % PER_LAYER];
            let mut matrices = mlp.matrices().into_iter().zip(mlp.packed_layout().0);
            assert!(matrices.all(|(matrix, at)| bytes[at..].starts_with(matrix.data.bytes())));
            seen.push(index);
        }
        Ok(())
    };
    tier.visit(experts, mode, check).unwrap();
    seen.sort_unstable();
    assert_eq!(seen, Vec::from_iter(0..experts.len()));
    (tier.read_bytes() - before) as usize
}

#[test]
fn visits_on_two_threads_get_the_files_bytes_whatever_is_cached() {
    let (_file, layers) = checkpoint();
    for cached in [0, 1, 5, PER_LAYER] {
        let (tier, layers) = (&tier(&layers, cached), &layers);
        std::thread::scope(|scope| {
            for seed in 0..2 {
                scope.spawn(move || {
                    let mut rng = fastrand::Rng::with_seed(seed);
                    for _ in 0..15 {
                        let experts = Vec::from_iter((0..rng.usize(0..20)).map(|_| rng.usize(..2 * PER_LAYER)));
                        visit(tier, layers, &experts, if rng.bool() { Misses::Admit } else { Misses::Stream });
                    }
                });
            }
        });
        assert!(tier.tables().slots.iter().all(|slot| (slot.leases, slot.reads) == (0, 0)));
        assert_eq!(tier.read_bytes() == 0, cached == PER_LAYER);
    }
}

#[test]
fn decode_keeps_what_it_uses_most_and_prefill_reads_only_the_rest() {
    let (_file, layers) = checkpoint();
    let (tier, layer) = (tier(&layers[..1], 3), Vec::from_iter(0..PER_LAYER));
    let reads = |experts: &[usize], mode| {
        tier.tables().decay();
        visit(&tier, &layers, experts, mode) / layers[0][0].bytes()
    };
    assert_eq!(reads(&[9, 10, 11], Misses::Stream), 0, "it starts with the last");
    assert_eq!([[0, 1]; 3].map(|experts| reads(&experts, Misses::Admit)), [2, 0, 0]);
    assert_eq!([2, 3, 4].map(|expert| reads(&[expert], Misses::Admit)), [1, 1, 1]);
    assert_eq!(reads(&layer, Misses::Stream), PER_LAYER - 3);
    assert_eq!(reads(&[0, 1, 4], Misses::Admit), 0, "neither single uses nor the prompt evicted them");

    (0..5000).for_each(|_| tier.tables().decay());
    assert_eq!([2, 3, 5, 2, 3, 5].map(|expert| reads(&[expert], Misses::Admit)), [1, 1, 1, 0, 0, 0]);
}

#[test]
fn a_read_that_fails_names_its_file_and_hands_over_nothing() {
    let (file, layers) = checkpoint();
    let tier = tier(&layers, 1);
    file.as_file().set_len(HEADER as u64 + 5000).unwrap();
    let error = tier.visit(&[0], Misses::Admit, |_| panic!("it was not read")).unwrap_err().to_string();
    assert!(error.contains(file.path().to_str().unwrap()), "{error}");
    assert!(tier.visit(&[0], Misses::Admit, |_| panic!("it was not read")).is_err() && tier.check().is_err());
}

#[test]
fn a_read_that_hangs_names_its_file() {
    let (file, mut layers) = checkpoint();
    let (stored, (release, released)) = (layers[0][0].up.data.clone(), channel::<()>());
    let released = Mutex::new(released);
    layers[0][0].up.data = Blob::derived(1, stored.len(), move |_, out| {
        stored.read_at(0, out)?;
        let _ = released.lock().unwrap().recv();
        Ok(())
    });
    let tier = ExpertTier { timeout: Duration::from_millis(500), ..tier(&layers, 1) };
    let error = tier.visit(&[0], Misses::Admit, |_| panic!("it was not read")).unwrap_err().to_string();
    assert!(error.contains(file.path().to_str().unwrap()) && error.contains("has not answered"), "{error}");
    drop(release);
}
