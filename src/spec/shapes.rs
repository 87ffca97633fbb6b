//! A named set of problems for the tuner and the benchmark.

use std::sync::Arc;

use serde::Deserialize;
use toml::Spanned;

use super::lookup::find_named;
use super::source::{Source, is_name_character};
use super::{Format, Operation};
use crate::error::Result;

/// Within these, indexes in a matrix's row, and rows in a block's grid, stay far inside 32 bits.
pub const MOST_ROWS: usize = 1 << 22;
pub const LONGEST_ROW: usize = 1 << 18;

/// Keeps a launch's blocks within 32 bits.
pub const MOST_TOKENS: usize = 1 << 17;

#[derive(Clone, Debug)]
pub struct ShapeSet {
    pub name: String,
    pub summary: String,
    pub cases: Vec<ShapeCase>,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ShapeCase {
    pub operation: Operation,
    /// As the format's spec spells it.
    pub format: String,
    pub m: usize,
    pub n: usize,
    /// A multiple of 32 and of the format's block.
    pub k: usize,
    /// 0 for a dense operation, as is `used`.
    #[serde(default)]
    pub experts: usize,
    #[serde(default)]
    pub used: usize,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct RawShapeSet {
    name: Spanned<String>,
    summary: Spanned<String>,
    cases: Spanned<Vec<Spanned<ShapeCase>>>,
}

impl ShapeSet {
    pub(super) fn parse(file: &str, text: &str, formats: &[Arc<Format>]) -> Result<Self> {
        let source = Source::new(file, text);
        let raw: RawShapeSet = source.read()?;
        let name = raw.name.get_ref();
        if name.is_empty() || !name.chars().all(is_name_character) {
            return source.fail(&raw.name, "use ASCII letters, digits and underscores");
        }
        if raw.cases.get_ref().is_empty() {
            return source.fail(&raw.cases, "list at least one case");
        }
        let cases = raw.cases.get_ref().iter().map(|case| {
            let checked = case.get_ref().checked(formats);
            checked.or_else(|fault| source.fail(case, fault))
        });
        Ok(Self {
            name: name.clone(),
            summary: source.one_line(&raw.summary)?,
            cases: cases.collect::<Result<_>>()?,
        })
    }
}

impl ShapeCase {
    fn checked(&self, formats: &[Arc<Format>]) -> Result<Self, String> {
        let format = find_named("format", &self.format, formats, |format| &format.name)
            .map_err(|error| error.to_string())?;
        let fits_kernels = |size: &usize| (1..=i32::MAX as usize).contains(size);
        let limits = [
            (self.m, MOST_TOKENS),
            (self.n, MOST_ROWS),
            (self.k, LONGEST_ROW),
        ];
        if !limits.iter().all(|(size, most)| (1..=*most).contains(size)) {
            return Err(format!(
                "m, n and k must be at least 1, and at most {MOST_TOKENS}, {MOST_ROWS} and {LONGEST_ROW}"
            ));
        }
        let multiple = format.block_values.max(32);
        if !self.k.is_multiple_of(multiple) {
            return Err(format!(
                "k must be a multiple of {multiple} for {}",
                format.name
            ));
        }
        let operation = self.operation;
        if operation.has_experts() {
            if !fits_kernels(&self.experts) || !(1..=self.experts).contains(&self.used) {
                return Err(format!(
                    "{operation} needs `experts`, and `used` from 1 to that"
                ));
            }
        } else if self.experts != 0 || self.used != 0 {
            return Err(format!("{operation} takes neither `experts` nor `used`"));
        }
        Ok(Self {
            format: format.name.clone(),
            ..self.clone()
        })
    }
}
