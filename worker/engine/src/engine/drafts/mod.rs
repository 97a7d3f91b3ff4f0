//! Speculation. A request's drafts follow its last token as further rows of one step, and each is accepted if it is the
//! token that is drawn there. So the output is what it would have been without them.

mod lookup;
mod pace;

use spillway_ir::{Batch, LogitsProcessing, MAX_VERIFIED_ROWS, Result, SHORT_ROWS};

pub use lookup::Lookup;
pub use pace::{Pace, Shape, Source};

use super::Engine;
use super::running::Running;

pub const MAX_DRAFTS: usize = SHORT_ROWS - 1;

/// Which drafts an engine makes.
#[derive(Debug, Clone, Copy, Default)]
pub struct Drafting {
    pub lookup: bool,
    /// The program must have one.
    pub head: bool,
    /// Drafts this deep wherever it can, whether or not that pays.
    pub depth: Option<usize>,
}

/// A request's index, and what is to be drafted for it.
type Wish = (usize, Source, usize);

impl Engine<'_> {
    /// The drafts that would pay after the tokens known now. There are none in a step that prefills.
    pub(super) fn wishes(&mut self) -> Vec<Wish> {
        let Drafting { lookup, head, depth } = self.limits.drafting;
        let streams = self.running.iter().filter(|request| !request.sits_out).count();
        let rows = MAX_VERIFIED_ROWS.min(self.limits.backend_config.max_num_batched_tokens) / streams.max(1);
        let adjustments: usize = self.running.iter().map(|request| request.steering.adjustments() + MAX_DRAFTS).sum();
        let rows = rows.min(
            LogitsProcessing::max_adjustments(&self.limits.backend_config, self.limits.drawable) / adjustments.max(1),
        );
        if rows < 2 || !(lookup || head) || self.running.iter().any(Running::is_prefilling) {
            return Vec::new();
        }
        let wishes = self.running.iter_mut().enumerate().filter(|(_, request)| !request.sits_out).filter_map(
            |(index, request)| {
                let matched = if lookup { request.look_up(&mut self.pace) } else { 0 };
                let most = request.room_for_drafts().min(rows - 1).min(depth.unwrap_or(MAX_DRAFTS));
                let sources = [(matched > 0).then_some(Source::Lookup(matched)), head.then_some(Source::Head)];
                let offers = sources.into_iter().flatten().map(|source| match depth {
                    Some(_) => (source, (most, 0.0)),
                    None => (source, self.pace.choose(source, streams, most)),
                });
                let (source, (depth, _)) = offers.max_by(|a, b| a.1.1.total_cmp(&b.1.1))?;
                (depth > 0).then_some((index, source, depth))
            },
        );
        wishes.collect()
    }

    /// Gives requests their drafts for the next step. None of theirs may be in flight.
    pub(super) fn draft(&mut self) -> Result<()> {
        (0..self.running.len()).try_for_each(|index| self.reserve(index))?;
        let mut wishes = self.wishes();
        // With recurrent state, each draft needs a slot for the state that its rejection goes back to.
        for (index, _, depth) in wishes.iter_mut().filter(|_| self.limits.recurrent) {
            let slots = &mut self.running[*index].draft_slots;
            slots.extend(std::iter::from_fn(|| self.cache.take_slot(&[])).take(*depth));
            *depth = slots.len();
        }
        let of_head = Vec::from_iter(wishes.iter().filter(|wish| wish.1 == Source::Head).copied());
        let mut from_head = self.run_head(&of_head)?.into_iter();
        for (index, source, depth) in wishes {
            let request = &mut self.running[index];
            let tokens =
                if source == Source::Head { from_head.next().unwrap_or_default() } else { request.propose(depth) };
            request.set_drafts(source, tokens, &mut self.cache);
        }
        Ok(())
    }

    /// One drafting step for each depth. Tokens pass from one to the next on the device.
    fn run_head(&mut self, wishes: &[Wish]) -> Result<Vec<Vec<u32>>> {
        let levels = wishes.iter().map(|wish| wish.2).max().unwrap_or(0);
        let (mut drafts, ahead) = (vec![Vec::new(); wishes.len()], usize::from(self.backend.runs_ahead()));
        for level in 0..levels + ahead {
            if level < levels {
                let mut batch = Batch { drafting: true, ..Batch::default() };
                for &(index, ..) in wishes.iter().filter(|wish| wish.2 > level) {
                    self.running[index].extend_head(&mut batch, level);
                }
                self.backend.launch(&batch)?;
            }
            if let Some(level) = level.checked_sub(ahead) {
                // In a pipeline, other requests' steps may be ahead of these.
                while self.early.len() < self.in_flight.len() {
                    self.early.push_back(self.backend.collect()?);
                }
                let members = drafts.iter_mut().zip(wishes).filter(|(_, wish)| wish.2 > level);
                for ((drafts, &(index, ..)), sampled) in members.zip(self.backend.collect()?) {
                    let (request, depth) = (&self.running[index], level + 1);
                    let (after, token, logprob) = (request.drawn(), sampled.token, sampled.logprob);
                    tracing::trace!(parent: &request.span, after, depth, token, logprob, "the head drafted");
                    self.head_failed |= !logprob.is_finite();
                    drafts.push(token);
                }
            }
        }
        Ok(drafts)
    }
}
