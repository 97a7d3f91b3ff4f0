//! A free list, for the ids of last-token slots, state slots and sliding windows' pages.

/// The id freed last goes out first, so that a light load touches little memory.
pub struct IdPool {
    free: Vec<u32>,
}

impl IdPool {
    pub fn new(count: usize) -> Self {
        Self { free: (0..count as u32).rev().collect() }
    }

    pub fn take(&mut self) -> Option<u32> {
        self.free.pop()
    }

    pub fn release(&mut self, id: u32) {
        self.free.push(id);
    }

    pub fn count(&self) -> usize {
        self.free.len()
    }
}
