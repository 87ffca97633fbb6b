//! Parts a reply that is a row of messages, each with a header: see [`Channels`].

use std::mem;
use std::sync::Arc;

use super::{Piece, Starts, Then, Thinking, starts};
use crate::text::calls::Call;
use crate::text::calls::reader::CallReader;
use crate::text::calls::signature::ToolSignature;
use crate::text::syntax::{CallSyntax, Channels, END_OF_HEADER, NEXT_MESSAGE};

/// Text that is still no header at this length is content.
const LONGEST_HEADER: usize = 1024;
const RECIPIENT: &str = "to=";

#[derive(Clone, PartialEq)]
enum Section {
    Header,
    Reasoning,
    Content,
    /// To the function of this name.
    Call(String),
}

#[derive(Clone)]
pub(super) struct ChannelParser {
    channels: &'static Channels,
    reader: Arc<CallReader>,
    section: Section,
    pending: String,
    /// The bytes of `pending` in which no marker starts.
    searched: usize,
    /// Whether this message has given text, and whether any has given reasoning and content.
    has_text: bool,
    has_reasoning: bool,
    has_content: bool,
    pieces: Vec<Piece>,
}

impl ChannelParser {
    pub fn new(thinking: Thinking, channels: &'static Channels, tools: Vec<ToolSignature>) -> Self {
        let syntax = channels.tags.map_or(CallSyntax::Json, CallSyntax::Tags);
        Self {
            channels,
            reader: Arc::new(CallReader { syntax, tools }),
            section: match thinking {
                Thinking::No => Section::Content,
                Thinking::Maybe => Section::Header,
                Thinking::Begun => Section::Reasoning,
            },
            pending: String::new(),
            searched: 0,
            has_text: false,
            has_reasoning: false,
            has_content: false,
            pieces: Vec::new(),
        }
    }

    pub fn is_reasoning(&self) -> bool {
        self.section == Section::Reasoning && self.pending.is_empty()
    }

    pub fn take(&mut self, text: &str, then: Then) -> Vec<Piece> {
        self.pending += text;
        while match self.section {
            Section::Header => self.read_header(then),
            _ => self.read_body(then),
        } {}
        mem::take(&mut self.pieces)
    }

    /// False if that takes more text.
    fn read_header(&mut self, then: Then) -> bool {
        let text = &self.pending[..self.pending.floor_char_boundary(LONGEST_HEADER)];
        let looks_like_one = starts(text, &["<|"]).max(starts(text, &[RECIPIENT]));
        let (section, length) = match text.split_once(END_OF_HEADER) {
            Some((header, _)) if looks_like_one == Starts::Yes => {
                (self.section_of(header), header.len() + END_OF_HEADER.len())
            }
            _ if looks_like_one == Starts::No || self.pending.len() > LONGEST_HEADER => {
                (Section::Content, self.start_length())
            }
            _ if then == Then::End => (Section::Content, self.start_length()),
            _ => return false,
        };
        self.pending.drain(..length);
        (self.section, self.searched, self.has_text) = (section, 0, false);
        true
    }

    /// Of the start of a message, if the pending text has one.
    fn start_length(&self) -> usize {
        usize::from(self.pending.starts_with(NEXT_MESSAGE)) * NEXT_MESSAGE.len()
    }

    fn section_of(&self, header: &str) -> Section {
        let spaced = header.replace("<|", " <|");
        let (mut section, reasoning) = (Section::Content, self.channels.reasoning);
        for word in spaced.split_whitespace() {
            match word.strip_prefix(RECIPIENT) {
                _ if word == reasoning => section = Section::Reasoning,
                None | Some("user" | "assistant") => {}
                Some(name) => {
                    let name = name.strip_prefix(self.channels.namespace).unwrap_or(name);
                    return Section::Call(name.into());
                }
            }
        }
        section
    }

    /// Passes on what is known to come before the message's end, and tells whether that has come.
    fn read_body(&mut self, then: Then) -> bool {
        let least = match then {
            Then::More => Starts::Maybe,
            Then::End | Then::Cut => Starts::Yes,
        };
        let end = self.channels.end;
        let mut places = self.pending[self.searched..].match_indices('<');
        let marker = places.find_map(|(at, _)| {
            let rest = &self.pending[self.searched + at..];
            let starts = starts(rest, &[end]).max(starts(rest, &[NEXT_MESSAGE]));
            (starts >= least).then_some((self.searched + at, starts))
        });
        let (length, starts) = marker.unwrap_or((self.pending.len(), Starts::No));
        let is_whole = starts == Starts::Yes || then != Then::More;
        if matches!(self.section, Section::Call(_)) && !is_whole {
            self.searched = length;
            return false;
        }
        let body: String = self.pending.drain(..length).collect();
        self.searched = 0;
        match self.calls(&body) {
            Some(calls) => self.pieces.extend(calls.into_iter().map(Piece::Call)),
            None => self.emit(body),
        }
        if starts == Starts::Yes {
            self.pending
                .drain(..usize::from(self.pending.starts_with(end)) * end.len());
            self.section = Section::Header;
        }
        starts == Starts::Yes
    }

    fn calls(&self, body: &str) -> Option<Vec<Call>> {
        let Section::Call(name) = &self.section else {
            return None;
        };
        match self.channels.tags {
            Some(tags) => {
                (self.reader).read_closed(body.trim_end().strip_suffix(tags.block.close)?)
            }
            None => Some(vec![self.reader.read_arguments(name, body)?]),
        }
    }

    /// An empty line parts it from the last message of its kind.
    fn emit(&mut self, mut text: String) {
        if text.is_empty() {
            return;
        }
        let (has_come, piece): (_, fn(String) -> Piece) = match self.section {
            Section::Reasoning => (&mut self.has_reasoning, Piece::Reasoning),
            _ => (&mut self.has_content, Piece::Content),
        };
        if mem::replace(has_come, true) & !mem::replace(&mut self.has_text, true) {
            text.insert_str(0, "\n\n");
        }
        self.pieces.push(piece(text));
    }
}
