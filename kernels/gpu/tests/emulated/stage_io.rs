//! A stage's rows travel with its step if they are few, and apart from it otherwise. Neither may show an old value.

use std::sync::Arc;

use spillway_gpu::GpuDevice;
use spillway_ir::{Backend, BackendConfig, Batch, Choices, Device, Op, PAGE_TOKENS, Sequence, Token};
use spillway_kernels::Reference;
use spillway_kernels::device_query::sample_program;

use crate::driver::Emulator;

#[derive(Debug, Clone, Copy)]
enum Act {
    /// Rows of the input, or of the output.
    Write(usize, bool),
    Read(usize, bool),
    Step(usize),
}

#[test]
fn reads_follow_every_order_of_writes_and_steps() {
    use Act::{Read, Step, Write};
    let mut program = sample_program();
    program.ops.retain(|op| matches!(op, Op::Norm(_)));
    program.ops.truncate(1);
    let [Op::Norm(norm)] = &program.ops[..] else { panic!("the sample has no norm") };
    let (buffers, width) = ([norm.input, norm.out], program.buffers[norm.input.0].width);
    let many = (1 << 20) / (4 * width);
    let pages = many.div_ceil(PAGE_TOKENS);
    let mut config =
        BackendConfig { max_num_batched_tokens: many, pages, elastic_pages: 0, ..crate::elastic_kv::CONFIG };
    config.experts.cache_slots = 0;

    let program = Arc::new(program);
    let load = |device: &dyn Device| device.load(program.clone(), &config, &Choices::default(), &|_, _| ()).unwrap();
    let mut backends = [load(&GpuDevice::new(Arc::new(Emulator::new(86, 99 << 10)))), load(&Reference)];
    let acts = [
        Write(1, false),
        Write(many, false),
        Write(2, true),
        Read(1, false),
        Read(many, false),
        Read(1, true),
        Read(3, true),
        Step(1),
        Step(3),
    ];
    let triples = (0..acts.len().pow(3)).flat_map(|n| [1, acts.len(), acts.len().pow(2)].map(|at| n / at % acts.len()));
    let script = [Write(many, false), Write(3, true)].into_iter().chain(triples.map(|index| acts[index]));
    for (turn, act) in script.enumerate() {
        let perform = |backend: &mut Box<dyn Backend>| match act {
            Write(rows, is_output) => {
                let values = Vec::from_iter((0..rows * width).map(|at| ((at * 5 + turn) % 61) as f32 / 16.0 - 2.0));
                backend.write(buffers[usize::from(is_output)], &values).map(|()| Vec::new())
            }
            Read(rows, is_output) => backend.read(buffers[usize::from(is_output)], rows),
            Step(rows) => {
                let sequences = vec![Sequence { rows, position: 0, pages: vec![0], ..Sequence::default() }];
                backend.launch(&Batch { tokens: vec![Token::Id(0); rows], sequences, ..Batch::default() })?;
                backend.collect().map(|_| Vec::new())
            }
        };
        let [found, wanted] = backends.each_mut().map(perform).map(Result::unwrap);
        // A bf16 value has 8 bits.
        let agree = found.iter().zip(&wanted).all(|(a, b)| (a - b).abs() <= b.abs() / 128.0);
        assert!(agree && found.len() == wanted.len(), "{act:?} in turn {turn}");
    }
}
