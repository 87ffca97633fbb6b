//! How each family cuts text into words before byte-level BPE. A GGUF only names its family.

use tokenizers::SplitDelimiterBehavior;
use tokenizers::pre_tokenizers::PreTokenizerWrapper;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::sequence::Sequence;
use tokenizers::pre_tokenizers::split::{Split, SplitPattern};

use super::words::{GPT2, Splitter};
use crate::error::{Error, Result};

pub struct Family {
    /// Values of `tokenizer.ggml.pre`.
    pub names: &'static [&'static str],
    /// Each cuts the pieces that the one before has left.
    patterns: &'static [&'static str],
    /// A word that is in the vocabulary is one token, whatever the merges would make of it.
    pub whole_words: bool,
    /// Text is first put in Unicode's composed form, NFC.
    pub composes: bool,
    /// For files that do not say.
    pub adds_bos: bool,
}

const LLAMA3: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}",
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const QWEN2: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}",
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
/// As [`QWEN2`], but combining marks stay with their letters.
const QWEN35: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}",
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
/// Digits, then Han and kana, then words.
const DEEPSEEK3: &[&str] = &[
    r"\p{N}{1,3}",
    "[\u{4E00}-\u{9FA5}\u{3040}-\u{30FF}]+",
    concat!(
        r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+",
        r"| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    ),
];
const DEEPSEEK_CODER: &[&str] = &[
    r"[\r\n]",
    r"\s?\p{L}+",
    r"\s?\p{P}+",
    "[\u{800}-\u{9FA5}\u{AC00}-\u{D7FF}]+",
    r"\p{N}",
];

/// Letters that have a case, then punctuation of both widths.
const DEEPSEEK_LLM: &[&str] = &[
    r"[\r\n]",
    r"\s?[\p{Lu}\p{Ll}\p{Lt}]+",
    "\\s?[!-/:-~\u{FF01}-\u{FF0F}\u{FF1A}-\u{FF5E}\u{2018}-\u{201F}\u{3000}-\u{3002}]+",
    r"\s+$",
    "[\u{800}-\u{9FA5}\u{AC00}-\u{D7FF}]+",
    r"\p{N}+",
];

/// A word ends where a capital follows a small letter. `$ending` may close it.
macro_rules! by_case {
    ($ending:literal, $digits:literal) => {
        concat!(
            r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+",
            $ending,
            r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*",
            $ending,
            "|",
            $digits,
            r"| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
        )
    };
}
const GPT4O: &str = by_case!("(?i:'s|'t|'re|'ve|'m|'ll|'d)?", r"\p{N}{1,3}");
const TEKKEN: &str = by_case!("", r"\p{N}");

pub const FAMILIES: &[Family] = &[
    Family::new(&["gpt-2", "phi-2", "mellum", "roberta-bpe"], &[GPT2]),
    Family::new(&["smollm", "refact", "starcoder"], &[r"\p{N}", GPT2]),
    Family::new(&["qwen2", "deepseek-r1-qwen"], &[QWEN2]).composing(),
    Family::new(&["qwen35"], &[QWEN35]).composing(),
    Family::new(&["laguna"], &[r"\n+", QWEN2]),
    Family::new(&["gpt-4o", "llama4", "minimax-m2"], &[GPT4O]),
    Family::new(&["deepseek-coder"], DEEPSEEK_CODER),
    Family::new(&["deepseek-llm"], DEEPSEEK_LLM),
    Family::new(&["deepseek-v3"], DEEPSEEK3),
    Family::new(&["dbrx", "smaug-bpe", "chatglm-bpe"], &[LLAMA3]),
    Family::new(&["glm4", "glm5"], &[LLAMA3]).with_whole_words(),
    Family::new(
        &["llama-bpe", "llama3", "llama-v3", "falcon3", "lfm2"],
        &[LLAMA3],
    )
    .with_whole_words()
    .with_bos(),
    Family::new(&["tekken", "pixtral"], &[TEKKEN])
        .with_whole_words()
        .with_bos(),
];

impl Family {
    const fn new(names: &'static [&'static str], patterns: &'static [&'static str]) -> Self {
        Self {
            names,
            patterns,
            whole_words: false,
            composes: false,
            adds_bos: false,
        }
    }

    const fn with_whole_words(mut self) -> Self {
        self.whole_words = true;
        self
    }

    const fn composing(mut self) -> Self {
        self.composes = true;
        self
    }

    const fn with_bos(mut self) -> Self {
        self.adds_bos = true;
        self
    }

    pub fn named(name: &str) -> Result<&'static Self> {
        let found = FAMILIES.iter().find(|family| family.names.contains(&name));
        found.ok_or_else(|| {
            let known: Vec<_> = FAMILIES.iter().flat_map(|f| f.names).copied().collect();
            Error::Model(format!(
                "unknown split pattern `{name}` in tokenizer.ggml.pre; kgen knows {}. \
                 The model's safetensors folder carries its own pattern",
                known.join(", ")
            ))
        })
    }

    pub fn pre_tokenizer(&self) -> tokenizers::Result<Splitter> {
        let mut steps = Vec::new();
        for &pattern in self.patterns {
            let pattern = SplitPattern::Regex(pattern.into());
            steps.push(Split::new(pattern, SplitDelimiterBehavior::Isolated, false)?.into());
        }
        let to_bytes = ByteLevel::default().add_prefix_space(false);
        steps.push(to_bytes.use_regex(false).into());
        Ok(PreTokenizerWrapper::from(Sequence::new(steps)).into())
    }
}
