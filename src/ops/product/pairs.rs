//! Finds the products that can leave some of their work to the next one: in a prompt their results as
//! its kernel takes them, and in a wide step their tokens sorted by expert.

use super::{Multiply, Pairing, Product, as_product};
use crate::ir::Value;
use crate::kernels::Compiled;
use crate::ops::Node;
use crate::spec::Operation;
use crate::tune::Problem;

fn route_alike(first: &Node, second: &Node) -> bool {
    let routing = |node: &Node| node.as_a::<Multiply>().map(|it| it.routing.clone());
    first.input("logits") == second.input("logits") && routing(first) == routing(second)
}

/// Whether the second of two nodes of a step, each with its kernel, can be [joined](Compiled::joined)
/// to the first.
pub fn finds_sorted(first: (&Node, &Compiled), second: (&Node, &Compiled)) -> bool {
    second.1.sorting.is_some()
        && first.1.sorting == second.1.sorting
        && route_alike(first.0, second.0)
}

/// `problems` are those of `nodes`, which run one right after the other.
pub fn pair_up(
    nodes: &[Node],
    problems: &mut [Box<dyn Problem>],
    is_read_once: impl Fn(Value) -> bool,
) {
    for (index, [first, second]) in nodes.array_windows().enumerate() {
        let product = |index: usize| as_product(&*problems[index]).cloned();
        let (Some(gate_up), Some(down)) = (product(index), product(index + 1)) else {
            continue;
        };
        if first.outputs[..] == second.inputs[..1]
            && is_read_once(first.outputs[0])
            && route_alike(first, second)
            && gate_up.used() == down.used()
            && gate_up.can_take_part(Pairing::HandsOn)
            && down.can_take_part(Pairing::TakesOver)
            && (gate_up.operation == Operation::MoeGateUp) == (down.operation == Operation::MoeDown)
        {
            let paired = |product, pairing| Product {
                pairing: Some(pairing),
                ..product
            };
            problems[index] = Box::new(paired(gate_up, Pairing::HandsOn));
            problems[index + 1] = Box::new(paired(down, Pairing::TakesOver));
        }
    }
}
