//! The blocks that draft further tokens (MTP), which follow the trunk's layers in a checkpoint.

use super::Builder;
use crate::error::Result;
use crate::model::names::{self, Name};
use crate::model::{DraftBlock, Drafter, Graph, Handover, Join, Op, Value};

/// Which hidden row the trunk or a block hands to the next draft step.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Handed {
    BeforeHeadNorm,
    AfterHeadNorm,
}

impl Builder<'_, '_> {
    /// Adds the head, and the draft blocks that the settings hold, each around one `layer`.
    pub fn finish_with_drafts(
        mut self,
        handed: Handed,
        layer: impl Fn(&mut Self, usize) -> Result<()>,
    ) -> Result<Graph> {
        let plan = self.finish(1.0)?;
        let indices = self.settings.trunk().end..self.settings.layers.len();
        if indices.is_empty() {
            return Ok(plan);
        }
        let trunk = self.handover(handed, &names::OUTPUT_NORM.global())?;
        let mut blocks = Vec::new();
        for index in indices {
            self.start_block(index, &trunk)?;
            layer(&mut self, index)?;
            let logits = self.end_block(index, handed)?;
            let mut fill = std::mem::take(&mut self.ops);
            let attention = fill
                .iter()
                .position(|op| matches!(op, Op::Attention { .. }));
            let rest = fill.split_off(attention.map_or(0, |at| at + 1));
            blocks.push(DraftBlock { fill, rest, logits });
        }
        self.hand_over(trunk, None);
        let remember = self.ops;
        Ok(Graph {
            widths: self.widths,
            drafter: Drafter { blocks, remember },
            ..plan
        })
    }

    fn start_block(&mut self, layer: usize, trunk: &Handover) -> Result<()> {
        let (hidden, own) = (self.settings.hidden, names::DRAFT_EMBEDDING.at(layer));
        let table = match self.has(&own) {
            true => (self.weights.projection(&own, hidden, self.embedding.n())?).matrix,
            false => self.embedding.clone(),
        };
        let join = Join {
            embedded: self.push(hidden, |out| Op::Embed { table, out }),
            norms: [
                self.norm(&names::DRAFT_EMBEDDING_NORM.at(layer), hidden)?,
                self.norm(&names::DRAFT_HIDDEN_NORM.at(layer), hidden)?,
            ],
        };
        let joined = self.hand_over(trunk.clone(), Some(join));
        self.stream = self.project(joined, &names::DRAFT_INPUT.at(layer), hidden)?;
        Ok(())
    }

    /// Gives the block's logits. What it lacks of a head is the trunk's.
    fn end_block(&mut self, layer: usize, handed: Handed) -> Result<Value> {
        let [norm, head] = [
            (names::DRAFT_OUTPUT_NORM, names::OUTPUT_NORM),
            (names::DRAFT_OUTPUT, names::OUTPUT),
        ]
        .map(|(own, trunk)| match self.has(&own.at(layer)) {
            true => own.at(layer),
            false => trunk.global(),
        });
        let handover = self.handover(handed, &norm)?;
        self.hand_over(handover, None);
        self.head(&norm, &head, 1.0)
    }

    fn handover(&mut self, handed: Handed, head_norm: &Name) -> Result<Handover> {
        let norm = (handed == Handed::AfterHeadNorm)
            .then(|| self.norm(head_norm, self.settings.hidden))
            .transpose()?;
        let hidden = self.stream;
        Ok(Handover { hidden, norm })
    }

    fn hand_over(&mut self, handover: Handover, join: Option<Join>) -> Value {
        let width = join.as_ref().map_or(0, |_| 2 * self.settings.hidden);
        self.push(width, |out| Op::Handover {
            handover,
            join,
            out,
        })
    }
}
