//! Causal attention over a paged cache of keys and values.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use half::f16;
use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};
use rayon::prelude::*;

use super::vector::{add_scaled, dot, rms_norm, softmax};
use crate::backend::{KvType, PAGE, Row};
use crate::library::{StateDigest, StatePart};
use crate::model::{Attention, Norm, RopeStyle};

/// One layer's cache.
pub struct KvCache {
    attention: Attention,
    frequencies: Arc<[f64]>,
    keys: Pages,
    values: Pages,
}

impl KvCache {
    /// A sequence gets up to `batch` rows at a time.
    pub fn new(attention: &Attention, kv: KvType, context: usize, batch: usize) -> Self {
        let pages = || Pages {
            kv,
            head_size: attention.head_size,
            ring: attention.window.map(|_| attention.pages(context, batch)),
            pages: HashMap::new(),
        };
        Self {
            attention: attention.clone(),
            frequencies: attention.rope.frequencies_for(context).clone(),
            keys: pages(),
            values: pages(),
        }
    }

    pub fn append(&mut self, rows: &[Row], keys: &[f32], values: &[f32]) {
        let width = keys.len() / rows.len();
        let norm = self.attention.head_norms.as_ref().map(|[_, key]| key);
        for ((row, key), value) in (rows.iter().zip(keys.chunks(width))).zip(values.chunks(width)) {
            let key = self.norm_and_rotate(key, norm, row.position);
            self.keys.write(row, &key);
            self.values.write(row, value);
        }
    }

    pub fn copy_slot(&mut self, from: usize, to: usize) {
        let ring = self.keys.ring.unwrap_or(0);
        (0..ring).for_each(|page| self.copy(from * ring + page, to * ring + page));
    }

    pub fn copy_page(&mut self, from: usize, to: usize) {
        if self.keys.ring.is_none() {
            self.copy(from, to);
        }
    }

    fn copy(&mut self, from: usize, to: usize) {
        for Pages { pages, .. } in [&mut self.keys, &mut self.values] {
            match pages.get(&from).cloned() {
                Some(page) => pages.insert(to, page),
                None => pages.remove(&to),
            };
        }
    }

    /// Adds what `last` sees: a part for the keys of each page, and one for its values.
    pub fn digest(&self, last: &Row, digest: &mut StateDigest) {
        for (index, live) in self.attention.live_pages(last.position) {
            for pages in [&self.keys, &self.values] {
                let (length, used) = (pages.head_length(), self.attention.used_bytes(pages.kv));
                let page = pages.pages.get(&pages.number(last, index * PAGE));
                let heads = (page.iter().flat_map(|page| page.chunks(PAGE * length)))
                    .flat_map(|run| run[live.start * length..live.end * length].chunks(length));
                let heads: Vec<&[u8]> = heads.map(|it| &bytemuck::cast_slice(it)[..used]).collect();
                digest.add(StatePart::Kv, Some(&heads.concat()));
            }
        }
    }

    #[cfg(test)]
    pub fn stored(&mut self) -> impl Iterator<Item = &mut [u8]> {
        let pages = (self.keys.pages.values_mut()).chain(self.values.pages.values_mut());
        pages.map(|page| bytemuck::cast_slice_mut(page))
    }

    /// The rows must have been appended.
    pub fn attend(&self, rows: &[Row], queries: &[f32]) -> Vec<f32> {
        let width = queries.len() / rows.len();
        let group_width = width / self.attention.kv_heads;
        let norm = self.attention.head_norms.as_ref().map(|[query, _]| query);
        let mut attended = vec![0.0; queries.len()];
        let per_row = (
            rows,
            queries.par_chunks(width),
            attended.par_chunks_mut(width),
        );
        per_row.into_par_iter().for_each(|(row, query, out)| {
            let query = self.norm_and_rotate(query, norm, row.position);
            let groups = (query.par_chunks(group_width)).zip(out.par_chunks_mut(group_width));
            groups.enumerate().for_each(|(kv_head, (queries, out))| {
                self.attend_group(row, kv_head, queries, out);
            });
        });
        attended
    }

    /// Serves the query heads that share one KV head.
    fn attend_group(&self, row: &Row, kv_head: usize, queries: &[f32], out: &mut [f32]) {
        let (head_size, end) = (self.attention.head_size, row.position + 1);
        let visible = end.saturating_sub(self.attention.window.unwrap_or(end))..end;
        let mut scores = vec![vec![0.0; visible.len()]; queries.len() / head_size];
        self.keys.read(row, kv_head, visible.clone(), |at, key| {
            for (scores, query) in scores.iter_mut().zip(queries.chunks(head_size)) {
                scores[at] = dot(query, key) * self.attention.scale;
            }
        });
        scores.iter_mut().for_each(|scores| softmax(scores));
        self.values.read(row, kv_head, visible, |at, value| {
            for (scores, out) in scores.iter().zip(out.chunks_mut(head_size)) {
                add_scaled(out, scores[at], value);
            }
        });
    }

    /// Prepares all the query heads or all the key heads of one row.
    fn norm_and_rotate(&self, heads: &[f32], norm: Option<&Norm>, position: usize) -> Vec<f32> {
        let mut heads = norm.map_or_else(|| heads.to_vec(), |norm| rms_norm(heads, norm));
        let rope = &self.attention.rope;
        for (pair, frequency) in self.frequencies.iter().enumerate() {
            let (sin, cos) = (position as f64 * frequency).sin_cos();
            let (sin, cos) = (sin as f32 * rope.magnitude, cos as f32 * rope.magnitude);
            let (first, second) = match rope.style {
                RopeStyle::Adjacent => (2 * pair, 2 * pair + 1),
                RopeStyle::Halves => (pair, pair + self.frequencies.len()),
            };
            for head in heads.chunks_mut(self.attention.head_size) {
                let (a, b) = (head[first], head[second]);
                (head[first], head[second]) = (a * cos - b * sin, a * sin + b * cos);
            }
        }
        heads
    }
}

struct Pages {
    kv: KvType,
    head_size: usize,
    /// The pages of each slot, in a layer with a window.
    ring: Option<usize>,
    /// By page number, each laid out as `[kv_head][position]` and allocated on first write.
    pages: HashMap<usize, Vec<u16>>,
}

impl Pages {
    fn number(&self, row: &Row, position: usize) -> usize {
        match self.ring {
            Some(ring) => row.slot as usize * ring + position / PAGE % ring,
            None => row.pages[position / PAGE] as usize,
        }
    }

    fn write(&mut self, row: &Row, heads: &[f32]) {
        let (number, length) = (self.number(row, row.position), self.head_length());
        let page = (self.pages.entry(number))
            .or_insert_with(|| vec![0; heads.len() / self.head_size * PAGE * length]);
        for (stored, head) in (page.chunks_mut(PAGE * length)).zip(heads.chunks(self.head_size)) {
            let stored = &mut stored[row.position % PAGE * length..][..length];
            encode(self.kv, head, stored);
        }
    }

    /// Visits one head at each of `positions`, counted from 0. A page never written reads as zeros.
    fn read(
        &self,
        row: &Row,
        head: usize,
        positions: Range<usize>,
        mut visit: impl FnMut(usize, &[f32]),
    ) {
        let (mut widened, length) = (vec![0.0; self.head_size], self.head_length());
        let mut page = None;
        for (index, position) in positions.enumerate() {
            if index == 0 || position % PAGE == 0 {
                page = self.pages.get(&self.number(row, position));
            }
            let start = (head * PAGE + position % PAGE) * length;
            match page {
                Some(page) => decode(self.kv, &page[start..][..length], &mut widened),
                None => widened.fill(0.0),
            }
            visit(index, &widened);
        }
    }

    fn head_length(&self) -> usize {
        self.kv.head_bytes(self.head_size).div_ceil(2)
    }
}

fn encode(kv: KvType, head: &[f32], stored: &mut [u16]) {
    match kv {
        KvType::F16 => (stored.reinterpret_cast_mut::<f16>()).convert_from_f32_slice(head),
        KvType::Q8 => {
            let scale = head.iter().fold(0.0, |most, x| x.abs().max(most)) / 127.0;
            let (codes, rest) = bytemuck::cast_slice_mut::<_, u8>(stored).split_at_mut(head.len());
            for (code, x) in codes.iter_mut().zip(head) {
                *code = (x / scale).round_ties_even() as i8 as u8;
            }
            rest[..4].copy_from_slice(&scale.to_ne_bytes());
        }
    }
}

fn decode(kv: KvType, stored: &[u16], head: &mut [f32]) {
    match kv {
        KvType::F16 => stored.reinterpret_cast::<f16>().convert_to_f32_slice(head),
        KvType::Q8 => {
            let (codes, rest) = bytemuck::cast_slice::<_, u8>(stored).split_at(head.len());
            let scale: f32 = bytemuck::pod_read_unaligned(&rest[..4]);
            for (x, &code) in head.iter_mut().zip(codes) {
                *x = scale * f32::from(code as i8);
            }
        }
    }
}
