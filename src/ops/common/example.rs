//! Random calls of any operation, on which its kernels are checked against its own form on the CPU,
//! and timed.

use fastrand::Rng;
use half::f16;

use super::fixture::{Call, Calls, Checked, Memory};
use super::{Batch, Constant, Kept, Launcher, Op, Port, Store};
use crate::cpu::simd::Simd;
use crate::cpu::{Activations, Cores, Multiplier, Repacked};
use crate::error::Result;
use crate::ir::{Bounded, KvType, Norm, PAGE, Phase, Room, Row, State, Values};
use crate::kernels::{Arguments, Compiled};
use crate::tune::{Fixture, Stretch, Testbed, random_values};

/// Where checked sequences with keys and values start: late enough that several blocks share their
/// positions, at the very beginning, and at the end of a page.
const CHECKED_DEPTHS: [usize; 3] = [5 * PAGE + 13, 0, PAGE - 1];

/// The rows of a checked chunk: a whole page, and a ragged rest.
const CHUNK_ROWS: usize = PAGE + 5;

/// Those of other prompts in that chunk, where a kernel takes several at once.
const PACKED_ROWS: [usize; 2] = [37, 3];

/// Timed sequences keep at most this many bytes of keys and values together.
const MOST_TIMED_BYTES: usize = 256 << 20;

/// A long sequence costs several short ones, so this many weigh about as much as it does.
const SHORT_CALLS: usize = 8;

/// From a call's inputs and the CPU's output, what a kernel's output may be.
type Bounds = dyn Fn(&[&[f32]], &[f32]) -> Vec<Bounded>;

/// An input's numbers for one row.
type RowMaker = dyn Fn(&Row, &mut Rng) -> Vec<f32>;

/// An operation of some problem's shape, with random constants.
pub struct Example {
    op: Box<dyn Op>,
    phase: Phase,
    /// Of a decode step.
    sequences: usize,
    /// Each one's rows in a checked decode step.
    run: usize,
    kv: KvType,
    bounds: Box<Bounds>,
    /// Added to the depth of the first checked sequence.
    extra_depth: usize,
    /// An input that cannot be drawn as the others are.
    special: Option<(&'static str, Box<RowMaker>)>,
}

pub fn random_norm(length: usize, epsilon: f32, rng: &mut Rng) -> Norm {
    let weight = random_values(length, 0.5..1.5, rng).into();
    Norm { weight, epsilon }
}

impl Example {
    /// Tokens are below this.
    pub const VOCABULARY: usize = 21;

    /// Its inputs are drawn from -1 to 1. No output may be further than `error` from the CPU's.
    pub fn new(op: impl Op, error: f64) -> Self {
        let bound = move |&value: &f32| Bounded {
            value: value.into(),
            error,
        };
        Self::bounded(op, move |_, expected| expected.iter().map(bound).collect())
    }

    pub fn bounded(
        op: impl Op,
        bounds: impl Fn(&[&[f32]], &[f32]) -> Vec<Bounded> + 'static,
    ) -> Self {
        Self {
            op: Box::new(op),
            phase: Phase::Decode,
            sequences: 2,
            run: 2,
            kv: KvType::default(),
            bounds: Box::new(bounds),
            extra_depth: 0,
            special: None,
        }
    }

    /// For kernels of `phase` that take `sequences` in a decode step, with up to `run` rows of each.
    pub fn called(self, phase: Phase, sequences: usize, run: usize) -> Self {
        Self {
            phase,
            sequences: if phase == Phase::Prefill {
                1
            } else {
                sequences
            },
            run: if phase == Phase::Prefill {
                CHUNK_ROWS
            } else {
                run
            },
            ..self
        }
    }

    pub fn with_kv(self, kv: KvType) -> Self {
        Self { kv, ..self }
    }

    /// For an operation that does its real work only beyond so many positions.
    pub fn deeper_by(self, extra_depth: usize) -> Self {
        Self {
            extra_depth,
            ..self
        }
    }

    pub fn with_input(
        self,
        port: &'static str,
        draw: impl Fn(&Row, &mut Rng) -> Vec<f32> + 'static,
    ) -> Self {
        let special = Some((port, Box::new(draw) as _));
        Self { special, ..self }
    }

    fn special_input(&self, port: &Port, rows: &[Row], rng: &mut Rng) -> Option<Vec<f32>> {
        let (_, draw) = self.special.as_ref().filter(|it| it.0 == port.name)?;
        Some(rows.iter().flat_map(|row| draw(row, rng)).collect())
    }

    pub fn fixture<'a>(
        mut self,
        testbed: Testbed<'a>,
        kernels: &[&Compiled],
        cold_bytes: usize,
    ) -> Result<Box<dyn Fixture + 'a>> {
        let mut memory = Memory {
            device: testbed.device,
            buffers: Vec::new(),
        };
        let constants = memory.constants(testbed, &*self.op)?;
        // An operation with no state has the same kernels for prompts, but a table may be too short.
        let has_table = (self.op.constants().0.iter()).any(|it| matches!(it.1, Constant::Table(_)));
        if self.phase == Phase::Prefill || (self.op.state().is_none() && !has_table) {
            self.run = self.run.max(testbed.stretch.rows);
        }
        let checked = self.checked(&mut memory, &constants, kernels, testbed.stretch)?;
        let timed = match cold_bytes {
            0 => Vec::new(),
            _ => self.timed(&mut memory, &constants, kernels, cold_bytes)?,
        };
        Ok(Box::new(Calls {
            memory,
            checked,
            timed,
        }))
    }

    /// Sequence `index` has its own pages, backwards so that no table is the identity.
    fn room(&self, sequences: usize, context: usize) -> (Room, Vec<Vec<u32>>) {
        let own = context.div_ceil(PAGE);
        let room = Room {
            kv: self.kv,
            context,
            sequences,
            pages: sequences * own,
            slots: sequences,
            stashes: 0,
            ring_rows: 8 * PAGE,
        };
        let table = |index: usize| {
            (index * own..(index + 1) * own)
                .rev()
                .map(|it| it as u32)
                .collect()
        };
        (room, (0..sequences).map(table).collect())
    }

    /// Several steps of a few sequences, so that each reads the state that the one before left.
    fn checked(
        &self,
        memory: &mut Memory,
        constants: &Arguments,
        kernels: &[&Compiled],
        stretch: Stretch,
    ) -> Result<Checked> {
        let (rng, declared) = (&mut Rng::with_seed(1), self.op.state());
        let has_history = declared.as_ref().is_some_and(|it| it.heads().is_some());
        let mut depths = CHECKED_DEPTHS.map(|depth| if has_history { depth } else { 0 });
        depths[0] += self.extra_depth;
        let runs = match kernels.iter().any(|it| it.packs) {
            true => [&[self.run], &PACKED_ROWS[..]].concat(),
            false => vec![self.run; self.sequences.min(depths.len())],
        };
        let steps = if self.run > 2 { 2 } else { 5 };
        let mut depths = depths[..runs.len()].to_vec();
        depths[0] += if has_history { stretch.depth } else { 0 };
        let (room, tables) = self.room(depths.len(), depths[0] + steps * self.run);
        let row = |slot: usize, position: usize| Row {
            token: ((5 * position + 3 * slot) % Self::VOCABULARY) as u32,
            position,
            pages: &tables[slot],
            slot: slot as u32,
            is_long: slot % 2 == 1,
        };

        let mut store = declared.as_ref().map(|state| Store::new(state, room));
        let mut image = vec![0; declared.as_ref().map_or(0, |it| it.device_bytes(&room))];
        if let Some((state, store)) = declared.as_ref().zip(store.as_mut()) {
            for (slot, &depth) in depths.iter().enumerate() {
                // A borrower's lender would have written the rows' own positions.
                let written = usize::from(self.op.borrows_state()) * steps * self.run;
                (0..depth + written)
                    .for_each(|at| remember(state, &room, &row(slot, at), store, &mut image, rng));
            }
        }
        let state = memory.allocate(image.len())?;
        let launcher = Launcher::new(&*self.op, constants.clone(), state, &room);

        let (cores, weights) = (Cores::new(Some(1), Simd::best())?, Repacked::default());
        let cpu = Multiplier {
            cores: &cores,
            weights: &weights,
            activations: Activations::F32,
        };
        let mut calls = Vec::new();
        for step in 0..steps {
            let own = |slot: usize| {
                let start = depths[slot] + step * runs[slot];
                (start..start + runs[slot]).map(move |position| row(slot, position))
            };
            let rows = Vec::from_iter((0..runs.len()).rev().flat_map(own));
            let draw = |port: &Port| {
                (self.special_input(port, &rows, rng))
                    .unwrap_or_else(|| random_values(rows.len() * port.width, -1.0..1.0, rng))
            };
            let inputs = Vec::from_iter(launcher.ports.inputs.iter().map(draw));
            let inputs = Vec::from_iter(inputs.iter().map(Vec::as_slice));
            let outputs = match &mut store {
                Some(store) => store.run(&*self.op, cpu, (&rows, 0), &inputs),
                None => {
                    let batch = Batch {
                        rows: &rows,
                        cpu,
                        kept: Kept::Nothing,
                    };
                    self.op.run(batch, &inputs)
                }
            };
            let expected = outputs
                .iter()
                .map(|output| (self.bounds)(&inputs, output))
                .collect();
            calls.push((
                memory.call(&launcher, self.phase, &rows, &inputs, kernels)?,
                expected,
            ));
        }
        Ok(Checked {
            launcher,
            state,
            image,
            calls,
        })
    }

    /// Calls large enough to fill the card, each on state that L2 no longer holds.
    fn timed(
        &self,
        memory: &mut Memory,
        constants: &Arguments,
        kernels: &[&Compiled],
        cold_bytes: usize,
    ) -> Result<Vec<(Launcher, Call)>> {
        let (sms, declared) = (memory.device.info().sms, self.op.state());
        let position_bytes =
            (declared.as_ref().and_then(State::heads)).map(|it| it.position_bytes(self.kv));
        let (run, mut depths) = match self.phase {
            Phase::Prefill => (16 * sms, vec![(8 * sms, 2)]),
            Phase::Decode => (1, vec![(4 * sms, SHORT_CALLS)]),
        };
        if let (Phase::Decode, Some(bytes)) = (self.phase, position_bytes) {
            depths.push((
                (128 * sms).min(MOST_TIMED_BYTES / bytes / self.sequences),
                1,
            ));
        }
        // WGSL has one kernel for a prompt's attention, which would take long there.
        let is_tuned = !memory.device.info().arch.is_wgsl();
        if self.phase == Phase::Prefill && position_bytes.is_some() && is_tuned {
            depths = vec![(8 * sms, SHORT_CALLS / 2), (64 * sms, 1)];
        }
        let mut calls = Vec::new();
        for (depth, count) in depths {
            let (room, tables) = self.room(self.sequences, depth + run);
            let rows = Vec::from_iter((tables.iter().zip(0..)).flat_map(|(pages, slot)| {
                (depth..depth + run).map(move |position| Row {
                    token: slot % Self::VOCABULARY as u32,
                    position,
                    pages,
                    slot,
                    is_long: false,
                })
            }));
            let (rng, ports) = (&mut Rng::with_seed(2), self.op.ports());
            let draw = |port: &Port| {
                (self.special_input(port, &rows, rng))
                    .unwrap_or_else(|| random_values(port.width, -1.0..1.0, rng).repeat(rows.len()))
            };
            let inputs = Vec::from_iter(ports.inputs.iter().map(draw));
            let inputs = Vec::from_iter(inputs.iter().map(Vec::as_slice));
            let bytes = declared.as_ref().map_or(0, |it| it.device_bytes(&room));
            let copies = count.min(cold_bytes.div_ceil(bytes.max(1)));
            let states = (0..copies)
                .map(|_| memory.allocate(bytes))
                .collect::<Result<Vec<_>>>()?;
            for &state in &states {
                // Small numbers, in every type that state is kept in.
                memory.device.fill(state, 0x31, bytes.max(16))?;
            }
            let launcher = |state| Launcher::new(&*self.op, constants.clone(), state, &room);
            let call = memory.call(&launcher(states[0]), self.phase, &rows, &inputs, kernels)?;
            calls.extend(
                states
                    .iter()
                    .cycle()
                    .take(count)
                    .map(|&it| (launcher(it), call.clone())),
            );
        }
        Ok(calls)
    }
}

/// Gives `row` a random key and value, in the CPU's `store` and in the `image` of a device's.
fn remember(
    state: &State,
    room: &Room,
    row: &Row,
    store: &mut Store,
    image: &mut [u8],
    rng: &mut Rng,
) {
    let (Some(heads), Some(cache)) = (state.heads(), store.cache()) else {
        return;
    };
    let (stride, page) = (
        heads.head_bytes(room.kv),
        state.page_of(room, row, row.position / PAGE),
    );
    let first_value = heads.size - heads.value_size();
    for side in 0..heads.sides() {
        // Both types hold these exactly: a head's largest makes its 8-bit scale 1/128.
        let code = |index| match index % heads.size == first_value {
            true => 127,
            false => rng.i32(-127..=127),
        };
        let codes = Vec::from_iter((0..heads.count * heads.size).map(code));
        let numbers = Vec::from_iter(codes.iter().map(|&it| it as f32 / 128.0));
        match (side, heads.values) {
            (1, _) => cache.values.write(row, &numbers),
            (_, Values::Stored | Values::None) => cache.keys.write(row, &numbers),
            (_, Values::InKey(_)) => {
                let values = numbers.chunks(heads.size).map(|it| &it[first_value..]);
                cache.values.write(row, &Vec::from_iter(values).concat());
                cache.keys.write(row, &numbers);
            }
        }
        for (head, codes) in codes.chunks(heads.size).enumerate() {
            let bytes: Vec<u8> = match heads.stored_as(room.kv) {
                KvType::F16 => (codes.iter())
                    .flat_map(|&it| f16::from_f32(it as f32 / 128.0).to_le_bytes())
                    .collect(),
                KvType::Q8 => (codes.iter().map(|it| (it + 128) as u8))
                    .chain(1f32.to_le_bytes())
                    .collect(),
            };
            let at =
                ((page * heads.count + head) * heads.sides() + side) * PAGE + row.position % PAGE;
            image[at * stride..][..bytes.len()].copy_from_slice(&bytes);
        }
    }
}
