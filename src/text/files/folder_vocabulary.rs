//! The tokenizer of a folder that has no `tokenizer.json`, as transformers builds it from older files.

use std::collections::BTreeMap;
use std::path::Path;

use prost::Message;
use serde_json::Value;
use tokenizers::models::bpe::Vocab;
use tokenizers::normalizers::BertNormalizer;
use tokenizers::pre_tokenizers::PreTokenizerWrapper;
use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};
use tokenizers::{AddedToken, Model};

use super::folder_json::{damaged, optional_json, token_name};
use super::gguf::whole_token;
use crate::error::{Error, Result};
use crate::text::Tokenizer;
use crate::text::tokenizer::split::Family;
use crate::text::tokenizer::vocabulary::{ids, listed_merges, merges_by_score};
use crate::text_file::{read_bytes, read_text};

/// `config` is what `tokenizer_config.json` holds, and `token_map` what `special_tokens_map.json` does.
pub fn load(folder: &Path, config: &Value, token_map: &Value) -> Result<Tokenizer> {
    let class = config["tokenizer_class"].as_str().unwrap_or("not given");
    let (mut tokenizer, mut added) = match class.trim_end_matches("Fast") {
        "GPT2Tokenizer" => (byte_level(folder, "gpt-2", config)?, Vec::new()),
        "Qwen2Tokenizer" => (byte_level(folder, "qwen2", config)?, Vec::new()),
        "LlamaTokenizer" => sentence_piece(folder, config, true)?,
        "GemmaTokenizer" => sentence_piece(folder, config, false)?,
        "BertTokenizer" => (word_piece(folder, config)?, Vec::new()),
        "not given" if folder.join("vocab.txt").exists() => {
            (word_piece(folder, config)?, Vec::new())
        }
        _ => {
            return Err(Error::Model(format!(
                "{} has no tokenizer.json, and tokenizer_class in its tokenizer_config.json is \
                 {class}; kgen builds only GPT2Tokenizer, Qwen2Tokenizer, LlamaTokenizer, \
                 GemmaTokenizer and BertTokenizer from other files. transformers' \
                 save_pretrained writes a tokenizer.json",
                folder.display()
            )));
        }
    };
    let numbered = numbered_tokens(folder, config)?;
    added.extend(numbered.values().cloned());
    let roles = [config, token_map].into_iter().filter_map(Value::as_object);
    let roles = (roles.flatten()).filter(|(key, _)| key.ends_with("_token") || is_list_key(key));
    for name in roles.flat_map(|(_, tokens)| token_names(tokens)) {
        match added.iter_mut().find(|token| token.content == name) {
            Some(token) => token.special = true,
            // transformers would give it an id that the model has no row for.
            None if tokenizer.inner.get_model().token_to_id(&name).is_none() => {}
            None => added.push(AddedToken::from(name, true).normalized(false)),
        }
    }
    tokenizer.inner.add_tokens(added).map_err(damaged(folder))?;
    for (id, AddedToken { content, .. }) in numbered {
        if tokenizer.inner.token_to_id(&content) != Some(id) {
            let cause = format!("the id {id} of the added token {content} does not fit the others");
            return Err(damaged(folder)(cause));
        }
    }
    Ok(tokenizer)
}

fn is_list_key(key: &str) -> bool {
    ["additional_special_tokens", "extra_special_tokens"].contains(&key)
}

/// One token, or a list of them.
fn token_names(tokens: &Value) -> Vec<String> {
    let list = (tokens.as_array()).map_or(std::slice::from_ref(tokens), Vec::as_slice);
    list.iter().filter_map(token_name).collect()
}

/// The tokens that were added to the vocabulary, by their ids.
fn numbered_tokens(folder: &Path, config: &Value) -> Result<BTreeMap<u32, AddedToken>> {
    if let Some(listed) = config.get("added_tokens_decoder") {
        let path = folder.join("tokenizer_config.json");
        let listed: BTreeMap<u32, Value> =
            serde_json::from_value(listed.clone()).map_err(damaged(&path))?;
        let token = |entry: &Value| {
            let flag = |key: &str| entry[key] == true;
            let token = AddedToken::from(token_name(entry)?, flag("special")).normalized(false);
            Some(token.lstrip(flag("lstrip")).rstrip(flag("rstrip")))
        };
        let tokens = (listed.iter()).map(|(&id, entry)| Some((id, token(entry)?)));
        return (tokens.collect::<Option<_>>())
            .ok_or_else(|| damaged(&path)("an added token has no content"));
    }
    let path = folder.join("added_tokens.json");
    let listed: Option<BTreeMap<String, u32>> =
        serde_json::from_value(optional_json(&path)?).map_err(damaged(&path))?;
    let token = |(name, id)| (id, AddedToken::from(name, false).normalized(false));
    Ok(listed.into_iter().flatten().map(token).collect())
}

fn byte_level(folder: &Path, family: &str, config: &Value) -> Result<Tokenizer> {
    if config["add_prefix_space"] == true {
        return Err(Error::Model(format!(
            "{} sets add_prefix_space, which kgen reads only from a tokenizer.json; \
             transformers' save_pretrained writes one",
            folder.join("tokenizer_config.json").display()
        )));
    }
    let (names, listed) = (folder.join("vocab.json"), folder.join("merges.txt"));
    let ids: Vocab = serde_json::from_str(&read_text(&names)?).map_err(damaged(&names))?;
    let text = read_text(&listed)?;
    let lines = (text.lines()).filter(|line| !line.is_empty() && !line.starts_with("#version"));
    let merges = listed_merges(lines, &ids).map_err(damaged(&listed))?;
    Tokenizer::byte_level(ids, merges, Family::named(family)?).map_err(damaged(&listed))
}

fn word_piece(folder: &Path, config: &Value) -> Result<Tokenizer> {
    let path = folder.join("vocab.txt");
    let names = Vec::from_iter(read_text(&path)?.lines().map(String::from));
    let roles = [
        ("unk_token", "[UNK]"),
        ("cls_token", "[CLS]"),
        ("sep_token", "[SEP]"),
    ]
    .map(|(key, usual)| token_name(&config[key]).unwrap_or(usual.into()));
    let cleaning = BertNormalizer::new(
        true,
        config["tokenize_chinese_chars"] != false,
        config["strip_accents"].as_bool(),
        config["do_lower_case"] != false,
    );
    let whole = roles
        .clone()
        .map(|name| AddedToken::from(name, true).normalized(false));
    let mut tokenizer =
        Tokenizer::word_piece(ids(&names), roles, cleaning).map_err(damaged(&path))?;
    tokenizer.inner.add_tokens(whole).map_err(damaged(&path))?;
    Ok(tokenizer)
}

/// The parts of SentencePiece's `ModelProto` that kgen reads.
#[derive(Message)]
struct PieceModel {
    #[prost(message, repeated, tag = "1")]
    pieces: Vec<Piece>,
    #[prost(message, optional, tag = "2")]
    training: Option<Training>,
}

#[derive(Message)]
struct Piece {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(float, tag = "2")]
    score: f32,
    /// As a GGUF's token types.
    #[prost(int64, tag = "3")]
    kind: i64,
}

#[derive(Message)]
struct Training {
    #[prost(int32, tag = "3")]
    algorithm: i32,
}

const BPE_ALGORITHM: i32 = 2;

/// With the tokens that are matched whole. `may_add_space` is for a class that puts one first.
fn sentence_piece(
    folder: &Path,
    config: &Value,
    may_add_space: bool,
) -> Result<(Tokenizer, Vec<AddedToken>)> {
    let path = folder.join("tokenizer.model");
    let model = PieceModel::decode(&*read_bytes(&path)?).map_err(damaged(&path))?;
    if model.training.map(|it| it.algorithm) != Some(BPE_ALGORITHM) {
        return Err(Error::Model(format!(
            "{} holds no BPE model of SentencePiece; transformers' save_pretrained writes a \
             tokenizer.json, which kgen reads instead",
            path.display()
        )));
    }
    let whole = (model.pieces.iter()).filter_map(|piece| whole_token(&piece.name, piece.kind));
    let added = whole.collect();
    let (names, scores): (Vec<_>, Vec<_>) = (model.pieces.into_iter())
        .map(|piece| (piece.name, f64::from(piece.score)))
        .unzip();
    let ids = ids(&names);
    let merges = merges_by_score(&names, &scores, &ids);
    let unknown = token_name(&config["unk_token"]).unwrap_or("<unk>".into());
    let mut tokenizer =
        Tokenizer::sentence_piece(ids, merges, Some(unknown), false).map_err(damaged(&path))?;
    if may_add_space && config["add_prefix_space"] != false {
        let scheme = match config["legacy"] == true {
            true => PrependScheme::Always,
            false => PrependScheme::First,
        };
        let step = PreTokenizerWrapper::from(Metaspace::new('\u{2581}', scheme, false));
        tokenizer.inner.with_pre_tokenizer(Some(step));
    }
    Ok((tokenizer, added))
}
