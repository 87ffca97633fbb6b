//! The products of `kgen check`: which cases are drawn, and what it means if one never ran.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::check::{Checker, Draw};
use crate::cli::console::print_line;
use crate::cli::selection::spelling;
use crate::error::{Error, Result};
use crate::ops::product::Product;
use crate::report::counted;
use crate::spec::{Format, Operation, Variant};

/// Each pair of a format and a variant gets one kernel, or more until there are so many in all.
const FEWEST_KERNELS: usize = 20;
/// Compiled side by side, and then run.
const AT_ONCE: usize = 64;

/// A format, and the variants to try it under.
pub type Pairing = (Arc<Format>, Vec<Arc<Variant>>);

pub struct Fuzzing<'a> {
    pub pairings: &'a [Pairing],
    /// Each of these must run a kernel.
    pub named_formats: &'a [Arc<Format>],
    pub named_variants: &'a [Arc<Variant>],
    pub operation: Option<Operation>,
    /// In place of random shapes.
    pub products: Option<&'a [Product]>,
    pub cases: Option<usize>,
    pub seed: u32,
    /// The words of a command, which a case adds its own to.
    pub replay: Vec<String>,
}

/// A variant with only the wanted operations, and its shape if that is given.
type Target<'a> = (Arc<Variant>, Option<&'a Product>);

impl Fuzzing<'_> {
    pub fn run(&self, checker: &Checker) -> Result<()> {
        let targets = Vec::from_iter(self.pairings.iter().map(|it| self.targets(it)));
        let pairs = targets.iter().map(Vec::len).sum::<usize>();
        let cases = self.cases.unwrap_or(FEWEST_KERNELS.div_ceil(pairs.max(1)));
        // For each variant, its refusal for as long as it has run nothing.
        let mut refusals: BTreeMap<(String, String), Option<Error>> = BTreeMap::new();
        let mut idle_format = None;
        for ((format, _), targets) in self.pairings.iter().zip(&targets) {
            let is_named = self.named_formats.iter().any(|it| it.name == format.name);
            if targets.is_empty() && !is_named {
                continue;
            }
            checker.embedding(format)?;
            let numbers = (0..cases).map(|it| self.seed.wrapping_add(it as u32));
            let mut draws = numbers
                .flat_map(|number| targets.iter().map(move |it| self.draw(format, it, number)))
                .peekable();
            let mut count = 0;
            while draws.peek().is_some() {
                let batch = Vec::from_iter(draws.by_ref().take(AT_ONCE));
                for (draw, refusal) in batch.iter().zip(checker.fuzz(&batch)?) {
                    count += usize::from(refusal.is_none());
                    let key = key_of(&draw.subject.variant);
                    if !matches!(refusals.get(&key), Some(None)) {
                        refusals.insert(key, refusal);
                    }
                }
            }
            match count {
                0 if is_named => idle_format = Some(format),
                _ => print_line(format!(
                    "{}: ok in the embedding and {}",
                    format.name,
                    counted(count, "product")
                ))?,
            }
        }
        let has_run = refusals.values().any(Option::is_none);
        self.account_for_variants(checker, refusals)?;
        match idle_format {
            Some(format) => Err(never_ran(&format.name)),
            None if !has_run && self.products.is_some() => Err(never_ran("a product")),
            None => Ok(()),
        }
    }

    fn targets(&self, (format, variants): &Pairing) -> Vec<Target<'_>> {
        let mut targets = Vec::new();
        for variant in variants {
            let mut variant = Variant::clone(variant);
            (variant.operations).retain(|&it| self.operation.is_none_or(|only| only == it));
            let variant = Arc::new(variant);
            let fits = |it: &&Product| {
                it.matrices[0].format.name == format.name
                    && variant.operations.contains(&it.operation)
            };
            match self.products {
                Some(products) => targets.extend(
                    products
                        .iter()
                        .filter(fits)
                        .map(|it| (variant.clone(), Some(it))),
                ),
                None if variant.operations.is_empty() => {}
                None => targets.push((variant, None)),
            }
        }
        targets
    }

    fn draw(&self, format: &Arc<Format>, (variant, product): &Target, number: u32) -> Draw {
        let own = ["--format", &format.name, "--variant", &spelling(variant)];
        let words = self.replay.iter().map(String::as_str).chain(own);
        let command = shlex::try_join(words).unwrap_or_default();
        Draw {
            advice: format!("To replay it: {command} --seed {number} --cases 1"),
            ..Draw::numbered(format, variant, *product, number)
        }
    }

    /// A variant that was not named may be meant for other formats, shapes or cards than those at hand.
    fn account_for_variants(
        &self,
        checker: &Checker,
        mut refusals: BTreeMap<(String, String), Option<Error>>,
    ) -> Result<()> {
        for variant in self.named_variants {
            match refusals.get_mut(&key_of(variant)).map(Option::take) {
                Some(None) => {}
                Some(Some(refusal)) => return Err(refusal),
                None => return Err(never_ran(&variant.name)),
            }
        }
        let tried_all =
            self.pairings.len() == checker.specs.formats().len() && self.products.is_none();
        for ((name, _), refusal) in refusals {
            match refusal {
                // Its own spec is to blame.
                Some(refusal @ Error::Spec { .. }) if tried_all => return Err(refusal),
                Some(refusal) => print_line(format!("{name}: not run: {refusal}"))?,
                None => {}
            }
        }
        Ok(())
    }
}

fn key_of(variant: &Variant) -> (String, String) {
    (variant.name.clone(), variant.fixed.clone())
}

fn never_ran(name: &str) -> Error {
    Error::Tune(format!(
        "{name} never ran: no format, variant and shape of those given go together"
    ))
}
