//! Follows a grammar on a thread of its own, so that a step's masks are computed while it runs.

use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::sync::{Mutex, OnceLock, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use crate::sampling::{Mask, Masks};

/// How long a step waits for its masks, and how much longer for each sequence in it.
const PATIENCE: Duration = Duration::from_millis(2);
const PATIENCE_PER_SEQUENCE: Duration = Duration::from_micros(100);

/// Takes the reply's new tokens and some drafts. Gives the mask after those tokens, and then the
/// one after each draft for as long as the drafts are allowed; or else says why there is none.
pub type Rules = Box<dyn FnMut(&[u32], &[u32]) -> Answer + Send>;

type Answer = Result<Vec<Mask>, String>;

pub struct Guide {
    questions: Sender<[Vec<u32>; 2]>,
    answers: Mutex<Receiver<Answer>>,
    /// The reply's tokens since the last question.
    accepted: Vec<u32>,
    deadline: Instant,
    /// `None` if it came too late. All the rows of a step see the same.
    answer: OnceLock<Option<Answer>>,
}

impl Guide {
    /// It starts on the mask of the reply's first token at once.
    pub fn new(mut rules: Rules) -> std::io::Result<Self> {
        let ((questions, asked), (answered, answers)) = (channel::<[Vec<u32>; 2]>(), channel());
        thread::Builder::new().spawn(move || {
            (asked.iter()).try_for_each(|[tokens, drafts]| answered.send(rules(&tokens, &drafts)))
        })?;
        let mut guide = Self {
            questions,
            answers: Mutex::new(answers),
            accepted: Vec::new(),
            deadline: Instant::now(),
            answer: OnceLock::new(),
        };
        guide.ask(&[]);
        Ok(guide)
    }

    pub fn accept(&mut self, token: u32) {
        self.accepted.push(token);
    }

    /// The last question must have been answered.
    pub(super) fn ask(&mut self, drafts: &[u32]) {
        let question = [std::mem::take(&mut self.accepted), drafts.to_vec()];
        self.questions.send(question).ok();
        self.answer = OnceLock::new();
    }

    /// Starts the wait of a step of so many sequences. With none, nothing is waited for.
    pub(super) fn start_waiting(&mut self, sequences: usize) {
        let patience = match sequences {
            0 => Duration::ZERO,
            _ => PATIENCE + PATIENCE_PER_SEQUENCE * sequences as u32,
        };
        self.deadline = Instant::now() + patience;
        if let Some(None) = self.answer.get() {
            self.answer = OnceLock::new();
        }
    }

    /// `None` if the wait has ended without one.
    pub(super) fn answer(&self) -> Option<&Answer> {
        let wait = || {
            let answers = self.answers.lock().unwrap_or_else(PoisonError::into_inner);
            match answers.recv_timeout(self.deadline.saturating_duration_since(Instant::now())) {
                Ok(answer) => Some(answer),
                Err(RecvTimeoutError::Timeout) => None,
                Err(RecvTimeoutError::Disconnected) => Some(Err("its parser has ended".into())),
            }
        };
        self.answer.get_or_init(wait).as_ref()
    }

    /// Whether what was drawn in this step follows the rules.
    pub(super) fn has_masked(&self) -> bool {
        matches!(self.answer(), Some(Ok(_)))
    }
}

impl Masks for Guide {
    fn after(&self, drafts: usize) -> Option<&Mask> {
        self.answer()?.as_ref().ok()?.get(drafts)
    }
}
