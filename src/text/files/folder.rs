//! Text settings from the JSON files beside a model's safetensors.

use std::path::Path;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::folder_json::{damaged, optional_json, optional_text, token_name};
use super::folder_vocabulary;
use crate::error::{Error, Result};
use crate::text::tokenizer::{LibraryTokenizer, Spelling};
use crate::text::{Frame, SamplingChoices, SpecialTokens, TextSettings, Tokenizer};
use crate::text_file::read_text;

pub fn load(folder: &Path, model_config: &Value) -> Result<TextSettings> {
    let config = optional_json(&folder.join("tokenizer_config.json"))?;
    let token_map = optional_json(&folder.join("special_tokens_map.json"))?;
    let generation_path = folder.join("generation_config.json");
    let generation = optional_json(&generation_path)?;
    let special = |key| token_name(&config[key]).or_else(|| token_name(&token_map[key]));
    let special_tokens = SpecialTokens {
        bos_token: special("bos_token"),
        eos_token: special("eos_token"),
        unk_token: special("unk_token"),
        pad_token: special("pad_token"),
    };
    let ready = folder.join("tokenizer.json");
    let mut tokenizer = match ready.exists() {
        true => ready_tokenizer(&ready)?,
        false => folder_vocabulary::load(folder, &config, &token_map)?,
    };
    let bos_name = (special_tokens.bos_token.clone()).or_else(|| special("cls_token"));
    let bos = (bos_name.and_then(|name| tokenizer.inner.token_to_id(&name))).or(tokenizer.bos);
    // Some models ask for BOS in their configuration, and others in their post-processor.
    let framing = (tokenizer.inner.encode_fast("", true)).map_err(damaged(&ready))?;
    let framed = framing.get_ids().first() == bos.as_ref();
    tokenizer.bos = bos.filter(|_| framed || config["add_bos_token"] == true);

    let mut stop_tokens = token_ids(&generation["eos_token_id"]);
    if stop_tokens.is_empty() {
        stop_tokens = token_ids(&model_config["eos_token_id"]);
    }
    let eos = special_tokens.eos_token.as_deref();
    let eos = eos.and_then(|name| tokenizer.inner.token_to_id(name));
    stop_tokens.extend(eos);
    let mut frame = Frame::of(&tokenizer).map_err(damaged(&ready))?;
    if frame.end.is_empty() && config["add_eos_token"] == true {
        frame.end.extend(eos);
    }

    let template = |file: &str, name| {
        let listed = || named_template(&config["chat_template"], name);
        Ok::<_, Error>(optional_text(&folder.join(file))?.or_else(listed))
    };
    Ok(TextSettings {
        tokenizer,
        stop_tokens,
        chat_template: template("chat_template.jinja", "default")?,
        tool_template: template("additional_chat_templates/tool_use.jinja", "tool_use")?,
        special_tokens,
        sampling: sampling(&generation, &generation_path)?,
        frame,
        pooling: None,
    })
}

fn ready_tokenizer(path: &Path) -> Result<Tokenizer> {
    let mut inner = LibraryTokenizer::from_bytes(read_text(path)?).map_err(damaged(path))?;
    // Limits left over from training would cut or pad a prompt without a word.
    inner.with_padding(None);
    inner.with_truncation(None).map_err(damaged(path))?;
    let spelling = inner.get_decoder().and_then(Spelling::of).ok_or_else(|| {
        Error::Model(format!(
            "{} has an unknown decoder; kgen knows byte-level BPE, SentencePiece and WordPiece",
            path.display()
        ))
    })?;
    Ok(Tokenizer::new(inner, spelling))
}

fn sampling(generation: &Value, path: &Path) -> Result<SamplingChoices> {
    fn setting<T: DeserializeOwned>(file: &Value, key: &str, path: &Path) -> Result<Option<T>> {
        Option::deserialize(&file[key]).map_err(|error| {
            let path = path.display();
            Error::Model(format!(
                "{key} in {path}: {error}; correct it, or remove it"
            ))
        })
    }
    let float = |key| setting::<f32>(generation, key, path);
    let temperature = float("temperature")?;
    Ok(SamplingChoices {
        temperature: match setting(generation, "do_sample", path)? {
            Some(false) => Some(0.0),
            Some(true) => temperature.or(Some(1.0)),
            None if generation.is_null() => None,
            // transformers does not sample unless asked to, but a stated temperature shows intent.
            None => temperature.or(Some(0.0)),
        },
        top_k: float("top_k")?.map(|it| SamplingChoices::top_k_from_file(it as i64)),
        top_p: float("top_p")?,
        min_p: float("min_p")?,
        repetition_penalty: float("repetition_penalty")?,
    })
}

/// One id, or a list of them.
fn token_ids(ids: &Value) -> Vec<u32> {
    match ids {
        Value::Array(ids) => ids.iter().flat_map(token_ids).collect(),
        id => Vec::from_iter(id.as_u64().and_then(|id| id.try_into().ok())),
    }
}

/// `templates` are a list of named ones, or just the default.
fn named_template(templates: &Value, name: &str) -> Option<String> {
    let template = match templates {
        Value::Array(list) => &list.iter().find(|entry| entry["name"] == name)?["template"],
        one => Some(one).filter(|_| name == "default")?,
    };
    template.as_str().map(Into::into)
}
