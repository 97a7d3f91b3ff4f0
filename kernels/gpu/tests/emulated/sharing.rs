//! Experts and tables in memory that replicas share.

use std::sync::Arc;

use spillway_gpu::GpuDevice;
use spillway_ir::{BackendConfig, Choices, Device, ExpertSettings, Op, Placement, Program, Strategy};
use spillway_kernels::device_query::sample_program;
use spillway_shm::{Kind, Origin};

use crate::driver::Emulator;
use crate::elastic_kv::{CONFIG, scores};

#[test]
fn shared_weights_are_pinned_where_they_lie_and_give_the_same_results() {
    let mut private = sample_program();
    let Op::Embed(embed) = &mut private.ops[0] else { panic!("it starts with no embedding") };
    embed.table.placement = Some(Placement::Pinned);
    let origin = Origin { digest: [0; 32], verify: &|| Ok(()) };
    let shared = spillway_shm::share(&private, origin, &|_, kind| kind != Kind::Dense, &|_, _| ()).unwrap().program;
    let firsts = shared.moes().map(|moe| moe.experts[0].matrices()[0]).chain(shared.ops[0].table());
    let starts: Vec<_> = firsts.map(|matrix| matrix.data.bytes().as_ptr().addr()).collect();

    let emulator = Arc::new(Emulator::new(86, 99 << 10));
    let device = GpuDevice::new(emulator.clone());
    let load = |program: &Program, strategy, cache_slots| {
        let config = BackendConfig {
            pages: 1,
            elastic_pages: 0,
            experts: ExpertSettings { strategy, cache_slots, pin_limit: None, ram_bytes: 0 },
            ..CONFIG
        };
        device.load(Arc::new(program.clone()), &config, &Choices::default(), &|_, _| ())
    };
    // The device fetches experts in the one, and the CPU computes them in the other.
    for (strategy, slots) in [(Strategy::Offload, 4), (Strategy::Cpu, 0)] {
        let mut backend = load(&shared, strategy, slots).unwrap();
        assert!(starts.iter().all(|start| emulator.state.lock().unwrap().pins.contains_key(start)));
        let found = scores(&mut *backend, 0).unwrap();
        drop(backend);
        assert_eq!(found, scores(&mut *load(&private, strategy, slots).unwrap(), 0).unwrap());
    }

    // That leaves room for the transfer buffers and the table.
    emulator.state.lock().unwrap().max_pins = Some(2);
    let refusal = load(&shared, Strategy::Offload, 4).err().unwrap();
    assert!(refusal.to_string().contains("does not pin shared memory"), "{refusal}");
    assert_eq!(emulator.state.lock().unwrap().pinned(), 0);
}
