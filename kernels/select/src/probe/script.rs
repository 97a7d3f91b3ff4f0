//! The batches that take a kernel down each of its paths.

use spillway_ir::{Batch, ImageSpan, Noise, PAGE_TOKENS, SHORT_ROWS, Sequence, Snapshot, WindowTable};

use super::Coverage;

/// The most sequences in a step: past the 16 of a GPU's largest small-batch path.
pub const MAX_SEQUENCES: usize = 19;

/// More than the widest tile of a GPU's GEMM.
const WIDE_ROWS: usize = 264;

/// What becomes of a step's recurrent state.
#[derive(Clone, Copy, PartialEq)]
enum State {
    InPlace,
    /// Written to the request's other slot, which then counts as committed.
    Moved,
    /// Written to the other slot and forgotten, so that the next step redoes its positions.
    Undone,
}

struct Request {
    position: usize,
    pages: Vec<u32>,
    /// The committed slot, then the spare one.
    slots: [u32; 2],
}

pub struct Script {
    /// The sequences and snapshots of each step. Unless it is brief, the last two steps decode the same requests in
    /// opposite orders.
    pub steps: Vec<Batch>,
    pub pages: usize,
    requests: Vec<Request>,
    free_pages: Vec<u32>,
}

impl Script {
    /// About 330 rows, `long` more in two chunks of one sequence, and 450 more for `every_size`. A brief script has
    /// 104.
    pub fn new(
        Coverage { long, poison, brief, few, every_size, rope_offsets, .. }: Coverage,
        noise: &mut Noise,
    ) -> Self {
        use State::{InPlace, Moved, Undone};
        let pages = MAX_SEQUENCES + 5 + (long + usize::from(every_size) * WIDE_ROWS).div_ceil(PAGE_TOKENS);
        let slots = noise.shuffled(2 * MAX_SEQUENCES);
        let requests = slots.as_chunks().0.iter().map(|&slots| Request { position: 0, pages: vec![], slots }).collect();
        let mut script = Self { steps: Vec::new(), pages, requests, free_pages: noise.shuffled(pages) };

        if few {
            (1..=4).for_each(|requests| script.decode(InPlace, 0..requests));
            return script;
        }
        if brief {
            script.step(InPlace, [(1, 1), (0, 66)]);
            [1, 5, 12, MAX_SEQUENCES].into_iter().for_each(|requests| script.decode(InPlace, 0..requests));
            return script;
        }
        if poison {
            script.step(InPlace, [(2, PAGE_TOKENS)]);
            script.restart(2);
        }
        // Over 128 rows, with chunks shorter than a convolution's taps.
        script.step(InPlace, [(1, 2), (0, 70), (2, 1), (3, 3), (4, 61)]);
        // Request 0 goes back to a snapshot, first with a single token.
        script.go_back(1, 0, PAGE_TOKENS);
        // A size comes twice, since a GPU replays the graph that it captured the first time.
        script.decode(Moved, 0..1);
        script.decode(InPlace, 4..5);
        // Chunks that start mid-page. Request 4 ends one token short of a page's end, and decodes across it.
        script.step(Moved, [(0, 2), (1, 1), (2, 5), (4, 1), (3, 2)]);
        script.decode(Undone, 0..5);
        script.decode(Moved, 0..5);
        script.step(Undone, [(3, 4), (1, 1)]);
        // New requests in dirty pages and slots: one starts with a chunk, and one with a single token.
        script.restart(2);
        script.step(InPlace, [(2, 17), (3, 2), (4, 1)]);
        // Two of three drafts are rejected.
        script.step(InPlace, [(0, 2), (1, 4)]);
        script.go_back(1, 1, 2);
        script.restart(3);
        script.decode(InPlace, 0..12);
        script.decode(Moved, 2..14);
        script.step(InPlace, [(0, 67)]);
        script.go_back(0, 0, PAGE_TOKENS);
        script.step(Moved, [(0, 9)]);
        if long > 0 {
            script.step(InPlace, [(0, long / 2)]);
            script.go_back(0, 0, long / 2 / PAGE_TOKENS * PAGE_TOKENS);
            script.step(Moved, [(5, 1), (0, long - long / 2), (1, 9)]);
            // The shortest chunk on a long prefix, beside a single row: split-KV, if the device has it at all.
            script.step(InPlace, [(2, 1), (0, SHORT_ROWS + 1)]);
            script.decode(InPlace, 0..1);
            script.decode(Moved, 0..8);
            script.decode(Moved, 0..16);
        }
        if every_size {
            [2, 3, 4, 7, 8].into_iter().for_each(|requests| script.decode(InPlace, 0..requests));
            // Steps that verify drafts are decode steps too, up to 128 rows.
            for requests in [5, 16] {
                script.step(InPlace, (0..requests).map(|request| (request, SHORT_ROWS)));
            }
            script.step(InPlace, [(0, WIDE_ROWS)]);
        }
        script.decode(Moved, 0..MAX_SEQUENCES);
        script.decode(Moved, (0..MAX_SEQUENCES).rev());
        for sequence in script.steps.iter_mut().flat_map(|batch| &mut batch.sequences).filter(|_| rope_offsets) {
            sequence.rope_offset = -(sequence.position as i32 / 2);
        }
        script
    }

    /// Gives sliding-window ops only the pages that their rows see, as the engine does.
    pub fn with_windows(mut self, windows: &[usize]) -> Self {
        for sequence in self.steps.iter_mut().flat_map(|batch| &mut batch.sequences) {
            for &window in windows {
                let seen = sequence.pages_seen(Some(window));
                let table = WindowTable { window, first: seen.start, pages: sequence.pages[seen].into() };
                sequence.window_tables.push(table);
            }
        }
        self
    }

    /// Gives every request images: within a chunk, across pages and steps, and in blocks of patches.
    pub fn with_images(mut self) -> Self {
        let images = [(1, 6, 3, 1), (9, 2, 0, 1), (20, 48, 8, 2), (69, 72, 4, 1)];
        let images = images.map(|(start, len, columns, merge)| ImageSpan { start, len, columns, merge });
        for sequence in self.steps.iter_mut().flat_map(|batch| &mut batch.sequences) {
            sequence.images = images.into();
        }
        self
    }

    fn decode(&mut self, state: State, requests: impl Iterator<Item = usize>) {
        self.step(state, requests.map(|request| (request, 1)));
    }

    fn step(&mut self, state: State, runs: impl IntoIterator<Item = (usize, usize)>) {
        let sequences = runs.into_iter().map(|(request, rows)| {
            let Request { position, pages, slots } = &mut self.requests[request];
            while pages.len() * PAGE_TOKENS < *position + rows {
                pages.push(self.free_pages.pop().expect("the script counts its pages"));
            }
            let state_to = slots[usize::from(state != State::InPlace)];
            let sequence = Sequence {
                rows,
                position: *position,
                pages: pages.clone(),
                state_from: slots[0],
                state_to,
                ..Sequence::default()
            };
            if state != State::Undone {
                *position += rows;
            }
            if state == State::Moved {
                slots.reverse();
            }
            sequence
        });
        self.steps.push(Batch { sequences: sequences.collect(), ..Batch::default() });
    }

    /// Has the last step, which was in place, snapshot a request after some of its rows. The request goes on from
    /// there.
    fn go_back(&mut self, sequence: usize, request: usize, rows: usize) {
        let (Request { position, slots, .. }, Some(batch)) = (&mut self.requests[request], self.steps.last_mut())
        else {
            return;
        };
        batch.snapshots.push(Snapshot { sequence, rows, slot: slots[1] });
        *position = batch.sequences[sequence].position + rows;
        slots.reverse();
    }

    fn restart(&mut self, request: usize) {
        self.requests[request].position = 0;
    }
}
