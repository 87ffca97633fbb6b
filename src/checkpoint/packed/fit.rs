//! Finds a matrix's tensors, works out its packing's values from them, and checks their shapes.

use std::collections::BTreeMap;

use serde_json::Value;

use super::config::{Scope, look_up};
use crate::checkpoint::stored::Stored;
use crate::spec::Expr;
use crate::spec::packing::{Packing, Part, SIZES, Setting};

/// The most rows, and the longest ones.
const LARGEST: i64 = 1 << 24;

/// The tensors of one matrix, or of a stack of them.
pub struct Fit<'s> {
    pub packing: &'s Packing,
    /// Of the matrix.
    pub name: String,
    /// Of the tensors that it takes.
    pub names: Vec<String>,
    /// One for each of the packing's.
    pub parts: Vec<Option<Stored>>,
    /// Each is an integer, or a float from a setting.
    pub values: BTreeMap<&'s str, Expr>,
    pub n: usize,
    pub k: usize,
    /// The dims of a stack, the outermost first.
    pub stack: Vec<usize>,
}

/// Why a packing does not fit.
pub struct Misfit {
    /// The one to blame.
    pub tensor: String,
    /// Its place among the packing's.
    part: usize,
    /// No tensor is missing, and the first has the right shape.
    is_near: bool,
    found: String,
    needs: Vec<String>,
    /// Of its tensors that are there.
    pub names: Vec<String>,
}

/// The part to blame, what was found, and what is needed.
type Fault = (usize, String, String);

impl Misfit {
    /// That of the packing which found most tensors and got furthest, with the needs of any others
    /// that fail alike.
    pub fn likeliest(mut all: Vec<Self>) -> Option<Self> {
        all.sort_by_key(|it| std::cmp::Reverse((it.names.len(), it.is_near, it.part)));
        all.into_iter().reduce(|mut best, other| {
            let is_alike = (&other.tensor, &other.found) == (&best.tensor, &best.found);
            if is_alike && !best.needs.contains(&other.needs[0]) {
                best.needs.extend(other.needs);
            }
            best
        })
    }

    /// In words that fit many tensors.
    pub fn cause(&self) -> String {
        format!("{}, where {}", self.found, self.needs.join(" or "))
    }
}

impl<'s> Fit<'s> {
    pub fn new(
        packing: &'s Packing,
        stem: &str,
        scope: Scope,
        stored: &BTreeMap<String, Stored>,
    ) -> Result<Self, Misfit> {
        let spellings =
            |part: &Part| Vec::from_iter(part.suffixes.iter().map(|it| format!("{stem}{it}")));
        let name_of = |part: &Part| {
            let found = spellings(part)
                .into_iter()
                .find(|it| stored.contains_key(it));
            found.unwrap_or_else(|| spellings(part).join(" or "))
        };
        let names = Vec::from_iter(packing.parts.iter().map(name_of));
        let mut fit = Self {
            packing,
            name: format!("{stem}{}", packing.yields),
            names: Vec::new(),
            parts: names.iter().map(|it| stored.get(it).cloned()).collect(),
            values: BTreeMap::new(),
            n: 0,
            k: 0,
            stack: Vec::new(),
        };
        let outcome = fit.settle(scope);
        let present = names.iter().zip(&fit.parts).filter(|it| it.1.is_some());
        fit.names = present.map(|it| it.0.clone()).collect();
        match outcome {
            Ok(()) => Ok(fit),
            Err((part, found, needed)) => Err(Misfit {
                tensor: names[part].clone(),
                part,
                is_near: fit.n > 0 && part > 0,
                found,
                needs: vec![format!("the packing {} needs {needed}", packing.name)],
                names: fit.names,
            }),
        }
    }

    /// `expression` with the values in it, and with stand-ins for the parts that are not there.
    pub fn bind(&self, expression: &Expr) -> Expr {
        expression.bind(&|name| match self.packing.part_index(name) {
            Some(index) if self.parts[index].is_some() => None,
            Some(index) => Some(self.bind(&self.packing.parts[index].otherwise)),
            None => self.values.get(name).cloned(),
        })
    }

    pub fn integer(&self, expression: &Expr) -> Option<i64> {
        match self.bind(expression) {
            Expr::Int(value) => Some(value),
            _ => None,
        }
    }

    pub fn matrices(&self) -> usize {
        self.stack.iter().product()
    }

    fn settle(&mut self, scope: Scope) -> Result<(), Fault> {
        let packing = self.packing;
        let missing = |index| (index, "a matrix that lacks a tensor".into(), "it".into());
        let mut own = Value::Null;
        for (index, _) in packing.parts.iter().enumerate().filter(|it| it.1.json) {
            let text = self.parts[index].as_ref().ok_or_else(|| missing(index))?;
            own = (serde_json::from_slice(text.bytes()))
                .map_err(|_| (index, "other bytes".into(), "JSON".into()))?;
        }
        for (name, setting) in &packing.settings {
            let found = (setting.keys.iter()).find_map(|key| look_up(&own, key).or(scope.get(key)));
            let value = number(setting, found).ok_or_else(|| {
                let found = found.map_or("no setting".into(), |it| format!("the setting {it}"));
                (
                    0,
                    found,
                    format!("a number as {}", setting.keys.join(" or ")),
                )
            })?;
            self.values.insert(name, value);
        }
        for (index, part) in packing.parts.iter().enumerate() {
            match &self.parts[index] {
                _ if self.integer(&part.when) == Some(0) => self.parts[index] = None,
                None if !part.optional => return Err(missing(index)),
                Some(tensor) if !part.dtypes.contains(&tensor.dtype) => {
                    return Err((
                        index,
                        format!("type {}", tensor.dtype),
                        part.dtypes.join(" or "),
                    ));
                }
                _ => {}
            }
        }

        self.name_sizes();
        for (name, expression) in &packing.values {
            self.values.insert(name, self.bind(expression));
        }
        match SIZES.map(|name| self.integer(&Expr::Name(name.into()))) {
            [Some(n @ 1..=LARGEST), Some(k @ 1..=LARGEST)] if self.matrices() > 0 => {
                (self.n, self.k) = (n as usize, k as usize);
            }
            _ => return Err((0, "an impossible shape".into(), "a matrix".into())),
        }
        for (index, (part, tensor)) in packing.parts.iter().zip(&self.parts).enumerate() {
            if let Some([found, needed]) =
                tensor.as_ref().and_then(|it| self.disagreement(part, it))
            {
                return Err((index, found, needed));
            }
        }
        Ok(())
    }

    /// A size that is a bare name, and no value yet, gives that name its value.
    fn name_sizes(&mut self) {
        let packing = self.packing;
        for (index, (part, tensor)) in packing.parts.iter().zip(&self.parts).enumerate() {
            let Some(tensor) = tensor else { continue };
            let (written, shape) = (part.shape.as_deref().unwrap_or_default(), tensor.shape());
            let (stack, own) = shape.split_at(shape.len().saturating_sub(written.len()));
            if index == 0 {
                self.stack = stack.to_vec();
            }
            let sizes = written.iter().zip(own.iter().map(|&it| it as i64));
            for (size, found) in sizes.chain(part.holds.iter().zip(tensor.integers())) {
                if let Expr::Name(name) = size
                    && packing.values.iter().all(|it| it.0 != *name)
                {
                    self.values.entry(name).or_insert(Expr::Int(found));
                }
            }
        }
    }

    /// What a tensor has, and what it should have. Dims of 1 do not count, and one number may serve
    /// a whole stack.
    fn disagreement(&self, part: &Part, tensor: &Stored) -> Option<[String; 2]> {
        let worked_out =
            |sizes: &[Expr]| Vec::from_iter(sizes.iter().map(|it| self.integer(it).unwrap_or(-1)));
        let held = Vec::from_iter(tensor.integers().take(part.holds.len()));
        if held != worked_out(&part.holds) {
            return Some([
                format!("the sizes {held:?}"),
                format!("{:?}", worked_out(&part.holds)),
            ]);
        }
        let own = worked_out(part.shape.as_ref()?);
        let signed = |dims: &[usize]| Vec::from_iter(dims.iter().map(|&it| it as i64));
        let squeezed = |dims: &[i64]| Vec::from_iter(dims.iter().copied().filter(|&it| it != 1));
        let (found, needed) = (
            signed(&tensor.shape()),
            [&signed(&self.stack)[..], &own].concat(),
        );
        let serves_all = own.is_empty() && squeezed(&found).is_empty();
        (squeezed(&found) != squeezed(&needed) && !serves_all)
            .then(|| [format!("the shape {found:?}"), format!("{needed:?}")])
    }
}

fn number(setting: &Setting, found: Option<&Value>) -> Option<Expr> {
    match (found, &setting.is) {
        (_, Some(text)) => Some(Expr::Int(found.is_some_and(|it| it == text).into())),
        (None, _) => setting.default.map(Expr::Int),
        (Some(Value::Bool(flag)), _) => Some(Expr::Int((*flag).into())),
        (Some(value), _) => {
            (value.as_i64().map(Expr::Int)).or(value.as_f64().map(|it| Expr::Float(it as f32)))
        }
    }
}
