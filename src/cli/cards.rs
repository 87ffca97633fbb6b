//! The cards that a model runs on: those that `--gpus` names, or else the fewest that hold it.

use super::gpu::Gpu;
use super::load::Loader;
use crate::backend::gpu::{Budget, GpuBackend, Partition, Site, fewest_cards};
use crate::backend::{Capacity, Draft};
use crate::device::Card;
use crate::error::Result;
use crate::ops::Graph;
use crate::report::Report;

impl<'a> Loader<'a> {
    /// Runs the nodes of `graph` as they are. `first` is [`Self::gpu`].
    pub fn open_on_gpus(
        &self,
        first: &Gpu<'a>,
        graph: Graph,
        capacity: Capacity,
    ) -> Result<GpuBackend> {
        let named = self.gpus.iter().skip(1).map(|&it| self.open_card(it));
        let mut others = named.collect::<Result<Vec<_>>>()?;
        let mut takes_first = true;
        // Drafts that nobody asked for are no reason to take a further card.
        let (needed, least) = match capacity.draft {
            Draft::Auto => (
                graph.without_drafter(),
                Capacity {
                    draft: Draft::None,
                    ..capacity
                },
            ),
            _ => (graph.clone(), capacity),
        };
        if self.looks_further(first, &needed, least)? {
            others = self.usable_others()?;
            let budgets = [first].into_iter().chain(&others).map(budget);
            let chosen = fewest_cards(&needed, least, &budgets.collect::<Result<Vec<_>>>()?);
            others.retain(|it| chosen.contains(&it.ordinal));
            takes_first = chosen.contains(&first.ordinal);
            if let ([only], false) = (&others[..], takes_first) {
                let note = format!(
                    "taking card {}, which has the most free memory",
                    only.ordinal
                );
                self.session.report.note(&note);
            }
        }
        let gpus = Vec::from_iter(takes_first.then_some(first).into_iter().chain(&others));
        (self.tracers).replace(gpus.iter().filter_map(|it| it.tracer.clone()).collect());
        let mut tuners = Vec::from_iter(gpus.iter().map(|it| it.tuner(&self.options)));
        let sites = gpus.iter().zip(&mut tuners).map(|(gpu, tuner)| Site {
            card: gpu.ordinal,
            device: gpu.card.clone(),
            tuner,
        });
        GpuBackend::across(&mut Vec::from_iter(sites), graph, capacity)
    }

    fn open_card(&self, ordinal: usize) -> Result<Gpu<'a>> {
        self.prepare(Gpu::open_card(self.session, ordinal, self.arch.as_ref())?)
    }

    /// Opening a card takes time and some of its memory, so the others are left alone if the first will do.
    fn looks_further(&self, first: &Gpu, graph: &Graph, capacity: Capacity) -> Result<bool> {
        let is_settled =
            !self.gpus.is_empty() || self.gpu_memory.is_some() || first.generator.arch().is_wgsl();
        if is_settled || Card::probe()?.all_names()?.len() == 1 {
            return Ok(false);
        }
        let alone = Partition::new(graph, capacity, &[budget(first)?]);
        Ok(!alone.is_ok_and(|it| it.holds_all()))
    }

    /// All after the first, but for those that are too old or too full to open.
    fn usable_others(&self) -> Result<Vec<Gpu<'a>>> {
        let open = |ordinal| {
            let opened = self.open_card(ordinal).inspect_err(|error| {
                (self.session.report).note(&format!("leaving out card {ordinal}: {error}"));
            });
            opened.ok()
        };
        Ok((1..Card::probe()?.all_names()?.len())
            .filter_map(open)
            .collect())
    }
}

fn budget(gpu: &Gpu) -> Result<(usize, Budget)> {
    Ok((gpu.ordinal, Budget::of(&*gpu.card)?))
}
