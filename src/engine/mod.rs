//! The engine drives a back end: it gives sequences their KV pages and turns their tokens into rows.

mod acceptance;
mod ahead;
mod capture;
mod drafts;
mod generate;
mod guide;
mod job;
mod pages;
mod pooled;
mod prefixes;
mod readout;
mod round;
mod scheduler;
mod sequence;
mod speculate;
mod swap;
mod turn;

use std::rc::Rc;
use std::sync::Arc;

use crate::backend::{Backend, Draft, ExpertReads, Output, Phase, Row};
use crate::checkpoint::FileWatch;
use crate::error::{Error, Result};
use crate::ir::Room;
use crate::report::Report;
use crate::sampling::{LogprobsQuery, RowLogprobs, are_finite, not_finite};
use drafts::Speculation;
use pages::PageList;
use sequence::OutputRow;

pub use capture::Capture;
pub use drafts::DraftStatistics;
pub use generate::{Conversation, Finish, Generation, Request};
pub use guide::{Guide, Rules};
pub use job::{Event, Job, JobId, Statistics};
pub use pooled::no_readout;
pub use readout::Readout;
pub use scheduler::{PoolingJob, Scheduler};
pub use sequence::Sequence;
pub use swap::Swapped;
pub use turn::Turn;

const READING: &str = "reading the prompt";

pub struct Engine {
    backend: Box<dyn Backend>,
    vocabulary: usize,
    /// Always empty: new sequences reach the pool through it.
    no_pages: PageList,
    room: Room,
    long_after: usize,
    draft: Draft,
    speculation: Speculation,
    /// Whether the lengths of drafts follow the clock too. Without that, the same calls give the same drafts.
    pub times_steps: bool,
    /// For sequences and captures alike.
    slots: Vec<Rc<u32>>,
    /// How often the back end has run.
    runs: u64,
    /// Of the step that the back end runs ahead.
    queued_rows: Option<usize>,
    /// The files from which the back end reads weights as it runs.
    pub files: FileWatch,
    /// For [`Self::pool`].
    pub readout: Option<Arc<Readout>>,
}

/// What a prefill did.
pub struct Prefill {
    /// The tokens that ran; the rest of the prompt was in the cache.
    pub computed: usize,
    /// The token after the prompt, if one was asked for. It may be [`NO_TOKEN`](crate::sampling::NO_TOKEN).
    pub drawn: Option<u32>,
}

impl Engine {
    /// `draft` is what `backend` was opened for. It may have found no room for that.
    pub fn new(mut backend: Box<dyn Backend>, draft: Draft) -> Self {
        let room = backend.room();
        let draft = if room.stashes == 0 {
            Draft::None
        } else {
            draft
        };
        Self {
            speculation: Speculation::new(draft, backend.draft_blocks().map(|it| it.outline())),
            times_steps: false,
            no_pages: PageList::in_new_pool(room.pages),
            vocabulary: backend.vocabulary(),
            long_after: backend.long_after(),
            backend,
            room,
            draft,
            slots: (0..room.slots as u32).map(Rc::new).collect(),
            runs: 0,
            queued_rows: None,
            files: FileWatch::default(),
            readout: None,
        }
    }

    pub fn device_name(&self) -> &str {
        self.backend.device_name()
    }

    pub fn context(&self) -> usize {
        self.room.context
    }

    pub fn room(&self) -> Room {
        self.room
    }

    fn free_pages(&self) -> usize {
        self.no_pages.free_pages()
    }

    pub fn vocabulary(&self) -> usize {
        self.vocabulary
    }

    /// The most tokens in one call of [`Self::decode`].
    pub fn decode_width(&self) -> usize {
        self.backend.max_rows(Phase::Decode)
    }

    pub fn sequence(&self) -> Sequence {
        self.sequence_for(0)
    }

    /// For a text of `length` tokens that is appended piece by piece. A prefill needs no such hint.
    pub fn sequence_for(&self, length: usize) -> Sequence {
        Sequence::new(self.no_pages.share(0), self.long_after, length)
    }

    /// Makes `sequence` hold exactly `prompt`, keeping what it can of what it held. `output`
    /// applies to the prompt's last token.
    pub fn prefill(
        &mut self,
        sequence: &mut Sequence,
        prompt: &[u32],
        output: Output,
        report: &dyn Report,
    ) -> Result<Prefill> {
        if prompt.is_empty() {
            return Err(Error::Usage("the prompt is empty".into()));
        }
        self.check(0, prompt)?;
        sequence.rewind_for(prompt);
        self.read_on(sequence, prompt, output, report)
    }

    /// Appends what `sequence` lacks of `prompt`, which it starts with whole prefilled pages.
    pub fn read_on(
        &mut self,
        sequence: &mut Sequence,
        prompt: &[u32],
        output: Output,
        report: &dyn Report,
    ) -> Result<Prefill> {
        self.make_room(sequence, prompt.len())?;
        let kept = sequence.prefilled;
        let computed = prompt.len() - kept;
        let chunk = self.backend.prompt_rows();
        let mut drawn = Vec::new();
        while sequence.prefilled < prompt.len() {
            let start = sequence.prefilled;
            // Chunks end at the same places whatever was kept.
            let end = (start + 1).next_multiple_of(chunk).min(prompt.len());
            let last = end == prompt.len();
            let output = if last { output } else { Output::Nothing };
            drawn = self.read(&mut [(sequence, &prompt[start..end])], output)?;
            if !last && report.is_interrupted() {
                report.progress(READING, computed as u64, computed as u64);
                return Err(Error::Interrupted);
            }
            report.progress(READING, (end - kept) as u64, computed as u64);
        }
        Ok(Prefill {
            computed,
            drawn: drawn.pop(),
        })
    }

    /// Appends a part of its prompt to each sequence, all in one chunk. Each sequence holds whole
    /// pages of prefilled rows, and has room for its part. The outputs are those of the last parts.
    fn read(&mut self, parts: &mut [(&mut Sequence, &[u32])], output: Output) -> Result<Vec<u32>> {
        let rows = parts.iter().flat_map(|(it, tokens)| it.rows(tokens));
        let drawn = self.run(Phase::Prefill, &Vec::from_iter(rows), output)?;
        self.speculation.sequences_have_changed();
        let silent = parts.len() - output.of_a_chunk();
        for (index, (sequence, tokens)) in parts.iter_mut().enumerate() {
            sequence.tokens.extend(*tokens);
            (sequence.prefilled, sequence.drafts) = (sequence.tokens.len(), 0);
            sequence.output = index.checked_sub(silent).map(|row| self.output_row(row));
        }
        Ok(drawn)
    }

    /// Appends `tokens` through the kernels of `phase`, and gives the logits after each.
    pub fn score(
        &mut self,
        sequence: &mut Sequence,
        tokens: &[u32],
        phase: Phase,
    ) -> Result<Vec<f32>> {
        let mut logits = Vec::new();
        for tokens in tokens.chunks(self.backend.max_rows(phase)) {
            if phase == Phase::Decode {
                self.decode(&mut [(sequence, tokens)], Output::Logits)?;
                logits.extend(self.logits()?);
                continue;
            }
            self.check(sequence.tokens.len(), tokens)?;
            self.make_room(sequence, sequence.tokens.len() + tokens.len())?;
            self.runs += 1;
            logits.extend(finite(
                (self.backend).prompt_logits(&Vec::from_iter(sequence.rows(tokens)))?,
            )?);
            self.files.check()?;
            sequence.tokens.extend(tokens);
        }
        Ok(logits)
    }

    /// Appends tokens to each sequence, all in one step. Gives the drawn tokens, if any.
    pub fn decode(
        &mut self,
        batch: &mut [(&mut Sequence, &[u32])],
        output: Output,
    ) -> Result<Vec<u32>> {
        for (sequence, tokens) in batch.iter_mut() {
            let held = sequence.tokens.len();
            self.check(held, tokens)?;
            self.make_room(sequence, held + tokens.len())?;
        }
        let rows: Vec<Row> = batch
            .iter()
            .flat_map(|(sequence, tokens)| sequence.rows(tokens))
            .collect();
        self.keep_blocks_up(batch.iter().map(|it| &*it.0));
        let drawn = self.run(Phase::Decode, &rows, output)?;
        let mut first_row = 0;
        for (sequence, tokens) in batch.iter_mut().filter(|(_, tokens)| !tokens.is_empty()) {
            self.append(sequence, tokens, first_row);
            first_row += tokens.len();
        }
        Ok(drawn)
    }

    /// Gives `sequence` the tokens of its rows in the last step, which start at `first_row`.
    fn append(&self, sequence: &mut Sequence, tokens: &[u32], first_row: usize) {
        sequence.tokens.extend(tokens);
        sequence.output = Some(self.output_row(first_row + tokens.len() - 1));
        sequence.drafts = self.draft.most().min(tokens.len() - 1);
    }

    /// The next step skips the draft blocks, unless one of its `sequences` still uses them.
    fn keep_blocks_up<'a>(&mut self, mut sequences: impl Iterator<Item = &'a Sequence>) {
        if let Some(blocks) = self.backend.draft_blocks() {
            blocks.keep_up(sequences.any(Sequence::has_blocks));
        }
    }

    fn run(&mut self, phase: Phase, rows: &[Row], output: Output) -> Result<Vec<u32>> {
        self.runs += 1;
        let drawn = self.backend.run(phase, rows, output);
        self.files.check().and(drawn)
    }

    fn output_row(&self, row: usize) -> OutputRow {
        let run = self.runs;
        OutputRow { run, row }
    }

    fn make_room(&self, sequence: &mut Sequence, positions: usize) -> Result<()> {
        if sequence.slot.is_none() && self.backend.needs_slots() {
            sequence.slot = Some(self.take_slot(0)?);
        }
        sequence.pages.grow_to(positions)
    }

    /// The logits of the last prefill or decode, one output row after another.
    pub fn logits(&mut self) -> Result<Vec<f32>> {
        finite(self.backend.logits()?)
    }

    /// For rows of [`Self::logits`]. With no queries, it costs nothing.
    pub fn logprobs(&mut self, queries: &[LogprobsQuery]) -> Result<Vec<RowLogprobs>> {
        match queries {
            [] => Ok(Vec::new()),
            _ => self.backend.logprobs(queries),
        }
    }

    /// See [`Backend::take_expert_reads`].
    pub fn take_expert_reads(&mut self) -> Option<ExpertReads> {
        self.backend.take_expert_reads()
    }

    /// Refuses `tokens` unless they can follow `held` others.
    pub fn check(&self, held: usize, tokens: &[u32]) -> Result<()> {
        let (length, context) = (held + tokens.len(), self.context());
        if length > context {
            return Err(Error::Usage(format!(
                "the prompt has {length} tokens, but the context holds {context}; \
                 shorten it or raise --ctx"
            )));
        }
        match tokens.iter().find(|&&t| t as usize >= self.vocabulary) {
            Some(token) => Err(Error::Usage(format!(
                "token {token} is outside the model's vocabulary of {} tokens",
                self.vocabulary
            ))),
            None => Ok(()),
        }
    }
}

fn finite(logits: Vec<f32>) -> Result<Vec<f32>> {
    are_finite(&logits).then_some(logits).ok_or_else(not_finite)
}
