//! The outline that all models share: checks, the embedding, the layers, the head and the blocks
//! that draft further tokens. A spec defines each.

use std::ops::RangeInclusive;

use super::evaluate::Evaluator;
use super::fault::{Evaluated, Fault};
use super::tensors::matches;
use crate::ops::{Graph, Term};

/// Far more than any model has. It bounds what a damaged header can make kgen allocate.
pub const MOST_LAYERS: usize = 4096;

pub struct Built<'c> {
    pub graph: Graph,
    /// The model has draft blocks, and its spec does not say how they run.
    pub has_unknown_blocks: bool,
    /// Tensors that the spec allows to be left out.
    pub ignored: Vec<&'c str>,
    /// Tensors that it neither uses nor allows.
    pub unknown: Vec<&'c str>,
}

impl<'m> Evaluator<'m> {
    /// The first fault of each check, in any layer. One that needs an absent setting passes.
    pub fn check(&mut self) -> Vec<Fault> {
        let layers = match self.layers() {
            Ok(layers) => layers,
            Err(fault) => return vec![fault],
        };
        let mut checks = Vec::from_iter(self.names.model.checks.values());
        let mut faults = Vec::new();
        for layer in 0..layers {
            self.enter(layer);
            checks.retain(|check| {
                self.settings.by_layer.set(false);
                let fault = match self.run(check, None, Vec::new()) {
                    Ok(Term::Flag(true))
                    | Err(Fault {
                        is_absence: true, ..
                    }) => return self.settings.by_layer.get(),
                    Ok(_) => format!("the model fails the check `{}`", check.name).into(),
                    Err(fault) => fault,
                };
                faults.push(self.blame(&check.location)(fault));
                false
            });
        }
        faults
    }

    /// With up to `most_drafts` of the blocks that draft further tokens.
    pub fn build(mut self, most_drafts: usize) -> Evaluated<Built<'m>> {
        let layers = self.layers()?;
        let context = self.count("context", 1..=i32::MAX as usize)?;
        let drafts = layers..layers + self.count("drafts", 0..=MOST_LAYERS - layers)?;
        let mut stream = self.entry("embedding", None)?;
        for layer in 0..layers {
            self.enter(layer);
            stream = self.entry("layer", Some(stream))?;
        }
        let hidden = (self.builder.end_trunk(stream)).map_err(self.blame_entry("layer"))?;
        let logits = self.entry("logits", Some(hidden.clone()))?;
        (self.builder.end_head(logits)).map_err(self.blame_entry("logits"))?;

        let can_draft = self.names.model.definitions.contains_key("draft");
        let has_unknown_blocks = !can_draft && !drafts.is_empty();
        let built = drafts.len().min(if can_draft { most_drafts } else { 0 });
        let mut patterns = self.names.model.ignore.clone();
        for layer in drafts {
            self.enter(layer);
            self.forget();
            if layer < layers + built {
                let logits = self.entry("draft", Some(hidden.clone()))?;
                (self.builder.end_draft_block(logits)).map_err(self.blame_entry("draft"))?;
            } else if let Term::Text(prefix) = self.entry("layer_prefix", None)? {
                patterns.push(format!("{prefix}*"));
            }
        }
        if built > 0 {
            self.enter(layers - 1);
            self.entry("remember", Some(hidden))?;
        }
        let is_ignored = |name: &&str| patterns.iter().any(|pattern| matches(pattern, name));
        let (ignored, unknown) = self.tensors.unused().into_iter().partition(is_ignored);
        let blame = self.blame_entry("remember");
        Ok(Built {
            graph: self.builder.finish(context).map_err(blame)?,
            has_unknown_blocks,
            ignored,
            unknown,
        })
    }

    pub fn layers(&mut self) -> Evaluated<usize> {
        self.enter(0);
        self.count("layers", 1..=MOST_LAYERS)
    }

    pub fn count(&mut self, name: &str, range: RangeInclusive<usize>) -> Evaluated<usize> {
        let (least, most) = range.into_inner();
        let found = match self.entry(name, None)? {
            Term::Number(count)
                if (least as f64..=most as f64).contains(&count) && count.fract() == 0.0 =>
            {
                return Ok(count as usize);
            }
            Term::Number(other) => other.to_string(),
            other => other.kind().into(),
        };
        let message = format!("`{name}` is {found}; kgen supports only from {least} up to {most}");
        Err(self.blame_entry(name)(message))
    }

    fn blame_entry(&self, name: &str) -> impl Fn(String) -> Fault + use<'m> {
        let model = self.names.model;
        let definition = model.definitions.get(name);
        let blame = self.blame(definition.map_or(&model.location, |it| &it.location));
        move |message| blame(message.into())
    }
}
