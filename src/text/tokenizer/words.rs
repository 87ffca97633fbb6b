//! Cuts text into words in linear time.
//!
//! The split patterns of byte-level BPE end in a look-ahead. The backtracking matcher of the
//! `tokenizers` crate gives up on a long run of one character, and leaves the rest of the text
//! uncut. Here the look-ahead is done by hand, so that a finite automaton can match the rest.

use regex_automata::Input;
use regex_automata::meta::Regex;
use serde::Deserialize;
use tokenizers::pattern::Pattern;
use tokenizers::pre_tokenizers::PreTokenizerWrapper;
use tokenizers::pre_tokenizers::split::SplitPattern;
use tokenizers::{Offsets, PreTokenizedString, PreTokenizer, SplitDelimiterBehavior};

pub(super) const GPT2: &str =
    r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";

/// White space, less its last character if that can open the next word.
const SPACES: &str = r"|\s+(?!\S)|\s+";

/// Does what the pre-tokenizer that it was made from does.
#[derive(Deserialize)]
#[serde(from = "PreTokenizerWrapper")]
pub struct Splitter(Vec<Step>);

enum Step {
    Words(Words),
    Library(PreTokenizerWrapper),
}

impl From<PreTokenizerWrapper> for Splitter {
    fn from(original: PreTokenizerWrapper) -> Self {
        let words = |pattern| Words::new(pattern).map(Step::Words);
        let steps = match &original {
            PreTokenizerWrapper::Sequence(steps) => {
                let steps = steps.as_ref().iter().cloned();
                Some(steps.flat_map(|step| Self::from(step).0).collect())
            }
            PreTokenizerWrapper::Split(split)
                if split.behavior == SplitDelimiterBehavior::Isolated && !split.invert =>
            {
                match &split.pattern {
                    SplitPattern::Regex(pattern) => words(pattern).map(|step| vec![step]),
                    SplitPattern::String(_) => None,
                }
            }
            PreTokenizerWrapper::ByteLevel(bytes) if bytes.use_regex && !bytes.add_prefix_space => {
                words(GPT2).map(|step| vec![step, Step::Library(bytes.use_regex(false).into())])
            }
            _ => None,
        };
        Self(steps.unwrap_or_else(|| vec![Step::Library(original)]))
    }
}

impl PreTokenizer for Splitter {
    fn pre_tokenize(&self, text: &mut PreTokenizedString) -> tokenizers::Result<()> {
        self.0.iter().try_for_each(|step| match step {
            Step::Words(words) => {
                text.split(|_, piece| piece.split(words, SplitDelimiterBehavior::Isolated))
            }
            Step::Library(step) => step.pre_tokenize(text),
        })
    }
}

/// Pattern 0 is all that comes before [`SPACES`], and pattern 1 is any white space.
struct Words(Regex);

impl Words {
    /// `None` for a pattern that has no such ending, or needs backtracking elsewhere.
    fn new(pattern: &str) -> Option<Self> {
        let rest = pattern.strip_suffix(SPACES)?;
        // To an automaton's parser, a possessive quantifier looks like two plain ones.
        let is_possessive = ["?+", "*+", "++"].iter().any(|mark| rest.contains(mark));
        let regex = Regex::new_many(&[rest, r"\s+"]).ok()?;
        (!is_possessive).then_some(Self(regex))
    }
}

impl Pattern for &Words {
    fn find_matches(&self, text: &str) -> tokenizers::Result<Vec<(Offsets, bool)>> {
        let mut pieces = Vec::new();
        let mut done = 0;
        while let Some(found) = self.0.search(&Input::new(text).range(done..)) {
            let (start, mut end) = (found.start(), found.end());
            if found.is_empty() {
                return Err("the split pattern matches empty text".into());
            }
            if found.pattern().as_usize() == 1
                && end < text.len()
                && let Some((last @ 1.., _)) = text[start..end].char_indices().next_back()
            {
                end = start + last;
            }
            if done < start {
                pieces.push(((done, start), false));
            }
            pieces.push(((start, end), true));
            done = end;
        }
        if done < text.len() || pieces.is_empty() {
            pieces.push(((done, text.len()), false));
        }
        Ok(pieces)
    }
}
