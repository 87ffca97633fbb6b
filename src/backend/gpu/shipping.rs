//! Every kernel that a back end may ask for, found without a card.

use std::collections::{BTreeSet, HashMap, HashSet};

use super::expand::expanded;
use super::memory::Sizes;
use super::program::{most_rows, wanted};
use crate::backend::Capacity;
use crate::codegen::Source;
use crate::compile::{Schedule, fuse};
use crate::error::Result;
use crate::ops::{Constant, Graph};
use crate::tune::{Entrant, Key, Problem, Profile, SearchSpace};

/// What to compile for a host that has no NVRTC.
pub struct Manifest<'a> {
    space: &'a SearchSpace<'a>,
    /// Measured on cards of the target's architecture.
    profiles: Vec<Profile>,
    pub sources: HashSet<Source>,
    /// See [`SearchSpace::offer`].
    pub offers: BTreeSet<String>,
    /// For each problem that is done, its candidates' orders of summation.
    orders: HashMap<Key, BTreeSet<String>>,
}

impl<'a> Manifest<'a> {
    /// It starts with the kernel that measures a card's bandwidth.
    pub fn new(space: &'a SearchSpace<'a>) -> Result<Self> {
        Ok(Self {
            space,
            profiles: match space.specs.has_own_variants() {
                true => Vec::new(),
                false => Profile::shipped_for(space.generator.arch())?,
            },
            sources: HashSet::from([space.generator.read()?]),
            offers: BTreeSet::new(),
            orders: HashMap::new(),
        })
    }

    /// A card with too little memory for `capacity` takes narrower steps and shorter chunks, whose
    /// kernels are among these. One with memory to spare may expand the weights.
    pub fn add(&mut self, graph: &Graph, capacity: Capacity) -> Result<()> {
        let expanded = expanded(graph, self.space.generator.arch());
        ([graph].into_iter().chain(&expanded)).try_for_each(|it| self.add_as_it_is(it, capacity))
    }

    fn add_as_it_is(&mut self, graph: &Graph, capacity: Capacity) -> Result<()> {
        let (space, schedule) = (self.space, Schedule::new(fuse(graph)));
        let chunk = Sizes::new(&schedule, capacity, most_rows(space.generator.dialect()))?.chunk();
        let (lists, wider) = wanted(space, &schedule, capacity, chunk)?;
        for problem in lists.iter().flatten() {
            if !self.orders.contains_key(&problem.key()) {
                let entrants = space.worth_shipping(&**problem, &self.profiles)?;
                let orders = entrants.iter().map(|it| it.candidate.order.clone());
                self.orders.insert(problem.key(), orders.collect());
                self.take(&**problem, &entrants);
            }
        }
        // Whichever candidate wins the step of one row, the wider steps need its twins.
        let mut done = HashSet::new();
        for (problem, anchor) in wider.iter().flat_map(|it| it.1.iter().zip(&lists[1])) {
            for order in self.orders[&anchor.key()].clone() {
                if problem.key() != anchor.key() && done.insert((problem.key(), order.clone())) {
                    let twins = space.twins_worth_shipping((&**problem, &order), &self.profiles)?;
                    self.take(&**problem, &twins);
                }
            }
        }
        self.sources.extend(space.generator.unwrite()?);
        let mut formats = HashSet::new();
        for (_, constant) in schedule.nodes.iter().flat_map(|it| it.op.constants().0) {
            let matrix = match &constant {
                Constant::Table(table) => Some(table),
                other => other.matrices().map(|it| &it[0]),
            };
            let format = matrix.map(|it| &it.tensor.format);
            if let Some(format) =
                format.filter(|it| formats.insert((it.name.clone(), it.is_expanded)))
            {
                self.sources.extend(space.generator.loaders(format)?);
            }
        }
        Ok(())
    }

    fn take(&mut self, problem: &dyn Problem, entrants: &[Entrant]) {
        for Entrant { candidate, source } in entrants {
            self.offers.insert(self.space.offer(problem, candidate));
            self.sources.extend(source.kernels().cloned());
        }
    }
}
