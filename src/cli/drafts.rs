//! The flags for drafts, and the graph that they ask for.

use clap::Args;

use super::Session;
use crate::backend::Draft;
use crate::checkpoint::Checkpoint;
use crate::error::{Error, Result};
use crate::model::{self, Inspection};
use crate::ops::Graph;
use crate::report::Report;
use crate::text::TextSettings;

pub const DRAFT_MODEL_HELP: &str = "Draft with this small model of the same vocabulary, or with \
    the MTP blocks in this GGUF";

#[derive(Args)]
pub struct DraftArgs {
    /// Verify guessed tokens along with each step; the answer stays the same
    #[arg(long, value_enum, default_value_t = Draft::Auto)]
    draft: Draft,
    #[arg(long, value_name = "MODEL", help = DRAFT_MODEL_HELP)]
    draft_model: Option<String>,
}

impl DraftArgs {
    pub const NONE: Self = Self {
        draft: Draft::None,
        draft_model: None,
    };

    pub fn model(&self) -> Option<&str> {
        self.draft_model.as_deref()
    }

    pub fn checked(&self) -> Result<Draft> {
        check_flags(self.draft, self.model()).map(|()| self.draft)
    }
}

/// Refuses flags that contradict each other, before any model is fetched.
pub fn check_flags(draft: Draft, draft_model: Option<&str>) -> Result<()> {
    match (draft, draft_model) {
        (Draft::None | Draft::Ngram, Some(_)) => Err(Error::Usage(
            "--draft none and --draft ngram have no use for --draft-model; drop one of the flags"
                .into(),
        )),
        (Draft::Model, None) => Err(no_draft_model()),
        _ => Ok(()),
    }
}

fn no_draft_model() -> Error {
    Error::Usage("drafts from a model need one; name it with --draft-model MODEL".into())
}

/// What `--draft-model` names.
pub enum DraftModel {
    Absent,
    /// The name of a file of MTP blocks, which are now among the checkpoint's own.
    Blocks(String),
    Small(Box<Checkpoint>),
}

impl DraftModel {
    pub fn open(session: &Session, name: Option<&str>, model: &mut Checkpoint) -> Result<Self> {
        let Some(name) = name else {
            return Ok(Self::Absent);
        };
        let mut other = session.open_checkpoint(name)?;
        let [own, others] = [&*model, &other].map(|it| {
            let named = |error| Error::Model(format!("{}: {error}", it.name()));
            TextSettings::load(it.metadata()).map_err(named)
        });
        let holds_blocks = other.holds_only_draft_blocks()?;
        // A file of blocks needs no tokenizer of its own.
        if !holds_blocks || others.is_ok() {
            let (own, others) = (own?.tokenizer, others?.tokenizer);
            if let Some(token) = own.first_difference(&others) {
                return Err(Error::Usage(format!(
                    "{} and {} need the same vocabulary, but they differ at token {token}; name a \
                     draft model of the same family",
                    other.name(),
                    model.name()
                )));
            }
        }
        if holds_blocks {
            let blocks = Self::Blocks(other.name().into());
            return model.adopt_draft_blocks(other).map(|()| blocks);
        }
        let vocabulary = |it| model::graph(it, &session.specs).map(|it| it.vocabulary());
        let (own, wanted) = (vocabulary(&other)?, vocabulary(model)?);
        other.pad_vocabulary(own, wanted);
        other.set_apart();
        Ok(Self::Small(other.into()))
    }

    /// What `draft` comes to. A model that the user has named is never left out.
    pub fn mode(&self, draft: Draft) -> Result<Draft> {
        match (draft, self) {
            (Draft::Auto, Self::Blocks(_)) => Ok(Draft::Mtp),
            (Draft::Auto, Self::Small(_)) => Ok(Draft::Model),
            (Draft::Model, Self::Absent) => Err(no_draft_model()),
            (Draft::Model, Self::Blocks(_)) => Err(Error::Usage(
                "--draft-model names MTP blocks, not a model; use the mode mtp".into(),
            )),
            (Draft::Mtp, Self::Small(small)) => Err(Error::Usage(format!(
                "{} is a whole model, not a file of MTP blocks; use the mode model",
                small.name()
            ))),
            _ => Ok(draft),
        }
    }

    /// The graph of `model` for a [`Self::mode`]. `inspect` builds it, with or without its MTP blocks.
    pub fn graph<'c>(
        &self,
        session: &Session,
        (model, draft): (&Checkpoint, Draft),
        inspect: impl Fn(bool) -> Result<Inspection<'c>>,
    ) -> Result<Graph> {
        match (draft, self) {
            (Draft::Auto, _) => with_blocks_that_suit(inspect, &session.report),
            (Draft::Model, Self::Small(small)) => {
                let graph = inspect(false)?.into_graph()?;
                let (drafter, had_slots) =
                    (model::graph(small, &session.specs)?, graph.needs_slots());
                let graph = graph.drafted_by(drafter).map_err(|cause| {
                    Error::Usage(format!(
                        "{} cannot draft for {}: {cause}; name another in --draft-model, or drop that",
                        small.name(),
                        model.name()
                    ))
                })?;
                if graph.needs_slots() && !had_slots {
                    session.report.note(&format!(
                        "{} has sliding windows, so a cached prompt can be reused only from a few places",
                        small.name()
                    ));
                }
                Ok(graph)
            }
            (Draft::Mtp, Self::Blocks(name)) => (inspect(true)?.into_graph())
                .map_err(|error| Error::Model(format!("with the MTP blocks of {name}, {error}"))),
            _ => inspect(draft == Draft::Mtp)?.into_graph(),
        }
    }
}

/// With its MTP blocks, if it has any that run and that change nothing but its speed.
fn with_blocks_that_suit<'c>(
    inspect: impl Fn(bool) -> Result<Inspection<'c>>,
    report: &dyn Report,
) -> Result<Graph> {
    let drafting = inspect(true)?.without_need_of_blocks();
    let cause = drafting.problems.first().cloned();
    let (plain, cause) = match drafting.into_graph() {
        Ok(graph) => {
            let plain = graph.without_drafter();
            if plain.needs_slots() == graph.needs_slots() {
                return Ok(graph);
            }
            let cause = "with them a cached prompt can be reused only from a few places; \
                         --draft mtp loads them";
            (plain, cause.to_owned())
        }
        Err(_) => (inspect(false)?.into_graph()?, cause.unwrap_or_default()),
    };
    report.note(&format!("the MTP blocks are left out, since {cause}"));
    Ok(plain)
}
