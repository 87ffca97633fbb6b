//! The routes that count and convert tokens. They read the fields of llama.cpp's clients and of vLLM's,
//! and answer with those of both.

use serde_json::{Value, json};

use super::intake::Client;
use super::parameter::Parameter;
use super::protocols::{Chat, JsonList, Messages, Protocol, extended, token_ids};
use super::refusal::Result;
use super::request::Input;
use super::service::Service;

/// The prompt's text for a request that `P` would answer.
fn prompt<P: Protocol>(service: &Service, body: &Parameter) -> Result<String> {
    match P::read(body, &service.model.name)?.0.input {
        Input::Chat(mut chat) => Ok(service.render(&mut chat)?.0),
        Input::Prompts(_) => unreachable!("only the protocols of chats come here"),
    }
}

pub fn count(service: &Service, body: &Parameter, client: &Client) -> Result<String> {
    let tokens = service.encode(&prompt::<Messages>(service, body)?, true, client)?;
    Ok(json!({"input_tokens": tokens.len()}).to_string())
}

pub fn tokenize(service: &Service, body: &Parameter, client: &Client) -> Result<String> {
    let text = body.first_of(&["content", "prompt"]);
    let tokens = match text.value.is_null() && !body.value["messages"].is_null() {
        true => service.encode(&prompt::<Chat>(service, body)?, true, client)?,
        false => {
            let text = text.required_text()?;
            // Each name comes with the default of the server whose name it is.
            let with_bos = body
                .first_of(&["add_special", "add_special_tokens"])
                .flag()?;
            let with_bos = with_bos.unwrap_or(body.value["content"].is_null());
            match body.at("parse_special").flag()? {
                Some(false) => {
                    service.encode(&service.control_names.defused(text), with_bos, client)?
                }
                _ => service.encode(text, with_bos, client)?,
            }
        }
    };
    let spelling = |token| service.model.text.tokenizer.spelling_of(token);
    let listed = |entry: &dyn Fn(u32) -> Value| {
        let mut list = JsonList::default();
        tokens.iter().for_each(|&token| list.push(entry(token)));
        list
    };
    let list = match body.at("with_pieces").flag()? {
        Some(true) => listed(&|id| match String::from_utf8(spelling(id)) {
            Ok(piece) => json!({"id": id, "piece": piece}),
            Err(part) => json!({"id": id, "piece": part.as_bytes()}),
        }),
        _ => listed(&Value::from),
    };
    let head = json!({"count": tokens.len(), "max_model_len": service.context});
    let answer = extended(head, "tokens", list);
    Ok(match body.at("return_token_strs").flag()? {
        Some(true) => {
            let names = listed(&|token| String::from_utf8_lossy(&spelling(token)).into());
            extended(answer, "token_strs", names)
        }
        _ => answer,
    })
}

pub fn detokenize(service: &Service, body: &Parameter, _: &Client) -> Result<String> {
    let tokens = token_ids(&body.at("tokens").required()?)?;
    service.check_tokens(tokens.iter().copied())?;
    let text = service.model.text.tokenizer.decode(&tokens);
    Ok(json!({"content": text, "prompt": text}).to_string())
}
