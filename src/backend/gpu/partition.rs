//! Divides a model among cards: where it is cut, and one plan for each stage. It touches no device.

use std::fmt;
use std::rc::Rc;

use super::memory::{Budget, Plan, RESERVED_BYTES, Sizes, USEFUL_CONTEXT, least_context, room};
use super::program::most_rows;
use crate::backend::{Capacity, PAGE};
use crate::compile::Schedule;
use crate::error::{Error, Result};
use crate::ir::Room;
use crate::ops::Graph;

pub struct Partition {
    pub parts: Vec<Part>,
}

pub struct Part {
    pub card: usize,
    /// Of the card.
    name: String,
    pub schedule: Rc<Schedule>,
    pub plan: Plan,
}

impl Partition {
    /// With a stage for each of the `cards`, which come with their ordinals.
    pub fn new(graph: &Graph, capacity: Capacity, cards: &[(usize, Budget)]) -> Result<Self> {
        graph.check_context(capacity.context)?;
        let whole = Schedule::new(graph.clone());
        let schedules = match cards {
            [_] => vec![whole],
            _ => whole.cut(&choose_seams(&whole, capacity, cards)?),
        };
        let (mut parts, mut pinned) = (Vec::new(), 0);
        for (schedule, &(card, ref budget)) in schedules.into_iter().zip(cards) {
            let mut share = budget.clone();
            share.pinnable_bytes = budget.pinnable_bytes.saturating_sub(pinned);
            if cards.len() > 1 {
                share.name = format!("card {card} ({}) with its share of the layers", budget.name);
            }
            let plan = Sizes::new(&schedule, capacity, most_rows(budget.dialect))?.fit(&share)?;
            pinned += plan.split.host_bytes();
            parts.push(Part {
                card,
                name: budget.name.clone(),
                schedule: Rc::new(schedule),
                plan,
            });
        }
        if parts.len() > 1 {
            parts = levelled(parts)?;
        }
        Ok(Self { parts })
    }

    /// Whether no expert is in host memory, and the context was not lowered to make do.
    pub fn holds_all(&self) -> bool {
        self.parts.iter().all(|Part { schedule, plan, .. }| {
            let least = least_context(&schedule.graph, plan.capacity);
            plan.split.host_bytes() == 0 && plan.room.context >= least
        })
    }
}

/// Every row passes every stage, so all have the least of any one's sequences, context, pages and chunk.
fn levelled(parts: Vec<Part>) -> Result<Vec<Part>> {
    let least = |of: fn(&Plan) -> usize| parts.iter().map(|it| of(&it.plan)).min().unwrap_or(0);
    let capacity = Capacity {
        sequences: least(|it| it.capacity.sequences),
        captures: least(|it| it.capacity.captures),
        ..parts[0].plan.capacity
    };
    let room = Room {
        pages: least(|it| it.room.pages),
        ..room(capacity, least(|it| it.room.context))
    };
    let chunk = least(|it| it.chunk);
    let lowered = |part: Part| {
        let plan = part.plan.lowered(&part.schedule, capacity, room, chunk)?;
        Ok(Part { plan, ..part })
    };
    parts.into_iter().map(lowered).collect()
}

/// The seams that give each card the share of the weights and the state that it has of the free memory.
fn choose_seams(
    whole: &Schedule,
    capacity: Capacity,
    cards: &[(usize, Budget)],
) -> Result<Vec<usize>> {
    let seams = whole.seams();
    if seams.len() + 1 < cards.len() {
        return Err(Error::Usage(format!(
            "the model can be cut into at most {} stages; name fewer cards in --gpus",
            seams.len() + 1
        )));
    }
    let context = (capacity.context).unwrap_or(whole.graph.context.min(USEFUL_CONTEXT));
    // A pool's sequences are only fitted afterwards.
    let capacity = match capacity.pool {
        Some(_) => Capacity {
            sequences: 1,
            captures: 0,
            ..capacity
        },
        None => capacity,
    };
    let (mut all_bytes, mut bytes_before) = (0.0, Vec::new());
    for block in whole.cut(&seams) {
        let footprint = Sizes::new(&block, capacity, PAGE)?.footprint(context);
        all_bytes += (footprint.total() - footprint.working) as f64;
        bytes_before.push(all_bytes);
    }
    let room =
        |(_, it): &(usize, Budget)| it.free_bytes.saturating_sub(RESERVED_BYTES).max(1) as f64;
    let rooms_before = |end: usize| cards[..end].iter().map(room).sum::<f64>();
    let (mut chosen, mut first) = (Vec::new(), 0);
    for stage in 1..cards.len() {
        let goal = all_bytes * rooms_before(stage) / rooms_before(cards.len());
        let distance = |&index: &usize| (bytes_before[index] - goal).abs();
        // Each later stage needs a seam too.
        let open = first..=seams.len() + stage - cards.len();
        let nearest = open.min_by(|a, b| distance(a).total_cmp(&distance(b)));
        first = nearest.unwrap_or(first) + 1;
        chosen.push(seams[first - 1]);
    }
    Ok(chosen)
}

/// The ordinals of the fewest `cards` that hold all of a model, where those with the most free memory
/// are taken first. Failing that, of the most that it runs on at all, or else of every one.
pub fn fewest_cards(graph: &Graph, capacity: Capacity, cards: &[(usize, Budget)]) -> Vec<usize> {
    let mut ranked = cards.to_vec();
    ranked.sort_by_key(|(_, it)| std::cmp::Reverse(it.free_bytes));
    let mut best = cards.to_vec();
    for count in 1..=ranked.len() {
        let mut some = ranked[..count].to_vec();
        some.sort_by_key(|it| it.0);
        if let Ok(partition) = Partition::new(graph, capacity, &some) {
            best = some;
            if partition.holds_all() {
                break;
            }
        }
    }
    best.into_iter().map(|it| it.0).collect()
}

impl Part {
    /// The first and the last of which it has any matrix, as their names number them.
    pub fn layers(&self) -> Option<[usize; 2]> {
        let constants = (self.schedule.graph.trunk.iter()).flat_map(|it| it.op.constants().0);
        let layers = Vec::from_iter(constants.filter_map(|(_, constant)| {
            let name = &constant.matrices()?[0].tensor.name;
            name.split('.').find_map(|it| it.parse::<usize>().ok())
        }));
        Some([*layers.first()?, *layers.last()?])
    }
}

impl fmt::Display for Part {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "card {} ({})", self.card, self.name)?;
        if let Some([first, last]) = self.layers() {
            write!(formatter, ", layers {first} to {last}")?;
        }
        write!(formatter, ": {}", self.plan.footprint)
    }
}
