//! Turns a call of any operation into launches.

use super::{Op, Port, Ports};
use crate::codegen::common;
use crate::device::{Address, Launch};
use crate::error::Result;
use crate::ir::{DeviceRow, Room, State};
use crate::kernels::{Arguments, Compiled};

/// An operation whose constants and state have their places on a device.
pub struct Launcher {
    pub ports: Ports,
    /// The same in every call.
    fixed: Arguments,
    has_state: bool,
    /// The most rows of a sequence in one launch.
    at_once: usize,
}

/// Where a call's first row lies.
#[derive(Clone, Copy)]
pub struct Addresses<'a> {
    pub rows: Address,
    pub inputs: &'a [Address],
    pub outputs: &'a [Address],
    pub scratch: Address,
    pub workspace: Address,
}

impl Launcher {
    /// `state` is the address of its [`State::device_bytes`], if it has any.
    pub fn new(op: &dyn Op, mut constants: Arguments, state: Address, room: &Room) -> Self {
        let mut at_once = usize::MAX;
        if let Some(declared) = op.state() {
            let stash = (declared.stash_offset(room)).map_or(0, |it| state + it as u64);
            (constants
                .address(common::STATE, state)
                .address(common::STASH, stash))
            .integer(common::RING, declared.ring_pages(room).unwrap_or(0));
            if let State::Ring { .. } = declared {
                at_once = room.ring_rows;
            }
        }
        Self {
            ports: op.ports(),
            fixed: constants,
            has_state: op.state().is_some(),
            at_once,
        }
    }

    /// With a `count` of 0, the one row only names a slot whose kept drafts are to be applied.
    pub fn launches(
        &self,
        kernel: &Compiled,
        call: Addresses,
        count: usize,
    ) -> Result<Vec<Launch>> {
        self.segment_launches(kernel, call, &[count], 0)
    }

    /// For rows in segments of these `lengths`, as prompts bring. An operation with a state takes
    /// them one by one, or if its kernel packs, as many at once as `scratch_bytes` are enough for.
    pub fn segment_launches(
        &self,
        kernel: &Compiled,
        call: Addresses,
        lengths: &[usize],
        scratch_bytes: usize,
    ) -> Result<Vec<Launch>> {
        let whole = [lengths.iter().sum()];
        let lengths = if self.has_state { lengths } else { &whole };
        let cut = |&length: &usize| {
            let firsts = (0..length.max(1)).step_by(self.at_once);
            firsts.map(move |first| self.at_once.min(length - first))
        };
        let pieces = Vec::from_iter(lengths.iter().flat_map(cut));
        let (mut left, mut first, mut launches) = (&pieces[..], 0, Vec::new());
        while !left.is_empty() {
            // A piece that fills a ring may be followed by more of its sequence.
            let joins = |&next: &usize| {
                kernel.packs
                    && left[next - 1] < self.at_once
                    && kernel.scratch.of_segments(&left[..=next]) <= scratch_bytes
            };
            let own;
            (own, left) = left.split_at(1 + (1..left.len()).take_while(joins).count());
            let arguments = self.operands(call, first);
            launches.extend(kernel.packed_launches(own, &[&arguments, &self.fixed])?);
            first += own.iter().sum::<usize>();
        }
        Ok(launches)
    }

    /// Of the rows of `call` from `first` on.
    fn operands(&self, call: Addresses, first: usize) -> Arguments {
        let mut arguments = Arguments::default();
        let ports = self.ports.inputs.iter().chain(&self.ports.outputs);
        for (Port { name, width }, address) in ports.zip(call.inputs.iter().chain(call.outputs)) {
            arguments.address(name.clone(), address + (4 * first * width) as u64);
        }
        let rows = call.rows + (first * size_of::<DeviceRow>()) as u64;
        (arguments.address(common::ROWS, rows))
            .address(common::SCRATCH, call.scratch)
            .address(common::WORKSPACE, call.workspace);
        arguments
    }
}
