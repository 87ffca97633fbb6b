//! Stop strings, which may span any number of tokens.

use std::mem;

#[derive(Clone)]
pub struct StopStrings {
    strings: Vec<String>,
    /// What could still turn out to be the start of one.
    held: String,
}

impl StopStrings {
    pub fn new(mut strings: Vec<String>) -> Self {
        strings.retain(|string| !string.is_empty());
        Self {
            strings,
            held: String::new(),
        }
    }

    /// The text that is now known to come before any stop string, and the one that was met.
    pub fn push(&mut self, text: &str) -> (String, Option<String>) {
        let mut text = mem::take(&mut self.held) + text;
        let found = (self.strings.iter()).filter_map(|string| Some((text.find(string)?, string)));
        // The first to be complete wins, so that the result does not depend on where tokens end.
        if let Some((at, string)) = found.min_by_key(|&(at, string)| (at + string.len(), at)) {
            text.truncate(at);
            return (text, Some(string.clone()));
        }
        let doubts = self.strings.iter().map(|it| start_of_doubt(&text, it));
        self.held = text.split_off(doubts.min().unwrap_or(text.len()));
        (text, None)
    }

    /// What was held back, once no more can follow.
    pub fn flush(&mut self) -> String {
        mem::take(&mut self.held)
    }
}

/// Where the longest end of `text` begins that more text could make into `marker`.
fn start_of_doubt(text: &str, marker: &str) -> usize {
    let first = text.len().saturating_sub(marker.len());
    let could_grow = |&at: &usize| text.get(at..).is_some_and(|end| marker.starts_with(end));
    (first..text.len()).find(could_grow).unwrap_or(text.len())
}
