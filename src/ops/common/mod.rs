//! What all kinds of operation share: the trait, the graph, and the means to build, fuse, run,
//! launch and check any of them.

mod builder;
mod call;
mod drafter;
mod example;
mod fixture;
mod graph;
mod launch;
mod op;
mod section;
mod store;

pub use builder::{Builder, WIDEST_ROW};
pub use call::{Call, Function, Object, Outcome, Term};
pub use drafter::{DraftBlock, Drafter};
pub use example::{Example, random_norm};
pub use graph::{Graph, Node};
pub use launch::{Addresses, Launcher};
pub use op::{
    Batch, Constant, Constants, Demands, Kept, Kind, Op, Port, Ports, ROUGH_STEPS, Target,
    rough_index,
};
pub use section::Section;
pub use store::{Store, not_drafts, runs};
