//! Plans a model for its devices, says how, and opens a stage on each.

use std::collections::HashMap;
use std::rc::Rc;

use super::affordable::with_affordable_drafts;
use super::expand::affordably_expanded;
use super::stage::Site;
use super::{Budget, GpuBackend, Partition, Stage};
use crate::backend::{Capacity, Draft};
use crate::compile::fuse;
use crate::device::{Device, Link};
use crate::error::Result;
use crate::ops::Graph;
use crate::tune::Tuner;

/// From how many rows a batch is divided, so that several stages work at once.
pub struct Overlap {
    /// For each chunk of prompts. Below this, a chunk's time is mostly that of reading the weights.
    pub chunk_rows: usize,
    /// For a step that is to go in halves.
    pub halved_rows: usize,
}

impl Overlap {
    /// Each half of a step reads the weights again, and the card that reads the most sets the pace. So
    /// unless the cards are about equal, halves pay only once the arithmetic takes longer than that.
    fn new(stages: &[Stage]) -> Self {
        let mut reads = HashMap::new();
        for stage in stages {
            *reads.entry(stage.card).or_insert(0) += stage.schedule.graph.bytes_per_token();
        }
        let most = reads.values().max().unwrap_or(&0);
        let is_even = 5 * most <= 3 * reads.values().sum::<usize>();
        Self {
            chunk_rows: if stages.len() > 1 { 512 } else { usize::MAX },
            halved_rows: match (reads.len(), is_even) {
                (1, _) => usize::MAX,
                (_, true) => 4,
                (_, false) => 64,
            },
        }
    }
}

impl GpuBackend {
    /// On one device, which `tuner` works on.
    pub fn new(
        device: Rc<dyn Device>,
        tuner: &mut Tuner,
        graph: &Graph,
        capacity: Capacity,
    ) -> Result<Self> {
        Self::unfused(device, tuner, fuse(graph), capacity)
    }

    /// The same for the nodes of `graph` as they are.
    pub fn unfused(
        device: Rc<dyn Device>,
        tuner: &mut Tuner,
        graph: Graph,
        capacity: Capacity,
    ) -> Result<Self> {
        let card = 0;
        Self::across(
            &mut [Site {
                card,
                device,
                tuner,
            }],
            graph,
            capacity,
        )
    }

    /// Runs the nodes of `graph` as they are, with a stage at each site. Nothing is compiled or
    /// uploaded unless the model fits.
    pub fn across(sites: &mut [Site], graph: Graph, capacity: Capacity) -> Result<Self> {
        let budget = |site: &Site| {
            let mut budget = Budget::of(&*site.device)?;
            budget.free_bytes /= sites.iter().filter(|it| it.card == site.card).count();
            Ok((site.card, budget))
        };
        let budgets = sites.iter().map(budget).collect::<Result<Vec<_>>>()?;
        let (report, mut links) = (sites[0].tuner.report, Vec::new());
        let (graph, partition) = match capacity.draft {
            Draft::Auto => with_affordable_drafts(graph, capacity, &budgets, report)?,
            _ => Partition::new(&graph, capacity, &budgets).map(|it| (graph, it))?,
        };
        let expanded =
            affordably_expanded((&graph, &partition), &sites[0].device.info().arch, &budgets);
        if expanded.is_some() {
            report.note(
                "memory allows it, so grids are expanded to four bits a code, which is faster",
            );
        }
        let (graph, Partition { mut parts }) = expanded.unwrap_or((graph, partition));
        for (part, site) in parts.iter_mut().zip(&*sites) {
            part.plan.split.pin(&*site.device)?;
        }
        for (index, part) in parts.iter().enumerate() {
            report.note(&match sites.len() {
                1 => format!("memory plan: {}", part.plan.footprint),
                _ => format!("memory plan for {part}"),
            });
            if part.plan.split.host_bytes() > 0 {
                report.note(&part.plan.split.describe());
            }
            if let [from, to, ..] = &sites[index..] {
                let bytes = part.schedule.row_bytes(&part.schedule.handed_on);
                let rows = part.plan.chunk.max(part.plan.capacity.width());
                let link = Link::new(from.device.clone(), to.device.clone(), rows * bytes)?;
                report.note(&format!(
                    "card {} hands card {} {:.1} kB a token, {link}",
                    from.card,
                    to.card,
                    bytes as f64 / 1e3
                ));
                links.push(link);
            }
        }
        let mut stages = Vec::new();
        for (index, part) in parts.iter().enumerate() {
            // Equal cards share what has been tuned, or an operation might round differently on each.
            let (earlier, rest) = sites.split_at_mut(index);
            let store = &mut rest[0].tuner.store;
            if let Some(like) = earlier.iter_mut().rfind(|it| it.tuner.store.is_like(store)) {
                std::mem::swap(&mut like.tuner.store, store);
            }
            stages.push(Stage::open(&mut rest[0], part)?);
        }
        Ok(Self {
            name: Vec::from_iter(sites.iter().map(|it| &*it.device.info().name)).join(" + "),
            overlap: Overlap::new(&stages),
            tokens: graph.tokens(),
            stashed: vec![None; stages[0].room.slots],
            parked: None,
            graph,
            stages,
            links,
        })
    }

    /// Divides even the batches of a test.
    #[cfg(test)]
    pub fn overlapping_all(self) -> Self {
        let overlap = Overlap {
            chunk_rows: crate::ir::PAGE / 2,
            halved_rows: 2,
        };
        Self { overlap, ..self }
    }
}
