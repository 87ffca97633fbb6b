//! Causal attention over a paged cache of keys and values.
//!
//! A task is the query heads of one KV head, over a stretch of what one row sees. The stretches
//! depend on the row's position alone.

use std::ops::Range;
use std::sync::Arc;

use super::Cores;
use super::pages::{Head, Holds, Pages};
use super::simd::{LANES, Simd};
use super::vector::{add_scaled, odds, rms_norm};
use crate::backend::{KvType, PAGE, Row};
use crate::model::{Attention, Norm, RopeStyle};
use crate::state_digest::{StateDigest, StatePart};

/// Enough to keep many threads busy on a model with few KV heads.
const MOST_STRETCHES: usize = 8;
const SHORTEST_STRETCH: usize = 8 * PAGE;

/// One layer's cache.
pub struct KvCache {
    attention: Attention,
    frequencies: Arc<[f64]>,
    keys: Pages,
    values: Pages,
}

/// What a stretch gives to each of its query heads.
struct Partial {
    /// The largest score, and the sum of the odds against it.
    odds: Vec<(f32, f32)>,
    /// The values, weighed by those odds, in whole tiles.
    sums: Vec<f32>,
}

impl KvCache {
    /// A sequence gets up to `batch` rows at a time.
    pub fn new(attention: &Attention, kv: KvType, context: usize, batch: usize) -> Self {
        let ring = attention.window.map(|_| attention.pages(context, batch));
        Self {
            attention: attention.clone(),
            frequencies: attention.rope.frequencies_for(context).clone(),
            keys: Pages::new(Holds::Keys, kv, attention.head_size, ring),
            values: Pages::new(Holds::Values, kv, attention.head_size, ring),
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
                let heads = pages.heads(last, index * PAGE);
                let stored =
                    heads.flat_map(|head| live.clone().flat_map(move |at| head.stored(at)));
                digest.add(StatePart::Kv, Some(&Vec::from_iter(stored)));
            }
        }
    }

    #[cfg(test)]
    pub fn stored(&mut self) -> impl Iterator<Item = &mut [u8]> {
        let pages = (self.keys.pages.values_mut()).chain(self.values.pages.values_mut());
        pages.map(Vec::as_mut_slice)
    }

    /// Appends the rows' keys and values, and then attends with their queries.
    pub fn attend(&mut self, cores: &Cores, rows: &[Row], inputs: [&[f32]; 3]) -> Vec<f32> {
        let [queries, keys, values] = inputs.map(|input| input.chunks(input.len() / rows.len()));
        let prepared = (cores.pool)
            .map(rows.iter().zip(queries.zip(keys)), |(row, (query, key))| {
                self.norm_and_rotate([query, key], row.position)
            });
        for ((row, [_, key]), value) in rows.iter().zip(&prepared).zip(values) {
            self.keys.write(row, key);
            self.values.write(row, value);
        }

        let kv_heads = self.attention.kv_heads;
        let width = self.attention.heads / kv_heads * self.attention.head_size;
        let stretches: Vec<_> = rows.iter().map(|row| self.stretches(row)).collect();
        let mut partials: Vec<Vec<Option<Partial>>> = (0..rows.len() * kv_heads)
            .map(|group| stretches[group / kv_heads].iter().map(|_| None).collect())
            .collect();
        let mut tasks = Vec::new();
        for (group, partials) in partials.iter_mut().enumerate() {
            let places = partials.iter_mut().enumerate();
            tasks.extend(places.map(|(at, to)| ((group % kv_heads, at, group / kv_heads), to)));
        }
        // Rows that read the same pages follow one another, while those are in the cache.
        tasks.sort_unstable_by_key(|&(key, _)| key);
        cores.pool.for_each(tasks, |((kv_head, at, row), to)| {
            let queries = &prepared[row][0][kv_head * width..][..width];
            let positions = stretches[row][at].clone();
            *to = Some(self.attend_stretch(cores.simd, &rows[row], kv_head, positions, queries));
        });

        let mut attended = vec![0.0; inputs[0].len()];
        let per_row = (partials.chunks(kv_heads)).zip(attended.chunks_mut(kv_heads * width));
        cores.pool.for_each(per_row, |(groups, out)| {
            for (partials, out) in groups.iter().zip(out.chunks_mut(width)) {
                self.combine(partials.iter().flatten(), out);
            }
        });
        attended
    }

    fn stretches(&self, row: &Row) -> Vec<Range<usize>> {
        let end = row.position + 1;
        let start = end.saturating_sub(self.attention.window.unwrap_or(end));
        let length = (end - start).div_ceil(MOST_STRETCHES);
        cut(start..end, length.next_multiple_of(SHORTEST_STRETCH)).collect()
    }

    fn attend_stretch(
        &self,
        simd: Simd,
        row: &Row,
        kv_head: usize,
        positions: Range<usize>,
        queries: &[f32],
    ) -> Partial {
        let queries: Vec<_> = queries.chunks(self.attention.head_size).collect();
        // Scores come in whole tiles. Those of other positions are never read.
        let first = positions.start / LANES * LANES;
        let stride = (positions.end - first).next_multiple_of(LANES);
        let columns = |positions: &Range<usize>| positions.start - first..positions.end - first;
        let mut scores = vec![0.0; queries.len() * stride];
        type Visit<'a> = dyn FnMut(Head, Range<usize>, Range<usize>) + 'a;
        let visit = |pages: &Pages, visit: &mut Visit| {
            for part in cut(positions.clone(), PAGE) {
                if let Some(head) = pages.heads(row, part.start).nth(kv_head) {
                    let at = part.start % PAGE;
                    visit(head, at..at + part.len(), columns(&part));
                }
            }
        };
        visit(&self.keys, &mut |head, within, columns| {
            let sums = &mut scores[columns.start / LANES * LANES..];
            simd.accumulate(head.tiles(within.clone()), &queries, sums, stride);
            for scores in scores.chunks_mut(stride) {
                head.apply_scales(within.start, &mut scores[columns.clone()]);
            }
        });
        let scale = self.attention.scale;
        let odds = (scores.chunks_mut(stride))
            .map(|scores| simd.exponentiate(&mut scores[columns(&positions)], scale))
            .collect();
        let width = self.attention.head_size.next_multiple_of(LANES);
        let mut sums = vec![0.0; queries.len() * width];
        visit(&self.values, &mut |head, within, columns| {
            let weights: Vec<&[f32]> = (scores.chunks_mut(stride))
                .map(|scores| {
                    head.apply_scales(within.start, &mut scores[columns.clone()]);
                    &scores[columns.clone()]
                })
                .collect();
            simd.accumulate(head.tiles(within), &weights, &mut sums, width);
        });
        Partial { odds, sums }
    }

    fn combine<'a>(&self, partials: impl Iterator<Item = &'a Partial> + Clone, out: &mut [f32]) {
        let size = self.attention.head_size;
        for (head, out) in out.chunks_mut(size).enumerate() {
            let each = || partials.clone().map(|it| it.odds[head]);
            let largest = each().fold(f32::NEG_INFINITY, |most, (own, _)| own.max(most));
            let total: f32 = each().map(|(own, sum)| odds(own, largest) * sum).sum();
            for (partial, (own, _)) in partials.clone().zip(each()) {
                let sums = &partial.sums[head * size.next_multiple_of(LANES)..];
                add_scaled(out, odds(own, largest) / total, sums);
            }
        }
    }

    /// Prepares all the query heads and all the key heads of one row.
    fn norm_and_rotate(&self, [query, key]: [&[f32]; 2], position: usize) -> [Vec<f32>; 2] {
        let normed = |heads: &[f32], which: usize| {
            let norm: Option<&Norm> = self.attention.head_norms.as_ref().map(|it| &it[which]);
            norm.map_or_else(|| heads.to_vec(), |norm| rms_norm(heads, norm))
        };
        let mut both = [normed(query, 0), normed(key, 1)];
        let rope = &self.attention.rope;
        let turns: Vec<_> = (self.frequencies.iter())
            .map(|frequency| (position as f64 * frequency).sin_cos())
            .map(|(sin, cos)| (sin as f32 * rope.magnitude, cos as f32 * rope.magnitude))
            .collect();
        let rotate = |a: &mut f32, b: &mut f32, &(sin, cos): &(f32, f32)| {
            (*a, *b) = (*a * cos - *b * sin, *a * sin + *b * cos);
        };
        for head in (both.iter_mut()).flat_map(|it| it.chunks_mut(self.attention.head_size)) {
            match rope.style {
                RopeStyle::Adjacent => {
                    let pairs = head.as_chunks_mut().0.iter_mut();
                    (pairs.zip(&turns)).for_each(|([a, b], turn)| rotate(a, b, turn));
                }
                RopeStyle::Halves => {
                    let (firsts, seconds) = head.split_at_mut(turns.len());
                    let pairs = firsts.iter_mut().zip(seconds);
                    (pairs.zip(&turns)).for_each(|((a, b), turn)| rotate(a, b, turn));
                }
            }
        }
        both
    }
}

/// `range`, cut at every multiple of `length`.
fn cut(range: Range<usize>, length: usize) -> impl Iterator<Item = Range<usize>> {
    let part =
        move |index: usize| range.start.max(index * length)..range.end.min((index + 1) * length);
    (range.start / length..range.end.div_ceil(length)).map(part)
}
