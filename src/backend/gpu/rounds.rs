//! Draft steps, alone or queued with the step that verifies them. In such a round each draft step
//! leaves its tokens in a place of its own, and later rows say where their tokens will be.

use super::stage::DraftPass;
use super::{GpuBackend, Reach, describe, encode};
use crate::backend::{
    Backend, BlockOutline, Chain, DraftBlocks, Output, Phase, Rounds, Row, check_rows,
};
use crate::error::Result;
use crate::ir::DeviceRow;
use crate::sampling::{Draw, NO_TOKEN};

impl DraftBlocks for GpuBackend {
    fn outline(&self) -> BlockOutline {
        let schedule = &self.last().schedule;
        BlockOutline {
            blocks: schedule.drafts.len(),
            short_vocabulary: schedule.short_vocabulary(),
        }
    }

    fn keep_up(&mut self, fills: bool) {
        self.last_mut().fills = fills;
    }

    fn draft(
        &mut self,
        step: usize,
        is_short: bool,
        rows: &[Row],
        draws: &[Draw],
    ) -> Result<Vec<u32>> {
        check_rows(rows, self.room().sequences, self.vocabulary(), &self.room())?;
        let pass = DraftPass {
            block: self.outline().serving(step)?,
            is_short,
            place: 0,
        };
        let (last, output) = (self.last_mut(), Output::Tokens(draws));
        last.write_rows(&encode(Phase::Decode, rows, draws))?;
        last.replay_draft(pass, rows.len(), Reach::of(output))?;
        last.finish(output)
    }

    /// With several stages, drafts would have to go from the last to the first.
    fn rounds(&mut self) -> Option<&mut dyn Rounds> {
        (self.links.is_empty() && self.pipeline().is_some()).then_some(self)
    }
}

impl Rounds for GpuBackend {
    fn begin_round(
        &mut self,
        chains: &[Chain],
        is_short: bool,
        rows: &[Row],
        draws: &[Draw],
    ) -> Result<Vec<Vec<u32>>> {
        self.admit(rows, self.max_rows(Phase::Decode))?;
        let (width, outline) = (self.max_rows(Phase::Decode), self.outline());
        let steps = chains.iter().map(|it| it.drafts).max().unwrap_or(0);
        // For each row that is a draft, its token's index among those that are drawn.
        let (mut indices, stage) = (vec![None; rows.len()], self.last_mut());
        for step in 0..steps {
            let active = Vec::from_iter(chains.iter().filter(|it| it.drafts > step));
            let own_rows = Vec::from_iter(active.iter().map(|it| rows[it.start + step]));
            let own_draws = Vec::from_iter(active.iter().map(|it| draws[it.start].unmasked()));
            let (mut described, tables) = describe(Phase::Decode, &own_rows, &own_draws);
            let place = (1 + step) * width;
            for ((row, chain), next) in described.iter_mut().zip(active).zip(place..) {
                row.token = indices[chain.start + step].map_or(row.token, |it| stage.token_at(it));
                indices[chain.start + step + 1] = Some(next);
            }
            let pass = DraftPass {
                block: outline.serving(step)?,
                is_short,
                place,
            };
            stage.write_rows(&DeviceRow::to_bytes(&described, &tables))?;
            stage.replay_draft(pass, own_rows.len(), Reach::of(Output::Tokens(&own_draws)))?;
            stage.queue_draws(&own_draws)?;
        }
        let step = self.decode_step(rows, Output::Tokens(draws), &indices)?;
        let (device, address) = (self.last().device.clone(), self.last().memory.drawn);
        let mut drawn = vec![0u32; (1 + steps) * width];
        device.read_before(address, bytemuck::cast_slice_mut(&mut drawn), &mut || {
            self.queue_step(&step, 0..1)
        })?;
        // Kernels read a draft that could not be drawn as token 0.
        let token = |&index: &usize| Some(drawn[index]).filter(|&it| it != NO_TOKEN).unwrap_or(0);
        let tokens = |it: &Chain| indices[it.start + 1..][..it.drafts].iter().flatten();
        Ok(Vec::from_iter(
            chains.iter().map(|it| tokens(it).map(token).collect()),
        ))
    }

    fn end_round(&mut self, draws: &[Draw]) -> Result<Vec<u32>> {
        self.last().finish(Output::Tokens(draws))
    }
}
