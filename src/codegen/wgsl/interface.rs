//! WGSL has no pointers, so linking turns a kernel's signature into bindings, with functions that
//! load and store. One operand may then span several bindings without its kernel knowing.
//!
//! Binding 0 holds the arguments: `first_block`, then a word for each parameter. The arrays follow
//! in order, and the kernel's table comes last.

use std::fmt::Write;

use crate::codegen::{Access, Parameter, Source};

impl Parameter {
    pub fn element_bytes(&self) -> usize {
        match self.element.get(..4) {
            Some("vec4") => 16,
            Some("vec2") => 8,
            _ => 4,
        }
    }

    /// Its field of the arguments. For an array, that is the index at which the operand starts.
    pub fn field(&self) -> String {
        match self.access {
            Access::Origin => format!("{}_address", self.name),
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

impl Source {
    /// A WGSL kernel as a whole module, for operands that each fit one binding.
    pub fn to_module(&self) -> String {
        self.link(&self.plain_bindings(), 0)
    }

    /// For operands that each fit one binding, in buffers of their own.
    pub fn plain_bindings(&self) -> Vec<Binding> {
        let binding = |array: &Parameter| Binding {
            windows: 1,
            writable: array.is_written(),
        };
        self.signature.arrays().map(binding).collect()
    }

    /// The whole module. All of an array's windows but the last have `window_bytes`.
    pub fn link(&self, bindings: &[Binding], window_bytes: usize) -> String {
        let mut text = format!("{}struct Arguments {{\n  first_block: u32,\n", self.prelude);
        for parameter in &self.signature.parameters {
            let element = if parameter.is_array() {
                "u32"
            } else {
                parameter.element
            };
            let _ = writeln!(text, "  {}: {element},", parameter.field());
        }
        text += "}\n@group(0) @binding(0) var<uniform> arguments: Arguments;\n";
        let mut number = 1;
        for (array, binding) in self.signature.arrays().zip(bindings) {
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
        text + "\n" + &self.body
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
    let stored = match array.access {
        Access::Atomic => "atomic<u32>",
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
    if array.access == Access::Atomic {
        function(load, "i", "return atomicLoad(&#);");
        function(store, "i", "atomicStore(&#, value);");
        let add = format!("add_to_{name}(i: u32, value: u32) -> u32");
        function(add, "i", "return atomicAdd(&#, value);");
    } else {
        function(load, "i", "return #;");
        if array.access == Access::Write {
            function(store, "i", "# = value;");
        } else if *element == "vec4<u32>" {
            let word = format!("word_of_{name}(i: u32, word: u32) -> u32");
            function(word, "i + word / 4u", "return #[word % 4u];");
        }
    }
    text
}
