//! What `--variant` takes: `[OP=]NAME [axis=value ...]`.

use std::sync::Arc;

use crate::error::{Error, Result};
use crate::ops::product::Product;
use crate::spec::{Operation, Specs, Variant};

pub const SELECTION: &str = "[OP=]NAME [axis=value ...]";

pub struct Selection {
    pub operation: Option<Operation>,
    /// With only that operation, and only those values of its axes.
    pub variant: Arc<Variant>,
}

impl Selection {
    pub fn parse(specs: &Specs, text: &str) -> Result<Self> {
        let is_one_word = |(left, _): &(&str, &str)| left.split_whitespace().count() == 1;
        let (operation, rest) = match text.split_once('=').filter(is_one_word) {
            Some((operation, rest)) => (Some(operation.trim().parse()?), rest),
            None => (None, text),
        };
        let mut words = rest.split_whitespace();
        let mut variant = Variant::clone(&*specs.variant(words.next().unwrap_or_default())?);
        words.try_for_each(|word| variant.fix(word))?;
        if let Some(operation) = operation {
            expect_operation(specs, &variant, operation)?;
            variant.operations = vec![operation];
        }
        let variant = Arc::new(variant);
        Ok(Self { operation, variant })
    }

    /// Fails if it has no part in any of `products`.
    pub fn expect_among(&self, specs: &Specs, products: &[Product]) -> Result<()> {
        let has_part = |it: &Product| self.variant.operations.contains(&it.operation);
        match products.first() {
            Some(first) if !products.iter().any(has_part) => {
                expect_operation(specs, &self.variant, first.operation)
            }
            _ => Ok(()),
        }
    }
}

/// What [`Selection::parse`] makes this variant from.
pub fn spelling(variant: &Variant) -> String {
    match variant.operations[..] {
        [operation] => format!("{operation}={}{}", variant.name, variant.fixed),
        _ => format!("{}{}", variant.name, variant.fixed),
    }
}

fn expect_operation(specs: &Specs, variant: &Variant, operation: Operation) -> Result<()> {
    if variant.operations.contains(&operation) {
        return Ok(());
    }
    let all = specs.variants().iter().chain(specs.wgsl_variants());
    let offering = all.filter(|it| it.operations.contains(&operation));
    Err(Error::Usage(format!(
        "{} is no variant of {operation}, which has {}",
        spelling(variant),
        Vec::from_iter(offering.map(|it| it.name.as_str())).join(", ")
    )))
}
