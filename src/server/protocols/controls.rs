//! The parameters for length, sampling, stops and constraints. Every API takes each by any of its names.

use serde_json::{Map, Value, json};

use crate::sampling::{Adjustments, MOST_ALTERNATIVES};
use crate::server::parameter::Parameter;
use crate::server::refusal::{Refusal, Result};
use crate::server::request::Controls;
use crate::text::{Constraint, REPETITION_PENALTIES, SamplingChoices};

const MOST_STOPS: usize = 64;
const LONGEST_STOP: usize = 1024;
const MOST_SAMPLES: i64 = 128;

/// `least` is the lowest limit on tokens that makes sense in the API. `constraint` is from its own
/// parameter for that, and comes before the others.
pub fn controls(body: &Parameter, least: i64, constraint: Option<Constraint>) -> Result<Controls> {
    let penalty = |name| Ok::<_, Refusal>(body.at(name).number(-2.0..=2.0)?.unwrap_or(0.0));
    let top_k = body.at("top_k").whole(-1..=u32::MAX.into())?;
    let repetition = body.first_of(&["repetition_penalty", "repeat_penalty"]);
    let stop_tokens = token_ids(&body.at("stop_token_ids"))?;
    if stop_tokens.len() > MOST_STOPS {
        return Err(
            (body.at("stop_token_ids")).refusal(&format!("takes at most {MOST_STOPS} tokens"))
        );
    }
    let limit = limit(body, least)?;
    let min_tokens = body.at("min_tokens").whole(0..=i64::MAX)?.unwrap_or(0) as usize;
    if let Some(limit) = limit.filter(|&limit| limit < min_tokens) {
        let fault = format!("must not exceed the limit of {limit} tokens");
        return Err(body.at("min_tokens").refusal(&fault));
    }
    Ok(Controls {
        samples: 1,
        limit,
        reasoning_budget: reasoning_budget(body)?,
        sampling: SamplingChoices {
            temperature: body.at("temperature").number(0.0..=100.0)?,
            top_k: top_k.map(|count| count.max(0) as u32),
            top_p: body.at("top_p").number(0.0..=1.0)?,
            min_p: body.at("min_p").number(0.0..=1.0)?,
            repetition_penalty: repetition.number(REPETITION_PENALTIES)?,
        },
        seed: seed(&body.at("seed"))?,
        adjustments: Adjustments {
            presence: penalty("presence_penalty")?,
            frequency: penalty("frequency_penalty")?,
            bias: bias(&body.at("logit_bias"))?,
            min_tokens,
            ..Adjustments::default()
        },
        alternatives: None,
        prompt_alternatives: None,
        echo: false,
        stops: stops(&body.first_of(&["stop", "stop_sequences"]))?,
        stop_tokens,
        ignore_eos: body.at("ignore_eos").flag()? == Some(true),
        constraint: match constraint {
            None => other_constraint(body)?,
            own => own,
        },
    })
}

fn limit(body: &Parameter, least: i64) -> Result<Option<usize>> {
    let limit = body.first_of(&[
        "max_completion_tokens",
        "max_output_tokens",
        "max_tokens",
        "n_predict",
    ]);
    match limit.value.as_i64() {
        // For llama.cpp, the second means as many as the context holds.
        Some(-1 | -2) => Ok(None),
        _ => Ok(limit.whole(least..=i64::MAX)?.map(|limit| limit as usize)),
    }
}

fn reasoning_budget(body: &Parameter) -> Result<Option<usize>> {
    let own = body.at("thinking").at("budget_tokens").present();
    let budget =
        own.unwrap_or_else(|| body.first_of(&["thinking_token_budget", "thinking_budget_tokens"]));
    Ok((budget.whole(-1..=i64::MAX)?).and_then(|it| it.try_into().ok()))
}

fn seed(seed: &Parameter) -> Result<Option<u64>> {
    Ok(match seed.value.as_u64() {
        None if *seed.value == -1 => Some(fastrand::u64(..)),
        None => seed.whole(i64::MIN..=i64::MAX)?.map(i64::cast_unsigned),
        unsigned => unsigned,
    })
}

/// `n`, in the APIs that have choices.
pub fn samples(body: &Parameter) -> Result<usize> {
    Ok(body.at("n").whole(1..=MOST_SAMPLES)?.unwrap_or(1) as usize)
}

/// A number of likeliest tokens to report.
pub fn alternatives(count: &Parameter) -> Result<Option<usize>> {
    Ok(count
        .whole(0..=MOST_ALTERNATIVES as i64)?
        .map(|it| it as usize))
}

/// `prompt_logprobs`, for which a stream has no place.
pub fn prompt_alternatives(body: &Parameter) -> Result<Option<usize>> {
    match body.value["stream"] == true {
        true => Ok(None),
        false => alternatives(&body.at("prompt_logprobs")),
    }
}

pub fn token_ids(list: &Parameter) -> Result<Vec<u32>> {
    let token = |token: Parameter| {
        let id = token.whole(0..=u32::MAX.into())?;
        Ok(id.ok_or_else(|| token.refusal("must be a token id"))? as u32)
    };
    list.items()?.map(token).collect()
}

fn bias(parameter: &Parameter) -> Result<Vec<(u32, f32)>> {
    let entry = |key: &String| {
        let token =
            (key.parse()).map_err(|_| parameter.refusal("must have token ids as its keys"))?;
        Ok((
            token,
            parameter.at(key).number(-100.0..=100.0)?.unwrap_or(0.0),
        ))
    };
    let keys = parameter.object()?.into_iter().flat_map(Map::keys);
    keys.map(entry).collect()
}

fn stops(parameter: &Parameter) -> Result<Vec<String>> {
    let stops: Vec<String> = match parameter.value.as_str() {
        Some(one) => vec![one.into()],
        None => (parameter
            .items()?
            .map(|stop| Ok(stop.required_text()?.into())))
        .collect::<Result<_>>()?,
    };
    if stops.len() > MOST_STOPS || stops.iter().any(|stop| stop.len() > LONGEST_STOP) {
        return Err(parameter.refusal(&format!(
            "takes at most {MOST_STOPS} strings, of at most {LONGEST_STOP} bytes each"
        )));
    }
    Ok(stops)
}

/// What a response format asks for. `schema` is where it would give one.
pub fn response_format(format: &Parameter, schema: &Parameter) -> Result<Option<Constraint>> {
    if format.object()?.is_none() {
        return Ok(None);
    }
    let schema = match format.at("type").required_text()? {
        "text" => return Ok(None),
        // llama.cpp's clients give their schema here.
        "json_object" => format
            .at("schema")
            .object()?
            .cloned()
            .map_or_else(any_object, Value::from),
        "json_schema" => (schema
            .object()?
            .cloned()
            .ok_or_else(|| schema.refusal("is required")))?
        .into(),
        _ => {
            return Err(
                (format.at("type")).refusal("must be `text`, `json_object` or `json_schema`")
            );
        }
    };
    Ok(Some(Constraint::Schema(schema)))
}

/// OpenAI's, as its two kinds of completion give it.
pub fn completion_format(body: &Parameter) -> Result<Option<Constraint>> {
    let format = body.at("response_format");
    response_format(&format, &format.at("json_schema").at("schema"))
}

fn any_object() -> Value {
    json!({"type": "object"})
}

/// The first that is present of llama.cpp's and vLLM's. Front ends send empty ones for none.
fn other_constraint(body: &Parameter) -> Result<Option<Constraint>> {
    type Read = fn(&Parameter) -> Result<Constraint>;
    let regex: Read = |it| Ok(Constraint::Regex(it.required_text()?.into()));
    let grammar: Read = |it| Ok(Constraint::Grammar(it.required_text()?.into()));
    let choice: Read = |it| {
        let texts = it.items()?.map(|text| Ok(text.required_text()?.into()));
        texts.collect::<Result<_>>().map(Constraint::Choice)
    };
    let schema: Read = |it| match it.nested_json()?.unwrap_or_else(|| it.value.clone()) {
        schema @ Value::Object(_) => Ok(Constraint::Schema(schema)),
        _ => Err(it.refusal("must be a JSON schema")),
    };
    let object: Read = |it| it.flag().map(|_| Constraint::Schema(any_object()));
    let structured = body.at("structured_outputs");
    structured.object()?;
    for (holder, name, read) in [
        (body, "grammar", grammar),
        (body, "json_schema", schema),
        (&structured, "json", schema),
        (&structured, "regex", regex),
        (&structured, "choice", choice),
        (&structured, "grammar", grammar),
        (&structured, "json_object", object),
        (body, "guided_json", schema),
        (body, "guided_regex", regex),
        (body, "guided_choice", choice),
        (body, "guided_grammar", grammar),
    ] {
        let parameter = holder.at(name);
        let is_empty = match parameter.value {
            Value::Null | Value::Bool(false) => true,
            Value::String(text) => text.trim().is_empty(),
            Value::Array(list) => list.is_empty(),
            _ => false,
        };
        if !is_empty {
            return read(&parameter).map(Some);
        }
    }
    Ok(None)
}
