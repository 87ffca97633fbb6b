//! What the user asked of `quantize`, and which formats that leaves a matrix.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use regex::Regex;

use super::{Budget, Encoder, Importance};
use crate::checkpoint::Tensor;
use crate::error::{Error, Result};
use crate::report::Report;
use crate::spec::{Format, MatrixFacts, Mix, Specs};

/// Tables whose rows are looked up. llama.cpp loads no side scale for them.
const EMBEDDINGS: [&str; 2] = ["token_embd.", "embed_tokens."];

const EMBEDDING: &str = "token_embd.weight";
pub(super) const HEAD: &str = "output.weight";

pub struct Choices {
    pub(super) mix: Mix,
    pub(super) budget: Option<Budget>,
    /// For each format of the mix, by its name.
    pub(super) encoders: BTreeMap<String, Arc<Encoder>>,
    /// The first whose pattern occurs in a tensor's name takes the place of the mix.
    pub overrides: Vec<(Regex, Arc<Encoder>)>,
    pub importance: Option<Importance>,
}

impl Choices {
    pub fn of(mix: Mix, budget: Option<Budget>) -> Result<Self> {
        if mix.needs_budget != budget.is_some() {
            let remedy = match budget {
                None => "leaves its formats to a budget; add --bits or --size",
                Some(_) => {
                    "has no `formats` for a budget to choose among; drop --mix, or the budget"
                }
            };
            return Err(Error::Usage(format!("the mix {} {remedy}", mix.name)));
        }
        let encoder = |it: &Arc<Format>| Ok((it.name.clone(), Arc::new(Encoder::new(it)?)));
        Ok(Self {
            encoders: mix.formats().map(encoder).collect::<Result<_>>()?,
            mix,
            budget,
            overrides: Vec::new(),
            importance: None,
        })
    }

    /// An embedding that `is_head` too counts as the head.
    pub(super) fn facts<'t>(
        &self,
        tensor: &'t Tensor,
        layers: i64,
        is_head: bool,
    ) -> MatrixFacts<'t> {
        let (layer, role) = match in_layer(&tensor.name) {
            Some(place) => place,
            None if is_head && tensor.name == EMBEDDING => (-1, HEAD),
            None => (-1, &*tensor.name),
        };
        MatrixFacts {
            role,
            layer,
            layers,
            n: tensor.dims[1] as i64,
            k: tensor.dims[0] as i64,
            weighted: self.importance.is_some(),
        }
    }

    /// A pattern that changes nothing is more likely a slip than a wish.
    pub(super) fn check_patterns(&self, matrices: &[&Tensor], report: &dyn Report) -> Result<()> {
        let Some(example) = matrices.last() else {
            return Err(Error::Model("the file has no weight matrices".into()));
        };
        let first_match = |it: &&Tensor| self.overrides.iter().position(|o| o.0.is_match(&it.name));
        let winners = BTreeSet::from_iter(matrices.iter().filter_map(first_match));
        for (index, (pattern, _)) in self.overrides.iter().enumerate() {
            if !matrices.iter().any(|it| pattern.is_match(&it.name)) {
                return Err(Error::Usage(format!(
                    "--tensor {pattern} matches no tensor that can be quantized; their names look \
                     like {}, and norms and routers stay floats",
                    example.name
                )));
            }
            if !winners.contains(&index) {
                report.note(&format!(
                    "--tensor {pattern} has no effect, since earlier patterns match all its \
                     tensors; put it before them"
                ));
            }
        }
        Ok(())
    }

    /// Only in a user's mix: the built-in ones have rules for every family.
    pub(super) fn note_idle_rules(
        &self,
        roles: &BTreeSet<&str>,
        specs: &Specs,
        report: &dyn Report,
    ) {
        let is_own = |file: &str| specs.own_files().iter().any(|it| it.as_os_str() == file);
        let names = Vec::from_iter(roles.iter().map(|it| it.trim_end_matches(".weight")));
        for rule in self.mix.idle_rules(roles).filter(|it| is_own(&it.file)) {
            report.note(&format!(
                "{}:{}: this rule names none of the model's matrices, which are {}",
                rule.file,
                rule.line,
                names.join(", ")
            ));
        }
    }

    /// Those of the mix that suit the tensor, or else its widest, which will fall back.
    pub(super) fn encoders_of(
        &self,
        tensor: &Tensor,
        facts: &MatrixFacts,
    ) -> Result<Vec<&Arc<Encoder>>> {
        let all = (self.mix.formats_of(facts)?.iter()).map(|it| &self.encoders[&it.name]);
        let mut suited = Vec::from_iter(all.clone().filter(|it| misfit(tensor, it).is_none()));
        if suited.is_empty() {
            suited.extend(all.max_by(|a, b| bits(a.format()).total_cmp(&bits(b.format()))));
        }
        Ok(suited)
    }
}

/// The layer of a tensor, and its name within that.
pub(super) fn in_layer(name: &str) -> Option<(i64, &str)> {
    let (layer, role) = name.strip_prefix("blk.")?.split_once('.')?;
    Some((layer.parse::<u32>().ok()?.into(), role))
}

/// Why the format does not suit the tensor, if it does not.
pub(super) fn misfit(tensor: &Tensor, encoder: &Encoder) -> Option<String> {
    let (format, k) = (encoder.format(), tensor.dims[0]);
    let (name, block) = (&format.name, format.block_values);
    if !k.is_multiple_of(block) {
        return Some(format!(
            "rows of {k} are not whole {name} blocks of {block}"
        ));
    }
    let is_foreign = encoder.narrow_reach().is_some()
        && format.ggml_type.is_some()
        && EMBEDDINGS.iter().any(|part| tensor.name.contains(part));
    is_foreign.then(|| {
        format!("{name} needs a side scale, which llama.cpp does not load for an embedding")
    })
}

pub(super) fn bits(format: &Format) -> f32 {
    8.0 * format.block_bytes as f32 / format.block_values as f32
}
