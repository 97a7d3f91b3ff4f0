//! Hidden states on their way into or out of a pipeline stage. They travel in order with its step, so that neither
//! needs a wait of its own.

use spillway_ir::Result;

use crate::compile::shared::Ptr;
use crate::driver::host_memory::Pinned;
use crate::runtime::arena::{Arena, Region};
use crate::runtime::queue::{COPY_UNIT, Queue};

/// The bytes that can travel each way. More are copied apart from the step.
const CAPACITY: usize = 512 << 10;

#[derive(Debug, Default)]
pub struct StageIo {
    inbox: Ptr<u8>,
    outbox: Ptr<u8>,
    capacity: usize,
    /// The device may not have taken the inbox's bytes yet.
    pub inbox_is_full: bool,
    /// The address and row size of the buffer that was last read. It is taken to be wanted after the next step too.
    wanted: Option<(Ptr<u8>, usize)>,
    /// The address and length of what the outbox has a copy of, once the last step has ended.
    fetched: Option<(u64, usize)>,
}

impl StageIo {
    pub fn new(arena: &mut Arena) -> Self {
        let [inbox, outbox] = [(); 2].map(|()| arena.take(Region::HostBuffers, CAPACITY));
        Self { inbox, outbox, capacity: CAPACITY, ..Self::default() }
    }

    fn takes(&self, bytes: usize) -> bool {
        (1..=self.capacity).contains(&bytes) && bytes.is_multiple_of(COPY_UNIT)
    }

    /// Queues a copy to the device. Returns false if the caller has to make it instead.
    pub fn send(&mut self, queue: &mut Queue, pinned: &Pinned, to: Ptr<u8>, bytes: &[u8]) -> Result<bool> {
        self.fetched = None;
        // A profile has no place for a kernel ahead of its step.
        if self.inbox_is_full || !self.takes(bytes.len()) || queue.profile.on {
            return Ok(false);
        }
        self.inbox_is_full = true;
        // SAFETY: the device has taken what was there before.
        unsafe { pinned.slice(self.inbox, bytes.len()) }.copy_from_slice(bytes);
        queue.copy(to, self.inbox, bytes.len()).map(|()| true)
    }

    /// Queues a copy of the rows that are likely to be read, at the end of a step.
    pub fn fetch(&mut self, queue: &mut Queue, rows: usize) -> Result<()> {
        let due = self.wanted.map(|(from, row)| (from, rows * row)).filter(|&(_, bytes)| self.takes(bytes));
        self.fetched = due.map(|(from, bytes)| (from.0, bytes));
        due.map_or(Ok(()), |(from, bytes)| queue.copy(self.outbox, from, bytes))
    }

    /// Fills `out` with a buffer's leading rows, of `row` bytes each. Returns false if they were not fetched.
    ///
    /// # Safety
    /// No step may be in flight.
    pub unsafe fn receive(&mut self, pinned: &Pinned, from: Ptr<u8>, row: usize, out: &mut [u8]) -> bool {
        self.wanted = Some((from, row));
        let is_there = self.fetched.is_some_and(|(address, bytes)| address == from.0 && out.len() <= bytes);
        if is_there {
            // SAFETY: the step that wrote the outbox has ended.
            out.copy_from_slice(unsafe { pinned.slice(self.outbox, out.len()) });
        }
        is_there
    }
}
