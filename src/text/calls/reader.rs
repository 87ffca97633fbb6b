//! Finds the calls in a stretch of a reply, whichever syntax they are in.

use super::json_call::{self, leading_json};
use super::signature::ToolSignature;
use super::{Call, invocation, tag_call, xml_call};
use crate::text::syntax::{
    CLOSE_CALL, CLOSE_FUNCTION, CLOSE_PARAMETER, CallSyntax, MISTRAL_ARGUMENTS, MISTRAL_ID,
    OPEN_CALL, OPEN_FUNCTION,
};

/// Reads calls in its own syntax, and in JSON and XML, since a model that was taught one slips into those.
#[derive(Clone)]
pub struct CallReader {
    pub syntax: CallSyntax,
    pub tools: Vec<ToolSignature>,
}

impl CallReader {
    /// The calls in `text`, if it holds nothing else. A closing tag follows it.
    pub fn read_closed(&self, text: &str) -> Option<Vec<Call>> {
        let (calls, rest) = self.read(text, true)?;
        rest.trim().is_empty().then_some(calls)
    }

    /// The calls that `text` starts with, and the length of their text. No closing tag follows it.
    pub fn read_unclosed(&self, text: &str) -> Option<(Vec<Call>, usize)> {
        let (calls, rest) = self.read(text, false)?;
        if [CLOSE_CALL, self.syntax.closer()]
            .iter()
            .any(|it| it.starts_with(rest.trim()))
        {
            return Some((calls, text.len()));
        }
        // Anything but a line of prose may be the rest of a call that seemed to end early.
        let is_prose = rest.starts_with('\n')
            && rest.trim_start().starts_with(char::is_alphabetic)
            && !rest.contains(CLOSE_PARAMETER)
            && !rest.contains(CLOSE_FUNCTION);
        let is_marked = !text.trim_start().starts_with(['{', '[']);
        (is_prose && is_marked).then_some((calls, text.len() - rest.len()))
    }

    /// The call of `name`, if `text` holds its arguments in JSON and nothing else.
    pub fn read_arguments(&self, name: &str, text: &str) -> Option<Call> {
        let (call, rest) = json_call::with_arguments(name, text, &self.tools)?;
        rest.trim().is_empty().then_some(call)
    }

    /// At least one call, and the text after the last.
    fn read<'a>(&self, text: &'a str, closed: bool) -> Option<(Vec<Call>, &'a str)> {
        let (mut calls, mut rest) = (Vec::new(), text);
        loop {
            let next = rest.trim_start_matches(|it: char| it.is_whitespace() || it == ';');
            let mut openers = [Some(OPEN_CALL), self.syntax.opener()]
                .into_iter()
                .flatten();
            let opened = openers.find_map(|opener| next.strip_prefix(opener));
            let next = opened.map_or(next, str::trim_start);
            let one = |(call, after)| (vec![call], after);
            let own = match self.syntax {
                CallSyntax::Tags(tags) if opened.is_some() || !tags.name.open.is_empty() => {
                    tag_call::read(next, tags, &self.tools, closed).map(one)
                }
                CallSyntax::Named if opened.is_some() => self.named_call(next).map(one),
                CallSyntax::Invocations(it) if opened.is_some() || !it.name.open.is_empty() => {
                    invocation::read(next, it, &self.tools)
                }
                _ => None,
            };
            if let Some((own, after)) = own {
                calls.extend(own);
                rest = after;
            } else if next.starts_with(OPEN_FUNCTION) {
                let (call, after) = xml_call::read(next, &self.tools, closed)?;
                calls.push(call);
                rest = after;
            } else if next.starts_with(['{', '[']) {
                let is_marked = opened.is_some() || closed || self.syntax == CallSyntax::Bare;
                let (json, after) = leading_json(next)?;
                calls.extend(json_call::read(&json, is_marked, &self.tools)?);
                rest = after;
            } else {
                return (!calls.is_empty()).then_some((calls, rest));
            }
        }
    }

    fn named_call<'a>(&self, text: &'a str) -> Option<(Call, &'a str)> {
        let (name, mut rest) = text.split_at(text.find('[')?);
        if let Some(id) = rest.strip_prefix(MISTRAL_ID) {
            rest = id.trim_start_matches(char::is_alphanumeric);
        }
        let arguments = rest.strip_prefix(MISTRAL_ARGUMENTS)?;
        json_call::with_arguments(name.trim(), arguments, &self.tools)
    }
}
