//! What sequences keep on the device: copying it, settling their drafts, and its digest.

use super::GpuBackend;
use super::memory::{ring_rows, state_bytes};
use super::program::{StepKernel, delta_net_shape};
use super::weights::Constants;
use crate::backend::fuse::Step;
use crate::backend::{PAGE, Row};
use crate::device::Address;
use crate::error::Result;
use crate::kernels::{DeltaNetOperands, DeviceRow, from_device};
use crate::model::{Attention, DeltaNet};
use crate::state_digest::{StateDigest, StatePart};

/// How the memory that a step keeps is divided, with the bytes of one share.
enum Shares {
    Slots(usize),
    Pages(usize),
}

impl GpuBackend {
    fn shares(&self, step: &Step) -> Option<Shares> {
        match step {
            Step::Attention { attention, .. } => {
                let page = PAGE * attention.position_bytes(self.capacity.kv);
                Some(match attention.window {
                    Some(_) => Shares::Slots(self.ring(attention) * page),
                    None => Shares::Pages(page),
                })
            }
            Step::DeltaNet { net, .. } => Some(Shares::Slots(state_bytes(net))),
            Step::Embed { .. } | Step::Product(_) | Step::Handover { .. } => None,
        }
    }

    /// The pages of each slot, in a layer with a window.
    pub(super) fn ring(&self, attention: &Attention) -> usize {
        attention.pages(self.context, ring_rows(self.capacity))
    }

    /// The stashed updates of a DeltaNet step's drafts follow its states.
    pub(super) fn stash(&self, index: usize, net: &DeltaNet) -> Address {
        self.kept[index] + (self.capacity.slots() * state_bytes(net)) as u64
    }

    pub(super) fn copy_slots(&mut self, from: u32, to: u32) -> Result<()> {
        self.settle(from)?;
        self.stashed[to as usize] = 0;
        if !self.steps.drafts.is_empty() {
            let rings = &self.memory.remembered;
            let bytes = rings.bytes / self.capacity.slots();
            let at = |slot| rings.address + u64::from(slot) * bytes as u64;
            self.device.copy(at(to), at(from), bytes)?;
        }
        self.copy_shares(from, to, |shares| match shares {
            Shares::Slots(bytes) => Some(bytes),
            Shares::Pages(_) => None,
        })
    }

    pub(super) fn copy_pages(&self, from: u32, to: u32) -> Result<()> {
        self.copy_shares(from, to, |shares| match shares {
            Shares::Slots(_) => None,
            Shares::Pages(bytes) => Some(bytes),
        })
    }

    fn copy_shares(&self, from: u32, to: u32, wanted: fn(Shares) -> Option<usize>) -> Result<()> {
        for (step, &base) in self.steps.all.iter().zip(&self.kept) {
            if let Some(bytes) = self.shares(step).and_then(wanted) {
                let at = |share: u32| base + u64::from(share) * bytes as u64;
                self.device.copy(at(to), at(from), bytes)?;
            }
        }
        Ok(())
    }

    /// Folds a slot's kept drafts into its recurrent state. A decode step does that on its way,
    /// so this is for whatever else reads the state.
    pub(super) fn settle(&mut self, slot: u32) -> Result<()> {
        let kept_drafts = std::mem::take(&mut self.stashed[slot as usize]);
        if kept_drafts == 0 {
            return Ok(());
        }
        let row = DeviceRow {
            position: kept_drafts,
            slot,
            kept_drafts,
            ..DeviceRow::default()
        };
        (self.device).write(self.memory.rows.address, bytemuck::bytes_of(&row))?;
        let mut launches = Vec::new();
        for (index, step) in self.steps.all.iter().enumerate() {
            if let (
                Step::DeltaNet { inputs, net, out },
                &Constants::DeltaNet(weights),
                StepKernel::DeltaNet(kernel),
            ) = (step, &self.constants[index], &self.programs.decode[index])
            {
                launches.extend(kernel.launches(&DeltaNetOperands {
                    rows: self.memory.rows.address,
                    count: 0,
                    chunks: 0,
                    inputs: inputs.map(|input| self.address(input)),
                    weights,
                    states: self.kept[index],
                    stash: self.stash(index, net),
                    out: self.address(*out),
                })?);
            }
        }
        self.device.launch(&launches)
    }

    pub(super) fn add_to_digest(
        &mut self,
        last: &Row,
        output: Option<usize>,
        digest: &mut StateDigest,
    ) -> Result<()> {
        self.settle(last.slot)?;
        let read = |(from, bytes)| from_device::<u8>(&*self.device, from, bytes);
        for (part, place) in self.output_places(output) {
            digest.add(part, place.map(read).transpose()?.as_deref());
        }
        // What the draft blocks keep never reaches the model's logits.
        let layers = (self.steps.drafts.first()).map_or(self.steps.head, |it| it.fill.start);
        for (step, &base) in self.steps.all[..layers].iter().zip(&self.kept) {
            match step {
                Step::Attention { attention, .. } => {
                    self.add_kv(attention, base, last, digest)?;
                }
                Step::DeltaNet { net, .. } => {
                    let bytes = state_bytes(net);
                    let state = read((base + u64::from(last.slot) * bytes as u64, bytes))?;
                    for head in state.chunks(delta_net_shape(net).head_bytes()) {
                        let (matrix, window) = head.split_at(4 * net.head_size * net.head_size);
                        digest.add(StatePart::Convolution, Some(window));
                        digest.add(StatePart::Recurrent, Some(matrix));
                    }
                }
                Step::Embed { .. } | Step::Product(_) | Step::Handover { .. } => {}
            }
        }
        Ok(())
    }

    /// The address and bytes of an output row's logits and hidden row, while they are held.
    fn output_places(&self, row: Option<usize>) -> [(StatePart, Option<(Address, usize)>); 2] {
        let row = row.filter(|&row| row < self.outputs.len());
        let hidden = self.steps.all[self.steps.head].inputs()[0];
        [
            (StatePart::Logits, self.logits, 0),
            (StatePart::Hidden, hidden, self.outputs.start),
        ]
        .map(|(part, value, first)| {
            let bytes = 4 * self.steps.widths[value.0];
            let at = |row| self.address(value) + ((first + row) * bytes) as u64;
            (part, row.map(|row| (at(row), bytes)))
        })
    }

    /// A part for each page, with only its live positions and without padding.
    fn add_kv(
        &self,
        attention: &Attention,
        base: Address,
        last: &Row,
        digest: &mut StateDigest,
    ) -> Result<()> {
        let kv = self.capacity.kv;
        let (stride, used) = (kv.head_bytes(attention.head_size), attention.used_bytes(kv));
        let (page_bytes, ring) = (PAGE * attention.position_bytes(kv), self.ring(attention));
        for (index, live) in attention.live_pages(last.position) {
            let page = match attention.window {
                Some(_) => last.slot as usize * ring + index % ring,
                None => last.pages[index] as usize,
            };
            let from = base + (page * page_bytes) as u64;
            let page = from_device::<u8>(&*self.device, from, page_bytes)?;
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
        let kept_bytes = |step| super::memory::kept_bytes(step, self.capacity, self.context);
        let kept = self.kept.iter().copied();
        let kept = kept.zip(self.steps.all.iter().map(kept_bytes));
        let outputs = self.output_places(Some(0)).map(|(_, place)| place);
        let all = kept.chain(outputs.into_iter().flatten());
        all.filter(|&(_, bytes)| bytes > 0).collect()
    }
}
