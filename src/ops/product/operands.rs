//! What a product's kernels take, and the names under which a call passes it.

use super::{Epilogue, Product, RoutingInput};
use crate::codegen::{Access, Signature, Type};
use crate::device::Address;
use crate::kernels::Arguments;
use crate::spec::Operation;

/// One of a product's matrices on the device.
#[derive(Clone, Copy)]
pub enum Operand {
    Dense {
        tiles: Address,
        scale: f32,
    },
    /// An [`ExpertEntry`](crate::kernels::ExpertEntry) for each expert, and where their stack starts.
    Experts {
        table: Address,
        tiles: Address,
    },
}

pub fn pass_operand(arguments: &mut Arguments, index: usize, operand: Operand) {
    match operand {
        Operand::Dense { tiles, scale } => arguments
            .address(format!("weights{index}"), tiles)
            .float(format!("scale{index}"), scale),
        Operand::Experts { table, tiles } => arguments
            .address(format!("weights{index}"), tiles)
            .address(format!("table{index}"), table),
    };
}

/// Each method adds the parameters for one part of the work, which kernels share out among their passes.
impl Product {
    /// What finds and scales the matrices, apart from the arrays of their weights.
    pub(super) fn take_scales(&self, signature: Signature) -> Signature {
        (0..self.matrices.len()).fold(signature, |signature, index| {
            let weights = format!("weights{index}");
            match index < self.tables() {
                true => (signature
                    .read(&format!("table{index}"), Type::new("Expert", "vec4<u32>")))
                .with(Access::Origin, &weights, &weights, Type::wgsl("u32")),
                false => signature.float(&format!("scale{index}")),
            }
        })
    }

    /// CUDA reaches experts through their table alone.
    pub(super) fn take_weights(&self, signature: Signature) -> Signature {
        (0..self.matrices.len()).fold(signature, |signature, index| {
            let element = if index < self.tables() {
                Type::wgsl("vec4<u32>")
            } else {
                Type::TILES
            };
            signature.read(&format!("weights{index}"), element)
        })
    }

    pub(super) fn take_biases(&self, signature: Signature) -> Signature {
        let biased = (0..self.matrices.len()).filter(|&index| self.matrices[index].bias);
        biased.fold(signature, |signature, index| {
            signature.read(&format!("bias{index}"), Type::F32)
        })
    }

    pub(super) fn take_operands(&self, signature: Signature) -> Signature {
        let names = (0..self.epilogue.operands.len()).map(Epilogue::name);
        names.fold(signature, |signature, name| {
            signature.read(&name, Type::F32)
        })
    }

    pub(super) fn take_outputs(&self, signature: Signature) -> Signature {
        let names = (0..self.outputs().len()).map(|index| format!("out{index}"));
        names.fold(signature, |signature, name| {
            signature.write(&name, Type::F32)
        })
    }

    pub(super) fn take_input(&self, signature: Signature) -> Signature {
        (signature.read("x", Type::F32_QUADS))
            .when(self.norm, |it| it.read("gain", Type::F32_QUADS))
    }

    /// `ids` and `shares` are `[tokens, used]`, and an id beyond the table sets `fault`. `logits`
    /// are `[tokens, experts]`.
    pub(super) fn take_routes(&self, signature: Signature) -> Signature {
        let is_down = self.operation == Operation::MoeDown;
        match self.experts.map(|it| it.routing) {
            None => signature,
            Some(RoutingInput::Given) => {
                (signature.read("ids", Type::U32).write("fault", Type::U32))
                    .when(is_down, |it| it.read("shares", Type::F32))
            }
            Some(RoutingInput::Logits(router)) => (signature.read("logits", Type::F32))
                .when(router.biased, |it| it.read("routing_bias", Type::F32))
                .when(is_down, |it| it.float("routing_scale")),
        }
    }
}
