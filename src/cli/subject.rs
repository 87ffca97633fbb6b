//! The weights that `bench` and `tune` work with: the model's own, or random ones of their shapes.

use super::Session;
use super::drafts::DraftModel;
use crate::backend::Draft;
use crate::checkpoint::{Checkpoint, Metadata};
use crate::error::{Error, Result};
use crate::model::{Formats, Inspection, with_random_weights};
use crate::ops::Graph;
use crate::report::Report;
use crate::spec::{Mix, Specs};

pub const RANDOM_HELP: &str = "Use random weights of this format or mix, which needs only a \
    config.json or a GGUF's header [default: the model's own formats]";

pub struct Subject<'a> {
    session: &'a Session,
    pub checkpoint: Checkpoint,
    /// `None` for the model's own weights.
    random: Option<Formats>,
    draft_model: DraftModel,
}

impl<'a> Subject<'a> {
    /// `random` is the flag `--random-weights`, with any format that it names.
    pub fn open(
        session: &'a Session,
        model: &str,
        random: Option<Option<&str>>,
        draft_model: Option<&str>,
    ) -> Result<Self> {
        let Session { specs, report, .. } = session;
        let (mut checkpoint, random) = match random {
            None => (session.open_checkpoint(model)?, None),
            Some(name) => {
                let named = name.map(|name| format_or_mix(specs, name)).transpose()?;
                let checkpoint = Checkpoint::open_headers(model, specs, session.offline, report)?;
                let formats = match named {
                    Some(mix) => Formats::Of(mix),
                    None => stated_formats(&checkpoint, specs)?,
                };
                (checkpoint, Some(formats))
            }
        };
        Ok(Self {
            session,
            draft_model: DraftModel::open(session, draft_model, &mut checkpoint)?,
            checkpoint,
            random,
        })
    }

    /// Also says what random weights it has.
    pub fn graph(&self) -> Result<Graph> {
        let (inspection, weights) = self.inspect(false)?;
        let graph = inspection.into_graph()?;
        weights.inspect(|it| self.session.report.note(it));
        Ok(graph)
    }

    /// The graph for `draft`, and the mode that this comes to.
    pub fn drafting_graph(&self, draft: Draft) -> Result<(Graph, Draft)> {
        let draft = self.draft_model.mode(draft)?;
        let inspect = |mtp| Ok(self.inspect(mtp)?.0);
        let graph = (self.draft_model).graph(self.session, (&self.checkpoint, draft), inspect)?;
        Ok((graph, draft))
    }

    fn inspect(&self, mtp: bool) -> Result<(Inspection<'_>, Option<String>)> {
        let (checkpoint, specs) = (&self.checkpoint, &self.session.specs);
        let Some(formats) = &self.random else {
            return Ok((Inspection::new(checkpoint, specs, mtp), None));
        };
        let (inspection, weights) = with_random_weights(checkpoint, specs, mtp, formats)?;
        Ok((inspection, Some(weights)))
    }
}

fn format_or_mix(specs: &Specs, name: &str) -> Result<Mix> {
    match (specs.format(name), specs.mix(name)) {
        (Ok(format), _) => Ok(Mix::pure(format)),
        (_, Ok(mix)) => Ok(mix.clone()),
        (Err(a), Err(b)) => Err(Error::Usage(format!("{a}\n{b}"))),
    }
}

/// A config names either a float type, or a method of quantization that may be a format's name.
fn stated_formats(checkpoint: &Checkpoint, specs: &Specs) -> Result<Formats> {
    let Metadata::Folder { config, .. } = checkpoint.metadata() else {
        return Ok(Formats::Own);
    };
    let tables = [config, &config["text_config"]];
    let method = (tables.iter()).find_map(|it| it["quantization_config"]["quant_method"].as_str());
    let mut dtypes = (tables.iter()).flat_map(|it| [&it["dtype"], &it["torch_dtype"]]);
    let float = match dtypes.find_map(|it| it.as_str()) {
        Some("float32") => "F32",
        Some("float16") => "F16",
        _ => "BF16",
    };
    let name = method.unwrap_or(float);
    let format = specs.format(name).map_err(|_| {
        Error::Usage(format!(
            "config.json says only that the weights are quantized by {name}; name a format of as \
             many bits, as in --random-weights Q4_K"
        ))
    })?;
    Ok(Formats::Of(Mix::pure(format)))
}
