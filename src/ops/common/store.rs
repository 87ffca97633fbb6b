//! A declared state on the CPU, which grows as it is written.

use std::collections::HashMap;

use super::{Batch, Kept, Op};
use crate::cpu::Multiplier;
use crate::cpu::pages::KvCache;
use crate::error::{Error, Result};
use crate::ir::{PAGE, Room, Row, State};
use crate::state_digest::{StateDigest, StatePart};

pub struct Store {
    state: State,
    room: Room,
    /// For keys and values.
    cache: Option<KvCache>,
    /// For recurrent state.
    slots: HashMap<u32, Vec<f32>>,
    drafts: HashMap<u32, Drafts>,
}

/// The drafts of a slot's last step: the state before them, and what it takes to run them again.
struct Drafts {
    before: Vec<f32>,
    /// Each one's token and position.
    rows: Vec<(u32, usize)>,
    inputs: Vec<Vec<f32>>,
}

/// Each sequence's rows in a step, and how many of them are drafts, of which it may have `most`.
pub fn runs<'a>(rows: &'a [Row], most: usize) -> impl Iterator<Item = (&'a [Row<'a>], usize)> {
    let runs = rows.chunk_by(|a, b| a.slot == b.slot);
    runs.map(move |run| (run, most.min(run.len() - 1)))
}

pub fn not_drafts(count: usize) -> Error {
    Error::Usage(format!(
        "{count} rows cannot be taken back: the last step had fewer drafts"
    ))
}

impl Store {
    pub fn new(state: &State, room: Room) -> Self {
        let ring = state.ring_pages(&room);
        Self {
            cache: (state.heads()).map(|heads| KvCache::new(room.kv, heads, ring)),
            state: state.clone(),
            room,
            slots: HashMap::new(),
            drafts: HashMap::new(),
        }
    }

    pub fn cache(&mut self) -> Option<&mut KvCache> {
        self.cache.as_mut()
    }

    /// Whether rows change it in a way that must be undone.
    pub fn has_drafts_to_undo(&self) -> bool {
        self.state.recurrent().is_some_and(|it| it.stash_bytes > 0)
    }

    /// Runs `op`, which declared this state. A sequence may end with up to `most_drafts` drafts.
    pub fn run(
        &mut self,
        op: &dyn Op,
        cpu: Multiplier,
        (rows, most_drafts): (&[Row], usize),
        inputs: &[&[f32]],
    ) -> Vec<Vec<f32>> {
        let run = |rows: &[Row], kept: Kept, inputs: &[&[f32]]| {
            let batch = Batch { rows, cpu, kept };
            op.run(batch, inputs)
        };
        if let Some(cache) = &mut self.cache {
            return run(rows, Kept::Cache(cache), inputs);
        }
        let length = self.state.recurrent().map_or(0, |it| it.cpu_bytes() / 4);
        let most_drafts = if self.has_drafts_to_undo() {
            most_drafts
        } else {
            0
        };
        let (mut outputs, mut done) = (vec![Vec::new(); op.ports().outputs.len()], 0);
        for (own, drafts) in runs(rows, most_drafts) {
            let slot = own[0].slot;
            if own[0].position == 0 {
                self.slots.remove(&slot);
            }
            self.drafts.remove(&slot);
            let state = self.slots.entry(slot).or_insert_with(|| vec![0.0; length]);
            let (certain, drafts) = own.split_at(own.len() - drafts);
            for (part, are_drafts) in [(certain, false), (drafts, true)] {
                if part.is_empty() {
                    continue;
                }
                let inputs = Vec::from_iter(inputs.iter().map(|input| {
                    let width = input.len() / rows.len();
                    &input[done * width..][..part.len() * width]
                }));
                if are_drafts {
                    let drafts = Drafts {
                        before: state.clone(),
                        rows: part.iter().map(|row| (row.token, row.position)).collect(),
                        inputs: inputs.iter().map(|input| input.to_vec()).collect(),
                    };
                    self.drafts.insert(slot, drafts);
                }
                let results = run(part, Kept::Slot(state), &inputs);
                (outputs.iter_mut().zip(results)).for_each(|(all, own)| all.extend(own));
                done += part.len();
            }
        }
        outputs
    }

    /// In place of [`Self::run`]: the rows' keys and values can then be read, though they are not theirs.
    pub fn skip(&mut self, rows: &[Row]) {
        let Some((KvCache { keys, values }, heads)) = self.cache.as_mut().zip(self.state.heads())
        else {
            return;
        };
        for row in rows {
            let page = self.state.page_of(&self.room, row, row.position / PAGE);
            keys.page(page, heads.count);
            values.page(page, heads.count);
        }
    }

    /// Returns to the state before the slot's drafts, and runs all but the last `count` again.
    pub fn take_back(
        &mut self,
        op: &dyn Op,
        cpu: Multiplier,
        slot: u32,
        count: usize,
    ) -> Result<()> {
        let drafts = self
            .drafts
            .get_mut(&slot)
            .filter(|it| count <= it.rows.len());
        let drafts = drafts.ok_or_else(|| not_drafts(count))?;
        let (had, kept) = (drafts.rows.len(), drafts.rows.len() - count);
        drafts.rows.truncate(kept);
        (drafts.inputs.iter_mut()).for_each(|it| it.truncate(it.len() / had.max(1) * kept));
        let mut state = drafts.before.clone();
        if kept > 0 {
            let row = |&(token, position)| Row {
                token,
                position,
                pages: &[],
                slot,
                is_long: false,
            };
            let batch = Batch {
                rows: &Vec::from_iter(drafts.rows.iter().map(row)),
                cpu,
                kept: Kept::Slot(&mut state),
            };
            op.run(
                batch,
                &Vec::from_iter(drafts.inputs.iter().map(Vec::as_slice)),
            );
        }
        self.slots.insert(slot, state);
        Ok(())
    }

    pub fn copy_slot(&mut self, from: u32, to: u32) {
        if let (Some(cache), Some(ring)) = (&mut self.cache, self.state.ring_pages(&self.room)) {
            let [from, to] = [from, to].map(|slot| slot as usize * ring);
            (0..ring).for_each(|page| cache.copy_page(from + page, to + page));
        }
        self.drafts.remove(&to);
        match self.slots.get(&from).cloned() {
            Some(state) => self.slots.insert(to, state),
            None => self.slots.remove(&to),
        };
    }

    pub fn copy_page(&mut self, from: u32, to: u32) {
        if let Some(cache) = self.cache.as_mut().filter(|_| !self.state.is_by_slot()) {
            cache.copy_page(from as usize, to as usize);
        }
    }

    /// The keys and the values of a page, if it is kept by page.
    pub fn page(&mut self, page: u32) -> Vec<&mut [u8]> {
        match (&self.state, &mut self.cache) {
            (State::Paged(heads), Some(KvCache { keys, values })) => {
                Vec::from([keys, values].map(|it| it.page(page as usize, heads.count)))
            }
            _ => Vec::new(),
        }
    }

    /// Adds what the sequence that ends with `last` keeps: a part for the live keys of each page
    /// and one for its values, or the declared parts of its slot.
    pub fn digest(&self, last: &Row, digest: &mut StateDigest) {
        if let Some(KvCache { keys, values }) = &self.cache {
            for (index, live) in self.state.live_pages(last.position) {
                for pages in [keys, values] {
                    let heads = pages.heads(last, index * PAGE);
                    let stored =
                        heads.flat_map(|head| live.clone().flat_map(move |at| head.stored(at)));
                    digest.add(StatePart::Kv, Some(&Vec::from_iter(stored)));
                }
            }
        }
        let slot = self
            .slots
            .get(&last.slot)
            .map(|it| bytemuck::cast_slice::<_, u8>(it));
        for (part, bytes) in self.state.recurrent().iter().flat_map(|it| &it.on_cpu) {
            digest.add(*part, slot.map(|slot| &slot[bytes.clone()]));
        }
    }

    /// All the memory that holds state.
    #[cfg(test)]
    pub fn stored(&mut self) -> impl Iterator<Item = &mut [u8]> {
        let caches = self
            .cache
            .iter_mut()
            .flat_map(|it| [&mut it.keys, &mut it.values]);
        let pages = caches.flat_map(|it| it.pages.values_mut().map(Vec::as_mut_slice));
        pages.chain(
            self.slots
                .values_mut()
                .map(|it| bytemuck::cast_slice_mut(it)),
        )
    }
}
