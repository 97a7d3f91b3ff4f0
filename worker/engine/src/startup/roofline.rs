//! The roofline of decode: the bytes that a step must read, and the bandwidths of this machine.

use spillway_ir::{Device, Matrix, Op, Program, State};
use spillway_kernels::DeviceSpec;
use spillway_proto::{Bandwidths, Reads};

/// Norms, biases and the one row of the embedding are too small to count.
pub fn reads(program: &Program) -> Reads {
    let bytes = |matrix: &Matrix| (matrix.data.len() + size_of_val(&*matrix.scales)) as u64;
    let (mut reads, mut all_experts) = (Reads::default(), 0);
    for op in program.ops_of(false).filter(|op| !matches!(op, Op::Embed(_))) {
        reads.dense_bytes += op.dense_matrices().into_iter().map(bytes).sum::<u64>();
        reads.kv_bytes_per_token += op.cache_read_bytes() as u64;
        if let Some(State::Recurrent(len)) = op.state() {
            reads.state_bytes_per_sequence += (len * size_of::<f32>()) as u64;
        }
        if let Op::Moe(op) = op {
            reads.experts += op.experts.len() as u64;
            reads.experts_per_token += op.router.top_k as u64;
            all_experts += op.experts.iter().flatten().map(bytes).sum::<u64>();
        }
    }
    Reads { expert_bytes: all_experts / reads.experts.max(1), ..reads }
}

/// Measures the device, and the CPU too where it stands beside the device's bus.
pub fn bandwidths(device: &dyn Device, cpu_threads: Option<usize>) -> Bandwidths {
    let own = device.bandwidths();
    let bus = own.and_then(|own| own.pcie);
    let cpu = bus.and_then(|_| spillway_kernels::open(DeviceSpec::Cpu, cpu_threads).ok()?.device.bandwidths());
    Bandwidths { memory: own.map(|own| own.memory), bus, cpu: cpu.map(|cpu| cpu.memory) }
}
