//! The names that a variant's expressions may use beside their own.

use serde::Serialize;

/// What a variant's expressions may ask about the problem and the card, by these names.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Facts {
    /// Rows of activations.
    pub m: i64,
    /// Output rows of one token: of all matrices for `matmul`, else of one.
    pub n: i64,
    pub k: i64,
    /// 128-value steps in a row.
    pub steps: i64,
    /// Matrices that meet in one output: 2 for gate and up, the experts used for `moe_down`, else 1.
    pub sources: i64,
    /// Outputs of `n` rows for each token: the experts used for `moe_gate_up` and `moe_matmul`, else 1.
    pub slots: i64,
    /// Rows of input for each token: the experts used for `moe_down`, else 1.
    pub inputs: i64,
    /// Tokens that may share a pass over the weights: 1 where each has its own experts, else `m`.
    pub width: i64,
    /// Registers that hold two 32-value groups of the widest format. Floats count only if they are
    /// alone: beside quantized matrices they are small ones.
    pub pair_words: i64,
    /// The same, with floats counted.
    pub widest_words: i64,
    /// `pair_words` of the first matrix, which is the routed one.
    pub first_words: i64,
    /// Planes of the format that has most.
    pub planes: i64,
    /// Multiprocessors.
    pub sms: i64,
    /// Registers to add to an estimate, for the architecture at hand.
    pub extra_registers: i64,
    /// 1 if wide steps will have to sum in this kernel's order, else 0.
    pub widens: i64,
    #[serde(flatten)]
    pub gemm: GemmFacts,
}

/// Only a gemm knows these, so a matvec may use their names for its own values.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct GemmFacts {
    /// Matrices that meet in one output of one expert: 2 for gate and up, else 1.
    pub factors: i64,
    /// Experts to choose from; 1 where there are none.
    pub pool: i64,
    /// Columns in all: `m` times the experts used.
    pub entries: i64,
    /// Shared memory that the formats' grids take.
    pub table_bytes: i64,
    /// Shared memory that a block may have.
    pub shared_limit: i64,
}
