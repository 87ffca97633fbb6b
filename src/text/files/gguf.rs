//! Text settings from a GGUF's metadata, which holds a vocabulary but no ready tokenizer.

use tokenizers::AddedToken;
use tokenizers::models::bpe::{Merges, Vocab};
use tokenizers::normalizers::BertNormalizer;

use crate::checkpoint::GgufMetadata;
use crate::error::{Error, Result};
use crate::text::tokenizer::split::Family;
use crate::text::tokenizer::vocabulary::{Spaces, ids, listed_merges, merges_by_score};
use crate::text::tokenizer::{SPACE_MARK, WORD_GOES_ON};
use crate::text::{Frame, SamplingChoices, SpecialTokens, TextSettings, Tokenizer};

// Values of `tokenizer.ggml.token_type`.
pub(super) const UNKNOWN: i64 = 2;
pub(super) const CONTROL: i64 = 3;
pub(super) const USER_DEFINED: i64 = 4;

/// A GGUF has room for one EOS token, so conversion loses the rest of a model's stop tokens.
/// Control tokens of these names stop an answer too.
pub(super) const STOP_NAMES: &[&str] = &[
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end|>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<end_of_turn>",
    "<turn|>",
    "<eos>",
    "<｜end▁of▁sentence｜>",
];

pub fn load(metadata: &GgufMetadata) -> Result<TextSettings> {
    let model = required("tokenizer.ggml.model", |key| metadata.string(key))?;
    let build = match model {
        "gpt2" => byte_level,
        "llama" => sentence_piece,
        "gemma4" => listed_pieces,
        "bert" => word_piece,
        "t5" => unigram,
        _ => {
            return Err(Error::Model(format!(
                "unknown tokenizer model `{model}` in tokenizer.ggml.model; kgen knows gpt2 \
                 (byte-level BPE), llama (SentencePiece), gemma4, bert (WordPiece) and t5 (Unigram)"
            )));
        }
    };
    let vocabulary = Vocabulary {
        metadata,
        names: required("tokenizer.ggml.tokens", |key| metadata.strings(key))?,
    };
    let mut tokenizer = build(&vocabulary)?;
    let added = vocabulary.added_tokens()?;
    let named_stops = added
        .iter()
        .filter(|token| token.special && STOP_NAMES.contains(&token.content.as_str()));
    let mut stop_tokens: Vec<u32> = named_stops
        .filter_map(|token| tokenizer.inner.token_to_id(&token.content))
        .collect();
    for role in ["eos", "eot", "eom"] {
        stop_tokens.extend(vocabulary.special(role)?);
    }
    tokenizer.inner.add_tokens(added).map_err(damaged)?;
    let mut frame = Frame::of(&tokenizer).map_err(damaged)?;
    if frame.end.is_empty() && metadata.boolean("tokenizer.ggml.add_eos_token")? == Some(true) {
        frame.end.extend(vocabulary.special("eos")?);
        if metadata.boolean("tokenizer.ggml.add_sep_token")? == Some(true) {
            frame.between.extend(vocabulary.special("seperator")?);
        }
    }
    let float = |key| Ok::<_, Error>(metadata.float(key)?.map(|value| value as f32));
    Ok(TextSettings {
        tokenizer,
        stop_tokens,
        frame,
        pooling: None,
        chat_template: metadata.string("tokenizer.chat_template")?.map(Into::into),
        tool_template: (metadata.string("tokenizer.chat_template.tool_use")?).map(Into::into),
        special_tokens: SpecialTokens {
            bos_token: vocabulary.special_name("bos")?,
            eos_token: vocabulary.special_name("eos")?,
            unk_token: vocabulary.special_name("unknown")?,
            pad_token: vocabulary.special_name("padding")?,
        },
        sampling: SamplingChoices {
            temperature: float("general.sampling.temp")?,
            top_k: metadata
                .integer("general.sampling.top_k")?
                .map(SamplingChoices::top_k_from_file),
            top_p: float("general.sampling.top_p")?,
            min_p: float("general.sampling.min_p")?,
            repetition_penalty: float("general.sampling.penalty_repeat")?,
        },
    })
}

struct Vocabulary<'a> {
    metadata: &'a GgufMetadata,
    names: &'a [String],
}

impl Vocabulary<'_> {
    fn merges(&self, ids: &Vocab) -> Result<Merges> {
        let lines = required("tokenizer.ggml.merges", |key| self.metadata.strings(key))?;
        listed_merges(lines.iter().map(String::as_str), ids).map_err(damaged)
    }

    fn special(&self, role: &str) -> Result<Option<u32>> {
        let key = format!("tokenizer.ggml.{role}_token_id");
        let size = self.names.len();
        match self.metadata.integer(&key)? {
            // Converters write -1, signed or not, for a token that the model lacks.
            None | Some(-1 | 0xFFFF_FFFF) => Ok(None),
            Some(id) if (0..size as i64).contains(&id) => Ok(Some(id as u32)),
            Some(id) => Err(damaged(format!("{key} is {id}, of {size} tokens"))),
        }
    }

    fn special_name(&self, role: &str) -> Result<Option<String>> {
        let id = self.special(role)?;
        Ok(id.map(|id| self.names[id as usize].clone()))
    }

    fn bos(&self, family_adds_it: bool) -> Result<Option<u32>> {
        let wanted = self.metadata.boolean("tokenizer.ggml.add_bos_token")?;
        let bos = self.special("bos")?;
        Ok(bos.filter(|_| wanted.unwrap_or(family_adds_it)))
    }

    fn added_tokens(&self) -> Result<Vec<AddedToken>> {
        let types = self.metadata.integers("tokenizer.ggml.token_type")?;
        let typed = self.names.iter().zip(types.unwrap_or_default());
        // Phi-3's tokens take in the white space after them, for which a GGUF has no key.
        let strips = self.metadata.string("general.architecture")? == Some("phi3")
            && self.metadata.string("tokenizer.ggml.model")? == Some("llama");
        let stripping = |token: AddedToken| {
            let keeps_space = ["<unk>", "<s>", "<|endoftext|>"].contains(&&*token.content);
            token.rstrip(strips && !keeps_space)
        };
        let whole = typed.filter_map(|(name, &kind)| whole_token(name, kind));
        Ok(whole.map(stripping).collect())
    }
}

/// The token, if its type says that it is matched whole, before any splitting.
pub(super) fn whole_token(name: &str, kind: i64) -> Option<AddedToken> {
    ([UNKNOWN, CONTROL, USER_DEFINED].contains(&kind))
        .then(|| AddedToken::from(name, kind != USER_DEFINED).normalized(false))
}

fn byte_level(vocabulary: &Vocabulary) -> Result<Tokenizer> {
    let metadata = vocabulary.metadata;
    let family = Family::named(required("tokenizer.ggml.pre", |key| metadata.string(key))?)?;
    let ids = ids(vocabulary.names);
    let merges = vocabulary.merges(&ids)?;
    Ok(Tokenizer {
        bos: vocabulary.bos(family.adds_bos)?,
        ..Tokenizer::byte_level(ids, merges, family).map_err(damaged)?
    })
}

fn sentence_piece(vocabulary: &Vocabulary) -> Result<Tokenizer> {
    let metadata = vocabulary.metadata;
    let scores = required("tokenizer.ggml.scores", |key| metadata.floats(key))?;
    let (ids, unknown) = (ids(vocabulary.names), vocabulary.special_name("unknown")?);
    let merges = merges_by_score(vocabulary.names, scores, &ids);
    let space_first = metadata.boolean("tokenizer.ggml.add_space_prefix")? != Some(false);
    Ok(Tokenizer {
        bos: vocabulary.bos(true)?,
        ..Tokenizer::sentence_piece(ids, merges, unknown, space_first).map_err(damaged)?
    })
}

/// SentencePiece's spelling, with a list of merges in place of scores.
fn listed_pieces(vocabulary: &Vocabulary) -> Result<Tokenizer> {
    let (ids, unknown) = (ids(vocabulary.names), vocabulary.special_name("unknown")?);
    let merges = vocabulary.merges(&ids)?;
    Ok(Tokenizer {
        // The first files say that the model takes none, but it does.
        bos: vocabulary.special("bos")?,
        ..Tokenizer::sentence_piece(ids, merges, unknown, false).map_err(damaged)?
    })
}

fn unigram(vocabulary: &Vocabulary) -> Result<Tokenizer> {
    let metadata = vocabulary.metadata;
    let scores = required("tokenizer.ggml.scores", |key| metadata.floats(key))?;
    let scored = vocabulary.names.iter().cloned().zip(scores.iter().copied());
    let unknown = vocabulary.special("unknown")?;
    let map = metadata.integers("tokenizer.ggml.precompiled_charsmap")?;
    let map = Vec::from_iter(map.unwrap_or_default().iter().map(|&byte| byte as u8));
    let is_on =
        |name| Result::Ok(metadata.boolean(&format!("tokenizer.ggml.{name}"))? == Some(true));
    let spaces = Spaces {
        first: is_on("add_space_prefix")?,
        joined: is_on("remove_extra_whitespaces")?,
    };
    Ok(Tokenizer {
        bos: vocabulary.bos(false)?,
        ..Tokenizer::unigram(scored.collect(), unknown, &map, spaces).map_err(damaged)?
    })
}

/// Conversion marks the tokens that start a word, in place of those that go on with one.
fn word_piece(vocabulary: &Vocabulary) -> Result<Tokenizer> {
    let is_bracketed = |name: &str| name.len() > 2 && name.starts_with('[') && name.ends_with(']');
    let whole = Vec::from_iter(vocabulary.added_tokens()?.into_iter().map(|it| it.content));
    let restored = |name: &String| match name.strip_prefix(SPACE_MARK) {
        _ if is_bracketed(name) || whole.contains(name) => name.clone(),
        Some(word) => word.into(),
        None => [WORD_GOES_ON, name].concat(),
    };
    let names = Vec::from_iter(vocabulary.names.iter().map(restored));
    let role = |role, usual: &str| {
        let stated = vocabulary.special(role)?;
        Result::Ok(stated.map_or(usual.into(), |id| names[id as usize].clone()))
    };
    let roles = [
        role("unknown", "[UNK]")?,
        role("bos", "[CLS]")?,
        role("seperator", "[SEP]")?,
    ];
    let flag = |name| (vocabulary.metadata).boolean(&format!("tokenizer.ggml.normalizer.{name}"));
    let lowers = flag("lowercase")? != Some(false);
    let cleaning = BertNormalizer::new(true, true, flag("strip_accents")?, lowers);
    Tokenizer::word_piece(ids(&names), roles, cleaning).map_err(damaged)
}

fn required<T>(key: &str, get: impl FnOnce(&str) -> Result<Option<T>>) -> Result<T> {
    get(key)?.ok_or_else(|| damaged(format!("it lacks {key}")))
}

fn damaged(cause: impl std::fmt::Display) -> Error {
    Error::Model(format!(
        "cannot build the GGUF's tokenizer: {cause}; convert or download the model again"
    ))
}
