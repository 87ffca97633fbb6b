//! Encodes formats whose code is a point of a grid, for a *cell* of 4 or 8 weights.
//!
//! Comparing a cell with every point would take too long. So its weights are rounded one by one to
//! the values that the grid uses, and only the points nearest to that place compete. Each group of
//! weights that shares a scale tries a range of scales, and then the nearest that its fields hold.

use std::array::from_fn;
use std::sync::OnceLock;

use super::factored::{Factored, Multiplier};
use super::ladder::{Ladder, Rung};
use super::pack::Packer;
use crate::spec::{Format, Sharing};

/// The points that compete for a cell, as the lanes of a vector.
const RIVALS: usize = 16;
/// Of the table of places, in which a grid with many values has only some of them.
const MOST_PLACES: usize = 1 << 16;
/// The scales that a group tries.
const SCALES: usize = 10;
/// Signs with a parity bit come in runs of so many.
const PARITY_RUN: usize = 8;

pub struct GridSearch {
    code_field: usize,
    signs: Option<usize>,
    points: Points,
    scale: Multiplier,
    /// Weights that share a scale.
    group: usize,
    shift: Shift,
    packer: Packer,
}

/// An offset that is the scale times a field, which so moves the whole grid.
struct Shift {
    field: Option<usize>,
    per: usize,
    rungs: Vec<Rung>,
}

struct Points {
    values: Vec<f32>,
    cell: usize,
    /// The values that weights are rounded to, rising, and the middles between them.
    levels: Vec<f32>,
    middles: Vec<f32>,
    /// For each place that a cell can round to. Most models never reach many of them.
    rivals: Vec<OnceLock<Rivals>>,
    largest: f32,
    mean_square: f32,
}

struct Rivals {
    indices: [u32; RIVALS],
    /// For each weight of a cell.
    values: Box<[[f32; RIVALS]]>,
}

/// Weighted sums of weight times code, and of the code's square.
#[derive(Clone, Copy, Default)]
struct Fit {
    along: f32,
    squares: f32,
}

impl Fit {
    fn add(&mut self, other: Self) {
        self.along += other.along;
        self.squares += other.squares;
    }

    fn best_scale(self) -> f32 {
        let scale = self.along / self.squares;
        if scale.is_finite() { scale } else { 0.0 }
    }

    /// The weighted squared error, less that of all zeros.
    fn error(self, scale: f32) -> f32 {
        scale * (scale * self.squares - 2.0 * self.along)
    }
}

impl Points {
    fn new(points: &[i8], cell: usize) -> Self {
        let mut all = points.to_vec();
        all.sort_unstable();
        all.dedup();
        let count = all.len().min(1 << (MOST_PLACES.ilog2() as usize / cell));
        let level = |at: usize| f32::from(all[at * (all.len() - 1) / (count - 1).max(1)]);
        let levels = Vec::from_iter((0..count).map(level));
        let values = Vec::from_iter(points.iter().copied().map(f32::from));
        Self {
            middles: Vec::from_iter(levels.array_windows().map(|[a, b]| (a + b) / 2.0)),
            rivals: Vec::from_iter((0..count.pow(cell as u32)).map(|_| OnceLock::new())),
            largest: values.iter().fold(0.0, |most, it| it.abs().max(most)),
            mean_square: values.iter().map(|it| it * it).sum::<f32>() / values.len() as f32,
            values,
            cell,
            levels,
        }
    }

    /// `place` has a digit for each weight's level, the last weight's lowest.
    fn rivals_at(&self, place: usize) -> Rivals {
        let count = self.levels.len();
        let level = |digit: usize| self.levels[place / count.pow(digit as u32) % count];
        let centre = Vec::from_iter((0..self.cell).rev().map(level));
        let distance = |point: &[f32]| {
            point
                .iter()
                .zip(&centre)
                .map(|(a, b)| (a - b).powi(2))
                .sum()
        };
        let mut ranked: Vec<(f32, u32)> =
            (self.values.chunks(self.cell).map(distance).zip(0..)).collect();
        ranked.sort_by(|a, b| a.0.total_cmp(&b.0));
        let indices = from_fn(|lane| ranked[lane % ranked.len()].1);
        let column = |at| indices.map(|index| self.values[index as usize * self.cell + at]);
        Rivals {
            values: (0..self.cell).map(column).collect(),
            indices,
        }
    }

    /// The point that best gives one cell as `scale * (point + shift)`.
    fn nearest(&self, values: &[f32], importance: &[f32], scale: f32, shift: f32) -> (u32, Fit) {
        let inverse = if scale == 0.0 { 0.0 } else { scale.recip() };
        let target = |value: &f32| value * inverse - shift;
        let place = values.iter().map(target).fold(0, |place, target| {
            place * self.levels.len() + self.middles.iter().filter(|&&it| target > it).count()
        });
        let rivals = self.rivals[place].get_or_init(|| self.rivals_at(place));
        let mut errors = [0.0; RIVALS];
        for ((value, importance), codes) in values.iter().zip(importance).zip(&rivals.values) {
            let target = target(value);
            for lane in 0..RIVALS {
                let error = target - codes[lane];
                errors[lane] += importance * error * error;
            }
        }
        let best = (1..RIVALS).fold(
            0,
            |best, it| if errors[it] < errors[best] { it } else { best },
        );
        let mut fit = Fit::default();
        for ((value, importance), codes) in values.iter().zip(importance).zip(&rivals.values) {
            let code = codes[best] + shift;
            fit.along += importance * value * code;
            fit.squares += importance * code * code;
        }
        (rivals.indices[best], fit)
    }
}

impl GridSearch {
    pub fn new(
        format: &Format,
        code_field: usize,
        points: &[i8],
        signs: Option<usize>,
    ) -> Result<Self, String> {
        if format.fields.iter().any(|it| it.sharing != Sharing::NONE) {
            return Err(
                "a grid's fields cannot span whole rows or several; give each block its own".into(),
            );
        }
        let about =
            |fault| format!("its scale {fault}; write it as a product, such as `d * (1 + 2 * sc)`");
        let scale = format.scale.as_ref().expect("only floats have no scale");
        let product = Factored::of(scale, format).map_err(about)?;
        if product.constant == 0.0 {
            return Err("its scale is always zero".into());
        }
        let scale = Multiplier::new(&product, format).map_err(about)?;
        let group = scale.fine.as_ref().map_or(format.block_values, |it| it.per);
        let cell = format.fields[code_field].per;
        if group < cell {
            return Err("its scale changes within a point of its grid".into());
        }
        let shift = match &format.offset {
            None => Some(Shift::constant(0.0, group)),
            // The signs would have to depend on the shift.
            Some(_) if signs.is_some() => None,
            Some(offset) => (Factored::of(offset, format).ok())
                .and_then(|offset| Shift::of(offset, &product, format, group)),
        };
        let shift = shift.filter(|it| (cell..=group).contains(&it.per)).ok_or(
            "a grid's offset must be its scale times a constant, or times a field of at most 4 bits \
             that changes at least as often, and cannot go with signs",
        )?;
        Ok(Self {
            code_field,
            signs,
            points: Points::new(points, cell),
            scale,
            group,
            shift,
            packer: Packer::new(format),
        })
    }

    /// See [`Encoder::narrow_reach`](super::Encoder::narrow_reach).
    pub fn narrow_reach(&self) -> Option<f32> {
        let is_wide = self.scale.factors().any(|factor| factor.ladder.is_wide());
        let ends = self.scale.unit_ends().map(|unit| self.scale.ends(unit));
        let most = ends.iter().fold(0f32, |most, it| most.max(it.1).max(-it.0));
        (!is_wide).then_some(most * self.points.largest)
    }

    pub fn encode(&self, format: &Format, values: &[f32], importance: &[f32], out: &mut [u8]) {
        let mut elements =
            Vec::from_iter(format.fields.iter().map(|it| vec![0; it.elements.len()]));
        let size = format.block_values;
        let span = self.scale.unit.as_ref().map_or(size, |unit| unit.per);
        let blocks = values.chunks_exact(size).zip(importance.chunks_exact(size));
        for ((values, importance), bytes) in blocks.zip(out.chunks_exact_mut(format.block_bytes)) {
            let mut values = values.to_vec();
            if let Some(field) = self.signs {
                take_signs(&mut values, importance, &mut elements[field]);
            }
            for start in (0..size).step_by(span) {
                let range = start..start + span;
                self.settle(
                    &values[range.clone()],
                    &importance[range],
                    start,
                    &mut elements,
                );
            }
            self.packer.pack(&format.fields, &elements, bytes);
            format.fill_redundant(bytes);
        }
    }

    /// Sets the elements for the weights that share a unit, from the block's weight `start` on.
    fn settle(&self, values: &[f32], importance: &[f32], start: usize, elements: &mut [Vec<u32>]) {
        let groups = || {
            values
                .chunks_exact(self.group)
                .zip(importance.chunks_exact(self.group))
        };
        let wished =
            Vec::from_iter(groups().map(|(values, importance)| self.wish(values, importance)));
        let unit = self.scale.unit_for(wished.iter().copied());
        let mut whole = Fit::default();
        for (index, (values, importance)) in groups().enumerate() {
            let start = start + index * self.group;
            let error = |rung: Rung| {
                self.fit(values, importance, rung.value, None)
                    .error(rung.value)
            };
            let tried =
                (self.scale.around::<3>(unit.value, wished[index])).map(|it| (error(it), it));
            let least = tried.into_iter().min_by(|a, b| a.0.total_cmp(&b.0));
            let (_, scale) = least.expect("there are three");
            if let Some(fine) = &self.scale.fine {
                elements[fine.field][start / fine.per] = scale.bits;
            }
            let fit = self.fit(
                values,
                importance,
                scale.value,
                Some((start, &mut *elements)),
            );
            whole.add(Fit {
                along: fit.along * scale.value,
                squares: fit.squares * scale.value * scale.value,
            });
        }
        if let Some(factor) = &self.scale.unit {
            // With all else fixed, the best unit is a matter of least squares.
            let refitted = factor.ladder.nearest(unit.value * whole.best_scale());
            elements[factor.field][start / factor.per] = refitted.bits;
        }
    }

    /// The scale that a group would like. The search spans those that suit its largest weight and
    /// its typical one.
    fn wish(&self, values: &[f32], importance: &[f32]) -> f32 {
        let largest = values.iter().fold(0f32, |most, it| most.max(it.abs()));
        let squares = values.iter().map(|it| (it / largest).powi(2)).sum::<f32>();
        let typical = largest * (squares / values.len() as f32 / self.points.mean_square).sqrt();
        let covering = largest / self.points.largest;
        let (low, high) = (0.8 * covering.min(typical), 1.25 * covering.max(typical));
        if !(low.is_normal() && high.is_normal()) {
            return 0.0;
        }
        let (mut best, ratio) = ((0.0, 0.0), (high / low).powf(1.0 / (SCALES - 1) as f32));
        for step in 0..SCALES {
            let fit = self.fit(values, importance, low * ratio.powi(step as i32), None);
            let scale = fit.best_scale();
            if fit.error(scale) < best.0 {
                best = (fit.error(scale), scale);
            }
        }
        best.1
    }

    /// Finds a group's best points and shifts for `scale`. `keep` has the place of its first weight
    /// in the block, and the elements that take them.
    fn fit(
        &self,
        values: &[f32],
        importance: &[f32],
        scale: f32,
        mut keep: Option<(usize, &mut [Vec<u32>])>,
    ) -> Fit {
        let (Shift { field, per, rungs }, cell) = (&self.shift, self.points.cell);
        let mut whole = Fit::default();
        for first in (0..values.len()).step_by(*per) {
            let cells = |shift: Rung| {
                (first..first + per).step_by(cell).map(move |at| {
                    let (values, importance) = (&values[at..][..cell], &importance[at..][..cell]);
                    self.points.nearest(values, importance, scale, shift.value)
                })
            };
            let tried = rungs.iter().map(|&shift| {
                let mut fit = Fit::default();
                cells(shift).for_each(|(_, own)| fit.add(own));
                (fit, shift)
            });
            let least = tried.min_by(|a, b| a.0.error(scale).total_cmp(&b.0.error(scale)));
            let (fit, shift) = least.expect("there is a shift");
            whole.add(fit);
            if let Some((start, elements)) = &mut keep {
                let codes = &mut elements[self.code_field][(*start + first) / cell..];
                (codes.iter_mut().zip(cells(shift))).for_each(|(code, (index, _))| *code = index);
                if let &Some(field) = field {
                    elements[field][(*start + first) / per] = shift.bits;
                }
            }
        }
        whole
    }
}

impl Shift {
    fn constant(value: f32, per: usize) -> Self {
        Self {
            field: None,
            per,
            rungs: vec![Rung { value, bits: 0 }],
        }
    }

    /// `offset / scale`, if that is a constant or a small field.
    fn of(mut offset: Factored, scale: &Factored, format: &Format, group: usize) -> Option<Self> {
        const MOST_SHIFTS: usize = 16;
        for term in &scale.terms {
            let shared = offset.terms.iter().position(|it| it == term)?;
            offset.terms.remove(shared);
        }
        offset.constant /= scale.constant;
        let Multiplier {
            constant,
            fine,
            unit,
        } = Multiplier::new(&offset, format).ok()?;
        let Some(fine) = fine else {
            return Some(Self::constant(constant, group));
        };
        let is_own = unit.is_none() && scale.terms.iter().all(|it| it.field != fine.field);
        match fine.ladder {
            Ladder::Listed(mut rungs) if is_own && rungs.len() <= MOST_SHIFTS => {
                rungs.iter_mut().for_each(|it| it.value *= constant);
                Some(Self {
                    field: Some(fine.field),
                    per: fine.per,
                    rungs,
                })
            }
            _ => None,
        }
    }
}

/// Sets `signs`, which has an element for each weight or for each run, and applies them to `values`.
/// A run must have an even number of them, so one of its weights may be left negative.
fn take_signs(values: &mut [f32], importance: &[f32], signs: &mut [u32]) {
    let per = values.len() / signs.len();
    let runs = values.chunks_mut(per).zip(importance.chunks(per));
    for ((values, importance), signs) in runs.zip(signs) {
        let mut bits = (0..per)
            .map(|at| u32::from(values[at] < 0.0) << at)
            .sum::<u32>();
        if per == PARITY_RUN && bits.count_ones() % 2 == 1 {
            let loss = |&at: &usize| importance[at] * values[at].abs();
            let cheapest = (0..per).min_by(|a, b| loss(a).total_cmp(&loss(b)));
            bits ^= 1 << cheapest.expect("a run has weights");
        }
        for (at, value) in values.iter_mut().enumerate() {
            *value = if bits >> at & 1 == 1 { -*value } else { *value };
        }
        *signs = bits & ((1 << (PARITY_RUN - 1)) - 1);
    }
}
