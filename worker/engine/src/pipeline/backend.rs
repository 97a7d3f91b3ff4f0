//! All stages as one back end, for the first stage's step loop.

use spillway_ir::{Backend, Batch, Buf, Error, Result, SampledToken, Stats, Tile};
use spillway_proto::Step;
use spillway_proto::stage_message::Kind;

use super::codec;
use super::ring::{Ring, RingError};
use super::shard::Shard;

pub struct Pipeline<'a> {
    shard: &'a mut Shard,
    ring: &'a mut Ring,
    /// The group's. Each step says how many pages need memory, and each stage takes the elastic ones that it lacks.
    fixed_pages: usize,
    elastic_pages: usize,
    /// Set if the last error was not this stage's own.
    pub loss: Option<RingError>,
    /// The step that this stage is still working on. It goes on its way at the next `launch` or `collect`.
    begun: Option<Step>,
}

impl<'a> Pipeline<'a> {
    pub fn new(shard: &'a mut Shard, ring: &'a mut Ring, fixed_pages: usize) -> Self {
        Self { shard, ring, fixed_pages, elastic_pages: 0, loss: None, begun: None }
    }

    fn pass_on(&mut self) -> Result<()> {
        if let Some(step) = self.begun.take() {
            let (kind, hidden) = self.shard.end(step)?;
            self.ring.send(kind, hidden);
        }
        Ok(())
    }
}

impl Backend for Pipeline<'_> {
    fn launch(&mut self, batch: &Batch) -> Result<()> {
        self.pass_on()?;
        let step = codec::step(batch, self.fixed_pages + self.elastic_pages);
        if step.drafting {
            // The head is at the last stage.
            self.ring.send(Kind::Step(step), Vec::new());
        } else {
            self.shard.begin(&step, &batch.image_rows.concat())?;
            self.begun = Some(step);
        }
        Ok(())
    }

    fn collect(&mut self) -> Result<Vec<SampledToken>> {
        self.pass_on()?;
        match self.ring.receive(self.shard.spin) {
            Ok((Kind::StepOutput(answers), _)) => Ok(codec::sampled(answers)),
            other => Err(Error::Failed(self.loss.insert(other.err().unwrap_or_else(Ring::out_of_turn)).why.clone())),
        }
    }

    fn encode(&mut self, tile: &mut Tile) -> Result<()> {
        self.pass_on()?;
        self.shard.backend.encode(tile)
    }

    fn runs_ahead(&self) -> bool {
        self.shard.backend.runs_ahead()
    }

    fn write(&mut self, buf: Buf, values: &[f32]) -> Result<()> {
        self.shard.backend.write(buf, values)
    }

    fn read(&mut self, buf: Buf, rows: usize) -> Result<Vec<f32>> {
        self.shard.backend.read(buf, rows)
    }

    fn stats(&self) -> Stats {
        self.shard.backend.stats()
    }

    fn set_elastic_pages(&mut self, count: usize) -> Result<()> {
        self.elastic_pages = count;
        Ok(())
    }

    fn take_residency(&mut self) -> Option<Vec<Vec<bool>>> {
        self.shard.backend.take_residency()
    }
}
