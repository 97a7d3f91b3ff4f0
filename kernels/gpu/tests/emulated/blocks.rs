//! Pages and state slots that are saved from one back end, and restored to other places in another.

use std::sync::Arc;

use spillway_cpu::CpuDevice;
use spillway_gpu::GpuDevice;
use spillway_ir::{
    Backend, BackendConfig, Batch, CacheBlock, CachePool, Choices, Device, Op, Placement, Program, SampleRequest,
    Sampling, Sequence, Token, WindowTable,
};
use spillway_kernels::device_query::sample_program;

use crate::driver::Emulator;

const WINDOW: usize = 20;
const CONFIG: BackendConfig = BackendConfig { state_slots: 3, ..crate::elastic_kv::CONFIG };

/// A sequence's page, its page in the window's group, and its state slot.
type Places = [u32; 3];

fn blocks(ids: Places) -> [CacheBlock; 3] {
    let pools = [CachePool::Pages(None), CachePool::Pages(Some(WINDOW)), CachePool::States];
    [0, 1, 2].map(|index| CacheBlock { pool: pools[index], id: ids[index] })
}

/// The sample, with its attention once more as a sliding window. That one may be `on_cpu`.
fn program(on_cpu: bool) -> Arc<Program> {
    let mut program = sample_program();
    assert!(program.ops.iter().any(Op::is_recurrent));
    let at = program.ops.iter().position(|op| matches!(op, Op::Attention(_))).unwrap();
    let mut sliding = program.ops[at - 2..at + 2].to_vec();
    if let Op::Attention(op) = &mut sliding[2] {
        op.window = Some(WINDOW);
    }
    let placed = sliding[1].matrices_mut().into_iter().flatten();
    placed.for_each(|matrix| matrix.placement = on_cpu.then_some(Placement::Cpu));
    program.ops.splice(at + 2..at + 2, sliding);
    Arc::new(program)
}

fn launch(backend: &mut dyn Backend, [page, in_window, slot]: Places, position: usize, rows: usize) {
    let window_tables = vec![WindowTable { window: WINDOW, first: 0, pages: vec![in_window] }];
    let (pages, state_from, state_to) = (vec![page], slot, slot);
    let sequences =
        vec![Sequence { rows, position, pages, window_tables, state_from, state_to, ..Sequence::default() }];
    let tokens = (position..position + rows).map(|at| Token::Id(7 * at as u32 + 1)).collect();
    let (sampling, forced) = (Sampling::GREEDY, Some(3));
    let sample_requests = vec![SampleRequest { row: rows - 1, sampling, forced, token_slot: None, top_logprobs: 0 }];
    backend.launch(&Batch { tokens, sequences, sample_requests, ..Batch::default() }).unwrap();
}

fn check(device: &dyn Device, config: &BackendConfig, on_cpu: bool) {
    let load = || {
        let mut backend = device.load(program(on_cpu), config, &Choices::default(), &|_, _| ()).unwrap();
        backend.set_elastic_pages(config.elastic_pages).unwrap();
        backend
    };
    let (mut first, mut second, from, to) = (load(), load(), [0, 1, 2], [7, 2, 1]);
    launch(&mut *first, from, 0, 4);
    // So many go round the staging buffer several times.
    let many = blocks(from).repeat(20);
    first.save_blocks(&many).unwrap();
    launch(&mut *first, from, 4, 1);
    let wanted = [(); 2].map(|()| first.collect().unwrap()[0].logprob)[1];
    let saved = [first.take_saved(false).unwrap(), first.take_saved(true).unwrap()].concat();
    assert!(saved.len() == many.len() && saved.chunks(3).all(|copy| *copy == saved[..3]));
    assert!(many.iter().zip(&saved).all(|(block, bytes)| first.block_bytes(block.pool).unwrap() == bytes.len()));

    let restored = blocks(to).into_iter().cycle().zip(saved.iter().map(Vec::as_slice));
    second.restore_blocks(&Vec::from_iter(restored)).unwrap();
    launch(&mut *second, to, 4, 1);
    assert_eq!(second.collect().unwrap()[0].logprob, wanted);

    assert!(second.restore_blocks(&[(blocks(to)[0], &saved[0][1..])]).is_err());
    assert!(second.save_blocks(&blocks([13, 0, 0])).is_err());
}

#[test]
fn a_sequence_goes_on_to_the_bit_from_restored_blocks() {
    let gpu = GpuDevice::new(Arc::new(Emulator::new(86, 99 << 10)));
    [false, true].into_iter().for_each(|on_cpu| check(&gpu, &CONFIG, on_cpu));
    check(&CpuDevice::open(Some(1)).unwrap(), &BackendConfig { elastic_pages: 0, ..CONFIG }, false);
}
