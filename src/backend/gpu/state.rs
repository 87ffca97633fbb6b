//! What sequences keep on the device: copying it, settling their drafts, and its digest. All of it
//! follows from the graph's declared states.

use super::Stage;
use crate::backend::{PAGE, Row};
use crate::device::Address;
use crate::error::Result;
use crate::ir::{DeviceRow, Heads, State};
use crate::kernels::from_device;
use crate::state_digest::{StateDigest, StatePart};

impl Stage {
    /// The address and the bytes of a state's page or slot.
    fn share(&self, state: usize, share: usize) -> (Address, usize) {
        let bytes = self.schedule.graph.states[state].share_bytes(&self.room);
        (self.states[state] + (share * bytes) as u64, bytes)
    }

    /// Copies a share of each state that is, or is not, `by_slot`.
    pub(super) fn copy_shares(&self, by_slot: bool, from: u32, to: u32) -> Result<()> {
        let states = self.schedule.graph.states.iter().enumerate();
        for (index, _) in states.filter(|(_, state)| state.is_by_slot() == by_slot) {
            let [(to, bytes), (from, _)] = [to, from].map(|it| self.share(index, it as usize));
            if bytes > 0 {
                self.device.copy(to, from, bytes)?;
            }
        }
        Ok(())
    }

    /// Where each layer holds `page`.
    pub(super) fn page_places(&self, page: u32) -> impl Iterator<Item = (Address, usize)> {
        let states = self.schedule.graph.states.iter().enumerate();
        let paged = states.filter(|(_, state)| !state.is_by_slot());
        paged.map(move |(index, _)| self.share(index, page as usize))
    }

    /// Folds a slot's kept drafts and pending updates into its recurrent state.
    pub(super) fn settle(&self, slot: u32, kept_drafts: u32) -> Result<()> {
        let row = DeviceRow {
            // At 0, a sequence would start anew.
            position: 1,
            slot,
            kept_drafts,
            ..DeviceRow::default()
        };
        let mut launches = Vec::new();
        for (index, node) in self.schedule.nodes.iter().enumerate() {
            let recurrent = node
                .state
                .and_then(|it| self.schedule.graph.states[it].recurrent());
            if recurrent.is_some_and(|it| it.stash_bytes > 0) {
                launches.extend(self.node_launches(
                    index,
                    &self.programs.decode_for(1)[index].kernel,
                    0,
                )?);
            }
        }
        if launches.is_empty() {
            return Ok(());
        }
        (self.device).write(self.memory.rows.address, bytemuck::bytes_of(&row))?;
        self.device.launch(&launches)
    }

    pub(super) fn digest_outputs(
        &self,
        row: Option<usize>,
        digest: &mut StateDigest,
    ) -> Result<()> {
        for (part, place) in self.output_places(row) {
            digest.add(part, place.map(|it| self.read(it)).transpose()?.as_deref());
        }
        Ok(())
    }

    /// Those on the device, of a sequence whose drafts are settled.
    pub(super) fn digest_states(&self, last: &Row, digest: &mut StateDigest) -> Result<()> {
        for index in self.schedule.graph.trunk_states() {
            match &self.schedule.graph.states[index] {
                State::Paged(heads) | State::Ring { heads, .. } => {
                    self.add_kv(index, *heads, last, digest)?
                }
                State::Recurrent(recurrent) => {
                    let slot = self.read(self.share(index, last.slot as usize))?;
                    for (part, bytes) in &recurrent.on_device {
                        digest.add(*part, Some(&slot[bytes.clone()]));
                    }
                }
            }
        }
        Ok(())
    }

    pub(super) fn read(&self, (from, bytes): (Address, usize)) -> Result<Vec<u8>> {
        from_device(&*self.device, from, bytes)
    }

    /// The address and bytes of an output row's logits and hidden row, while they are held.
    fn output_places(&self, row: Option<usize>) -> [(StatePart, Option<(Address, usize)>); 2] {
        let (graph, row) = (&self.schedule.graph, row.filter(|&row| row < self.outputs));
        [
            (StatePart::Logits, graph.logits),
            (StatePart::Hidden, graph.hidden),
        ]
        .map(|(part, value)| {
            let bytes = 4 * self.schedule.width(value);
            let at = |row| self.address(value) + (row * bytes) as u64;
            (part, row.map(|row| (at(row), bytes)))
        })
    }

    /// A part for each page, with only its live positions and without padding.
    fn add_kv(
        &self,
        index: usize,
        heads: Heads,
        last: &Row,
        digest: &mut StateDigest,
    ) -> Result<()> {
        let (state, kv) = (&self.schedule.graph.states[index], self.room.kv);
        let (stride, used, page_bytes) = (
            heads.head_bytes(kv),
            heads.used_bytes(kv),
            heads.page_bytes(kv),
        );
        for (page, live) in state.live_pages(last.position) {
            let offset = state.page_of(&self.room, last, page) * page_bytes;
            let page = self.read((self.states[index] + offset as u64, page_bytes))?;
            let heads = (page.chunks(PAGE * stride))
                .flat_map(|run| run[live.start * stride..live.end * stride].chunks(stride));
            let bytes = heads.map(|head| &head[..used]).collect::<Vec<_>>().concat();
            digest.add(StatePart::Kv, Some(&bytes));
        }
        Ok(())
    }

    /// Every range of device memory that holds state, or the last run's first output row.
    #[cfg(test)]
    pub fn stored(&self) -> Vec<(Address, usize)> {
        let sizes = self
            .schedule
            .graph
            .states
            .iter()
            .map(|it| it.device_bytes(&self.room));
        let outputs = self.output_places(Some(0)).map(|(_, place)| place);
        (self.states.iter().copied().zip(sizes))
            .chain(outputs.into_iter().flatten())
            .collect()
    }
}
