//! Turns nodes into launches, with the addresses of their operands.

use std::ops::Range;

use super::program::Choice;
use super::{GpuBackend, Reach};
use crate::device::{Address, Launch};
use crate::error::Result;
use crate::ir::{DeviceRow, Value};
use crate::kernels::Compiled;
use crate::ops::Addresses;
use crate::ops::sample::Draws;

impl GpuBackend {
    /// The kernels for `count` rows of decode.
    fn decode_kernels(&self, count: usize) -> &[Choice] {
        match count > self.capacity.sequences && !self.programs.with_drafts.is_empty() {
            true => &self.programs.with_drafts,
            false => &self.programs.decode,
        }
    }

    pub(super) fn decode_launches(&self, count: usize, reach: Reach) -> Result<Vec<Launch>> {
        let every_row = 0..self.schedule.head.start;
        let mut launches = self.launches(every_row, self.decode_kernels(count), 0..count)?;
        launches.extend(self.output_launches(0..count, reach)?);
        Ok(launches)
    }

    /// Queues a chunk of a prompt piece by piece, so that the card need not wait for the whole list.
    pub(super) fn launch_prefill(&self, count: usize, reach: Reach) -> Result<()> {
        const AT_ONCE: usize = 24;
        let mut launches = Vec::new();
        for (index, choice) in self.programs.prefill_for(count).iter().enumerate() {
            launches.extend(self.node_launches(index, &choice.kernel, 0..count)?);
            if launches.len() >= AT_ONCE {
                self.device.launch(&std::mem::take(&mut launches))?;
            }
        }
        launches.extend(self.output_launches(count - 1..count, reach)?);
        self.device.launch(&launches)
    }

    /// A draft step of `block`, up to its tokens.
    pub(super) fn draft_launches(&self, block: usize, count: usize) -> Result<Vec<Launch>> {
        let blocks = &self.schedule.drafts[block..];
        let nodes = blocks
            .iter()
            .flat_map(|it| it.fill.clone())
            .chain(blocks[0].rest.clone());
        let mut launches = self.launches(nodes, &self.programs.decode, 0..count)?;
        launches.extend(self.draw_launches(blocks[0].logits, 0..count)?);
        Ok(launches)
    }

    /// What follows the trunk, for `outputs` of its rows.
    fn output_launches(&self, outputs: Range<usize>, reach: Reach) -> Result<Vec<Launch>> {
        let mut launches = Vec::new();
        if reach != Reach::Trunk {
            launches.extend(self.head_launches(outputs.clone())?);
        }
        if reach == Reach::Tokens {
            launches.extend(self.draw_launches(self.schedule.graph.logits, outputs)?);
        }
        Ok(launches)
    }

    /// From `outputs` of the trunk's rows to their logits.
    pub(super) fn head_launches(&self, outputs: Range<usize>) -> Result<Vec<Launch>> {
        self.launches(
            self.schedule.head.clone(),
            self.decode_kernels(outputs.len()),
            outputs,
        )
    }

    fn draw_launches(&self, logits: Value, rows: Range<usize>) -> Result<Vec<Launch>> {
        let kernel = &self.programs.sampler.kernel;
        let draws = Draws {
            logits: self.address(logits),
            rows: self.row_address(rows.start),
            workspace: self.workspace(kernel),
            drawn: self.memory.drawn.address,
        };
        draws.launches(kernel, rows.len())
    }

    fn launches(
        &self,
        nodes: impl Iterator<Item = usize>,
        choices: &[Choice],
        rows: Range<usize>,
    ) -> Result<Vec<Launch>> {
        let each =
            nodes.map(|index| self.node_launches(index, &choices[index].kernel, rows.clone()));
        Ok(each.collect::<Result<Vec<_>>>()?.concat())
    }

    /// A node on `rows` of the batch. The head's own values hold just those rows.
    pub(super) fn node_launches(
        &self,
        index: usize,
        kernel: &Compiled,
        rows: Range<usize>,
    ) -> Result<Vec<Launch>> {
        let (node, head) = (&self.schedule.nodes[index], &self.schedule.graph.head);
        let input = |value: &Value| {
            let is_of_every_row =
                rows.start > 0 && !head.iter().any(|it| it.outputs.contains(value));
            let first = if is_of_every_row { rows.start } else { 0 };
            self.address(*value) + (4 * first * self.schedule.width(*value)) as u64
        };
        let addresses = Addresses {
            rows: self.row_address(rows.start),
            inputs: &Vec::from_iter(node.inputs.iter().map(input)),
            outputs: &Vec::from_iter(node.outputs.iter().map(|&value| self.address(value))),
            scratch: self.memory.scratch.address,
            workspace: self.workspace(kernel),
        };
        self.launchers[index].launches(kernel, addresses, rows.len())
    }

    fn row_address(&self, row: usize) -> Address {
        self.memory.rows.address + (row * size_of::<DeviceRow>()) as u64
    }

    fn workspace(&self, kernel: &Compiled) -> Address {
        (kernel.workspace).map_or(0, |it| self.memory.workspaces[it.name].address)
    }
}
