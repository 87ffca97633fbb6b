//! Parts a reply in which marks set reasoning and calls off from the content.

use std::mem;
use std::sync::Arc;

use super::{Piece, Starts, Then, Thinking, starts};
use crate::text::calls::Call;
use crate::text::calls::reader::CallReader;
use crate::text::calls::signature::ToolSignature;
use crate::text::syntax::{CallSyntax, Marks, OPEN_CALL, OPEN_FUNCTION, ReplySyntax};

/// A closing tag may stand inside an argument, so this many are tried as a call's end.
const MOST_CLOSERS: usize = 64;

#[derive(Clone, Copy, PartialEq)]
enum Section {
    BeforeReasoning,
    Reasoning,
    Content,
}

/// The search for the end of the call that the pending text starts with.
#[derive(Clone, Copy, Default)]
struct Search {
    /// The bytes that hold no closing tag but those tried.
    searched: usize,
    tried: usize,
}

#[derive(Clone)]
pub(super) struct InlineParser {
    thought: Marks,
    /// `None` if no tools are offered.
    reader: Option<Arc<CallReader>>,
    section: Section,
    search: Option<Search>,
    pending: String,
    /// White space after a marker is layout, and not text.
    after_marker: bool,
    /// Calls that end the reasoning so far, and their text. They count only if nothing follows them:
    /// otherwise the model was just thinking of them.
    considered: (Vec<Call>, String),
    has_content: bool,
    has_called: bool,
    ended: bool,
    pieces: Vec<Piece>,
}

impl InlineParser {
    pub fn new(thinking: Thinking, syntax: ReplySyntax, tools: Vec<ToolSignature>) -> Self {
        let (thought, syntax) = (syntax.thought, syntax.calls);
        Self {
            thought,
            reader: (!tools.is_empty()).then(|| Arc::new(CallReader { syntax, tools })),
            section: match thinking {
                Thinking::No => Section::Content,
                Thinking::Maybe => Section::BeforeReasoning,
                Thinking::Begun => Section::Reasoning,
            },
            search: None,
            pending: String::new(),
            after_marker: thinking == Thinking::Begun,
            considered: Default::default(),
            has_content: false,
            has_called: false,
            ended: false,
            pieces: Vec::new(),
        }
    }

    pub fn is_reasoning(&self) -> bool {
        self.section == Section::Reasoning && self.search.is_none()
    }

    pub fn take(&mut self, text: &str, then: Then) -> Vec<Piece> {
        self.pending += text;
        self.ended = then != Then::More;
        while self.advance() {}
        match then {
            Then::More => {}
            Then::End => (self.pieces).extend(self.considered.0.drain(..).map(Piece::Call)),
            Then::Cut => self.drop_considered(),
        }
        mem::take(&mut self.pieces)
    }

    /// False if that takes more text.
    fn advance(&mut self) -> bool {
        if self.after_marker {
            self.pending = self.pending.trim_start().into();
            self.after_marker = self.pending.is_empty();
        }
        if let Some(search) = self.search.take() {
            return self.find_end_of_call(search);
        }
        if self.section != Section::BeforeReasoning {
            return self.emit_until_marker();
        }
        match starts(&self.pending, &[self.thought.open]) {
            Starts::Yes => self.enter(Section::Reasoning, self.thought.open),
            Starts::Maybe if !self.ended => return false,
            _ => self.section = Section::Content,
        }
        true
    }

    fn enter(&mut self, section: Section, marker: &str) {
        self.pending = self.pending.trim_start()[marker.len()..].into();
        (self.section, self.after_marker) = (section, true);
    }

    /// Emits what is known to come before the next marker and the white space that leads to it.
    /// Tells whether the marker has come.
    fn emit_until_marker(&mut self) -> bool {
        if self.section == Section::Content && self.reader.is_none() {
            self.emit(self.pending.len());
            return false;
        }
        let least = if self.ended {
            Starts::Yes
        } else {
            Starts::Maybe
        };
        let first_word = self.pending.len() - self.pending.trim_start().len();
        let marker = (self.pending.match_indices(['<', '{', '[']))
            .map(|(at, _)| {
                (
                    at,
                    self.starts_marker(&self.pending[at..], at == first_word),
                )
            })
            .find(|&(_, starts)| starts >= least);
        let Some((at, starts)) = marker else {
            let follows_call = self.has_called || !self.considered.0.is_empty();
            let length = self.pending.trim_end().len();
            match self.ended && (length > 0 || !follows_call) {
                true => self.emit(self.pending.len()),
                false => self.emit(length),
            }
            return false;
        };
        self.emit(self.pending[..at].trim_end().len());
        match starts {
            Starts::Yes if self.pending.trim_start().starts_with(self.thought.close) => {
                self.enter(Section::Content, self.thought.close);
            }
            Starts::Yes => self.search = Some(Search::default()),
            _ => return false,
        }
        true
    }

    /// Whether `text` starts a call, or the end of the reasoning. `is_first` says that only white
    /// space is pending before it.
    fn starts_marker(&self, text: &str, is_first: bool) -> Starts {
        let is_reasoning = self.section == Section::Reasoning;
        let mut best = match is_reasoning {
            true => starts(text, &[self.thought.close]),
            false => Starts::No,
        };
        let Some(reader) = &self.reader else {
            return best;
        };
        for opener in [Some(OPEN_CALL), reader.syntax.opener()]
            .into_iter()
            .flatten()
        {
            let each = ["{", "[", OPEN_FUNCTION].map(|body| starts(text, &[opener, body]));
            best = each.into_iter().fold(best, Starts::max);
        }
        // Any other start takes the name of a tool.
        let mut named = |head: &[&str], quote: &str| {
            if starts(text, head) != Starts::No {
                let each = (reader.tools.iter())
                    .map(|tool| starts(text, &[head, &[&tool.name, quote]].concat()));
                best = each.fold(best, Starts::max);
            }
        };
        named(&[OPEN_FUNCTION], ">");
        match (reader.syntax, reader.syntax.opener()) {
            (CallSyntax::Tags(tags), _) => {
                named(&[tags.block.open, tags.name.open], tags.name.close)
            }
            (CallSyntax::Invocations(it), _) => {
                named(&[it.block.open, it.list.open, it.name.open], "")
            }
            (CallSyntax::Named, Some(opener)) => named(&[opener], "["),
            _ => {}
        }
        let opens_content = !is_reasoning && is_first && !self.has_content;
        if !is_reasoning {
            named(&["{", "\"name\"", ":", "\""], "\"");
        }
        if opens_content {
            named(&["[", "{", "\"name\"", ":", "\""], "\"");
        }
        if opens_content && reader.syntax == CallSyntax::Bare && text.starts_with('{') {
            best = Starts::Yes;
        }
        best
    }

    /// Tries each closing tag until the text before it is a call. False if that takes more text.
    fn find_end_of_call(&mut self, mut search: Search) -> bool {
        let reader = Arc::clone(self.reader.as_ref().expect("only tools start a search"));
        let is_reasoning = self.section == Section::Reasoning;
        // In the midst of prose, JSON is more often an example than a call.
        let is_doubtful = self.has_content && self.pending.trim_start().starts_with('{');
        let closer = reader.syntax.closer();
        let ends: &[&str] = match (is_reasoning, is_doubtful) {
            (true, _) => &[closer, self.thought.close],
            (_, true) => &[closer, OPEN_CALL],
            _ => &[closer],
        };
        let first_end = |pending: &str| match find_any(pending, 0, ends) {
            Some((at, tag)) if tag == closer => at + closer.len(),
            Some((at, _)) => pending[..at].trim_end().len(),
            None => pending.len(),
        };
        let calls = loop {
            match find_any(&self.pending, search.searched, ends) {
                Some((at, tag)) if tag == closer => {
                    (search.searched, search.tried) = (at + closer.len(), search.tried + 1);
                    let calls = reader.read_closed(&self.pending[..at]);
                    let is_last = is_reasoning || is_doubtful || search.tried == MOST_CLOSERS;
                    if calls.is_some() || is_last {
                        break calls.map(|calls| (calls, search.searched));
                    }
                }
                None if !self.ended => {
                    let unsearched = self.pending.len().saturating_sub(closer.len());
                    let unsearched = self.pending.floor_char_boundary(unsearched);
                    search.searched = search.searched.max(unsearched);
                    self.search = Some(search);
                    return false;
                }
                _ if is_doubtful => break None,
                Some((at, _)) => break reader.read_unclosed(self.pending[..at].trim_end()),
                None => break reader.read_unclosed(&self.pending),
            }
        };
        match calls {
            None => self.emit(first_end(&self.pending)),
            Some((calls, length)) if is_reasoning => {
                self.considered.0.extend(calls);
                self.considered.1.extend(self.pending.drain(..length));
            }
            Some((calls, length)) => {
                self.drop_considered();
                self.pending.drain(..length);
                self.pieces.extend(calls.into_iter().map(Piece::Call));
                self.has_called = true;
            }
        }
        true
    }

    fn emit(&mut self, length: usize) {
        if length == 0 {
            return;
        }
        self.drop_considered();
        let text = self.pending.drain(..length).collect();
        self.has_content |= self.section == Section::Content;
        self.pieces.push(match self.section {
            Section::Content => Piece::Content(text),
            _ => Piece::Reasoning(text),
        });
    }

    fn drop_considered(&mut self) {
        let (calls, text) = mem::take(&mut self.considered);
        if !calls.is_empty() {
            self.pieces.push(Piece::Reasoning(text));
        }
    }
}

/// The first of `tags` from the byte `from` on, and where it starts.
fn find_any<'t>(text: &str, from: usize, tags: &[&'t str]) -> Option<(usize, &'t str)> {
    text[from..].match_indices(['<', '[']).find_map(|(at, _)| {
        let tag = tags
            .iter()
            .find(|&tag| text[from + at..].starts_with(tag))?;
        Some((from + at, *tag))
    })
}
