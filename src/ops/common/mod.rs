//! What all kinds of operation share: the trait, the graph, and the means to build, fuse, run,
//! launch and check any of them.

mod builder;
mod call;
mod drafter;
mod example;
mod fixture;
mod graph;
mod kind;
mod launch;
mod op;
mod section;
mod store;
mod term;

pub use builder::{Builder, WIDEST_ROW};
pub use call::{Call, Function, Object};
pub use example::{Example, random_norm};
pub use graph::{DraftBlock, Drafter, Graph, Node};
pub use kind::Kind;
pub use launch::{Addresses, Launcher};
pub use op::{
    Batch, Constant, Constants, Demands, Kept, Op, Port, Ports, ROUGH_STEPS, Target, rough_index,
};
pub use section::Section;
pub use store::{Store, not_drafts, runs};
pub use term::{Outcome, Term};
