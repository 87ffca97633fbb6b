//! Finds the products of a prompt that can hand their results to the next one as its kernel takes them.

use super::{Multiply, Pairing, Product, as_product};
use crate::ir::Value;
use crate::ops::Node;
use crate::spec::Operation;
use crate::tune::Problem;

/// `problems` are those of `nodes`, which run one right after the other.
pub fn pair_up(
    nodes: &[Node],
    problems: &mut [Box<dyn Problem>],
    is_read_once: impl Fn(Value) -> bool,
) {
    for (index, [first, second]) in nodes.array_windows().enumerate() {
        let product = |index: usize| as_product(&*problems[index]).cloned();
        let routing = |node: &Node| node.as_a::<Multiply>().map(|it| it.routing.clone());
        let (Some(gate_up), Some(down)) = (product(index), product(index + 1)) else {
            continue;
        };
        if first.outputs[..] == second.inputs[..1]
            && is_read_once(first.outputs[0])
            && first.input("logits") == second.input("logits")
            && routing(first) == routing(second)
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
