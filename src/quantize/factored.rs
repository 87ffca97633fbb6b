//! Reads a scale or an offset as a product, which is the form that the encoder can invert:
//! a constant, a factor for each group of weights, and a unit that several groups share.

use super::ladder::{Ladder, Rung};
use crate::spec::{BinaryOp, Expr, Format, Sharing};

/// `constant` times each of `terms`.
#[derive(Clone, Default)]
pub struct Factored {
    pub constant: f32,
    /// In the order of their fields.
    pub terms: Vec<Term>,
}

/// `field + shift`.
#[derive(Clone, Copy, PartialEq)]
pub struct Term {
    pub field: usize,
    shift: f32,
}

impl Factored {
    pub fn of(expression: &Expr, format: &Format) -> Result<Self, String> {
        let constant = |constant| Self {
            constant,
            terms: Vec::new(),
        };
        Ok(match expression {
            Expr::Int(value) => constant(*value as f32),
            Expr::Float(value) => constant(*value),
            Expr::Name(name) => {
                let field = format.field_index(name).expect("checked at load");
                Self {
                    constant: 1.0,
                    terms: vec![Term { field, shift: 0.0 }],
                }
            }
            Expr::Negate(operand) => Self::of(operand, format)?.times(constant(-1.0)),
            Expr::Binary(op, left, right) => {
                let (left, right) = (Self::of(left, format)?, Self::of(right, format)?);
                match op {
                    BinaryOp::Multiply => left.times(right),
                    BinaryOp::Subtract => left.plus(right.times(constant(-1.0)))?,
                    _ => left.plus(right)?,
                }
            }
        })
    }

    fn times(mut self, other: Self) -> Self {
        self.constant *= other.constant;
        self.terms.extend(other.terms);
        self.terms.sort_by_key(|term| term.field);
        self
    }

    /// A sum is a product if its sides differ by one term at most: `d * s + d` is `d * (s + 1)`.
    fn plus(self, other: Self) -> Result<Self, String> {
        let (mut long, short) = if self.terms.len() >= other.terms.len() {
            (self, other)
        } else {
            (other, self)
        };
        if long.terms == short.terms {
            long.constant += short.constant;
            return Ok(long);
        }
        let is_extra = |&index: &usize| {
            [&long.terms[..index], &long.terms[index + 1..]].concat() == short.terms
        };
        let extra = (0..long.terms.len()).find(is_extra);
        let extra = extra.ok_or("is a sum of different fields")?;
        long.terms[extra].shift += short.constant / long.constant;
        Ok(long)
    }
}

/// A field, as a factor.
pub struct Factor {
    pub field: usize,
    /// Weights that share an element.
    pub per: usize,
    pub ladder: Ladder,
}

/// A product in the form that the search uses: `constant * unit * fine`. Either may be absent.
pub struct Multiplier {
    pub constant: f32,
    /// The factor that changes most often.
    pub fine: Option<Factor>,
    pub unit: Option<Factor>,
}

/// What an absent factor counts as.
const ONE: Rung = Rung {
    value: 1.0,
    bits: 0,
};

impl Multiplier {
    pub fn new(product: &Factored, format: &Format) -> Result<Self, String> {
        let mut shifts = product.terms.iter().map(|term| term.shift);
        if !product.constant.is_finite() || !shifts.all(f32::is_finite) {
            return Err("has a constant that is zero or too large".into());
        }
        let mut factors = Vec::new();
        for &Term { field, shift } in &product.terms {
            let spec = &format.fields[field];
            if (factors.iter()).any(|other: &Factor| other.field == field) {
                return Err(format!("multiplies `{}` by itself", spec.name));
            }
            let ladder = Ladder::new(spec.kind, shift)
                .ok_or_else(|| format!("adds a constant to the float `{}`", spec.name))?;
            let per = spec.per;
            factors.push(Factor { field, per, ladder });
        }
        if factors.len() > 2 {
            return Err("multiplies more than two fields".into());
        }
        factors.sort_by_key(|factor| {
            let Sharing { whole_row, rows } = format.fields[factor.field].sharing;
            (whole_row, factor.per, rows, factor.ladder.is_wide())
        });
        let mut factors = factors.into_iter();
        Ok(Self {
            constant: product.constant,
            fine: factors.next(),
            unit: factors.next(),
        })
    }

    pub fn factors(&self) -> impl Iterator<Item = &Factor> {
        self.fine.iter().chain(&self.unit)
    }

    /// The least and the greatest value, given the unit.
    pub fn ends(&self, unit: f32) -> (f32, f32) {
        let (low, high) = (self.fine.as_ref()).map_or((1.0, 1.0), |fine| fine.ladder.ends());
        let (low, high) = (self.constant * low * unit, self.constant * high * unit);
        (low.min(high), low.max(high))
    }

    /// The least and the greatest unit.
    pub fn unit_ends(&self) -> [f32; 2] {
        (self.unit.as_ref()).map_or([1.0; 2], |unit| unit.ladder.ends().into())
    }

    /// The smallest unit that keeps all of `wanted` in reach, or as much of it as any unit can.
    pub fn unit_for(&self, wanted: impl Iterator<Item = f32> + Clone) -> Rung {
        let Some(unit) = &self.unit else { return ONE };
        let (least, most) = (wanted.clone()).fold((0f32, 0f32), |(least, most), value| {
            (least.min(value), most.max(value))
        });
        let try_sign = |end: f32| {
            let (low, high) = self.ends(end.signum());
            let need = |value: f32, end: f32| if end > 0.0 { value / end } else { 0.0 };
            let size = need(most, high).max(need(-least, -low));
            let is_lost =
                |&value: &f32| (value < 0.0 && low >= 0.0) || (value > 0.0 && high <= 0.0);
            let lost: f32 = wanted.clone().filter(is_lost).map(f32::abs).sum();
            ((lost, size), size.copysign(end))
        };
        let [low, high] = self.unit_ends();
        let (first, second) = (try_sign(high), try_sign(if low < 0.0 { low } else { high }));
        let (_, target) = if second.0 < first.0 { second } else { first };
        unit.ladder.covering(target)
    }

    /// Values near `wanted`, each with the bits of the fine factor.
    pub fn around<const N: usize>(&self, unit: f32, wanted: f32) -> [Rung; N] {
        let step = self.constant * unit;
        let target = if step == 0.0 { 0.0 } else { wanted / step };
        let rungs = (self.fine.as_ref()).map_or([ONE; N], |fine| fine.ladder.around(target));
        rungs.map(|Rung { value, bits }| Rung {
            value: step * value,
            bits,
        })
    }
}
