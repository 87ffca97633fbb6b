//! WGSL has no pointers, so a template declares its parameters in `//@ KIND NAME: TYPE` lines, and
//! linking turns those into bindings with functions that load and store. One operand may then
//! span several bindings without its kernel knowing.

use std::fmt::Write;

use crate::codegen::Source;
use crate::error::{Error, Result};

const MARK: &str = "//@ ";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// An array behind `load_NAME(i)`. Of `vec4<u32>`, `word_of_NAME(i, word)` also gives one word.
    Read,
    /// An array behind `load_NAME(i)` and `store_NAME(i, value)`.
    Write,
    /// Words behind `load_NAME`, `store_NAME` and `add_to_NAME`, which gives the old value.
    Atomic,
    /// `arguments.NAME`, of 32 bits.
    Value,
    /// `arguments.NAME_address`: where an array lies, in units of 16 bytes and modulo 2^32.
    Address,
}

#[derive(Clone, Debug)]
pub struct Parameter {
    pub kind: Kind,
    pub name: String,
    pub element: String,
}

impl Parameter {
    pub fn is_array(&self) -> bool {
        matches!(self.kind, Kind::Read | Kind::Write | Kind::Atomic)
    }

    pub fn element_bytes(&self) -> usize {
        match self.element.get(..4) {
            Some("vec4") => 16,
            Some("vec2") => 8,
            _ => 4,
        }
    }

    /// Its field of the arguments. For an array, that is the index at which the operand starts.
    pub fn field(&self) -> String {
        match self.kind {
            Kind::Address => format!("{}_address", self.name),
            _ => self.name.clone(),
        }
    }
}

/// How one array is bound.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Binding {
    pub windows: usize,
    /// WebGPU asks this of every use of a buffer that any binding writes.
    pub writable: bool,
}

/// Binding 0 holds the arguments: `first_block`, then a word for each parameter. The arrays follow
/// in order, and `table` comes last.
#[derive(Clone, Debug, Default)]
pub struct Interface {
    pub parameters: Vec<Parameter>,
    /// Constants behind `load_table(i)`. Some drivers copy a shader's own arrays into every thread.
    pub table: Vec<u32>,
    /// They run one after another, each on all the blocks.
    pub entry_points: Vec<String>,
}

impl Interface {
    pub fn of(source: &Source) -> Result<Self> {
        let mut interface = Self::default();
        let mut lines = source.body.lines();
        while let Some(line) = lines.next() {
            if line.starts_with("@compute") {
                let name = lines.next().and_then(|it| it.strip_prefix("fn "));
                let name = name.and_then(|it| it.split_once('('));
                (interface.entry_points).extend(name.map(|(name, _)| name.to_owned()));
            } else if let Some(declaration) = line.strip_prefix(MARK) {
                interface.declare(declaration).ok_or_else(|| {
                    Error::Compile(format!(
                        "the template of {} has `{line}`; expected `{MARK}KIND NAME: TYPE`, where \
                         KIND is read, write, atomic, value or address",
                        source.name
                    ))
                })?;
            }
        }
        Ok(interface)
    }

    fn declare(&mut self, declaration: &str) -> Option<()> {
        let (kind, rest) = declaration.split_once(' ')?;
        let kind = match kind {
            "read" => Kind::Read,
            "write" => Kind::Write,
            "atomic" => Kind::Atomic,
            "value" => Kind::Value,
            "address" => Kind::Address,
            "table" => {
                for word in rest.split_whitespace() {
                    let digits = word.strip_prefix("0x")?.trim_end_matches(',');
                    self.table.push(u32::from_str_radix(digits, 16).ok()?);
                }
                return Some(());
            }
            _ => return None,
        };
        let (name, element) = rest.split_once(": ")?;
        self.parameters.push(Parameter {
            kind,
            name: name.to_owned(),
            element: element.trim().to_owned(),
        });
        Some(())
    }

    pub fn arrays(&self) -> impl Iterator<Item = &Parameter> {
        self.parameters.iter().filter(|it| it.is_array())
    }

    /// For operands that each fit one binding, in buffers of their own.
    pub fn plain(&self) -> Vec<Binding> {
        let binding = |array: &Parameter| Binding {
            windows: 1,
            writable: array.kind != Kind::Read,
        };
        self.arrays().map(binding).collect()
    }

    /// The whole module. All of an array's windows but the last have `window_bytes`.
    pub fn link(&self, source: &Source, bindings: &[Binding], window_bytes: usize) -> String {
        let mut text = format!(
            "{}struct Arguments {{\n  first_block: u32,\n",
            source.prelude
        );
        for parameter in &self.parameters {
            let element = match parameter.kind {
                Kind::Value => &parameter.element,
                _ => "u32",
            };
            let _ = writeln!(text, "  {}: {element},", parameter.field());
        }
        text += "}\n@group(0) @binding(0) var<uniform> arguments: Arguments;\n";
        let mut number = 1;
        for (array, binding) in self.arrays().zip(bindings) {
            text += &declaration(array, *binding, number, window_bytes);
            number += binding.windows;
        }
        if !self.table.is_empty() {
            let _ = writeln!(
                text,
                "\n@group(0) @binding({number}) var<storage, read> table: array<u32>;\n\
                 fn load_table(i: u32) -> u32 {{ return table[i]; }}"
            );
        }
        let code = source.body.lines().filter(|line| !line.starts_with(MARK));
        code.fold(text + "\n", |text, line| text + line + "\n")
    }
}

/// An array's bindings, from number `first`, and its functions.
fn declaration(array: &Parameter, binding: Binding, first: usize, window_bytes: usize) -> String {
    let Parameter { name, element, .. } = array;
    let access = if binding.writable {
        "read_write"
    } else {
        "read"
    };
    let stored = match array.kind {
        Kind::Atomic => "atomic<u32>",
        _ => element,
    };
    let mut text = "\n".to_owned();
    for window in 0..binding.windows {
        let _ = writeln!(
            text,
            "@group(0) @binding({}) var<storage, {access}> {name}_{window}: array<{stored}>;",
            first + window
        );
    }
    // In `statement`, `#` stands for the element at `index`.
    let mut function = |signature: String, index: &str, statement: &str| {
        let at = format!("arguments.{name} + {index}");
        let on = |window, at: &str| statement.replace('#', &format!("{name}_{window}[{at}]"));
        if binding.windows == 1 {
            let _ = writeln!(text, "fn {signature} {{ {} }}", on(0, &at));
            return;
        }
        let length = window_bytes / array.element_bytes();
        let _ = writeln!(text, "fn {signature} {{\n  let at = {at};");
        for window in 0..binding.windows {
            let test = match window + 1 < binding.windows {
                true => format!("if at / {length}u == {window}u "),
                false => String::new(),
            };
            let otherwise = if window > 0 { "else " } else { "" };
            let statement = on(window, &format!("at % {length}u"));
            let _ = writeln!(text, "  {otherwise}{test}{{ {statement} }}");
        }
        text += "}\n";
    };
    let load = format!("load_{name}(i: u32) -> {element}");
    let store = format!("store_{name}(i: u32, value: {element})");
    if array.kind == Kind::Atomic {
        function(load, "i", "return atomicLoad(&#);");
        function(store, "i", "atomicStore(&#, value);");
        let add = format!("add_to_{name}(i: u32, value: u32) -> u32");
        function(add, "i", "return atomicAdd(&#, value);");
    } else {
        function(load, "i", "return #;");
        if array.kind == Kind::Write {
            function(store, "i", "# = value;");
        } else if element == "vec4<u32>" {
            let word = format!("word_of_{name}(i: u32, word: u32) -> u32");
            function(word, "i + word / 4u", "return #[word % 4u];");
        }
    }
    text
}
