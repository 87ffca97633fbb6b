//! Text settings from a GGUF's metadata, which holds a vocabulary but no ready tokenizer.

use tokenizers::AddedToken;
use tokenizers::models::bpe::{BPE, Merges, Vocab};
use tokenizers::normalizers::{Prepend, Replace, Sequence};

use super::split::Family;
use super::tokenizer::{Pipeline, SPACE_MARK, Spelling};
use super::{SamplingChoices, SpecialTokens, TextSettings, Tokenizer};
use crate::checkpoint::GgufMetadata;
use crate::error::{Error, Result};

// Values of `tokenizer.ggml.token_type`.
const UNKNOWN: i64 = 2;
const CONTROL: i64 = 3;
const USER_DEFINED: i64 = 4;

/// A GGUF has room for one EOS token, so conversion loses the rest of a model's stop tokens.
/// Control tokens of these names stop an answer too.
const STOP_NAMES: &[&str] = &[
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end|>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<end_of_turn>",
];

pub(super) fn load(metadata: &GgufMetadata) -> Result<TextSettings> {
    let model = required("tokenizer.ggml.model", |key| metadata.string(key))?;
    let build = match model {
        "gpt2" => byte_level,
        "llama" => sentence_piece,
        _ => {
            return Err(Error::Model(format!(
                "unknown tokenizer model `{model}` in tokenizer.ggml.model; kgen knows gpt2 \
                 (byte-level BPE) and llama (SentencePiece)"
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
    let float = |key| Ok::<_, Error>(metadata.float(key)?.map(|value| value as f32));
    Ok(TextSettings {
        tokenizer,
        stop_tokens,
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
    fn ids(&self) -> Vocab {
        self.names.iter().cloned().zip(0..).collect()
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

    /// The tokens that are matched whole, before any splitting.
    fn added_tokens(&self) -> Result<Vec<AddedToken>> {
        let types = self.metadata.integers("tokenizer.ggml.token_type")?;
        let typed = self.names.iter().zip(types.unwrap_or_default());
        Ok(typed
            .filter(|(_, kind)| [UNKNOWN, CONTROL, USER_DEFINED].contains(kind))
            .map(|(name, &kind)| AddedToken::from(name, kind != USER_DEFINED).normalized(false))
            .collect())
    }
}

fn byte_level(vocabulary: &Vocabulary) -> Result<Tokenizer> {
    let metadata = vocabulary.metadata;
    let family = Family::named(required("tokenizer.ggml.pre", |key| metadata.string(key))?)?;
    let ids = vocabulary.ids();
    let merges = required("tokenizer.ggml.merges", |key| metadata.strings(key))?
        .iter()
        .map(|merge| match merge.split_once(' ') {
            Some((left, right)) if ids.contains_key(&[left, right].concat()) => {
                Ok((left.to_owned(), right.to_owned()))
            }
            _ => Err(damaged(format!("the merge `{merge}` makes no token"))),
        })
        .collect::<Result<Merges>>()?;
    let model = BPE::builder()
        .vocab_and_merges(ids, merges)
        .ignore_merges(family.whole_words);
    let mut inner = Pipeline::new(model.build().map_err(damaged)?.into());
    inner.with_pre_tokenizer(Some(family.pre_tokenizer().map_err(damaged)?));
    Ok(Tokenizer {
        inner,
        spelling: Spelling::ByteLevel,
        bos: vocabulary.bos(family.adds_bos)?,
        revealed: Vec::new(),
    })
}

fn sentence_piece(vocabulary: &Vocabulary) -> Result<Tokenizer> {
    let metadata = vocabulary.metadata;
    let scores = required("tokenizer.ggml.scores", |key| metadata.floats(key))?;
    let ids = vocabulary.ids();
    let merges = merges_by_score(vocabulary.names, scores, &ids);
    let mut model = BPE::builder()
        .vocab_and_merges(ids, merges)
        .byte_fallback(true);
    if let Some(unknown) = vocabulary.special_name("unknown")? {
        model = model.unk_token(unknown);
    }
    let mut steps = vec![Replace::new(" ", SPACE_MARK).map_err(damaged)?.into()];
    if metadata.boolean("tokenizer.ggml.add_space_prefix")? != Some(false) {
        steps.push(Prepend::new(SPACE_MARK.into()).into());
    }
    let mut inner = Pipeline::new(model.build().map_err(damaged)?.into());
    let normalizer = Some(Sequence::new(steps));
    inner.with_normalizer(normalizer).map_err(damaged)?;
    Ok(Tokenizer {
        inner,
        spelling: Spelling::SentencePiece,
        bos: vocabulary.bos(true)?,
        revealed: Vec::new(),
    })
}

/// SentencePiece joins the neighbours that make the token with the best score. That is BPE with a
/// merge for each way to cut a token in two.
fn merges_by_score(names: &[String], scores: &[f64], ids: &Vocab) -> Merges {
    let mut cuts = Vec::new();
    for (name, score) in names.iter().zip(scores) {
        let halves = name.char_indices().skip(1).map(|(at, _)| name.split_at(at));
        let known =
            halves.filter(|&(left, right)| ids.contains_key(left) && ids.contains_key(right));
        cuts.extend(known.map(|(left, right)| (score, left, right)));
    }
    // Of equal scores SentencePiece takes the leftmost pair, so a run of spaces grows from the left.
    cuts.sort_by(|a, b| b.0.total_cmp(a.0).then(b.1.len().cmp(&a.1.len())));
    cuts.into_iter()
        .map(|(_, left, right)| (left.to_owned(), right.to_owned()))
        .collect()
}

fn required<T>(key: &str, get: impl FnOnce(&str) -> Result<Option<T>>) -> Result<T> {
    get(key)?.ok_or_else(|| damaged(format!("it lacks {key}")))
}

fn damaged(cause: impl std::fmt::Display) -> Error {
    Error::Model(format!(
        "cannot build the GGUF's tokenizer: {cause}; convert or download the model again"
    ))
}
