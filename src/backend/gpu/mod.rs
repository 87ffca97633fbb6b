//! Runs a graph on tuned kernels, on one device or cut into stages over several. A stage's decode step
//! is one copy of its rows to the device and one recorded list of launches; positions, routing and
//! sampling are all read there.

mod affordable;
mod audit;
mod draws;
mod expand;
mod host_nodes;
mod hosted;
mod launches;
mod memory;
mod observe;
mod open;
mod partition;
mod pipeline;
mod polling;
mod program;
mod prompts;
mod rounds;
mod shipping;
mod split;
mod stage;
mod state;
mod timing;
mod weights;

use std::ops::Range;

use super::{
    Backend, Capacity, DraftBlocks, ExpertReads, Observer, Output, Phase, Pipeline, Row, check_rows,
};
use crate::codegen::Dialect;
use crate::compile::{Schedule, fuse};
use crate::device::{Link, Transfer};
use crate::error::{Error, Result};
use crate::ir::{DeviceRow, Room, Value};
use crate::kernels::from_device;
use crate::ops::{Graph, not_drafts, runs};
use crate::sampling::{Draw, LogprobsQuery, RowLogprobs};
use crate::spec::{Arch, Lossy};
use crate::state_digest::StateDigest;
#[cfg(test)]
pub use affordable::with_affordable_drafts;
#[cfg(test)]
pub use audit::compare_with_cpu;
pub use audit::{Comparison, compare_opened};
pub use expand::as_held_on;
use hosted::Hosted;
#[cfg(test)]
pub use memory::RESERVED_BYTES;
use memory::Sizes;
pub use memory::{Budget, Footprint, footprint};
use open::Overlap;
pub use partition::{Partition, fewest_cards};
pub use program::decode_target;
use program::{Problems, most_rows};
pub use shipping::Manifest;
pub use stage::Site;
use stage::{Reach, Stage};

pub struct GpuBackend {
    name: String,
    /// Of all the stages together.
    graph: Graph,
    /// Their rooms, chunks and capacities are equal, so a page or a slot has one number on all.
    stages: Vec<Stage>,
    /// From each stage to the next.
    links: Vec<Link>,
    overlap: Overlap,
    /// See [`Graph::tokens`].
    tokens: usize,
    /// For each slot that has decoded since it was last [settled](Self::settle), the drafts that were
    /// kept and are not yet part of its recurrent state.
    stashed: Vec<Option<u32>>,
    /// A step of the [`Pipeline`] that is queued on all stages but the last.
    parked: Option<DecodeStep>,
}

struct DecodeStep {
    encoded: Vec<u8>,
    rows: usize,
    reach: Reach,
}

/// All that an engine of this `capacity` tunes, with repeats.
pub fn problems_of(
    graph: &Graph,
    arch: &Arch,
    capacity: Capacity,
    lossy: Option<Lossy>,
) -> Result<Problems> {
    let schedule = Schedule::new(fuse(graph));
    let chunk = Sizes::new(&schedule, capacity, most_rows(Dialect::of(arch)))?.chunk();
    let lists = program::problems(&schedule, arch, (capacity, chunk), lossy)?;
    Ok(lists.into_iter().flatten().collect())
}

/// `rows` as kernels see them, and their page tables. `draws` are theirs, if there are any.
fn describe(phase: Phase, rows: &[Row], draws: &[Draw]) -> (Vec<DeviceRow>, Vec<u32>) {
    let (mut described, tables) = DeviceRow::describe(phase, rows);
    for (row, draw) in described.iter_mut().zip(draws) {
        row.draw_with(draw.sampling);
    }
    (described, tables)
}

/// The bytes of the same, for rows that neither are drafts nor follow any.
fn encode(phase: Phase, rows: &[Row], draws: &[Draw]) -> Vec<u8> {
    let (described, tables) = describe(phase, rows, draws);
    DeviceRow::to_bytes(&described, &tables)
}

impl GpuBackend {
    fn last(&self) -> &Stage {
        &self.stages[self.links.len()]
    }

    fn last_mut(&mut self) -> &mut Stage {
        &mut self.stages[self.links.len()]
    }

    /// Checks the rows of a run, and forgets the last one's outputs.
    fn admit(&mut self, rows: &[Row], most: usize) -> Result<()> {
        check_rows(rows, most, self.tokens, &self.room())?;
        for row in rows.iter().filter(|row| row.position == 0) {
            self.stashed[row.slot as usize] = None;
        }
        let last = self.last_mut();
        (last.outputs, last.drafted) = (0, None);
        Ok(())
    }

    /// Gives the stage with this `index` a batch of so many `rows`, and what the stage before has made of
    /// them. That one can then go on to another batch.
    fn feed(&self, index: usize, encoded: &[u8], rows: usize) -> Result<()> {
        let stage = &self.stages[index];
        stage.write_rows(encoded)?;
        let Some(before) = index.checked_sub(1) else {
            return Ok(());
        };
        let transfer = |&value: &Value| Transfer {
            to: stage.address(value),
            from: self.stages[before].address(value),
            bytes: 4 * rows * stage.schedule.width(value),
        };
        self.links[before].carry(&Vec::from_iter(
            stage.schedule.received.iter().map(transfer),
        ))
    }

    /// A step that is about to be queued: it takes up the drafts that were kept. A row with an entry
    /// in `drawn` takes the token at that index among those that the device draws.
    fn decode_step(
        &mut self,
        rows: &[Row],
        output: Output,
        drawn: &[Option<usize>],
    ) -> Result<DecodeStep> {
        let (mut described, tables) = describe(Phase::Decode, rows, output.draws());
        for (row, index) in described.iter_mut().zip(drawn) {
            row.token = index.map_or(row.token, |it| self.last().token_at(it));
        }
        if self.needs_slots() {
            let mut first = 0;
            for (run, drafts) in runs(rows, self.last().capacity.drafts()) {
                let slot = run[0].slot as usize;
                if drafts > 0 && slot >= self.room().stashes {
                    return Err(Error::Usage(format!("slot {slot} has no room for drafts")));
                }
                described[first].kept_drafts =
                    self.stashed[slot].replace(drafts as u32).unwrap_or(0);
                described[first].drafts = drafts as u32;
                first += run.len();
            }
        }
        Ok(DecodeStep {
            encoded: DeviceRow::to_bytes(&described, &tables),
            rows: rows.len(),
            reach: Reach::of(output),
        })
    }

    fn queue_step(&mut self, step: &DecodeStep, stages: Range<usize>) -> Result<()> {
        for index in stages {
            self.feed(index, &step.encoded, step.rows)?;
            self.stages[index].replay_decode(step.rows, step.reach)?;
        }
        Ok(())
    }

    fn decode(&mut self, rows: &[Row], output: Output) -> Result<Vec<u32>> {
        self.admit(rows, self.max_rows(Phase::Decode))?;
        self.stages[0].run_host_nodes(Phase::Decode, rows)?;
        let step = self.decode_step(rows, output, &[])?;
        self.queue_step(&step, 0..self.stages.len())?;
        for stage in &mut self.stages {
            if let Some(hosted) = &mut stage.hosted {
                hosted.follow(&*stage.device, rows.len())?;
            }
        }
        self.last().finish(output)
    }

    /// Folds a slot's kept drafts and pending updates into its recurrent state. A decode step does
    /// that on its way, so this is for whatever else reads the state.
    fn settle(&mut self, slot: u32) -> Result<()> {
        match self.stashed[slot as usize].take() {
            None => Ok(()),
            Some(kept) => (self.stages.iter()).try_for_each(|it| it.settle(slot, kept)),
        }
    }

    /// Of a model on one device. See [`Stage::stored`].
    #[cfg(test)]
    pub fn stored(&self) -> Vec<(crate::device::Address, usize)> {
        self.last().stored()
    }
}

impl Backend for GpuBackend {
    fn device_name(&self) -> &str {
        &self.name
    }

    fn vocabulary(&self) -> usize {
        self.graph.vocabulary()
    }

    fn room(&self) -> Room {
        self.graph.usable(self.last().room)
    }

    fn needs_slots(&self) -> bool {
        self.graph.needs_slots()
    }

    fn long_after(&self) -> usize {
        self.graph.long_after()
    }

    fn max_rows(&self, phase: Phase) -> usize {
        match phase {
            Phase::Prefill => self.last().chunk,
            Phase::Decode => self.last().capacity.width(),
        }
    }

    /// With the stages at work together, these take about as long as one chunk would on its own.
    fn prompt_rows(&self) -> usize {
        self.stages.len() * self.last().chunk
    }

    fn run(&mut self, phase: Phase, rows: &[Row], output: Output) -> Result<Vec<u32>> {
        match phase {
            Phase::Prefill => self.read_prompts(rows, output),
            Phase::Decode => self.decode(rows, output),
        }
    }

    /// Only CUDA's kernels can take a token from another's output. Experts in host memory are counted
    /// after each step, and nodes on the host need its tokens before it.
    fn pipeline(&mut self) -> Option<&mut dyn Pipeline> {
        let can = |it: &Stage| {
            let is_cuda = Dialect::of(&it.device.info().arch) == Dialect::Cuda;
            is_cuda && it.hosted.is_none() && it.host_nodes.is_none()
        };
        self.stages.iter().all(can).then_some(self)
    }

    fn logits_of(&mut self, row: usize) -> Result<Vec<f32>> {
        let last = self.last();
        from_device(&*last.device, last.logits_row(row), last.logits_width())
    }

    fn logits(&mut self) -> Result<Vec<f32>> {
        let last = self.last();
        let count = last.outputs * last.logits_width();
        from_device(&*last.device, last.logits_row(0), count)
    }

    fn draw_from(&mut self, logits: &[f32], position: usize, draw: Draw) -> Result<u32> {
        let last = self.last_mut();
        (last.outputs, last.reach, last.drafted) = (1, Reach::Logits, None);
        let mut row = DeviceRow {
            position: position as u32,
            ..DeviceRow::default()
        };
        row.draw_with(draw.sampling);
        last.write_rows(bytemuck::bytes_of(&row))?;
        (last.device).write(last.logits_row(0), bytemuck::cast_slice(logits))?;
        Ok(last.finish(Output::Tokens(&[draw]))?[0])
    }

    fn logprobs(&mut self, queries: &[LogprobsQuery]) -> Result<Vec<RowLogprobs>> {
        self.last().answer(queries)
    }

    fn prompt_logits(&mut self, rows: &[Row]) -> Result<Vec<f32>> {
        self.read_chunk(rows)?;
        let mut logits = Vec::new();
        for indices in Vec::from_iter(0..rows.len()).chunks(self.max_rows(Phase::Decode)) {
            self.last().gather(indices)?;
            self.last_mut().launch_head(rows, indices, Output::Logits)?;
            logits.extend(self.logits()?);
        }
        Ok(logits)
    }

    fn hidden_rows(&mut self, rows: &[Row], wanted: &[Range<usize>]) -> Result<Vec<f32>> {
        self.read_chunk(rows)?;
        let (last, hidden, mut values) = (self.last(), self.graph.hidden, Vec::new());
        for run in wanted.chunk_by(|a, b| a.end == b.start) {
            let count = (run[run.len() - 1].end - run[0].start) * last.schedule.width(hidden);
            let address = last.row_of(hidden, run[0].start);
            if count > 0 {
                values.extend(from_device::<f32>(&*last.device, address, count)?);
            }
        }
        Ok(values)
    }

    fn observe(&mut self, rows: &[Row], wanted: &[Value], observer: Observer) -> Result<()> {
        check_rows(rows, self.last().chunk, self.tokens, &self.room())?;
        self.run_observed(rows, wanted, observer)
    }

    fn take_expert_reads(&mut self) -> Option<ExpertReads> {
        let hosted = self.stages.iter_mut().flat_map(|it| &mut it.hosted);
        hosted.map(Hosted::take_reads).reduce(|a, b| ExpertReads {
            steps: a.steps,
            all: a.all + b.all,
            from_host: a.from_host + b.from_host,
            host_bytes: a.host_bytes + b.host_bytes,
        })
    }

    fn copy_slot(&mut self, from: u32, to: u32) -> Result<()> {
        self.settle(from)?;
        self.stashed[to as usize] = None;
        (self.stages[0].host_nodes.iter_mut()).for_each(|it| it.copy_slot(from, to));
        (self.stages.iter()).try_for_each(|it| it.copy_shares(true, from, to))
    }

    fn copy_page(&mut self, from: u32, to: u32) -> Result<()> {
        (self.stages.iter()).try_for_each(|it| it.copy_shares(false, from, to))
    }

    fn page_bytes(&self) -> usize {
        self.graph.page_bytes(&self.room())
    }

    fn save_page(&mut self, page: u32) -> Result<Vec<u8>> {
        let parts = (self.stages.iter())
            .flat_map(|stage| stage.page_places(page).map(|place| stage.read(place)));
        Ok(parts.collect::<Result<Vec<_>>>()?.concat())
    }

    fn load_page(&mut self, page: u32, mut saved: &[u8]) -> Result<()> {
        for stage in &self.stages {
            for (address, bytes) in stage.page_places(page) {
                let own;
                (own, saved) = saved.split_at(bytes);
                stage.device.write(address, own)?;
            }
        }
        Ok(())
    }

    fn take_back(&mut self, slot: u32, count: usize) -> Result<()> {
        let stashed = self.stashed[slot as usize].get_or_insert(0);
        *stashed = (stashed.checked_sub(count as u32)).ok_or_else(|| not_drafts(count))?;
        (self.stages[0].host_nodes.as_mut()).map_or(Ok(()), |it| it.take_back(slot, count))
    }

    fn draft_blocks(&mut self) -> Option<&mut dyn DraftBlocks> {
        (!self.last().schedule.drafts.is_empty()).then_some(self)
    }

    fn digest(&mut self, last: &Row, output: Option<usize>, to: &mut StateDigest) -> Result<()> {
        self.settle(last.slot)?;
        self.last().digest_outputs(output, to)?;
        (self.stages.iter()).try_for_each(|it| it.digest_states(last, to))?;
        (self.stages[0].host_nodes.iter()).for_each(|it| it.add_to_digest(last, to));
        Ok(())
    }
}
