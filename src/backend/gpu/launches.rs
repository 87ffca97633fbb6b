//! Turns nodes into launches, with the addresses of their operands.

use super::polling::Polled;
use super::stage::DraftPass;
use super::{Reach, Stage};
use crate::backend::Phase;
use crate::device::{Address, Launch};
use crate::error::Result;
use crate::ir::{Row, Value, segments};
use crate::kernels::Compiled;
use crate::ops::product::finds_sorted;
use crate::ops::{Addresses, Launcher};

impl Stage {
    /// A decode step of `count` rows. With `fills`, the draft blocks follow the trunk.
    pub(super) fn decode_launches(
        &self,
        count: usize,
        reach: Reach,
        fills: bool,
    ) -> Result<Vec<Launch>> {
        let (trunk, head) = (self.schedule.graph.trunk.len(), self.schedule.head.clone());
        let every_row = 0..if fills { head.start } else { trunk };
        let nodes = every_row.chain(head.filter(|_| reach != Reach::Trunk));
        self.step_launches(nodes, None, self.polled(count)?, count, reach)
    }

    pub(super) fn polled(&self, count: usize) -> Result<Polled> {
        match &self.polling {
            Some(polling) => polling.plan(&self.schedule, self.programs.decode_for(count), count),
            None => Ok(Polled::default()),
        }
    }

    pub(super) fn draft_launches(
        &self,
        pass: DraftPass,
        count: usize,
        reach: Reach,
    ) -> Result<Vec<Launch>> {
        let blocks = &self.schedule.drafts[pass.block..];
        let fills = blocks.iter().flat_map(|it| it.fill.clone());
        let mut nodes = Vec::from_iter(fills.chain(blocks[0].rest.clone()));
        if let Some(head) = blocks[0].short_head.filter(|_| pass.is_short) {
            nodes.pop();
            nodes.push(head);
        }
        self.step_launches(
            nodes.into_iter(),
            Some(pass),
            Polled::default(),
            count,
            reach,
        )
    }

    /// From the first `count` rows of the trunk to their logits.
    pub(super) fn head_launches(&self, count: usize, reach: Reach) -> Result<Vec<Launch>> {
        self.step_launches(
            self.schedule.head.clone(),
            None,
            Polled::default(),
            count,
            reach,
        )
    }

    fn step_launches(
        &self,
        nodes: impl Iterator<Item = usize>,
        pass: Option<DraftPass>,
        polled: Polled,
        count: usize,
        reach: Reach,
    ) -> Result<Vec<Launch>> {
        let (choices, mut launches) = (self.programs.decode_for(count), Vec::new());
        let place = |value| (polled.places.get(&value).copied()).unwrap_or(self.address(value));
        let mut before = None;
        for index in nodes {
            let own = (&self.schedule.nodes[index], &choices[index].kernel);
            let is_joined = before.replace(own).is_some_and(|it| finds_sorted(it, own));
            let kernel = match polled.nodes.contains(&index) {
                true => &own.1.polling(),
                false if is_joined => &own.1.joined(),
                false => own.1,
            };
            launches.extend(self.call(index, kernel, place, |it, call| {
                it.launches(kernel, call, count)
            })?);
        }
        launches.extend(polled.unwrite);
        if reach == Reach::Tokens {
            launches.extend(self.draw_launches(self.logits_of(pass), pass, count)?);
        }
        Ok(launches)
    }

    /// Runs the host's nodes on the rows of a batch, and queues the copies of their outputs.
    pub(super) fn run_host_nodes(&mut self, phase: Phase, rows: &[Row]) -> Result<()> {
        let Some(host_nodes) = &mut self.host_nodes else {
            return Ok(());
        };
        let drafts = match phase {
            Phase::Decode => self.capacity.drafts(),
            Phase::Prefill => 0,
        };
        (host_nodes.run(rows, drafts).into_iter()).try_for_each(|(value, output)| {
            self.device
                .write(self.address(value), bytemuck::cast_slice(&output))
        })
    }

    /// Queues a chunk's trunk piece by piece, so that the card need not wait for the whole list.
    pub(super) fn launch_prefill(&self, rows: &[Row]) -> Result<()> {
        const AT_ONCE: usize = 24;
        let lengths = Vec::from_iter(segments(rows).map(|it| it.len()));
        let mut launches = Vec::new();
        for (index, choice) in self.programs.prefill_for(rows.len()).iter().enumerate() {
            let kernel = choice.kernel.joined();
            let place = |value| self.address(value);
            launches.extend(self.call(index, &kernel, place, |launcher, call| {
                launcher.segment_launches(&kernel, call, &lengths, self.memory.scratch.bytes)
            })?);
            if launches.len() >= AT_ONCE {
                self.device.launch(&std::mem::take(&mut launches))?;
            }
        }
        self.device.launch(&launches)
    }

    /// A node on the first `count` rows of the batch.
    pub(super) fn node_launches(
        &self,
        index: usize,
        kernel: &Compiled,
        count: usize,
    ) -> Result<Vec<Launch>> {
        let place = |value| self.address(value);
        self.call(index, kernel, place, |it, call| {
            it.launches(kernel, call, count)
        })
    }

    /// Gives `launch` a node's launcher and operands, with each value at its `place`.
    fn call(
        &self,
        index: usize,
        kernel: &Compiled,
        place: impl Fn(Value) -> Address,
        launch: impl FnOnce(&Launcher, Addresses) -> Result<Vec<Launch>>,
    ) -> Result<Vec<Launch>> {
        let node = &self.schedule.nodes[index];
        let at = |&value: &Value| place(value);
        let addresses = Addresses {
            rows: self.memory.rows.address,
            inputs: &Vec::from_iter(node.inputs.iter().map(at)),
            outputs: &Vec::from_iter(node.outputs.iter().map(at)),
            scratch: self.memory.scratch.address,
            workspace: self.workspace(kernel),
        };
        launch(&self.launchers[index], addresses)
    }

    pub(super) fn row_of(&self, value: Value, row: usize) -> Address {
        self.address(value) + (4 * row * self.schedule.width(value)) as u64
    }

    pub(super) fn workspace(&self, kernel: &Compiled) -> Address {
        (kernel.workspace).map_or(0, |it| self.memory.workspaces[it.name].address)
    }
}
