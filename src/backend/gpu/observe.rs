//! Runs a prompt one node at a time, and reads values back before their places are used again.

use super::{GpuBackend, Stage, encode};
use crate::backend::{Observer, Phase, Row};
use crate::error::Result;
use crate::ir::Value;
use crate::kernels::from_device;

impl GpuBackend {
    /// `rows` are checked, and of one sequence that has had no drafts.
    pub(super) fn run_observed(
        &self,
        rows: &[Row],
        wanted: &[Value],
        observer: Observer,
    ) -> Result<()> {
        for (index, stage) in self.stages.iter().enumerate() {
            self.feed(index, &encode(Phase::Prefill, rows, &[]), rows.len())?;
            stage.run_observed(rows, wanted, observer)?;
        }
        Ok(())
    }
}

impl Stage {
    fn run_observed(&self, rows: &[Row], wanted: &[Value], observer: Observer) -> Result<()> {
        for (index, choice) in self.programs.prefill_for(rows.len()).iter().enumerate() {
            (self.device).launch(&self.node_launches(index, &choice.kernel, rows.len())?)?;
            let outputs = self.schedule.nodes[index].outputs.iter();
            for &value in outputs.filter(|it| wanted.contains(it)) {
                let count = rows.len() * self.schedule.width(value);
                observer(
                    value,
                    from_device(&*self.device, self.address(value), count)?,
                );
            }
        }
        Ok(())
    }
}
