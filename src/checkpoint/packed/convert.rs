//! Turns a packed matrix into blocks, a row at a time. No weight changes.

use std::sync::Arc;

use super::fit::Fit;
use super::moves::copy_bits;
use super::plan::{Index, Outcome, Plan, Plans, Source};
use crate::checkpoint::Tensor;
use crate::checkpoint::stored::Stored;
use crate::checkpoint::tensor::Conversion;
use crate::spec::{Expr, FieldKind};

struct Packed {
    plan: Arc<Plan>,
    names: Vec<String>,
    parts: Vec<Option<Stored>>,
    n: usize,
    /// One for each field of the format.
    fields: Vec<Origin>,
    /// See [`Tensor::input_order`].
    order: Option<Arc<[u32]>>,
}

enum Origin {
    Part(usize),
    /// A part of `f32` or `bf16`, divided by a power of two.
    Lifted(usize, f32),
    Computed(Expr),
}

/// The matrix, and its side scale if it has one.
pub fn tensors(fit: &Fit, plans: &mut Plans) -> Outcome<Vec<Tensor>> {
    let (packing, plan) = (fit.packing, plans.of(fit)?);
    let mut packed = Packed {
        names: packing.parts.iter().map(|it| it.name.clone()).collect(),
        parts: fit.parts.clone(),
        n: fit.n,
        fields: Vec::new(),
        order: input_order(fit)?,
        plan: plan.clone(),
    };
    let lift = packing
        .lift
        .and_then(|part| Some((part, packed.lift_of(part)?)));
    let origin = |name: &String| match (packing.part_index(name), lift) {
        (Some(part), Some((lifted, by))) if part == lifted => Some(Origin::Lifted(part, by)),
        (Some(part), _) => Some(Origin::Part(part)),
        (None, _) => (packing.computed.iter().find(|it| it.0 == *name))
            .map(|it| Origin::Computed(fit.bind(&it.1))),
    };
    packed.fields = plan
        .format
        .fields
        .iter()
        .filter_map(|it| origin(&it.name))
        .collect();

    let mut tensors = Vec::new();
    if packing.side.is_some() || lift.is_some() {
        let side = packing
            .side
            .as_ref()
            .map_or(Expr::Int(1), |it| fit.bind(it));
        let of_matrix =
            |matrix| packed.evaluate(&side, matrix * fit.n, 0) * lift.map_or(1.0, |it| it.1);
        let scales = Vec::from_iter((0..fit.matrices()).map(of_matrix));
        if !scales.iter().all(|scale| scale.is_finite()) {
            return Err("scales that are not finite".into());
        }
        let name = format!("{}.scale", fit.name.trim_end_matches(".weight"));
        let format = plans
            .specs
            .format_of_safetensors_type("F32")
            .ok_or("type F32")?;
        let bytes = scales.iter().flat_map(|it| it.to_le_bytes()).collect();
        tensors.push(Tensor::from_bytes(name, format, vec![scales.len()], bytes));
    }
    let dims = Vec::from_iter(
        [fit.k, fit.n]
            .into_iter()
            .chain(fit.stack.iter().rev().copied()),
    );
    let order = packed.order.clone();
    let weights = match packed.as_stored(&dims) {
        Some(codes) => codes.tensor(&fit.name, plans.specs)?,
        None => Tensor::converted(&fit.name, plan.format.clone(), dims, packed)
            .ok_or("an impossible shape")?,
    };
    tensors.push(weights.arranged(order, packing.oriented));
    Ok(tensors)
}

/// The inputs group by group, unless they come so anyway.
fn input_order(fit: &Fit) -> Outcome<Option<Arc<[u32]>>> {
    let Some((Some(tensor), size)) =
        (fit.packing.groups.as_ref()).map(|it| (&fit.parts[it.0], &it.1))
    else {
        return Ok(None);
    };
    let (groups, size) = (
        Vec::from_iter(tensor.integers()),
        fit.integer(size).unwrap_or(0).max(1),
    );
    let is_in_place = |(at, group): (usize, i64)| group == (at % fit.k) as i64 / size;
    if groups.iter().copied().enumerate().all(is_in_place) {
        return Ok(None);
    }
    if groups.len() != fit.k {
        return Err("a stack whose groups are scattered".into());
    }
    let mut order = Vec::from_iter(0..fit.k as u32);
    order.sort_by_key(|&input| groups[input as usize]);
    match (order
        .iter()
        .map(|&input| groups[input as usize])
        .enumerate())
    .all(is_in_place)
    {
        true => Ok(Some(order.into())),
        false => Err(format!(
            "scattered groups that do not have {size} inputs each"
        )),
    }
}

impl Packed {
    fn part(&self, part: usize) -> Option<(&Source, &[u8])> {
        Some((
            self.plan.sources[part].as_ref()?,
            self.parts[part].as_ref()?.bytes(),
        ))
    }

    /// The codes' tensor, if it holds the blocks already.
    fn as_stored(&self, dims: &[usize]) -> Option<&Stored> {
        let (Index::At(positions), codes) = (&self.part(0)?.0.index, self.parts[0].as_ref()?)
        else {
            return None;
        };
        let steps_by =
            |table: &[usize], step| table.iter().enumerate().all(|(at, it)| *it == at * step);
        let is_plain = self.plan.format.is_float() && self.order.is_none() && codes.dims == dims;
        (is_plain && steps_by(&positions.rows, dims[0]) && steps_by(&positions.inputs, 1))
            .then_some(codes)
    }

    /// The power of two at or above a part's largest value. The tensor cores take scales in f16,
    /// whose normal numbers end at 6e-5, so that much stays outside.
    fn lift_of(&self, part: usize) -> Option<f32> {
        let (&Source { kind, .. }, bytes) = self.part(part)?;
        let elements = 0..8 * bytes.len() / kind.width() as usize;
        let sizes = elements.map(|index| kind.value(element(bytes, kind, index)).abs());
        matches!(kind, FieldKind::Bf16 | FieldKind::F32)
            .then(|| sizes.fold(f32::MIN_POSITIVE, f32::max).log2().ceil().exp2())
    }

    /// A weight's element of a part, and its kind. Rows are counted through the stack.
    fn read(&self, part: usize, row: usize, input: usize) -> Option<(u32, FieldKind)> {
        let (source, bytes) = self.part(part)?;
        let index = match &source.index {
            Index::At(positions) => positions.index(row % self.n, input),
            &Index::By(other) => self.read(other, row, input)?.0 as usize,
        };
        Some((
            element(bytes, source.kind, row / self.n * source.stride + index),
            source.kind,
        ))
    }

    fn evaluate(&self, expression: &Expr, row: usize, input: usize) -> f32 {
        expression.float(&|name| {
            let part = self.names.iter().position(|it| it == name);
            let found = part.and_then(|part| self.read(part, row, input));
            found.map_or(f32::NAN, |(bits, kind)| kind.value(bits))
        })
    }

    fn bits(&self, origin: &Origin, row: usize, input: usize) -> u32 {
        let read = |part| {
            self.read(part, row, input)
                .expect("the plan made a field of it")
        };
        match *origin {
            Origin::Part(part) => read(part).0,
            Origin::Lifted(part, by) => {
                let (bits, kind) = read(part);
                (kind.value(bits) / by).to_bits() >> (32 - kind.width())
            }
            Origin::Computed(ref expression) => self.evaluate(expression, row, input).to_bits(),
        }
    }

    /// Tells whether one field of a row could be copied as it is.
    fn copy_field(&self, field: usize, row: usize, blocks: &mut [u8]) -> bool {
        let (Some(moves), &Origin::Part(part)) = (&self.plan.moves[field], &self.fields[field])
        else {
            return false;
        };
        let Some((source, bytes)) = self.part(part).filter(|_| self.order_of(field).is_none())
        else {
            return false;
        };
        let Index::At(positions) = &source.index else {
            return false;
        };
        let first = row / self.n * source.stride + positions.rows[row % self.n];
        moves.apply(bytes, first * source.kind.width() as usize, blocks);
        true
    }

    /// Only the codes are scattered: the other fields are by group.
    fn order_of(&self, field: usize) -> Option<&[u32]> {
        self.order
            .as_deref()
            .filter(|_| field == self.fields.len() - 1)
    }
}

impl Conversion for Packed {
    fn write_row(&self, row: usize, blocks: &mut [u8]) {
        let format = &self.plan.format;
        for (index, (field, origin)) in format.fields.iter().zip(&self.fields).enumerate() {
            if self.copy_field(index, row, blocks) {
                continue;
            }
            for (at, block) in blocks.chunks_mut(format.block_bytes).enumerate() {
                for element in 0..field.elements.len() {
                    let column = at * format.block_values + element * field.per;
                    let input = self
                        .order_of(index)
                        .map_or(column, |order| order[column] as usize);
                    field.write(block, element, self.bits(origin, row, input));
                }
            }
        }
    }

    fn release(&self) {
        self.parts.iter().flatten().for_each(Stored::release);
    }
}

fn element(bytes: &[u8], kind: FieldKind, index: usize) -> u32 {
    let (width, mut word) = (kind.width() as usize, [0; 4]);
    copy_bits(bytes, index * width, &mut word, 0, width);
    u32::from_le_bytes(word)
}
