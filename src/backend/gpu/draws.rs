//! What follows the logits on the device: penalties, biases and masks, the draw, and logprobs. A step
//! in which no row has any of the first three copies and launches nothing for them.

use super::stage::DraftPass;
use super::{Reach, Stage};
use crate::backend::Output;
use crate::device::{Address, Launch};
use crate::error::Result;
use crate::kernels::from_device;
use crate::ops::sample::{AdjustCall, Changes, Draws, LogprobsCall};
use crate::sampling::{Draw, LogprobsQuery, RowLogprobs};

impl Reach {
    /// Changes to the logits are gathered while the step runs, so its own launches end before them.
    pub(super) fn of(output: Output) -> Self {
        match output {
            Output::Nothing => Self::Trunk,
            Output::Tokens(draws) if !draws.iter().any(Draw::changes_logits) => Self::Tokens,
            Output::Logits | Output::Tokens(_) => Self::Logits,
        }
    }
}

fn is_short(pass: Option<DraftPass>) -> bool {
    pass.is_some_and(|it| it.is_short)
}

impl Stage {
    /// Where a draft step leaves its logits, or else any other run.
    pub(super) fn logits_of(&self, pass: Option<DraftPass>) -> Address {
        let drafted = pass.map(|it| self.schedule.drafts[it.block].logits);
        self.address(drafted.unwrap_or(self.schedule.graph.logits))
    }

    /// Of a row of the last run's logits.
    pub(super) fn logits_width(&self) -> usize {
        let short = self.schedule.short_vocabulary();
        (short.filter(|_| is_short(self.drafted))).unwrap_or(self.schedule.graph.vocabulary())
    }

    pub(super) fn logits_row(&self, row: usize) -> Address {
        self.logits_of(self.drafted) + (4 * row * self.logits_width()) as u64
    }

    /// Ends the run that has been queued, and waits for it.
    pub(super) fn finish(&self, output: Output) -> Result<Vec<u32>> {
        let Output::Tokens(draws) = output else {
            return self.device.wait().map(|()| Vec::new());
        };
        self.queue_draws(draws)?;
        from_device(&*self.device, self.memory.drawn, self.outputs)
    }

    /// Unless the run that has been queued draws by itself.
    pub(super) fn queue_draws(&self, draws: &[Draw]) -> Result<()> {
        if self.reach == Reach::Tokens {
            return Ok(());
        }
        let mut launches = self.adjust_launches(0, draws)?;
        let adjusted = self.memory.scratch.address;
        launches.extend(self.draw_launches(adjusted, self.drafted, draws.len())?);
        self.device.launch(&launches)
    }

    /// Copies the logits from row `first` to the scratch memory, with their changes. Where those do
    /// not fit their buffer at once, it launches all but the last of their parts itself.
    fn adjust_launches(&self, first: usize, draws: &[Draw]) -> Result<Vec<Launch>> {
        let (changes, buffer) = (Changes::of(draws), &self.memory.changes);
        if size_of_val(&changes.0[..]) > buffer.bytes && draws.len() > 1 {
            let (some, rest) = draws.split_at(draws.len() / 2);
            self.device.launch(&self.adjust_launches(first, some)?)?;
            return self.adjust_launches(first + some.len(), rest);
        }
        (self.device).write(buffer.address, bytemuck::cast_slice(&changes.0))?;
        let call = AdjustCall {
            logits: self.logits_row(first),
            changes: buffer.address,
            adjusted: self.memory.scratch.address + (4 * first * self.logits_width()) as u64,
        };
        call.launches(self.programs.adjust(is_short(self.drafted)), draws.len())
    }

    /// From `count` rows of `logits` to their tokens.
    pub(super) fn draw_launches(
        &self,
        logits: Address,
        pass: Option<DraftPass>,
        count: usize,
    ) -> Result<Vec<Launch>> {
        let kernel = self.programs.sampler_for(count, is_short(pass));
        let draws = Draws {
            logits,
            rows: self.memory.rows.address,
            workspace: self.workspace(kernel),
            drawn: self.memory.drawn + pass.map_or(0, |it| 4 * it.place as u64),
        };
        draws.launches(kernel, count)
    }

    /// The step has ended, so its buffers are free for the queries and their answers.
    pub(super) fn answer(&self, queries: &[LogprobsQuery]) -> Result<Vec<RowLogprobs>> {
        let call = LogprobsCall {
            logits: self.logits_row(0),
            queries: self.memory.changes.address,
            scratch: self.memory.scratch.address,
            answers: self.memory.drawn,
        };
        let (kernel, mut logprobs) = (self.programs.logprobs(), Vec::new());
        for queries in queries.chunks(self.capacity.width()) {
            logprobs.extend(call.run(
                &*self.device,
                kernel,
                self.schedule.graph.vocabulary(),
                queries,
            )?);
        }
        Ok(logprobs)
    }
}
