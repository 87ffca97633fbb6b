//! Draws products until one is wrong, and then shrinks it.

use std::array::from_fn;
use std::collections::HashMap;

use fastrand::Rng;

use super::Checker;
use super::draw::{ShapeChoices, Subject, ValueChoices, Values};
use crate::codegen::Candidate;
use crate::error::{Error, Result};
use crate::ops::product::Product;
use crate::tune::Problem;

/// Shapes that a variant may refuse before it is given up.
const MOST_DRAWS: usize = 64;
const CALLS_PER_KERNEL: usize = 3;

/// Shrinking stops after so many cases, since most of them cost a compile.
const MOST_SHRINKS: usize = 48;
const BISECTIONS: usize = 5;

#[derive(Clone)]
struct Trial<'a> {
    subject: &'a Subject,
    shape: ShapeChoices,
    values: ValueChoices,
    product: Product,
    candidate: Candidate,
}

impl Trial<'_> {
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
    /// Checks a random kernel for each subject. Gives, for each, why its variant ran none of the
    /// shapes drawn, if it did not. The first wrong kernel is the error.
    pub fn fuzz(&self, subjects: &[Subject], rng: &mut Rng) -> Result<Vec<Option<Error>>> {
        let (mut trials, mut refusals) = (Vec::new(), Vec::new());
        for subject in subjects {
            match self.first_fit(subject, rng)? {
                Ok(trial) => {
                    trials.push(trial);
                    refusals.push(None);
                }
                Err(refusal) => refusals.push(Some(refusal)),
            }
        }
        let kernels = self.compile(trials.iter().map(|it| (&it.product, &it.candidate)))?;
        for (mut trial, kernel) in trials.into_iter().zip(kernels) {
            let kernel = kernel.map_err(|error| {
                Error::Compile(format!("{} as {}: {error}", trial.product, trial.candidate))
            })?;
            for _ in 0..CALLS_PER_KERNEL {
                trial.values = from_fn(|_| rng.u16(..));
                let case = trial.values().case(&trial.product);
                if let Err(fault) = self.run(case, &trial.candidate, &kernel) {
                    return Err(self.shrink(trial, fault.to_string()));
                }
            }
        }
        Ok(refusals)
    }

    fn first_fit<'s>(&self, subject: &'s Subject, rng: &mut Rng) -> Result<Result<Trial<'s>>> {
        let mut refused = Vec::new();
        for _ in 0..MOST_DRAWS {
            let shape = from_fn(|_| rng.u16(..));
            match self.draw(subject, &shape)? {
                (product, Some(candidate)) => {
                    let values = ValueChoices::default();
                    return Ok(Ok(Trial {
                        subject,
                        shape,
                        values,
                        product,
                        candidate,
                    }));
                }
                (product, None) => {
                    let info = self.device.info();
                    refused.push(product.facts_on(&info.arch, info.sms));
                }
            }
        }
        Ok(Err(subject.variant.explain_refusal(&refused)))
    }

    /// Lowers each choice as far as the case still fails: first to zero, and then by bisection.
    fn shrink(&self, mut trial: Trial, mut fault: String) -> Error {
        // A stray access loses a card's context, after which every case would fail.
        if self.device.wait().is_ok() {
            self.report
                .note("a kernel fails; looking for a smaller case");
            let mut faults = HashMap::from([(trial.describe(), Some(fault.clone()))]);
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
        Error::Device(format!(
            "a kernel differs from the reference:\n{case}\n  fault:   {fault}"
        ))
    }

    /// Draws `trial` anew from its choices, and runs it unless `known` has it or is full.
    fn fault_of(
        &self,
        trial: &mut Trial,
        known: &mut HashMap<String, Option<String>>,
    ) -> Option<String> {
        let (product, candidate) = self.draw(trial.subject, &trial.shape).ok()?;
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
