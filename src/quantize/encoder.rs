//! Turns weights into the blocks of a format, knowing only its spec.
//!
//! A block takes three passes. Each group of weights gets the line that it would like. The units
//! are set so that all those lines are in reach. Then each group takes the best of the lines near
//! its own that the fields can hold, and its weights take their nearest codes.

use std::array::from_fn;
use std::borrow::Cow;
use std::sync::Arc;

use super::band::Band;
use super::factored::{Factor, Factored, Multiplier};
use super::grid::GridSearch;
use super::ladder::{Ladder, Rung, rungs};
use super::pack::Packer;
use super::search::{Codebook, Group, LANES, Line};
use super::zero::ZeroPoint;
use crate::error::{Error, Result};
use crate::spec::{Code, Format};

pub struct Encoder {
    format: Arc<Format>,
    method: Method,
}

enum Method {
    Round(Ladder),
    Search(Box<Search>),
    Grid(Box<GridSearch>),
}

struct Search {
    code_field: usize,
    /// Includes any offset that is a multiple of the scale, and is negated if the scale can only be
    /// negative.
    codebook: Codebook,
    scale: Multiplier,
    offset: Multiplier,
    /// In place of `offset`.
    zero: Option<ZeroPoint>,
    /// The field whose weights share a scale and an offset, unless a whole block does.
    group_field: Option<usize>,
    packer: Packer,
}

impl Encoder {
    /// Refuses a format that it cannot encode, with the reason.
    pub fn new(format: &Arc<Format>) -> Result<Self> {
        let refuse = |reason| Error::Usage(format!("cannot quantize to {}: {reason}", format.name));
        let search = |field, code_of: &dyn Fn(u32) -> f32| {
            let search = Search::new(format, field, code_of).map_err(refuse)?;
            Ok(Method::Search(Box::new(search)))
        };
        let kind = |field: usize| format.fields[field].kind;
        let method = match format.code {
            Code::Float { field } => Ok(Method::Round(
                Ladder::new(kind(field), 0.0).expect("there is no shift"),
            )),
            Code::Direct { field, bias } => {
                // Some of llama.cpp's kernels negate codes as bytes, so -128 is left out.
                let code = |bits| kind(field).value(bits) + bias as f32;
                search(field, &|bits| {
                    if code(bits) < -127.0 {
                        f32::NAN
                    } else {
                        code(bits)
                    }
                })
            }
            Code::Table { field, ref values } => {
                search(field, &|bits| values[bits as usize].into())
            }
            Code::Levels { field, ref values } => search(field, &|bits| values[bits as usize]),
            Code::Grid {
                field,
                ref points,
                signs,
            } => GridSearch::new(format, field, points, signs)
                .map(|it| Method::Grid(Box::new(it)))
                .map_err(refuse),
        }?;
        let format = format.clone();
        Ok(Self { format, method })
    }

    pub fn format(&self) -> &Arc<Format> {
        &self.format
    }

    /// Whether it can stand in for any format: each group's scale is a float of its own.
    pub(super) fn is_general_purpose(&self) -> bool {
        matches!(&self.method, Method::Search(search)
            if matches!(search.scale.fine, Some(Factor { ladder: Ladder::Dense(_), .. })))
    }

    /// The largest weight of a format whose range is too narrow to do without a side scale.
    pub fn narrow_reach(&self) -> Option<f32> {
        match &self.method {
            Method::Grid(grid) => grid.narrow_reach(),
            Method::Round(ladder) => (!ladder.is_wide()).then(|| ladder.ends().1),
            Method::Search(search) => {
                let Search {
                    scale,
                    codebook,
                    zero,
                    ..
                } = &**search;
                let code = if zero.is_some() {
                    codebook.half_range()
                } else {
                    codebook.largest()
                };
                let is_wide = scale.factors().any(|factor| factor.ladder.is_wide());
                (!is_wide).then(|| greatest(scale) * code)
            }
        }
    }

    /// Minimises the sum of `importance` times squared error, with a positive one for each column.
    /// Panics unless `values` are whole rows of whole blocks, and `out` has room for exactly those.
    /// They must start one of the format's [bands](Format::band_rows), and end one or the matrix.
    pub fn encode(&self, values: &[f32], importance: &[f32], out: &mut [u8]) {
        let (format, k) = (&*self.format, importance.len());
        assert_eq!(format.row_bytes(values.len()), Some(out.len()));
        assert!(values.len().is_multiple_of(k));
        let (mut values, mut importance) = (Cow::Borrowed(values), Cow::Borrowed(importance));
        if let Some(rotation) = format.rotation {
            rotation.apply(values.to_mut());
            // An error in a rotated weight spreads evenly over the columns of its run.
            for run in importance.to_mut().chunks_mut(rotation.size) {
                run.fill(run.iter().sum::<f32>() / run.len() as f32);
            }
        }
        let band_values = format.band_rows() * k.max(format.block_values);
        let outs = out.chunks_mut(band_values / format.block_values * format.block_bytes);
        for (values, out) in values.chunks(band_values).zip(outs) {
            match (&self.method, Band::new(format, values.len() / k, k)) {
                (Method::Search(search), Some(band)) => {
                    search.encode_band(
                        format,
                        &band,
                        Group {
                            values,
                            importance: &importance,
                        },
                        out,
                    );
                }
                _ => self.encode_row(values, &importance, out),
            }
        }
    }

    fn encode_row(&self, values: &[f32], importance: &[f32], out: &mut [u8]) {
        let format = &*self.format;
        let blocks = out.chunks_exact_mut(format.block_bytes);
        match &self.method {
            Method::Grid(grid) => grid.encode(format, values, importance, out),
            Method::Round(ladder) => {
                for (&value, bytes) in values.iter().zip(blocks) {
                    let bits = ladder.nearest(value).bits.to_le_bytes();
                    bytes.copy_from_slice(&bits[..bytes.len()]);
                }
            }
            Method::Search(search) => {
                let fields = format.fields.iter();
                let mut elements = Vec::from_iter(fields.map(|it| vec![0; it.elements.len()]));
                let sizes = Vec::from_iter(format.fields.iter().map(|it| it.per));
                let mut lines = search.room_for_lines(format.block_values, &sizes);
                let whole = Group { values, importance };
                for (block, bytes) in split(whole, format.block_values).zip(blocks) {
                    search.wish(block, &mut lines);
                    search.settle(block, &lines, &sizes, &mut elements);
                    search.packer.pack(&format.fields, &elements, bytes);
                    format.fill_redundant(bytes);
                }
            }
        }
    }
}

impl Search {
    fn new(
        format: &Format,
        code_field: usize,
        code_of: &dyn Fn(u32) -> f32,
    ) -> Result<Self, String> {
        let about = |what: &'static str| {
            move |fault| {
                format!(
                    "its {what} {fault}; write it as a product of a constant and at most two \
                     fields, such as `0.5 * d * (sc - 32)`"
                )
            }
        };
        let product = |expression: &Option<_>, what| match expression {
            Some(expression) => Factored::of(expression, format).map_err(about(what)),
            None => Ok(Factored::default()),
        };
        let scale = product(&format.scale, "scale")?;
        let mut offset = product(&format.offset, "offset")?;
        if scale.constant == 0.0 {
            return Err("its scale is always zero".into());
        }
        if let Some(obstacle) = Band::obstacle(format) {
            return Err(obstacle.into());
        }
        let (mut zero, mut shift) = (ZeroPoint::of(&scale, &offset, format), 0.0);
        if zero.is_some() {
            offset = Factored::default();
        }
        if offset.terms == scale.terms {
            shift = std::mem::take(&mut offset).constant / scale.constant;
        }
        let mut scale = Multiplier::new(&scale, format).map_err(about("scale"))?;
        let offset = Multiplier::new(&offset, format).map_err(about("offset"))?;
        let is_shared = |own: &&Factor| offset.factors().any(|other| other.field == own.field);
        if let Some(shared) = scale.factors().find(is_shared) {
            return Err(format!(
                "its scale and its offset both use `{}`; give the offset fields of its own, or \
                 make it a multiple of the scale or a zero point",
                format.fields[shared.field].name
            ));
        }
        let shifting = zero.as_ref().map_or(&offset, |zero| &zero.0);
        let extent = |field: usize| (format.fields[field].per, format.fields[field].sharing);
        let group_field = match [&scale, shifting].map(|it| it.fine.as_ref().map(|it| it.field)) {
            [Some(one), Some(other)] if extent(one) != extent(other) => {
                return Err(format!(
                    "its scale changes with `{}` and its offset with `{}`; give them the same `per` \
                     and `rows`",
                    format.fields[one].name, format.fields[other].name
                ));
            }
            [one, other] => one.or(other),
        };
        let sign = if greatest(&scale) > 0.0 { 1.0 } else { -1.0 };
        scale.constant *= sign;
        zero.iter_mut().for_each(|zero| zero.0.constant *= sign);
        let kind = format.fields[code_field].kind;
        let codebook = Codebook::new(rungs(kind, |bits| sign * (code_of(bits) + shift)));
        Ok(Self {
            code_field,
            codebook: codebook.ok_or("all of its codes are the same")?,
            scale,
            offset,
            zero,
            group_field,
            packer: Packer::new(format),
        })
    }

    /// One for each group of `count` weights, of which `sizes` share an element of each field.
    fn room_for_lines(&self, count: usize, sizes: &[usize]) -> Vec<Line> {
        vec![Line::default(); self.group_field.map_or(1, |field| count / sizes[field])]
    }

    fn encode_band(&self, format: &Format, band: &Band, rows: Group, out: &mut [u8]) {
        let (values, importance) = (&band.arrange(rows.values), &band.arrange(rows.importance));
        let sizes = Vec::from_iter(format.fields.iter().map(|field| band.size_of(field)));
        let mut all = Vec::from_iter(sizes.iter().map(|size| vec![0; values.len() / size]));
        let mut lines = self.room_for_lines(values.len(), &sizes);
        self.wish(Group { values, importance }, &mut lines);
        self.settle(Group { values, importance }, &lines, &sizes, &mut all);
        for (index, bytes) in out.chunks_exact_mut(format.block_bytes).enumerate() {
            let weights = index * format.block_values..(index + 1) * format.block_values;
            let own = (format.fields.iter().zip(&sizes).zip(&all)).map(|((field, size), all)| {
                let firsts = weights.clone().step_by(field.per);
                firsts.map(|first| all[band.place(first) / size]).collect()
            });
            self.packer
                .pack(&format.fields, &Vec::from_iter(own), bytes);
            format.fill_redundant(bytes);
        }
    }

    /// The line that each group of a block would like.
    fn wish(&self, block: Group, lines: &mut [Line]) {
        let Self { codebook, .. } = self;
        let size = block.values.len() / lines.len();
        let groups = || split(block, size);
        if let Some(zero) = &self.zero {
            for (line, group) in lines.iter_mut().zip(groups()) {
                *line = zero.wish(codebook, group);
            }
            return;
        }
        if self.offset.fine.is_none() {
            // The sign of a unit is no use to one group, since the others share it.
            let (low, high) = self.scale.ends(1.0);
            let signed = low < 0.0 && high > 0.0;
            for (line, group) in lines.iter_mut().zip(groups()) {
                *line = codebook.fit_scale(group, self.offset.constant, signed);
            }
            return;
        }
        // Where the unit decides the sign of all offsets, it takes the one that the block leans to.
        let lean: f32 = groups().map(|group| codebook.spanning(group).offset).sum();
        let [one, other] = self.offset.unit_ends().map(|unit| self.offset.ends(unit));
        let room = |(low, high): (f32, f32)| if lean < 0.0 { -low } else { high };
        let bounds = if room(one) > room(other) { one } else { other };
        for (line, group) in lines.iter_mut().zip(groups()) {
            *line = codebook.fit_line(group, bounds);
        }
    }

    /// Sets the elements of every field, as near to the `wished` lines as they can come.
    fn settle(&self, block: Group, wished: &[Line], sizes: &[usize], elements: &mut [Vec<u32>]) {
        let size = block.values.len() / wished.len();
        let (mut scale_unit, mut offset_unit) = (1.0, 1.0);
        for (index, group) in split(block, size).enumerate() {
            let start = index * size;
            let mut renew = |unit: &mut f32, multiplier: &Multiplier, part: fn(&Line) -> f32| {
                if let Some(Factor { field, .. }) = multiplier.unit
                    && start.is_multiple_of(sizes[field])
                {
                    let per = sizes[field];
                    let lines = &wished[index..][..per / size];
                    let rung = multiplier.unit_for(lines.iter().map(part));
                    (*unit, elements[field][start / per]) = (rung.value, rung.bits);
                }
            };
            renew(&mut scale_unit, &self.scale, |line| line.scale);
            renew(&mut offset_unit, &self.offset, |line| line.offset);

            let (scale, offset) = self.choose(group, wished[index], [scale_unit, offset_unit]);
            let shifting = self.zero.as_ref().map_or(&self.offset, |zero| &zero.0);
            for (multiplier, rung) in [(&self.scale, scale), (shifting, offset)] {
                if let Some(fine) = &multiplier.fine {
                    elements[fine.field][index] = rung.bits;
                }
            }
            let codes = &mut elements[self.code_field][start..][..size];
            (self.codebook).assign(group.values, line_of((scale, offset)), codes);
        }
    }

    /// The best scale and offset that the fine factors can give one group.
    fn choose(&self, group: Group, wished: Line, units: [f32; 2]) -> (Rung, Rung) {
        let is_coarse = |multiplier: &Multiplier| {
            (multiplier.fine.as_ref()).is_some_and(|fine| matches!(fine.ladder, Ladder::Listed(_)))
        };
        if let Some(zero) = &self.zero {
            let (wanted, ratio) = zero.choose(&self.codebook, group, wished);
            let pairs: [_; LANES] = self.scale.around(units[0], wanted).map(|scale| {
                let value = scale.value * ratio.value;
                (scale, Rung { value, ..ratio })
            });
            return match is_coarse(&self.scale) {
                true => pairs[self.codebook.best_of(group, &pairs.map(line_of))],
                false => pairs[0],
            };
        }
        let [scale] = self.scale.around(units[0], wished.scale);
        let [offset] = self.offset.around(units[1], wished.offset);
        let pairs: [_; LANES] = match (is_coarse(&self.scale), is_coarse(&self.offset)) {
            (false, false) => return (scale, offset),
            (true, false) if self.offset.fine.is_none() => {
                (self.scale.around(units[0], wished.scale)).map(|scale| (scale, offset))
            }
            _ => {
                let scales = self.scale.around::<4>(units[0], wished.scale);
                let offsets = self.offset.around::<4>(units[1], wished.offset);
                from_fn(|lane| (scales[lane / 4], offsets[lane % 4]))
            }
        };
        pairs[self.codebook.best_of(group, &pairs.map(line_of))]
    }
}

fn line_of((scale, offset): (Rung, Rung)) -> Line {
    Line {
        scale: scale.value,
        offset: offset.value,
    }
}

/// The greatest value, with any unit.
fn greatest(multiplier: &Multiplier) -> f32 {
    let [one, other] = multiplier.unit_ends().map(|unit| multiplier.ends(unit).1);
    one.max(other)
}

fn split(whole: Group, size: usize) -> impl Iterator<Item = Group> {
    let parts = (whole.values.chunks_exact(size)).zip(whole.importance.chunks_exact(size));
    parts.map(|(values, importance)| Group { values, importance })
}
