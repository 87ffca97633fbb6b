//! The one trait through which kgen knows an operation.

use std::any::Any;
use std::sync::Arc;

use crate::codegen::Dialect;
use crate::cpu::Multiplier;
use crate::cpu::pages::KvCache;
use crate::error::Result;
use crate::ir::{KvType, Matrix, Norm, Phase, Row, State};
use crate::ops::product::Routing;
use crate::spec::Lossy;
use crate::tune::Problem;

pub trait Op: Any + Send + Sync {
    fn ports(&self) -> Ports;

    /// What its kernels read besides its inputs, by the names of their arguments.
    fn constants(&self) -> Constants;

    fn state(&self) -> Option<State> {
        None
    }

    fn demands(&self) -> Demands {
        Demands::default()
    }

    /// Whether it only reads that state, which is the latest equal one of an operation before it.
    fn borrows_state(&self) -> bool {
        false
    }

    /// How many of the positions that a row sees in that state it reads.
    fn positions_read(&self, visible: usize) -> usize {
        visible
    }

    /// The length beyond which a sequence takes other constants, at all its positions.
    fn long_after(&self) -> Option<usize> {
        None
    }

    /// Computes its outputs on the CPU. With `f32` activations, this is the reference.
    fn run(&self, batch: Batch, inputs: &[&[f32]]) -> Vec<Vec<f32>>;

    /// Whether a GPU's back end takes that form too, and copies its outputs to the device before
    /// each batch. Such an operation has a recurrent state, and no inputs.
    fn runs_on_host(&self) -> bool {
        false
    }

    /// What the tuner must find kernels for.
    fn problem(&self, target: &Target) -> Result<Box<dyn Problem>>;
}

/// What an operation asks of its rows.
#[derive(Clone, Copy, Default)]
pub struct Demands {
    /// Tokens are below this.
    pub tokens: Option<usize>,
    /// And positions below this.
    pub positions: Option<usize>,
    /// A row looks at later ones too, so a batch holds all of a sequence.
    pub whole_inputs: bool,
}

impl Demands {
    pub fn of<'a>(ops: impl Iterator<Item = &'a dyn Op>) -> Self {
        let least = |a: Option<usize>, b| a.into_iter().chain(b).min();
        ops.map(Op::demands).fold(Self::default(), |a, b| Self {
            tokens: least(a.tokens, b.tokens),
            positions: least(a.positions, b.positions),
            whole_inputs: a.whole_inputs || b.whole_inputs,
        })
    }
}

/// The values that an operation reads and writes, in the order of its node's.
pub struct Ports {
    pub inputs: Vec<Port>,
    pub outputs: Vec<Port>,
}

pub struct Port {
    /// The argument that its kernels take it as.
    pub name: String,
    pub width: usize,
}

impl Port {
    pub fn new(name: impl Into<String>, width: usize) -> Self {
        let name = name.into();
        Self { name, width }
    }
}

/// Kernels take the scales of matrices too, which loading may change. See [`Constant::scale_name`].
pub enum Constant {
    Float(f32),
    Vector(Arc<[f32]>),
    Doubles(Vec<f64>),
    /// A matrix of which a token reads one row.
    Table(Matrix),
    Matrix(Matrix),
    /// Matrices of one shape and format, one after another. A token meets them all.
    Stack(Arc<[Matrix]>),
    /// Kernels find each through an entry of the argument `table`. The input `logits` chooses them.
    Experts {
        matrices: Arc<[Matrix]>,
        table: String,
        routing: Routing,
    },
}

#[derive(Default)]
pub struct Constants(pub Vec<(String, Constant)>);

impl Constants {
    pub fn with(mut self, name: impl Into<String>, constant: Constant) -> Self {
        self.0.push((name.into(), constant));
        self
    }

    pub fn float(self, name: impl Into<String>, value: f32) -> Self {
        self.with(name, Constant::Float(value))
    }

    /// Adds nothing if there is none.
    pub fn vector<'a>(
        self,
        name: impl Into<String>,
        vector: impl Into<Option<&'a Arc<[f32]>>>,
    ) -> Self {
        match vector.into() {
            Some(vector) => self.with(name, Constant::Vector(vector.clone())),
            None => self,
        }
    }

    /// As [`Signature::norm`](crate::codegen::Signature::norm) takes it, if there is one.
    pub fn norm<'a>(self, prefix: &str, norm: impl Into<Option<&'a Norm>>) -> Self {
        match norm.into() {
            Some(Norm { weight, epsilon }) => (self.vector(format!("{prefix}gain"), weight))
                .float(format!("{prefix}epsilon"), *epsilon),
            None => self,
        }
    }
}

impl Constant {
    /// The argument with the scale of the matrix of this name, or with the array of a stack's.
    pub fn scale_name(name: &str) -> String {
        name.replace("weights", "scale")
    }

    /// Those that are multiplied.
    pub fn matrices(&self) -> Option<&[Matrix]> {
        match self {
            Self::Matrix(matrix) => Some(std::slice::from_ref(matrix)),
            Self::Stack(matrices) | Self::Experts { matrices, .. } => Some(matrices),
            Self::Float(_) | Self::Vector(_) | Self::Doubles(_) | Self::Table(_) => None,
        }
    }

    /// How many weights one token is multiplied by.
    pub fn weights_per_token(&self) -> usize {
        let used = match self {
            Self::Experts { routing, .. } => routing.used,
            Self::Stack(matrices) => matrices.len(),
            _ => 1,
        };
        (self.matrices()).map_or(0, |matrices| used * matrices[0].n() * matrices[0].k())
    }

    /// The file bytes of matrices that one token reads.
    pub fn bytes_per_token(&self) -> usize {
        match self {
            Self::Float(_) | Self::Vector(_) | Self::Doubles(_) => 0,
            Self::Table(table) => table.tensor.row_bytes(),
            Self::Matrix(matrix) => matrix.tensor.byte_count(),
            Self::Stack(matrices) => matrices.len() * matrices[0].tensor.byte_count(),
            Self::Experts {
                matrices, routing, ..
            } => routing.used * matrices[0].tensor.byte_count(),
        }
    }
}

/// The rows that an operation runs on, on the CPU. With recurrent state, they are of one sequence.
pub struct Batch<'a> {
    pub rows: &'a [Row<'a>],
    pub cpu: Multiplier<'a>,
    pub kept: Kept<'a>,
}

/// The state that the operation declared.
pub enum Kept<'a> {
    Nothing,
    Cache(&'a mut KvCache),
    Slot(&'a mut [f32]),
}

impl<'a> Kept<'a> {
    pub fn cache(self) -> &'a mut KvCache {
        match self {
            Self::Cache(cache) => cache,
            _ => unreachable!("the operation declared keys and values"),
        }
    }

    pub fn slot(self) -> &'a mut [f32] {
        match self {
            Self::Slot(slot) => slot,
            _ => unreachable!("the operation declared recurrent state"),
        }
    }
}

/// The calls that kernels are wanted for.
#[derive(Clone, Copy)]
pub struct Target {
    pub dialect: Dialect,
    pub phase: Phase,
    /// The rows to tune for. In decode, a step has at most so many.
    pub tokens: usize,
    /// Steps of many rows will have to sum in the order of these kernels.
    pub widens: bool,
    pub kv: KvType,
    /// Wherever the weights allow it.
    pub lossy: Option<Lossy>,
    /// Every matrix that the model multiplies is F32.
    pub precise: bool,
}

/// The rows of the steps that serve operations whose kernels hardly depend on them.
pub const ROUGH_STEPS: [usize; 3] = [1, 8, 32];

/// Of the first of those that holds `rows`, or else of the last.
pub fn rough_index(rows: usize) -> usize {
    ROUGH_STEPS
        .partition_point(|&it| it < rows)
        .min(ROUGH_STEPS.len() - 1)
}

impl Target {
    /// A decode step's rows, as one of [`ROUGH_STEPS`].
    pub fn rough_step(&self) -> Option<usize> {
        (self.phase == Phase::Decode).then(|| ROUGH_STEPS[rough_index(self.tokens)])
    }
}
