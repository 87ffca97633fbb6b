//! Whether two graphs do the same mathematics, given the same matrices in a matching order.

use crate::codegen::Dialect;
use crate::ir::{KvType, Phase};
use crate::ops::{Constant, Graph, Node, Target};

/// A GGUF holds its settings as `f32`.
const TOLERANCE: f64 = 1e-5;

/// A GGUF stops a pair of RoPE with a vast divisor, which leaves no exact 0.
const NEGLIGIBLE: f64 = 1e-20;

/// Any serves, since the two graphs share it.
const TARGET: Target = Target {
    dialect: Dialect::Cuda,
    phase: Phase::Decode,
    tokens: 1,
    widens: false,
    kv: KvType::F16,
    lossy: None,
    precise: false,
};

/// The first thing that `other` does differently, in words.
pub fn difference(own: &Graph, other: &Graph) -> Option<String> {
    let mut pairs = own.nodes().zip(other.nodes());
    let in_node = pairs.find_map(|(a, b)| difference_of_nodes(a, b));
    let outline = |it: &Graph| (it.nodes().count(), it.context, it.long_after(), it.logits);
    in_node.or_else(|| {
        let is_same = outline(own) == outline(other) && own.states == other.states;
        (!is_same).then(|| "its outline would change".into())
    })
}

fn difference_of_nodes(own: &Node, other: &Node) -> Option<String> {
    let problems = [own, other].map(|it| it.op.problem(&TARGET).ok());
    let [key, others_key] = problems.each_ref().map(|it| Some(it.as_ref()?.key()));
    let [name, others_name] = problems.map(|it| it.map_or("a step".into(), |it| it.to_string()));
    if key != others_key || own.inputs != other.inputs {
        return Some(format!("`{name}` would become `{others_name}`"));
    }
    let mut pairs = own.op.constants().0.into_iter().zip(other.op.constants().0);
    let ((changed, _), _) = pairs.find(|((_, a), (_, b))| {
        let (a, b) = (numbers(a), numbers(b));
        let differ = |(a, b): (&f64, &f64)| (a - b).abs() > TOLERANCE * a.abs() + NEGLIGIBLE;
        a.len() != b.len() || a.iter().zip(&b).any(differ)
    })?;
    Some(format!("`{changed}` of `{name}` would change"))
}

/// A vector's are sorted, since they may follow a matrix's rows into another order.
fn numbers(constant: &Constant) -> Vec<f64> {
    match constant {
        &Constant::Float(value) => vec![value.into()],
        Constant::Doubles(values) => values.clone(),
        Constant::Vector(values) => {
            let mut values = Vec::from_iter(values.iter().copied().map(f64::from));
            values.sort_by(f64::total_cmp);
            values
        }
        _ => Vec::new(),
    }
}
