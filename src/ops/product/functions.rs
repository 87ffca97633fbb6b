//! Products and routing in model specs.

use super::{Multiply, Routing, Scoring};
use crate::ir::{Value, Weights};
use crate::ops::{Call, Function, Object, Op, Outcome, Term};
use crate::spec::Operation;

pub const FUNCTIONS: &[Function] = &[
    Function {
        name: "matmul",
        parameters: &["weights", "input"],
        build: |call| multiply(call, Operation::Matmul),
    },
    Function {
        name: "route",
        parameters: &["logits", "used", "scoring", "bias", "normalise", "scale"],
        build: route,
    },
    Function {
        name: "experts",
        parameters: &["route", "weights", "input"],
        build: |call| multiply(call, Operation::MoeMatmul),
    },
    Function {
        name: "mix_experts",
        parameters: &["route", "weights", "input"],
        build: |call| multiply(call, Operation::MoeDown),
    },
];

#[derive(Clone)]
struct Route {
    logits: Value,
    routing: Routing,
}

impl Object for Route {
    const KIND: &str = "a route";
}

fn route(call: &mut Call) -> Outcome<Term> {
    let logits = call.value("logits")?;
    let (experts, used) = (call.builder.width(logits), call.get("used")?);
    if used > experts {
        return Err(call.fault(
            "used",
            &format!("is {used}, but there are {experts} experts"),
        ));
    }
    let scorings = [("softmax", Scoring::Softmax), ("sigmoid", Scoring::Sigmoid)];
    let routing = Routing {
        experts,
        used,
        scoring: call.choice("scoring", &scorings)?,
        bias: call.optional_vector("bias", experts)?,
        normalise: call.optional("normalise")?.unwrap_or(false),
        scale: call.optional("scale")?.unwrap_or(1.0),
    };
    Ok(Route { logits, routing }.into_term())
}

fn multiply(call: &mut Call, operation: Operation) -> Outcome<Term> {
    let route = (operation.has_experts()).then(|| call.get::<Route>("route"));
    let (route, weights) = (route.transpose()?, call.get::<Weights>("weights")?);
    let (count, wanted) = (
        weights.matrices.len(),
        route.as_ref().map_or(1, |it| it.routing.experts),
    );
    if count != wanted {
        let what = format!("has {count} matrices, where {wanted} are needed");
        return Err(call.fault("weights", &what));
    }
    weights.first().check_row_length()?;
    let input = call.value("input")?;
    let (logits, routing) = route.map(|it| (it.logits, it.routing)).unzip();
    let (name, op) = (
        weights.first().tensor.name.clone(),
        Multiply::new(operation, weights, routing),
    );
    let (found, wanted) = (call.builder.width(input), op.ports().inputs[0].width);
    if found != wanted {
        return Err(format!(
            "widths disagree: {name} takes rows of {wanted} values, but is given {found}"
        ));
    }
    call.emit(op, [input].into_iter().chain(logits).collect())
}
