//! A folder's text settings as the keys of a GGUF.
//!
//! A GGUF only names its split pattern, so the name is found by trial, and the result is read back
//! and compared with the folder's own tokenizer.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;

use serde_json::Value;
use tokenizers::{
    ModelWrapper, NormalizedString, Normalizer, OffsetReferential, OffsetType, PreTokenizedString,
    PreTokenizer,
};

use super::gguf::{self, CONTROL, STOP_NAMES, UNKNOWN, USER_DEFINED};
use crate::checkpoint::GgufValue::{self, Flag, Float, Floats, Integers, Size, Text, Texts};
use crate::checkpoint::{GgufKeys, GgufMetadata};
use crate::error::{Error, Result};
use crate::report::Report;
use crate::text::tokenizer::split::{FAMILIES, Family};
use crate::text::tokenizer::words::Splitter;
use crate::text::tokenizer::{SPACE_MARK, Spelling, lone_byte};
use crate::text::{TextSettings, Tokenizer, infill};

// Further values of `tokenizer.ggml.token_type`.
const NORMAL: i64 = 1;
const UNUSED: i64 = 5;
const BYTE: i64 = 6;

/// Every two of the known split patterns cut this differently. It is in Unicode's composed form.
const PROBE: &str = "Don't SHE'LL camelCase HTTPServer 1234567 x2y 3.14159,\n\n\n  if (a/b) {\r\n\t\
    return -1;/\n}\n \n   .net #tag $5 +x “é” naïve — привет, 日本語のテキスト 한국어 हिन्दी ที่นี่ ½ ٣٤٥٦ 🙂!  end  ";

/// An `e` and its accent, which the composed form joins.
const DECOMPOSED: &str = "e\u{301}";

impl TextSettings {
    /// For a model with `vocabulary` logits, whose folder lies at `path`.
    pub fn to_gguf(&self, vocabulary: usize, path: &Path, report: &dyn Report) -> Result<GgufKeys> {
        let refuse = |cause: &str| {
            Error::Model(format!(
                "a GGUF cannot hold the tokenizer of {}: {cause}; start from a GGUF, or run the \
                 folder as it is",
                path.display()
            ))
        };
        let tokenizer = &self.tokenizer;
        let ModelWrapper::BPE(model) = tokenizer.inner.get_model() else {
            return Err(refuse("it is not BPE"));
        };
        let described = serde_json::to_value(model).map_err(|it| refuse(&it.to_string()))?;
        let merges = Vec::from_iter(
            described["merges"]
                .as_array()
                .into_iter()
                .flatten()
                .map(pair),
        );
        let (names, types) = self.tokens(vocabulary);

        let mut keys = self.general_keys();
        let mut set = |key: &str, value| keys.insert(format!("tokenizer.ggml.{key}"), value);
        match tokenizer.spelling {
            Spelling::ByteLevel => {
                let family = family_of(tokenizer, model.ignore_merges)
                    .ok_or_else(|| refuse("GGUF has no name for the way it splits text"))?;
                if family.composes != composes(tokenizer) {
                    report.note(
                        "the GGUF's tokenizer differs from the folder's on decomposed accents",
                    );
                }
                set("model", Text("gpt2".into()));
                set("pre", Text(family.names[0].into()));
                set(
                    "merges",
                    Texts(merges.iter().map(|it| it.join(" ")).collect()),
                );
            }
            Spelling::WordPiece => return Err(refuse("it is WordPiece")),
            Spelling::SentencePiece => {
                let first = tokenizer.encode_at_once("a")?.first().copied();
                let first = first.and_then(|it| tokenizer.inner.id_to_token(it));
                set("model", Text("llama".into()));
                set(
                    "add_space_prefix",
                    Flag(first.is_some_and(|it| it.starts_with(SPACE_MARK))),
                );
                set("scores", Floats(scores(&names, &merges)));
            }
        }
        set("add_bos_token", Flag(tokenizer.bos.is_some()));
        set("add_eos_token", Flag(!self.frame.end.is_empty()));
        for (role, id) in self.roles(report) {
            if (id as usize) < vocabulary {
                set(&format!("{role}_token_id"), Size(id));
            }
        }
        set("tokens", Texts(names));
        set("token_type", Integers(types));

        let read_back = gguf::load(&GgufMetadata::of(&keys, path));
        let read_back = read_back.map_err(|it| refuse(&it.to_string()))?.tokenizer;
        match read_back.encode(PROBE)? == tokenizer.encode(PROBE)? {
            true => Ok(keys),
            false => Err(refuse("it would give a text other tokens")),
        }
    }

    /// The templates, and the settings for sampling.
    fn general_keys(&self) -> GgufKeys {
        let sampling = &self.sampling;
        let tool_use = |_| Texts(vec!["tool_use".into()]);
        let keys: [(&str, Option<GgufValue>); _] = [
            (
                "tokenizer.chat_template",
                self.chat_template.clone().map(Text),
            ),
            (
                "tokenizer.chat_template.tool_use",
                self.tool_template.clone().map(Text),
            ),
            (
                "tokenizer.chat_templates",
                self.tool_template.as_ref().map(tool_use),
            ),
            ("general.sampling.temp", sampling.temperature.map(Float)),
            ("general.sampling.top_k", sampling.top_k.map(Size)),
            ("general.sampling.top_p", sampling.top_p.map(Float)),
            ("general.sampling.min_p", sampling.min_p.map(Float)),
            (
                "general.sampling.penalty_repeat",
                sampling.repetition_penalty.map(Float),
            ),
        ];
        (keys
            .into_iter()
            .filter_map(|(key, value)| Some((key.into(), value?))))
        .collect()
    }

    /// A name and a type for each logit.
    fn tokens(&self, vocabulary: usize) -> (Vec<String>, Vec<i32>) {
        let Tokenizer {
            inner, spelling, ..
        } = &self.tokenizer;
        let added = inner.get_added_vocabulary().get_added_tokens_decoder();
        let is_pieces = *spelling == Spelling::SentencePiece;
        let token = |id: u32| {
            let Some(name) = inner.id_to_token(id) else {
                return (format!("[PAD{id}]"), UNUSED as i32);
            };
            let kind = match added.get(&id) {
                Some(_) if is_pieces && self.special_tokens.unk_token.as_ref() == Some(&name) => {
                    UNKNOWN
                }
                Some(token) if token.special => CONTROL,
                _ if is_pieces && lone_byte(&name).is_some() => BYTE,
                // llama.cpp would print the marks of a user's token, and not spaces.
                Some(_) if !(is_pieces && name.contains(SPACE_MARK)) => USER_DEFINED,
                _ => NORMAL,
            };
            (name, kind as i32)
        };
        (0..vocabulary as u32).map(token).unzip()
    }

    /// The tokens with a role. Two roles are left for the stop tokens that readers know by no name.
    fn roles(&self, report: &dyn Report) -> Vec<(&'static str, u32)> {
        let (inner, special) = (&self.tokenizer.inner, &self.special_tokens);
        let id = |name: &Option<String>| inner.token_to_id(name.as_ref()?);
        let eos = id(&special.eos_token).or(self.stop_tokens.first().copied());
        let named = STOP_NAMES.iter().filter_map(|it| inner.token_to_id(it));
        let known = Vec::from_iter(named.chain(infill::end_tokens(&self.tokenizer)).chain(eos));
        let others = self.stop_tokens.iter().filter(|it| !known.contains(it));
        let mut others = BTreeSet::from_iter(others.copied()).into_iter();
        let roles = [
            ("bos", id(&special.bos_token)),
            ("eos", eos),
            ("eot", others.next()),
            ("eom", others.next()),
            ("unknown", id(&special.unk_token)),
            ("padding", id(&special.pad_token)),
        ];
        for token in others {
            report.note(&format!(
                "a GGUF has no room for the stop token {token}, so answers will not end at it"
            ));
        }
        (roles.into_iter().filter_map(|(role, id)| Some((role, id?)))).collect()
    }
}

fn pair(merge: &Value) -> [&str; 2] {
    [0, 1].map(|side| merge[side].as_str().unwrap_or_default())
}

/// SentencePiece first makes the token with the best score, so that of the earliest merge.
fn scores(names: &[String], merges: &[[&str; 2]]) -> Vec<f32> {
    let ranked = merges.iter().enumerate().rev();
    let ranks: HashMap<_, _> = ranked.map(|(rank, it)| (it.concat(), rank)).collect();
    let score = |name| -(*ranks.get(name).unwrap_or(&merges.len()) as f32);
    names.iter().map(score).collect()
}

/// Of those that split text as `tokenizer` does, the first that is most like it otherwise.
fn family_of(tokenizer: &Tokenizer, whole_words: bool) -> Option<&'static Family> {
    let own = words(tokenizer.inner.get_pre_tokenizer()?)?;
    let splits_alike = |it: &&Family| {
        it.pre_tokenizer()
            .is_ok_and(|it| words(&it).as_ref() == Some(&own))
    };
    FAMILIES.iter().filter(splits_alike).min_by_key(|it| {
        (
            it.whole_words != whole_words,
            it.composes != composes(tokenizer),
            it.adds_bos != tokenizer.bos.is_some(),
        )
    })
}

fn words(splitter: &Splitter) -> Option<Vec<String>> {
    let mut text = PreTokenizedString::from(PROBE);
    splitter.pre_tokenize(&mut text).ok()?;
    let words = text.get_splits(OffsetReferential::Original, OffsetType::None);
    Some(words.into_iter().map(|it| it.0.to_owned()).collect())
}

fn composes(tokenizer: &Tokenizer) -> bool {
    let mut text = NormalizedString::from(DECOMPOSED);
    let normalizer = tokenizer.inner.get_normalizer();
    normalizer.is_some_and(|it| it.normalize(&mut text).is_ok()) && text.get() != DECOMPOSED
}
