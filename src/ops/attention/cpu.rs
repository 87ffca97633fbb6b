//! Attention on the CPU.
//!
//! A task is the query heads of one KV head, over a stretch of what one row sees. The stretches
//! depend on the row's position alone.

use std::ops::Range;

use super::{Attention, Gate, Pairing};
use crate::cpu::Cores;
use crate::cpu::pages::{Head, KvCache, Pages};
use crate::cpu::simd::{LANES, Simd};
use crate::cpu::vector::{add_scaled, apply_gates, odds, rms_norm};
use crate::ir::{Norm, PAGE, Row};
use crate::ops::Batch;

/// Enough to keep many threads busy on a model with few KV heads.
const MOST_STRETCHES: usize = 8;
const SHORTEST_STRETCH: usize = 8 * PAGE;

struct Layer<'a> {
    attention: &'a Attention,
    frequencies: &'a [f64],
    cache: &'a mut KvCache,
}

/// What a stretch gives to each of its query heads.
struct Partial {
    /// The largest score, and the sum of the odds against it.
    odds: Vec<(f32, f32)>,
    /// The values, weighed by those odds, in whole tiles.
    sums: Vec<f32>,
}

pub fn attend(attention: &Attention, batch: Batch, inputs: &[&[f32]]) -> Vec<f32> {
    let mut layer = Layer {
        attention,
        frequencies: attention.rope.frequencies_for(batch.context),
        cache: batch.kept.cache(),
    };
    let mut attend = |queries: &[f32]| {
        layer.attend(batch.cpu.cores, batch.rows, [queries, inputs[1], inputs[2]])
    };
    let alternate = |first: usize| {
        let heads = inputs[0].chunks(attention.head_size);
        heads.skip(first).step_by(2).collect::<Vec<_>>().concat()
    };
    let (mut attended, gates) = match attention.gate {
        None => return attend(inputs[0]),
        Some(Gate::InQuery) => (attend(&alternate(0)), &alternate(1)[..]),
        Some(Gate::PerHead) => (attend(inputs[0]), inputs[3]),
    };
    apply_gates(&mut attended, gates);
    attended
}

impl Layer<'_> {
    /// Appends the rows' keys and values, and then attends with their queries.
    fn attend(&mut self, cores: &Cores, rows: &[Row], inputs: [&[f32]; 3]) -> Vec<f32> {
        let [queries, keys, values] = inputs.map(|input| input.chunks(input.len() / rows.len()));
        let prepared = (cores.pool)
            .map(rows.iter().zip(queries.zip(keys)), |(row, (query, key))| {
                self.norm_and_rotate([query, key], row.position)
            });
        for ((row, [_, key]), value) in rows.iter().zip(&prepared).zip(values) {
            self.cache.keys.write(row, key);
            self.cache.values.write(row, value);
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
            for (kv_head, (partials, out)) in groups.iter().zip(out.chunks_mut(width)).enumerate() {
                self.combine(kv_head, partials.iter().flatten(), out);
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
        visit(&self.cache.keys, &mut |head, within, columns| {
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
        visit(&self.cache.values, &mut |head, within, columns| {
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

    fn combine<'a>(
        &self,
        kv_head: usize,
        partials: impl Iterator<Item = &'a Partial> + Clone,
        out: &mut [f32],
    ) {
        let size = self.attention.head_size;
        let sinks =
            (self.attention.sinks.as_ref()).map(|sinks| &sinks[kv_head * out.len() / size..]);
        for (head, out) in out.chunks_mut(size).enumerate() {
            let sink = sinks.map(|sinks| (sinks[head], 1.0));
            let each = || partials.clone().map(|it| it.odds[head]).chain(sink);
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
            match rope.pairing {
                Pairing::Adjacent => {
                    let pairs = head.as_chunks_mut().0.iter_mut();
                    (pairs.zip(&turns)).for_each(|([a, b], turn)| rotate(a, b, turn));
                }
                Pairing::Halves => {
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
