//! Experts that are fetched a layer ahead, on a guess.

use std::sync::Arc;

use spillway_gpu::GpuDevice;
use spillway_ir::{BackendConfig, Choices, Device, ExpertSettings, Op, Program};
use spillway_kernels::Reference;
use spillway_kernels::device_query::sample_program;

use crate::driver::Emulator;
use crate::elastic_kv::{self, scores};

/// A model whose last router sees its input negated, so that the layer before points to the wrong experts.
fn misleading() -> Program {
    let mut program = sample_program();
    let last = program.ops.iter().rposition(|op| matches!(op, Op::Moe(_))).unwrap();
    let Op::Norm(norm) = &mut program.ops[last - 1] else { panic!("no norm comes before the experts") };
    norm.weight = norm.weight.iter().map(|weight| -weight).collect();
    program
}

#[test]
fn wrong_guesses_move_bytes_but_change_no_result_and_no_count_of_uses() {
    let (program, device) = (Arc::new(misleading()), GpuDevice::new(Arc::new(Emulator::new(86, 99 << 10))));
    let experts = ExpertSettings { cache_slots: 6, ..elastic_kv::CONFIG.experts };
    let config = BackendConfig { elastic_pages: 0, experts, ..elastic_kv::CONFIG };
    let load = |device: &dyn Device| device.load(program.clone(), &config, &Choices::default(), &|_, _| ()).unwrap();
    let (mut backend, mut reference) = (load(&device), load(&Reference));
    let mut uses = Vec::new();
    for page in 0..4 {
        let (found, wanted) = (scores(&mut *backend, page).unwrap(), scores(&mut *reference, page).unwrap());
        assert!(found.iter().zip(&wanted).all(|(a, b)| (a - b).abs() < 0.1), "page {page}: {found:?} for {wanted:?}");
        let stats = backend.stats();
        uses.push(stats.expert_hits + stats.expert_fetches + stats.expert_cpu_runs);
    }
    let (stats, moe) = (backend.stats(), program.moes().next().unwrap());
    assert!(stats.fetched_bytes > stats.expert_fetches * moe.experts[0].packed_layout().1 as u64, "{stats:?}");

    let resident = BackendConfig { experts: ExpertSettings { cache_slots: usize::MAX, ..experts }, ..config };
    let mut resident = device.load(program.clone(), &resident, &Choices::default(), &|_, _| ()).unwrap();
    for (page, uses) in (0..).zip(uses) {
        scores(&mut *resident, page).unwrap();
        assert_eq!(resident.stats().expert_hits, uses);
    }
}
