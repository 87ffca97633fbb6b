//! Who gets the pool's pages. A job starts when its whole prompt fits, and takes more as its answer
//! grows. When they run short, the prefix cache gives way, and then the newest job goes to the host.
//! The pool holds a whole context, so the oldest job can always go on.

use std::collections::HashSet;

use super::{Running, Scheduler, Status};
use crate::backend::PAGE;
use crate::engine::prefixes::Start;
use crate::engine::{Event, Guide, Job, Swapped};
use crate::error::Result;
use crate::host::free_host_bytes;

impl Running {
    /// The positions that it needs pages for, to read its prompt or to decode one token.
    fn positions(&self) -> usize {
        let next = usize::from(matches!(self.status, Status::Decode(_)));
        (self.job.prompt.len()).max(self.sequence.tokens.len() + next)
    }

    fn pages_lacking(&self, positions: usize) -> usize {
        (positions.div_ceil(PAGE)).saturating_sub(self.sequence.pages.pages().len())
    }
}

impl Scheduler {
    /// Brings back swapped jobs and then starts waiting ones, oldest first, while they fit.
    pub(super) fn admit(&mut self) -> Result<()> {
        while !self.is_full {
            if let Some(index) = self.running.iter().position(|it| it.swapped.is_some()) {
                self.is_full = !self.has_room(self.running[index].positions(), &[]);
                if !self.is_full {
                    self.swap_in(index)?;
                }
            } else if self.running.len() < self.parallel()
                && let Some(job) = self.waiting.pop_front()
            {
                let reused = if job.scores_prompt {
                    &[]
                } else {
                    &job.prompt[..]
                };
                self.is_full = !self.has_room(job.prompt.len(), reused);
                match self.is_full {
                    true => self.waiting.push_front(job),
                    false => self.start(job)?,
                }
            } else {
                break;
            }
        }
        Ok(())
    }

    /// Whether one more job with these positions leaves each of the others a page to grow by.
    /// What it finds of `prompt` in the pages of those takes no room.
    fn has_room(&self, positions: usize, prompt: &[u32]) -> bool {
        let others = self.running.iter().filter(|it| it.swapped.is_none());
        let (count, pages) = (others.clone().count(), positions.div_ceil(PAGE));
        if count == 0 || pages + count <= self.engine.free_pages() {
            return true;
        }
        let active = HashSet::<&u32>::from_iter(others.flat_map(|it| it.sequence.pages.pages()));
        let found = self.prefixes.pages_for(prompt).iter();
        let shared = found.filter(|page| active.contains(page)).count();
        active.len() + count + pages - shared <= self.engine.room.pages
    }

    fn start(&mut self, mut job: Job) -> Result<()> {
        let guide = match job.rules.take().map(Guide::new).transpose() {
            Ok(guide) => guide,
            Err(cause) => {
                let message = format!("no thread could be started for the grammar: {cause}");
                (job.tell)(Event::Failed(message));
                return Ok(());
            }
        };
        self.prefixes.free_slot(&self.engine);
        let Start { sequence, marks } = match job.scores_prompt {
            true => Start {
                sequence: self.engine.sequence_for(job.prompt.len()),
                marks: Vec::new(),
            },
            false => (self.prefixes).start(&mut self.engine, &job.prompt, &self.stop_tokens)?,
        };
        let cached = sequence.prefilled;
        self.totals.prompt_tokens += job.prompt.len();
        self.totals.cached_tokens += cached;
        (job.tell)(Event::Started { cached });
        self.running.push(Running {
            allowance: job.limit.unwrap_or(usize::MAX),
            job,
            sequence,
            guide,
            status: Status::Prefill,
            marks,
            swapped: None,
        });
        self.give_pages(self.running.len() - 1)
    }

    fn give_pages(&mut self, index: usize) -> Result<()> {
        let running = &mut self.running[index];
        let positions = running.positions();
        (self.prefixes).free(&self.engine, running.pages_lacking(positions));
        self.engine.make_room(&mut running.sequence, positions)
    }

    fn swap_in(&mut self, index: usize) -> Result<()> {
        self.give_pages(index)?;
        let running = &mut self.running[index];
        let swapped = running.swapped.take();
        swapped.map_or(Ok(()), |it| self.engine.swap_in(&mut running.sequence, it))
    }

    /// Frees the pages that the next step needs and, from the cache alone, those for its drafts.
    pub(super) fn clear_room_for_step(&mut self) -> Result<()> {
        let (context, drafts) = (self.engine.context(), self.engine.draft.most());
        loop {
            let lacking = |drafts: usize| -> usize {
                let decoding = self.running.iter().filter(|it| it.next_token().is_some());
                (decoding.map(|it| it.pages_lacking(context.min(it.positions() + drafts)))).sum()
            };
            let (needed, wanted) = (lacking(0), lacking(drafts));
            self.prefixes.free(&self.engine, wanted);
            let newest = self.running.iter().rposition(|it| it.swapped.is_none());
            match newest {
                Some(index) if self.engine.free_pages() < needed => self.swap_out(index)?,
                _ => return Ok(()),
            }
        }
    }

    /// Has a job that became long with `token` read all its text again, as soon as there is room.
    pub(super) fn read_again(&mut self, index: usize, token: u32) {
        let running = &mut self.running[index];
        running.job.prompt = [&running.sequence.tokens[..], &[token]].concat();
        running.job.scores_prompt = false;
        running.sequence.start_again(running.job.prompt.len());
        running.marks.clear();
        (running.status, running.swapped) = (Status::Prefill, Some(Swapped::default()));
        self.is_full = false;
    }

    fn swap_out(&mut self, index: usize) -> Result<()> {
        let running = &mut self.running[index];
        let bytes = self.engine.swap_bytes(&running.sequence);
        if free_host_bytes().is_some_and(|free| bytes > free / 2) {
            (self.running.remove(index).job.tell)(Event::Failed(
                "the KV cache is full, and the host lacks the memory to set this request aside; \
                 try again, or start the server with a lower --parallel"
                    .into(),
            ));
            return Ok(());
        }
        running.swapped = Some(self.engine.swap_out(&mut running.sequence)?);
        self.totals.swaps += 1;
        self.is_full = true;
        Ok(())
    }
}
