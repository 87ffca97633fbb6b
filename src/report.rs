//! How slow or surprising work reaches the user. Only the command line prints.

pub trait Report: Sync {
    /// One line that the user should see, such as a fallback or a download.
    fn note(&self, message: &str);

    /// `done` of `total` units of `task` are finished. The task ends when they are equal.
    fn progress(&self, task: &str, done: u64, total: u64);

    /// Whether the user wants the work at hand to stop.
    fn is_interrupted(&self) -> bool {
        false
    }
}

/// Says nothing.
pub struct Silent;

impl Report for Silent {
    fn note(&self, _: &str) {}
    fn progress(&self, _: &str, _: u64, _: u64) {}
}

/// For a part of a task that has its own progress.
pub struct OnlyNotes<'a>(pub &'a dyn Report);

impl Report for OnlyNotes<'_> {
    fn note(&self, message: &str) {
        self.0.note(message);
    }

    fn progress(&self, _: &str, _: u64, _: u64) {}
}

/// "1 kernel", or "2 kernels".
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
