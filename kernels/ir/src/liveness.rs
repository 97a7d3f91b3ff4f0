//! Buffer assignment: liveness analysis, and linear-scan allocation over the live ranges.
//!
//! Ops are taken to run one after another, so an op may write the buffer that the op before it read. A back end that
//! fuses ops, or overlaps their kernels by PDL, must still order that write after the read.

use crate::{Buf, Program};

impl Program {
    /// Takes each buffer for one value, and has values of one width and precision share a buffer where they are never
    /// live together. Buffers that no op uses are dropped.
    ///
    /// `ports` are the values that the caller writes or reads between steps. They become the first buffers, in order,
    /// and are shared with nothing.
    pub fn assign_buffers(&mut self, ports: &[Buf]) {
        let (last_uses, persistent) = (self.last_uses(), self.persistent_values(ports));
        let values = std::mem::take(&mut self.buffers);
        let mut assigned = vec![None; values.len()];
        // For each buffer, the index of the last op that needs what it holds.
        let mut busy_until = vec![usize::MAX; ports.len()];
        for port in ports {
            assigned[port.0] = Some(Buf(self.buffers.len()));
            self.buffers.push(values[port.0]);
        }
        for (index, op) in self.ops.iter_mut().enumerate() {
            for buf in op.buffers_mut() {
                let value = buf.0;
                *buf = *assigned[value].get_or_insert_with(|| {
                    let is_free = |&at: &usize| self.buffers[at] == values[value] && busy_until[at] < index;
                    let free = (0..self.buffers.len()).find(is_free).filter(|_| !persistent[value]);
                    let at = free.unwrap_or_else(|| {
                        self.buffers.push(values[value]);
                        busy_until.push(0);
                        self.buffers.len() - 1
                    });
                    busy_until[at] = if persistent[value] { usize::MAX } else { last_uses[value] };
                    Buf(at)
                });
            }
        }
    }

    /// For each value, the last op of any role that uses it. A range over all ops covers those of each kind of step.
    fn last_uses(&self) -> Vec<usize> {
        let mut last = vec![0; self.buffers.len()];
        for (index, op) in self.ops.iter().enumerate() {
            op.operands().iter().for_each(|operand| last[operand.buf.0] = index);
        }
        last
    }

    /// Which values are live between steps: the ports, and those that some step reads before it writes them.
    fn persistent_values(&self, ports: &[Buf]) -> Vec<bool> {
        let mut persistent = vec![false; self.buffers.len()];
        ports.iter().for_each(|port| persistent[port.0] = true);
        for drafting in [false, true] {
            let mut written = vec![false; self.buffers.len()];
            for operand in self.ops_of(drafting).flat_map(|op| op.operands()) {
                persistent[operand.buf.0] |= operand.access.reads() && !written[operand.buf.0];
                written[operand.buf.0] |= operand.access.writes();
            }
        }
        persistent
    }
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use crate::Precision::{Bf16, F32};
    use crate::{Buf, Format, HyperPost, Linear, Noise, Norm, Op, Program, Role};

    const WIDTH: usize = 2;

    fn norm(input: Buf, out: Buf) -> Op {
        Op::Norm(Norm { input, out, ..Noise::new(1).norm(WIDTH) })
    }

    fn linear(input: Buf, out: Buf, add: Option<f32>) -> Op {
        Op::Linear(Linear { input, out, ..Noise::new(1).linear(&[(Format::F32, WIDTH)], WIDTH, false, add) })
    }

    /// Ops over fresh and earlier values, which branch, accumulate, and read what nothing has written.
    fn random_program(rng: &mut Rng) -> Program {
        let mut program = Program::default();
        program.buffer(WIDTH, F32);
        for _ in 0..rng.usize(1..30) {
            let mut used = Vec::new();
            let mut value = |precision, fresh_in_8: u8| {
                let fits = |&at: &usize| program.buffers[at].precision == precision && !used.contains(&Buf(at));
                let recent = Vec::from_iter((0..program.buffers.len()).rev().filter(fits).take(4));
                let earlier = rng.choice(recent).filter(|_| rng.u8(..8) >= fresh_in_8);
                used.push(earlier.map_or_else(|| program.buffer(WIDTH, precision), Buf));
                used[used.len() - 1]
            };
            let input = value(F32, 1);
            let (normed, out, sum) = (value(Bf16, 6), value(F32, 7), value(F32, 1));
            let post = Op::HyperPost(HyperPost { input, width: WIDTH, streams: 1, gates: None, out });
            let ops = [norm(input, normed), linear(normed, out, None), linear(normed, sum, Some(1.0)), post];
            program.ops.extend(ops.into_iter().filter(|_| rng.u8(..4) > 0));
        }
        if rng.bool() {
            let role = |_| [Role::Target, Role::Draft, Role::Both, Role::Both][rng.usize(..4)];
            program.roles = (0..program.ops.len()).map(role).collect();
        }
        program
    }

    /// Follows which value each buffer holds through steps of both kinds, in every order.
    #[test]
    fn no_two_live_values_share_a_buffer() {
        let mut saved = 0;
        for seed in 0..300 {
            let values = random_program(&mut Rng::with_seed(seed));
            let mut program = values.clone();
            program.assign_buffers(&[Buf(0)]);
            program.check().unwrap();
            saved += values.buffers.len() - program.buffers.len();

            let mut held = vec![None; program.buffers.len()];
            for drafting in [false, false, true, true, false] {
                held[0] = Some(Buf(0));
                for (before, after) in values.ops_of(drafting).zip(program.ops_of(drafting)) {
                    for (value, operand) in before.operands().into_iter().zip(after.operands()) {
                        let last = held[operand.buf.0].replace(value.buf);
                        assert!(!value.access.reads() || last.is_none_or(|last| last == value.buf), "seed {seed}");
                    }
                }
                assert_eq!(held[0], Some(Buf(0)), "seed {seed}");
            }
        }
        assert!(saved > 3000, "{saved}");
    }

    #[test]
    fn a_chain_takes_one_buffer_and_two_branches_take_two() {
        for branches in [1, 2] {
            let mut program = Program::default();
            let hidden = program.buffer(WIDTH, F32);
            for _ in 0..10 {
                let normed = Vec::from_iter((0..branches).map(|_| program.buffer(WIDTH, Bf16)));
                program.ops.extend(normed.iter().map(|&out| norm(hidden, out)));
                program.ops.extend(normed.iter().map(|&input| linear(input, hidden, Some(1.0))));
            }
            program.assign_buffers(&[hidden]);
            assert_eq!(program.buffers.len(), 1 + branches);
        }
    }
}
