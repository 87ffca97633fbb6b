//! Products of weights and activations: dense or by experts, with a norm before and an expression
//! after. A graph is built with one matrix to a product, and fusion joins them.

mod candidates;
mod choices;
mod context;
mod dtype;
mod epilogue;
mod export;
mod export_wgsl;
mod fixture;
mod gemm;
mod matvec;
mod narrow;
mod operands;
mod problem;
mod reference;
mod reference_fp8;
mod stage;
mod wgsl;
mod wgsl_gemm;

#[cfg(feature = "engine")]
mod bare;
#[cfg(feature = "engine")]
mod cpu;
#[cfg(feature = "engine")]
mod functions;
#[cfg(feature = "engine")]
mod fuse;
#[cfg(feature = "engine")]
mod multiply;
#[cfg(feature = "engine")]
mod pairs;
#[cfg(feature = "engine")]
mod routing;

pub use candidates::{MOST_SLOTS, as_product, note_lossy};
pub use dtype::Dtype;
pub use epilogue::{Epilogue, Reach};
pub use export::export_name;
pub use fixture::ProductFixture;
pub use narrow::Scratch;
pub use operands::{Operand, pass_operand};
pub use problem::{ExpertShape, Groups, MatrixShape, Pairing, Product, Router, RoutingInput};
pub use reference::Case;
pub use stage::StageKernel;
#[cfg(feature = "engine")]
pub use {
    multiply::Multiply,
    pairs::{finds_sorted, pair_up},
    routing::{Routing, Scoring},
};

#[cfg(feature = "engine")]
pub const KIND: super::Kind = super::Kind {
    functions: functions::FUNCTIONS,
    fusions: fuse::FUSIONS,
};
