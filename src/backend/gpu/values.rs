//! Where a plan's values live. A place is used again once its value has been read for the last time.

use std::collections::HashMap;

use super::split::Split;
use crate::backend::fuse::Steps;
use crate::model::Value;

pub struct Places {
    offsets: HashMap<Value, usize>,
    pub bytes: usize,
    /// The bytes of each place, in order.
    pub sizes: Vec<usize>,
}

impl Places {
    /// The trunk's values have `trunk_rows` rows, and the head's `head_rows`.
    pub fn new(steps: &Steps, trunk_rows: usize, head_rows: usize) -> Self {
        let reads = steps.all.iter().enumerate();
        let last_reader: HashMap<Value, usize> = reads
            .flat_map(|(index, step)| step.inputs().into_iter().map(move |it| (it, index)))
            .collect();
        let mut places = Self {
            offsets: HashMap::new(),
            bytes: 0,
            sizes: Vec::new(),
        };
        // Each place's offset and size, and the last step that needs what it holds.
        let mut taken: Vec<(usize, usize, usize)> = Vec::new();
        places.place_routers(steps, trunk_rows, head_rows);
        for (index, step) in steps.all.iter().enumerate() {
            let rows = if index < steps.head {
                trunk_rows
            } else {
                head_rows
            };
            for value in step.outputs() {
                if places.offsets.contains_key(value) {
                    continue;
                }
                let size = (4 * rows * steps.widths[value.0]).next_multiple_of(256);
                let until = last_reader.get(value).copied().unwrap_or(usize::MAX);
                let offset = match taken
                    .iter_mut()
                    .find(|place| place.1 == size && place.2 < index)
                {
                    Some(place) => {
                        place.2 = until;
                        place.0
                    }
                    None => {
                        taken.push((places.bytes, size, until));
                        places.bytes += size;
                        places.sizes.push(size);
                        places.bytes - size
                    }
                };
                places.offsets.insert(*value, offset);
            }
        }
        places
    }

    /// The trunk's routers share one place, each starting a decode step's rows after the one before.
    /// So all their logits outlast such a step, and one copy tells the host which experts it used.
    fn place_routers(&mut self, steps: &Steps, trunk_rows: usize, step_rows: usize) {
        let mut start = 0;
        for layer in Split::new(steps).layers {
            let bytes = |rows: usize| (4 * rows * layer.experts).next_multiple_of(256);
            self.offsets.insert(layer.routing.logits, start);
            self.bytes = self.bytes.max(start + bytes(trunk_rows));
            start += bytes(step_rows);
        }
        self.sizes.extend((self.bytes > 0).then_some(self.bytes));
    }

    pub fn offset(&self, value: Value) -> usize {
        self.offsets[&value]
    }
}
