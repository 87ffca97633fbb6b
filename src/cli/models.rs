//! `kgen models`: what has been fetched from the hub.

use clap::Args;

use super::Session;
use super::console::print_line;
use crate::checkpoint::hub::{Hub, HubName};
use crate::error::{Error, Result};
use crate::report::Report;

#[derive(Args)]
pub struct ModelsArgs {
    /// Remove these models from the cache, which other programs may share
    #[arg(long, value_name = "MODEL", num_args = 1..)]
    remove: Vec<String>,
}

pub fn models(session: &Session, args: &ModelsArgs) -> Result<()> {
    let hub = Hub::from_environment(true)?;
    if args.remove.is_empty() {
        return list(&hub, &session.report);
    }
    let parse = |model: &String| {
        HubName::of_model(model, &hub.endpoint)?.ok_or_else(|| {
            Error::Usage(format!(
                "{model} is not a fetched model; `kgen models` lists those"
            ))
        })
    };
    for name in args.remove.iter().map(parse).collect::<Result<Vec<_>>>()? {
        let model = hub.remove(&name)?;
        (session.report).note(&format!("removed {} ({})", model.name, size(model.bytes)));
    }
    Ok(())
}

fn list(hub: &Hub, report: &dyn Report) -> Result<()> {
    let models = hub.stored_models();
    let width = models.iter().map(|it| it.name.len()).max().unwrap_or(0);
    for model in &models {
        let remark = if model.is_whole { "" } else { "  incomplete" };
        print_line(format!(
            "{:width$}{:>13}{remark}",
            model.name,
            size(model.bytes)
        ))?;
    }
    let total = size(models.iter().map(|it| it.bytes).sum());
    report.note(&format!("{total} of models in {}", hub.cache.display()));
    Ok(())
}

fn size(bytes: u64) -> String {
    format!("{:.1} MB", bytes as f64 / 1e6)
}
