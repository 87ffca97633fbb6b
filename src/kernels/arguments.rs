//! What a call passes to its kernels, by name.

use std::borrow::Cow;

use crate::device::Address;

type Name = Cow<'static, str>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Argument {
    Address(Address),
    Integer(u64),
    Float(f32),
}

#[derive(Clone, Debug, Default)]
pub struct Arguments(Vec<(Name, Argument)>);

impl Arguments {
    pub fn address(&mut self, name: impl Into<Name>, address: Address) -> &mut Self {
        self.set(name, Argument::Address(address))
    }

    pub fn integer(&mut self, name: impl Into<Name>, value: usize) -> &mut Self {
        self.set(name, Argument::Integer(value as u64))
    }

    pub fn float(&mut self, name: impl Into<Name>, value: f32) -> &mut Self {
        self.set(name, Argument::Float(value))
    }

    fn set(&mut self, name: impl Into<Name>, argument: Argument) -> &mut Self {
        self.0.push((name.into(), argument));
        self
    }

    pub fn get(&self, name: &str) -> Option<Argument> {
        self.0.iter().find(|it| it.0 == name).map(|it| it.1)
    }
}

/// One entry of a table of experts. On CUDA their weights may lie anywhere. WGSL cannot follow a
/// pointer, so there they must all lie in the allocation or part that the kernel is given.
#[derive(Clone, Copy, bytemuck::NoUninit)]
#[repr(C)]
pub struct ExpertEntry {
    weights: Address,
    scale: f32,
    padding: u32,
}

impl ExpertEntry {
    pub fn new(weights: Address, scale: f32) -> Self {
        Self {
            weights,
            scale,
            padding: 0,
        }
    }
}
