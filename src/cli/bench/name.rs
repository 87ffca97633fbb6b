//! The names of the tests of `kgen bench MODEL`.

use std::fmt;
use std::str::FromStr;

use clap::ValueEnum;

use super::test::{Step, Test};
use crate::backend::{Draft, MOST_DRAFTING_SEQUENCES, MOST_DRAFTS};
use crate::cli::numbers::positive;

/// Over all sequences. No device caches more, and the random tokens alone could exhaust memory.
const MOST_POSITIONS: usize = 1 << 26;

impl FromStr for Test {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let test = parse(text)?;
        if test.context().saturating_mul(test.batch()) > MOST_POSITIONS {
            return Err(format!("a test holds at most {MOST_POSITIONS} positions"));
        }
        Ok(test)
    }
}

fn parse(text: &str) -> Result<Test, String> {
    let malformed = || {
        "expected `ppN` or `tgN [depth=D] [batch=B] [verify=V | draft=MODE [accept=A]]`".to_owned()
    };
    let mut words = text.split_whitespace().peekable();
    match words.next().and_then(|word| word.split_at_checked(2)) {
        Some(("pp", tokens)) if words.peek().is_none() => Ok(Test::Prefill {
            tokens: positive(tokens)?,
        }),
        Some(("tg", steps)) => {
            let (mut depth, mut batch, mut step, mut kept) = (None, None, None, None);
            for word in words {
                match word.split_once('=') {
                    Some(("depth", "0")) if depth.is_none() => depth = Some(0),
                    Some(("depth", value)) if depth.is_none() => depth = Some(positive(value)?),
                    Some(("batch", value)) if batch.is_none() => batch = Some(positive(value)?),
                    Some(("verify", value)) if step.is_none() => {
                        let most = 1 + MOST_DRAFTS;
                        let rows = value.parse().ok().filter(|it| (1..=most).contains(it));
                        step = Some(Step::Verify(
                            rows.ok_or(format!("verify takes 1 to {most} rows"))?,
                        ));
                    }
                    Some(("draft", value)) if step.is_none() => {
                        let draft = Draft::from_str(value, false);
                        step = Some(Step::Drafted(
                            draft.or(Err("draft takes auto, none, model, ngram or mtp"))?,
                        ));
                    }
                    Some(("accept", value)) if kept.is_none() => {
                        let count = value.parse().ok().filter(|&it| it <= MOST_DRAFTS);
                        kept = Some(count.ok_or(format!("accept takes 0 to {MOST_DRAFTS}"))?);
                    }
                    _ => return Err(malformed()),
                }
            }
            Ok(Test::Decode {
                steps: positive(steps)?,
                depth: depth.unwrap_or(0),
                batch: batch.unwrap_or(1),
                step: match (step, kept) {
                    (_, None) => step.unwrap_or(Step::Plain),
                    _ if batch > Some(MOST_DRAFTING_SEQUENCES) => {
                        return Err(format!(
                            "a step drafts for at most {MOST_DRAFTING_SEQUENCES} sequences; lower the batch"
                        ));
                    }
                    (
                        Some(Step::Drafted(draft @ (Draft::Mtp | Draft::Model | Draft::Ngram))),
                        Some(kept),
                    ) => Step::Forced(draft, kept),
                    _ => {
                        return Err(
                            "accept needs drafts of one kind, as in `draft=mtp accept=2`".into(),
                        );
                    }
                },
            })
        }
        _ => Err(malformed()),
    }
}

impl fmt::Display for Test {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Prefill { tokens } => write!(formatter, "pp{tokens}"),
            Self::Decode {
                steps,
                depth,
                batch,
                step,
            } => {
                let name = |draft: &Draft| format!("{draft:?}").to_lowercase();
                write!(formatter, "tg{steps} depth={depth} batch={batch}")?;
                match step {
                    Step::Plain => Ok(()),
                    Step::Verify(rows) => write!(formatter, " verify={rows}"),
                    Step::Drafted(draft) => write!(formatter, " draft={}", name(draft)),
                    Step::Forced(draft, kept) => {
                        write!(formatter, " draft={} accept={kept}", name(draft))
                    }
                }
            }
        }
    }
}
