//! Prompts that ask a code model for the text between a prefix and a suffix.

use super::controls::ControlNames;
use super::tokenizer::Tokenizer;
use crate::error::Result;

/// The tokens before the prefix, before the suffix and before the middle, as vocabularies name them.
const MARKERS: [[&str; 3]; 6] = [
    ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"],
    ["<fim_prefix>", "<fim_suffix>", "<fim_middle>"],
    ["<fim-prefix>", "<fim-suffix>", "<fim-middle>"],
    ["<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"],
    ["<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"],
    ["▁<PRE>", "▁<SUF>", "▁<MID>"],
];
const REPOSITORY_MARKERS: [&str; 4] =
    ["<|repo_name|>", "<|fim_repo|>", "<repo_name>", "<reponame>"];
const FILE_MARKERS: [&str; 3] = ["<|file_sep|>", "<file_sep>", "<|file_separator|>"];
const END_MARKERS: [&str; 4] = ["<|fim_pad|>", "<fim_pad>", "<fim-pad>", "▁<EOT>"];

/// Models end a middle with these, or go on to another file, and their files do not say so.
pub(super) fn end_tokens(tokenizer: &Tokenizer) -> impl Iterator<Item = u32> {
    let names = (END_MARKERS.iter().chain(&REPOSITORY_MARKERS)).chain(&FILE_MARKERS);
    names.filter_map(|name| tokenizer.named(name))
}

pub struct Gap {
    pub prefix: String,
    pub suffix: String,
    /// The names and texts of other files, as context.
    pub files: Vec<(String, String)>,
}

pub struct InfillFormat {
    markers: [&'static str; 3],
    repository: Option<&'static str>,
    file: Option<&'static str>,
    controls: ControlNames,
}

impl InfillFormat {
    /// `None` if the vocabulary lacks the tokens.
    pub fn new(tokenizer: &Tokenizer) -> Result<Option<Self>> {
        let has = |name: &&str| tokenizer.named(name).is_some();
        let Some(markers) = MARKERS.into_iter().find(|names| names.iter().all(has)) else {
            return Ok(None);
        };
        let all = [
            &markers[..],
            &REPOSITORY_MARKERS,
            &FILE_MARKERS,
            &END_MARKERS,
        ]
        .concat();
        Ok(Some(Self {
            markers,
            repository: REPOSITORY_MARKERS.into_iter().find(has),
            file: FILE_MARKERS.into_iter().find(has),
            controls: ControlNames::with(tokenizer, &all)?,
        }))
    }

    pub fn render(&self, gap: &Gap) -> String {
        let mut prompt = String::new();
        let mut add = |marker: &str, text: &str| {
            prompt.extend([marker, &self.controls.defused(text)]);
        };
        if let Some(marker) = self.repository.filter(|_| !gap.files.is_empty()) {
            add(marker, "project\n");
        }
        for (name, text) in &gap.files {
            match self.file {
                Some(marker) => add(marker, &format!("{name}\n{text}\n")),
                None => add("", &format!("{text}\n\n")),
            }
        }
        if let Some(marker) = self.file.filter(|_| !gap.files.is_empty()) {
            add(marker, "file\n");
        }
        let [prefix, suffix, middle] = self.markers;
        add(prefix, &gap.prefix);
        add(suffix, &gap.suffix);
        add(middle, "");
        prompt
    }
}
