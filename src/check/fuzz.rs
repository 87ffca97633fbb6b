//! Draws products until one is wrong, and then shrinks it.

use std::array::from_fn;
use std::collections::HashMap;
use std::sync::Arc;

use fastrand::Rng;

use super::Checker;
use super::draw::{ShapeChoices, Size, Subject, ValueChoices, Values};
use crate::codegen::Candidate;
use crate::error::{Error, Result};
use crate::jit::digest;
use crate::kernels::Compiled;
use crate::ops::product::Product;
use crate::spec::{Format, Variant};
use crate::tune::Problem;

/// Cases take these in turn. Their number is prime, so that each meets every operation.
const SIZES: [Size; 7] = [
    Size::Small,
    Size::LongRows,
    Size::Small,
    Size::ManyRows,
    Size::ManyExperts,
    Size::Small,
    Size::ManyTokens,
];
/// For a variant that refuses a case's own size.
const OTHER_SIZES: [Size; 5] = [
    Size::Small,
    Size::LongRows,
    Size::ManyRows,
    Size::ManyTokens,
    Size::Large,
];

/// Shapes of one size that a variant may refuse.
const MOST_DRAWS: usize = 64;

/// Shrinking stops after so many cases, since most of them cost a compile.
const MOST_SHRINKS: usize = 48;
const BISECTIONS: usize = 5;

/// All that decides one random kernel and its operands.
pub struct Draw {
    pub subject: Subject,
    pub seed: u64,
    /// What to add to its failure.
    pub advice: String,
}

impl Draw {
    /// The case of this `number`, which depends on no other case. Without a `product`, one is drawn.
    pub fn numbered(
        format: &Arc<Format>,
        variant: &Arc<Variant>,
        product: Option<&Product>,
        number: u32,
    ) -> Self {
        let seed = seed_of(&[&format.name, &variant.name], number);
        let in_turn = |count: usize| (seed % count as u64) as usize;
        let operation = variant.operations[in_turn(variant.operations.len())];
        let (operation, size) = match (product, SIZES[in_turn(SIZES.len())].clone()) {
            (Some(product), _) => (product.operation, Size::Exactly(product.clone().into())),
            (None, Size::ManyExperts) if !operation.has_experts() => (operation, Size::Small),
            (None, size) => (operation, size),
        };
        let (format, variant) = (format.clone(), variant.clone());
        Self {
            subject: Subject {
                format,
                variant,
                operation,
                size,
            },
            seed,
            advice: String::new(),
        }
    }
}

#[derive(Clone)]
struct Trial {
    subject: Subject,
    shape: ShapeChoices,
    values: ValueChoices,
    product: Product,
    candidate: Candidate,
}

impl Trial {
    fn values(&self) -> Values {
        Values::draw(&self.product, &self.values)
    }

    fn describe(&self) -> String {
        let (product, candidate, values) = (&self.product, &self.candidate, self.values());
        let epilogue = product
            .detail()
            .map_or(String::new(), |it| format!("\n  ends in: {it}"));
        format!("  product: {product}{epilogue}\n  variant: {candidate}\n  values:  {values}")
    }

    fn choice(&mut self, index: usize) -> &mut u16 {
        let mut choices = self.shape.iter_mut().chain(&mut self.values);
        choices.nth(index).expect("the index is that of a choice")
    }
}

impl Checker<'_> {
    /// Gives, for each draw, why its variant ran none of the shapes tried, if it did not. The first
    /// wrong kernel is the error.
    pub fn fuzz(&self, draws: &[Draw]) -> Result<Vec<Option<Error>>> {
        let (mut trials, mut refusals) = (Vec::new(), Vec::new());
        for draw in draws {
            let mut rng = Rng::with_seed(draw.seed);
            match self.first_fit(&draw.subject, &mut rng)? {
                Ok(trial) => {
                    trials.push((trial, rng, &draw.advice));
                    refusals.push(None);
                }
                Err(refusal) => refusals.push(Some(refusal)),
            }
        }
        let kernels = self.compile(trials.iter().map(|(it, ..)| (&it.product, &it.candidate)))?;
        for ((mut trial, mut rng, advice), kernel) in trials.into_iter().zip(kernels) {
            let kernel = kernel.map_err(|error| {
                let Trial {
                    product, candidate, ..
                } = &trial;
                Error::Compile(format!("{product} as {candidate}: {error}\n{advice}"))
            })?;
            if let Err(fault) = self.call(&mut trial, &kernel, &mut rng) {
                let fault = self.shrink(trial, fault.to_string());
                return Err(Error::Device(format!("{fault}\n{advice}")));
            }
        }
        Ok(refusals)
    }

    /// As [`Self::fuzz`] would, but with no shrinking.
    #[cfg(test)]
    pub fn finds_fault(&self, draw: &Draw) -> bool {
        let rng = &mut Rng::with_seed(draw.seed);
        let mut trial = self.first_fit(&draw.subject, rng).unwrap().unwrap();
        let kernels = self.compile([(&trial.product, &trial.candidate)].into_iter());
        let kernel = kernels.unwrap().remove(0).unwrap();
        self.call(&mut trial, &kernel, rng).is_err()
    }

    /// Leaves in `trial` the values that fail.
    fn call(&self, trial: &mut Trial, kernel: &Compiled, rng: &mut Rng) -> Result<()> {
        let calls = match trial.subject.size {
            Size::Small | Size::ManyExperts | Size::Exactly(_) => 3,
            _ => 1,
        };
        for call in 0..calls {
            trial.values = from_fn(|_| rng.u16(..));
            if call == 0 {
                trial.values = Values::without_peaks(trial.values);
            }
            self.run(
                trial.values().case(&trial.product),
                &trial.candidate,
                kernel,
            )?;
        }
        Ok(())
    }

    fn first_fit(&self, subject: &Subject, rng: &mut Rng) -> Result<Result<Trial>> {
        let (variant, info) = (&subject.variant, self.device.info());
        if let Some(feature) = variant.features.iter().find(|it| !info.arch.has(it)) {
            return Ok(Err(Error::Tune(format!(
                "{} needs {feature}, which {} lacks; name a target that has it with --arch",
                variant.name,
                info.arch.target()
            ))));
        }
        let (others, draws) = match subject.size {
            Size::Exactly(_) => (&[][..], 1),
            _ => (&OTHER_SIZES[..], MOST_DRAWS),
        };
        let (mut refused, mut objection) = (Vec::new(), "");
        for size in [&subject.size].into_iter().chain(others) {
            let subject = Subject {
                size: size.clone(),
                ..subject.clone()
            };
            for _ in 0..draws {
                let shape = from_fn(|_| rng.u16(..));
                let (product, candidate) = self.draw(&subject, &shape)?;
                if let Some(candidate) = candidate {
                    let values = ValueChoices::default();
                    return Ok(Ok(Trial {
                        subject,
                        shape,
                        values,
                        product,
                        candidate,
                    }));
                }
                match product.objection(variant) {
                    Some(own) => objection = own,
                    None => refused.push(product.facts_on(&info.arch, info.sms)),
                }
            }
        }
        Ok(Err(match refused.is_empty() {
            true => Error::Tune(format!("{} {objection}", variant.name)),
            false => variant.explain_refusal(&refused),
        }))
    }

    /// Lowers each choice as far as the case still fails: first to zero, and then by bisection.
    fn shrink(&self, mut trial: Trial, mut fault: String) -> String {
        // A stray access loses a card's context, after which every case would fail.
        if self.device.wait().is_ok() {
            self.report
                .note("a kernel fails; looking for a smaller case");
            let mut faults = HashMap::from([(trial.describe(), Some(fault.clone()))]);
            let mut small = trial.clone();
            if !matches!(small.subject.size, Size::Exactly(_)) {
                small.subject.size = Size::Small;
            }
            if let Some(own) = self.fault_of(&mut small, &mut faults) {
                (trial, fault) = (small, own);
            }
            let choices = trial.shape.len() + trial.values.len();
            let mut floors = vec![0; choices];
            for round in 0..=BISECTIONS {
                for (index, floor) in floors.iter_mut().enumerate() {
                    let mut smaller = trial.clone();
                    let choice = smaller.choice(index);
                    *choice = if round == 0 {
                        0
                    } else {
                        u16::midpoint(*floor, *choice)
                    };
                    let tried = *choice;
                    match self.fault_of(&mut smaller, &mut faults) {
                        Some(own) => (trial, fault) = (smaller, own),
                        None => *floor = tried,
                    }
                }
            }
        }
        let case = trial.describe();
        format!("a kernel differs from the reference:\n{case}\n  fault:   {fault}")
    }

    /// Draws `trial` anew from its choices, and runs it unless `known` has it or is full.
    fn fault_of(
        &self,
        trial: &mut Trial,
        known: &mut HashMap<String, Option<String>>,
    ) -> Option<String> {
        let (product, candidate) = self.draw(&trial.subject, &trial.shape).ok()?;
        (trial.product, trial.candidate) = (product, candidate?);
        let name = trial.describe();
        if known.len() < MOST_SHRINKS && !known.contains_key(&name) && self.device.wait().is_ok() {
            let Trial {
                product, candidate, ..
            } = &*trial;
            let kernel = self
                .compile([(product, candidate)].into_iter())
                .ok()?
                .pop()?
                .ok()?;
            let outcome = self.run(trial.values().case(product), candidate, &kernel);
            known.insert(name.clone(), outcome.err().map(|fault| fault.to_string()));
        }
        known.get(&name)?.clone()
    }
}

/// For the case of this `number`, of the specs with these `names`.
pub(super) fn seed_of(names: &[&str], number: u32) -> u64 {
    let names = digest(&Vec::from_iter(names.iter().map(|it| it.as_bytes())));
    u64::from_str_radix(&names[..12], 16).expect("a digest is hexadecimal") + u64::from(number)
}
