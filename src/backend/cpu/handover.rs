//! The hidden rows that the blocks that draft tokens start from, as [`Handover`] describes them.

use std::collections::HashMap;

use super::vector::rms_norm;
use crate::backend::Row;
use crate::codegen::REMEMBERED_ROWS;
use crate::model::{Handover, Join};

/// Each slot's last rows, by position.
#[derive(Default)]
pub struct Remembered(HashMap<u32, [Vec<f32>; REMEMBERED_ROWS]>);

impl Remembered {
    pub fn remember(&mut self, rows: &[Row], handover: &Handover, hidden: &[f32]) {
        for (row, hidden) in rows.iter().zip(hidden.chunks(hidden.len() / rows.len())) {
            let ring = self.0.entry(row.slot).or_default();
            ring[row.position % REMEMBERED_ROWS] = normed(handover, hidden);
        }
    }

    /// `hidden` is needed only for sequences with more than one row.
    pub fn join(
        &self,
        rows: &[Row],
        (handover, hidden): (&Handover, &[f32]),
        (join, embedded): (&Join, &[f32]),
    ) -> Vec<f32> {
        let (width, mut joined) = (embedded.len() / rows.len(), Vec::new());
        for (index, row) in rows.iter().enumerate() {
            let mut before = if row.position == 0 {
                Vec::new()
            } else if index > 0 && rows[index - 1].slot == row.slot {
                normed(handover, &hidden[(index - 1) * width..][..width])
            } else {
                let at = (row.position - 1) % REMEMBERED_ROWS;
                (self.0.get(&row.slot)).map_or_else(Vec::new, |ring| ring[at].clone())
            };
            before.resize(width, 0.0);
            joined.extend(rms_norm(
                &embedded[index * width..][..width],
                &join.norms[0],
            ));
            joined.extend(rms_norm(&before, &join.norms[1]));
        }
        joined
    }

    pub fn copy_slot(&mut self, from: u32, to: u32) {
        let ring = self.0.get(&from).cloned().unwrap_or_default();
        self.0.insert(to, ring);
    }
}

fn normed(handover: &Handover, hidden: &[f32]) -> Vec<f32> {
    (handover.norm.as_ref()).map_or_else(|| hidden.to_vec(), |norm| rms_norm(hidden, norm))
}
