//! All stages as one back end, for the first stage's step loop.

use spillway_ir::{Backend, Batch, Buf, Error, Result, SampledToken, Stats};
use spillway_proto::Step;
use spillway_proto::relay::Kind;

use super::codec;
use super::part::Part;
use super::ring::{Lost, Ring};

pub struct Pipeline<'a> {
    part: &'a mut Part,
    ring: &'a mut Ring,
    /// Of the group's layout. Each step says how many pages need memory, and each stage borrows what it lacks.
    fixed_pages: usize,
    borrowed: usize,
    /// Set if the last error was not this stage's own.
    pub loss: Option<Lost>,
    /// The step that this stage is still working on. It goes on its way at the next `launch` or `collect`.
    begun: Option<Step>,
}

impl<'a> Pipeline<'a> {
    pub fn new(part: &'a mut Part, ring: &'a mut Ring, fixed_pages: usize) -> Self {
        Self { part, ring, fixed_pages, borrowed: 0, loss: None, begun: None }
    }

    fn pass_on(&mut self) -> Result<()> {
        if let Some(step) = self.begun.take() {
            let (kind, hidden) = self.part.end(step)?;
            self.ring.send(kind, hidden);
        }
        Ok(())
    }
}

impl Backend for Pipeline<'_> {
    fn launch(&mut self, batch: &Batch) -> Result<()> {
        self.pass_on()?;
        let step = codec::step(batch, self.fixed_pages + self.borrowed);
        if step.drafting {
            // The head is at the last stage.
            self.ring.send(Kind::Step(step), Vec::new());
        } else {
            self.part.begin(&step, &[])?;
            self.begun = Some(step);
        }
        Ok(())
    }

    fn collect(&mut self) -> Result<Vec<SampledToken>> {
        self.pass_on()?;
        match self.ring.receive(self.part.eager) {
            Ok((Kind::Answers(answers), _)) => Ok(codec::sampled(answers)),
            other => Err(Error::Failed(self.loss.insert(other.err().unwrap_or_else(Ring::out_of_turn)).why.clone())),
        }
    }

    fn runs_ahead(&self) -> bool {
        self.part.backend.runs_ahead()
    }

    fn write(&mut self, buf: Buf, values: &[f32]) -> Result<()> {
        self.part.backend.write(buf, values)
    }

    fn read(&mut self, buf: Buf, rows: usize) -> Result<Vec<f32>> {
        self.part.backend.read(buf, rows)
    }

    fn stats(&self) -> Stats {
        self.part.backend.stats()
    }

    fn set_elastic_pages(&mut self, count: usize) -> Result<()> {
        self.borrowed = count;
        Ok(())
    }

    fn take_residency(&mut self) -> Option<Vec<Vec<bool>>> {
        self.part.backend.take_residency()
    }
}
