//! `rope` and `attention` in model specs.

use std::sync::Arc;

use super::{Attention, Gate, Pairing, Rope};
use crate::ops::rows::Pending;
use crate::ops::{Call, Function, Object, Outcome, Term};

pub const FUNCTIONS: &[Function] = &[
    Function {
        name: "rope",
        parameters: &[
            "frequencies",
            "pairing",
            "magnitude",
            "long_frequencies",
            "long_after",
        ],
        build: rope,
    },
    Function {
        name: "attention",
        parameters: &[
            "query",
            "key",
            "value",
            "head_size",
            "rope",
            "scale",
            "window",
            "query_norm",
            "key_norm",
            "epsilon",
            "sinks",
            "gate",
            "gates_in_query",
        ],
        build: attention,
    },
];

impl Object for Rope {
    const KIND: &str = "a rope";
}

fn rope(call: &mut Call) -> Outcome<Term> {
    let frequencies: Arc<[f64]> = call.get("frequencies")?;
    if frequencies.is_empty() {
        return Ok(Rope::still().into_term());
    }
    let beyond = match call.optional::<Arc<[f64]>>("long_frequencies")? {
        Some(long) if long.len() == frequencies.len() => Some((call.get("long_after")?, long)),
        Some(_) => return Err(call.fault("long_frequencies", "must be as many as `frequencies`")),
        None => None,
    };
    let pairings = [("halves", Pairing::Halves), ("adjacent", Pairing::Adjacent)];
    let rope = Rope {
        pairing: call.choice("pairing", &pairings)?,
        frequencies,
        magnitude: call.optional("magnitude")?.unwrap_or(1.0),
        beyond,
    };
    Ok(rope.into_term())
}

fn attention(call: &mut Call) -> Outcome<Term> {
    let mut inputs = vec![
        call.value("query")?,
        call.value("key")?,
        call.value("value")?,
    ];
    let gate = match (
        call.optional::<Pending>("gate")?,
        call.optional("gates_in_query")?,
    ) {
        (Some(_), Some(true)) => return Err(call.fault("gate", "cannot go with `gates_in_query`")),
        (Some(gate), _) => {
            inputs.push(gate.settle(call.builder)?);
            Some(Gate::PerHead)
        }
        (None, Some(true)) => Some(Gate::InQuery),
        (None, _) => None,
    };
    let head_size: usize = call.get("head_size")?;
    let heads_in = |name: &str, input: usize, size: usize| match call.builder.width(inputs[input]) {
        width if width.is_multiple_of(size) => Ok(width / size),
        width => Err(call.fault(
            name,
            &format!("has {width} values, not whole heads of {size}"),
        )),
    };
    let heads = heads_in(
        "query",
        0,
        head_size << u8::from(gate == Some(Gate::InQuery)),
    )?;
    let kv_heads = heads_in("key", 1, head_size)?;
    if !heads.is_multiple_of(kv_heads) {
        let what = format!("has {kv_heads} heads, which do not divide the query's {heads}");
        return Err(call.fault("key", &what));
    }
    let rope = call.optional("rope")?.unwrap_or_else(Rope::still);
    if 2 * rope.frequencies.len() > head_size {
        let what = format!(
            "turns {} pairs, in heads of {head_size}",
            rope.frequencies.len()
        );
        return Err(call.fault("rope", &what));
    }
    let head_norms = match call.optional_norm("query_norm", head_size)? {
        Some(norm) => Some([norm, call.norm("key_norm", head_size)?]),
        None if matches!(call.term("key_norm"), Term::None) => None,
        None => return Err(call.fault("key_norm", "needs a `query_norm` beside it")),
    };
    let scale = (call.optional("scale")?).unwrap_or(1.0 / (head_size as f32).sqrt());
    if scale <= 0.0 {
        return Err(call.fault("scale", "must be above 0"));
    }
    let attention = Attention {
        heads,
        kv_heads,
        head_size,
        scale,
        head_norms,
        rope,
        window: call.optional("window")?,
        sinks: call.optional_vector("sinks", heads)?,
        gate,
    };
    call.emit(attention, inputs)
}
