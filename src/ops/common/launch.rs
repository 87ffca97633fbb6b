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
    /// The most rows in one launch.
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
        let mut launches = Vec::new();
        for first in (0..count.max(1)).step_by(self.at_once) {
            let mut arguments = Arguments::default();
            let ports = self.ports.inputs.iter().chain(&self.ports.outputs);
            for (Port { name, width }, address) in ports.zip(call.inputs.iter().chain(call.outputs))
            {
                arguments.address(name.clone(), address + (4 * first * width) as u64);
            }
            (arguments.address(
                common::ROWS,
                call.rows + (first * size_of::<DeviceRow>()) as u64,
            ))
            .address(common::SCRATCH, call.scratch)
            .address(common::WORKSPACE, call.workspace);
            let tokens = self.at_once.min(count - first);
            launches.extend(kernel.launches(tokens, &[&arguments, &self.fixed])?);
        }
        Ok(launches)
    }
}
