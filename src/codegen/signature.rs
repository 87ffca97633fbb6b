//! A kernel's parameters, with their types and what it does with them. CUDA's parameter list and
//! WGSL's bindings are both rendered from this, and launches are checked against it.

use super::Dialect;

/// The arguments that every call has, whatever its operation.
pub mod common {
    /// How many rows the call has.
    pub const TOKENS: &str = "tokens";
    /// Their `DeviceRow`s, followed by their page tables.
    pub const ROWS: &str = "rows";
    /// Memory through which a call's passes hand on their results.
    pub const SCRATCH: &str = "staged";
    /// See [`crate::codegen::Workspace`].
    pub const WORKSPACE: &str = "workspace";
    /// The operation's declared state, and the stashed drafts of a recurrent one.
    pub const STATE: &str = "state";
    pub const STASH: &str = "stash";
    /// The pages of each slot's ring.
    pub const RING: &str = "ring";
}

/// What a parameter or its elements are called in each dialect. Where it has no name, that
/// dialect's kernel does not take the parameter.
#[derive(Clone, Copy)]
pub struct Type {
    cuda: Option<&'static str>,
    wgsl: Option<&'static str>,
}

impl Type {
    pub const F32: Self = Self::new("float", "f32");
    /// Floats that WGSL reads four at a time.
    pub const F32_QUADS: Self = Self::new("float", "vec4<f32>");
    pub const U32: Self = Self::new("u32", "u32");
    /// Weights in the device's layout.
    pub const TILES: Self = Self::new("u8", "vec4<u32>");
    pub const ROW: Self = Self::new("Row", "u32");
    /// Every argument of a CUDA kernel is eight bytes wide, and every one of WGSL's four.
    pub const SIGNED: Self = Self::new("i64", "u32");
    pub const UNSIGNED: Self = Self::new("u64", "u32");

    pub const fn new(cuda: &'static str, wgsl: &'static str) -> Self {
        let (cuda, wgsl) = (Some(cuda), Some(wgsl));
        Self { cuda, wgsl }
    }

    pub const fn cuda(name: &'static str) -> Self {
        let (cuda, wgsl) = (Some(name), None);
        Self { cuda, wgsl }
    }

    pub const fn wgsl(name: &'static str) -> Self {
        let (cuda, wgsl) = (None, Some(name));
        Self { cuda, wgsl }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Access {
    /// An array. In WGSL it is behind `load_NAME(i)`, and of `vec4<u32>`, `word_of_NAME(i, word)`
    /// also gives one word.
    Read,
    /// An array that may be read too. WGSL also has `store_NAME(i, value)`.
    Write,
    /// The same for words. WGSL also has `add_to_NAME(i, value)`, which gives the old value.
    Atomic,
    /// `arguments.NAME` in WGSL.
    Integer,
    /// The same, and `as_float(NAME)` in CUDA.
    Float,
    /// WGSL's `arguments.NAME_address`: where an array lies, in units of 16 bytes and modulo 2^32.
    Origin,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Parameter {
    /// The argument of a call that it takes.
    pub argument: String,
    /// What the kernel calls it.
    pub name: String,
    pub access: Access,
    /// Its type, or that of an array's elements.
    pub element: &'static str,
}

impl Parameter {
    pub fn is_array(&self) -> bool {
        matches!(self.access, Access::Read | Access::Write | Access::Atomic)
    }

    pub fn is_written(&self) -> bool {
        matches!(self.access, Access::Write | Access::Atomic)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Signature {
    pub dialect: Dialect,
    pub parameters: Vec<Parameter>,
}

impl Signature {
    pub fn new(dialect: Dialect) -> Self {
        let parameters = Vec::new();
        Self {
            dialect,
            parameters,
        }
    }

    pub fn read(self, argument: &str, element: Type) -> Self {
        self.with(Access::Read, argument, argument, element)
    }

    pub fn write(self, argument: &str, element: Type) -> Self {
        self.with(Access::Write, argument, argument, element)
    }

    pub fn integer(self, argument: &str, kind: Type) -> Self {
        self.with(Access::Integer, argument, argument, kind)
    }

    pub fn float(self, argument: &str) -> Self {
        self.with(Access::Float, argument, argument, Type::new("u64", "f32"))
    }

    /// The number of rows, which the kernel calls `count`.
    pub fn count(self) -> Self {
        self.with(Access::Integer, common::TOKENS, "count", Type::UNSIGNED)
    }

    /// RMSNorm's weights and epsilon, as `PREFIXgain` and `PREFIXepsilon`.
    pub fn norm(self, prefix: &str) -> Self {
        (self.read(&format!("{prefix}gain"), Type::F32)).float(&format!("{prefix}epsilon"))
    }

    /// A parameter that the kernel knows by a `name` of its own.
    pub fn with(mut self, access: Access, argument: &str, name: &str, kind: Type) -> Self {
        let element = match self.dialect {
            Dialect::Cuda => kind.cuda,
            Dialect::Wgsl => kind.wgsl,
        };
        self.parameters.extend(element.map(|element| Parameter {
            argument: argument.into(),
            name: name.into(),
            access,
            element,
        }));
        self
    }

    pub fn when(self, condition: bool, more: impl FnOnce(Self) -> Self) -> Self {
        if condition { more(self) } else { self }
    }

    pub fn arrays(&self) -> impl Iterator<Item = &Parameter> {
        self.parameters.iter().filter(|it| it.is_array())
    }

    /// What stands between a CUDA kernel's brackets.
    pub(super) fn cuda_list(&self) -> String {
        const LINE: usize = 110;
        let mut lines = vec![String::new()];
        for Parameter {
            name,
            access,
            element,
            ..
        } in &self.parameters
        {
            let text = match access {
                Access::Read => format!("const {element}* {name}, "),
                Access::Write | Access::Atomic => format!("{element}* {name}, "),
                Access::Integer | Access::Float | Access::Origin => format!("{element} {name}, "),
            };
            match lines.last_mut() {
                Some(line) if line.len() + text.len() <= LINE => *line += &text,
                _ => lines.push(text),
            }
        }
        let list = String::from_iter(lines.iter().map(|it| format!("\n    {}", it.trim_end())));
        list.trim_end_matches(',').into()
    }
}
