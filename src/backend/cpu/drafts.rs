//! The steps of the draft blocks.

use super::CpuBackend;
use crate::backend::{Backend, BlockOutline, DraftBlocks, Phase, Row, check_rows};
use crate::error::Result;
use crate::sampling::Draw;

impl DraftBlocks for CpuBackend {
    fn outline(&self) -> BlockOutline {
        let drafter = &self.graph.drafter;
        BlockOutline {
            blocks: drafter.blocks.len(),
            short_vocabulary: self.short_heads.first().and(drafter.short_vocabulary),
        }
    }

    fn keep_up(&mut self, fills: bool) {
        self.fills = fills;
    }

    fn draft(
        &mut self,
        step: usize,
        is_short: bool,
        rows: &[Row],
        draws: &[Draw],
    ) -> Result<Vec<u32>> {
        check_rows(rows, self.room.sequences, self.vocabulary(), &self.room)?;
        let block = self.outline().serving(step)?;
        let short_head = is_short.then(|| self.short_heads[block].clone());
        let (graph, mut pass) = self.pass(Phase::Decode, rows);
        let blocks = &graph.drafter.blocks[block..];
        let rest = &blocks[0].rest[..blocks[0].rest.len() - usize::from(is_short)];
        pass.run((blocks.iter().flat_map(|it| &it.fill)).chain(rest));
        pass.run(&short_head);
        self.logits = pass.values.remove(&blocks[0].logits).unwrap_or_default();
        self.hidden.clear();
        Ok(self.draw(&Vec::from_iter(rows.iter().map(|it| it.position)), draws))
    }
}
