//! A packing: how quantized safetensors spread a matrix over several tensors. `docs/packings.md` is
//! the reference.

use serde::Deserialize;
use toml::{Spanned, Value};

use super::source::{Entries, Formula, Location, Source, in_file_order};
use super::{Expr, FieldKind};
use crate::error::Result;

/// In a position: the matrix's row, and its input.
pub const ROW: &str = "r";
pub const INPUT: &str = "i";
/// The values that every packing must give: the matrix's rows, and their length.
pub const SIZES: [&str; 2] = ["n", "k"];

/// Its expressions use no unknown names.
#[derive(Debug)]
pub struct Packing {
    pub name: String,
    pub location: Location,
    /// What follows the stem in the matrix's name.
    pub yields: String,
    /// Paths of the parts of `quantization_config` that may describe a matrix.
    pub scopes: Vec<String>,
    /// Keys, and the values that each may have.
    pub when: Vec<(String, Vec<serde_json::Value>)>,
    /// Endings of the names of tensors that change no weight.
    pub ignore: Vec<String>,
    pub settings: Vec<(String, Setting)>,
    /// Each may use the settings, the names that shapes give, and those before it.
    pub values: Vec<(String, Expr)>,
    /// The first holds the codes, and is always there.
    pub parts: Vec<Part>,
    pub bias: Expr,
    pub table: Option<Table>,
    /// `scale`, `zero` and `offset` as a format has them, by their keys.
    pub terms: Vec<(&'static str, Expr)>,
    /// Fields of `f32` that are worked out at load.
    pub computed: Vec<(String, Expr)>,
    /// Multiplies a whole matrix.
    pub side: Option<Expr>,
    /// The part whose largest power of two joins the side scale. The weights are in proportion to it.
    pub lift: Option<usize>,
    /// The part that gives each input's group, and the size of a group.
    pub groups: Option<(usize, Expr)>,
    /// Its matrices have a row for each output, even where a family's floats do not.
    pub oriented: bool,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Setting {
    /// The first that is there counts.
    pub keys: Vec<String>,
    pub default: Option<i64>,
    /// Makes it 1 for this text, and else 0.
    pub is: Option<String>,
}

#[derive(Debug)]
pub enum Table {
    Listed(Vec<f32>),
    /// The values of this part.
    Stored(usize),
}

/// One of a matrix's tensors.
#[derive(Debug)]
pub struct Part {
    pub name: String,
    /// Any of these follows the stem.
    pub suffixes: Vec<String>,
    pub dtypes: Vec<String>,
    /// As safetensors write it, without the dims of a stack.
    pub shape: Option<Vec<Expr>>,
    /// Its integers, if they are sizes.
    pub holds: Vec<Expr>,
    /// It holds the text of more settings.
    pub json: bool,
    pub optional: bool,
    /// Over the settings. Where it is 0, the part's name stands for `otherwise`.
    pub when: Expr,
    pub otherwise: Expr,
    /// Of an element, where the dtype packs several.
    pub bits: Option<Expr>,
    /// In place of the dtype's.
    pub kind: Option<FieldKind>,
    pub place: Place,
}

/// Which element of a part belongs to a weight.
#[derive(Debug)]
pub enum Place {
    /// Over the values, [`ROW`] and [`INPUT`].
    At(Expr),
    /// The element of an earlier part, which is placed by `At`.
    IndexedBy(usize),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct RawPacking {
    name: Spanned<String>,
    summary: Spanned<String>,
    #[serde(default)]
    yields: String,
    #[serde(default)]
    scopes: Vec<String>,
    when: Entries<serde_json::Value>,
    #[serde(default)]
    ignore: Vec<String>,
    #[serde(default)]
    settings: Entries<Setting>,
    #[serde(default)]
    values: Entries<Formula>,
    tensors: Entries<RawPart>,
    bias: Option<Formula>,
    table: Option<Spanned<Value>>,
    scale: Option<Formula>,
    zero: Option<Formula>,
    offset: Option<Formula>,
    #[serde(default)]
    computed: Entries<Formula>,
    side: Option<Formula>,
    lift: Option<Spanned<String>>,
    groups: Option<RawGroups>,
    #[serde(default)]
    oriented: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct RawGroups {
    tensor: Spanned<String>,
    size: Formula,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct RawPart {
    suffix: Spanned<Value>,
    dtype: Spanned<Value>,
    shape: Option<Vec<Formula>>,
    #[serde(default)]
    holds: Vec<Formula>,
    #[serde(default)]
    json: bool,
    #[serde(default)]
    optional: bool,
    when: Option<Formula>,
    otherwise: Option<Formula>,
    bits: Option<Formula>,
    #[serde(rename = "type")]
    kind: Option<Spanned<String>>,
    at: Option<Formula>,
    indexed_by: Option<Spanned<String>>,
}

/// The names that a packing's expressions may use.
struct Reader<'a> {
    source: &'a Source<'a>,
    settings: Vec<&'a str>,
    /// The settings among them.
    values: Vec<&'a str>,
    parts: Vec<&'a str>,
}

impl Packing {
    /// `file` is for messages.
    pub fn parse(file: &str, text: &str) -> Result<Self> {
        let source = &Source::new(file, text);
        let mut raw: RawPacking = source.read()?;
        source.one_line(&raw.summary)?;
        let settings = std::mem::take(&mut raw.settings);
        let (reader, values) = Reader::new(source, &raw, &settings)?;
        let parts = in_file_order(&raw.tensors).into_iter().enumerate();
        let parts = parts.map(|(index, (key, part))| reader.part(&raw, index, key, part));
        let parts: Vec<Part> = parts.collect::<Result<_>>()?;

        let mut fields = [&reader.values[..], &reader.parts[1..]].concat();
        let read = |formula: &Option<Formula>, known: &[&str]| {
            formula
                .as_ref()
                .map(|it| source.expression(it, known))
                .transpose()
        };
        let (side, mut computed, mut terms) = (read(&raw.side, &fields)?, Vec::new(), Vec::new());
        for (key, formula) in &raw.computed {
            computed.push((
                source.lower_case_name(key)?,
                source.expression(formula, &fields)?,
            ));
        }
        fields.extend(names(&raw.computed));
        for (key, formula) in [
            ("scale", &raw.scale),
            ("zero", &raw.zero),
            ("offset", &raw.offset),
        ] {
            terms.extend(read(formula, &fields)?.map(|term| (key, term)));
        }
        let when = in_file_order(&raw.when).into_iter().map(|(key, value)| {
            let values = value
                .as_array()
                .cloned()
                .unwrap_or_else(|| vec![value.clone()]);
            (key.get_ref().clone(), values)
        });
        let groups = raw.groups.as_ref().map(|groups| -> Result<_> {
            let size = source.integer_expression(&groups.size, &reader.values)?;
            Ok((reader.part_named(&groups.tensor)?, size))
        });
        Ok(Self {
            name: source.name(&raw.name)?,
            location: source.locate(&raw.name),
            when: when.collect(),
            values,
            parts,
            bias: reader.integer_or(&raw.bias, &reader.values, 0)?,
            table: raw.table.as_ref().map(|it| reader.table(it)).transpose()?,
            terms,
            computed,
            side,
            lift: raw
                .lift
                .as_ref()
                .map(|it| reader.part_named(it))
                .transpose()?,
            groups: groups.transpose()?,
            oriented: raw.oriented,
            settings: Vec::from_iter(settings.into_iter().map(|(key, it)| (key.into_inner(), it))),
            yields: raw.yields,
            scopes: raw.scopes,
            ignore: raw.ignore,
        })
    }

    pub fn part_index(&self, name: &str) -> Option<usize> {
        self.parts.iter().position(|part| part.name == name)
    }
}

fn names<T>(entries: &Entries<T>) -> Vec<&str> {
    Vec::from_iter(
        in_file_order(entries)
            .into_iter()
            .map(|(key, _)| &**key.get_ref()),
    )
}

impl<'a> Reader<'a> {
    /// With the packing's `values`.
    fn new(
        source: &'a Source<'a>,
        raw: &'a RawPacking,
        settings: &'a Entries<Setting>,
    ) -> Result<(Self, Vec<(String, Expr)>)> {
        let mut taken = vec![ROW, INPUT];
        let keys = (settings.keys().chain(raw.values.keys()))
            .chain(raw.tensors.keys().chain(raw.computed.keys()));
        for key in keys {
            if taken.contains(&&*source.lower_case_name(key)?) {
                return source.fail(key, format!("`{}` has a meaning already", key.get_ref()));
            }
            taken.push(key.get_ref());
        }
        let sizes =
            (raw.tensors.values()).flat_map(|it| it.shape.iter().flatten().chain(&it.holds));
        let is_new =
            |it: &&str| matches!(Expr::parse(it), Ok(Expr::Name(_))) && !taken.contains(it);
        let (mut known, mut values) = (names(settings), Vec::new());
        known.extend(
            sizes
                .filter_map(|it| Some(it.get_ref().as_str()?.trim()))
                .filter(is_new),
        );
        for (key, formula) in in_file_order(&raw.values) {
            values.push((
                key.get_ref().clone(),
                source.integer_expression(formula, &known)?,
            ));
            known.push(key.get_ref());
        }
        if raw.tensors.is_empty() || !SIZES.iter().all(|it| known.contains(it)) {
            let message =
                "a packing needs `tensors`, and `n` and `k` from a shape, a setting or a value";
            return source.fail(&raw.name, message);
        }
        let reader = Self {
            source,
            settings: names(settings),
            values: known,
            parts: names(&raw.tensors),
        };
        Ok((reader, values))
    }

    fn part(
        &self,
        all: &RawPacking,
        index: usize,
        key: &Spanned<String>,
        raw: &RawPart,
    ) -> Result<Part> {
        let (source, values) = (self.source, &self.values);
        let may_lack = raw.optional || raw.when.is_some();
        if index == 0 && (may_lack || raw.shape.is_none() || raw.at.is_none()) {
            let message =
                "the first tensor holds the codes: it is always there, and has a `shape` and `at`";
            return source.fail(key, message);
        }
        let list = |formulas: &[Formula]| -> Result<Vec<Expr>> {
            formulas
                .iter()
                .map(|it| source.integer_expression(it, values))
                .collect()
        };
        let kind = |name: &Spanned<String>| match FieldKind::parse(name.get_ref()) {
            Some(kind) if kind != FieldKind::Trit => Ok(kind),
            _ => source.fail(
                name,
                "expected the type of a format's field, other than a trit",
            ),
        };
        let place = match &raw.indexed_by {
            None => {
                Place::At(self.integer_or(&raw.at, &[values, &[ROW, INPUT][..]].concat(), 0)?)
            }
            Some(name) => match self.part_named(name)? {
                other
                    if other < index
                        && raw.at.is_none()
                        && in_file_order(&all.tensors)[other].1.at.is_some() =>
                {
                    Place::IndexedBy(other)
                }
                _ => {
                    return source.fail(
                        name,
                        "in place of `at`, name an earlier tensor that has one",
                    );
                }
            },
        };
        Ok(Part {
            name: key.get_ref().clone(),
            suffixes: self.texts(&raw.suffix)?,
            dtypes: self.texts(&raw.dtype)?,
            shape: raw.shape.as_deref().map(list).transpose()?,
            holds: list(&raw.holds)?,
            json: raw.json,
            optional: raw.optional,
            when: self.integer_or(&raw.when, &self.settings, 1)?,
            otherwise: self.integer_or(&raw.otherwise, values, 0)?,
            bits: raw
                .bits
                .as_ref()
                .map(|it| source.integer_expression(it, values))
                .transpose()?,
            kind: raw.kind.as_ref().map(kind).transpose()?,
            place,
        })
    }

    fn integer_or(&self, formula: &Option<Formula>, known: &[&str], default: i64) -> Result<Expr> {
        let read = |formula| self.source.integer_expression(formula, known);
        formula.as_ref().map_or(Ok(Expr::Int(default)), read)
    }

    fn part_named(&self, name: &Spanned<String>) -> Result<usize> {
        match self.parts.iter().position(|it| it == name.get_ref()) {
            Some(index) => Ok(index),
            None => self
                .source
                .fail(name, format!("there is no tensor {:?}", name.get_ref())),
        }
    }

    fn texts(&self, value: &Spanned<Value>) -> Result<Vec<String>> {
        let all = value.get_ref().as_array();
        let all = all.map_or(std::slice::from_ref(value.get_ref()), Vec::as_slice);
        match all.iter().map(|it| Some(it.as_str()?.to_owned())).collect() {
            Some(texts) if !all.is_empty() => Ok(texts),
            _ => self
                .source
                .fail(value, "expected a text, or a list of them"),
        }
    }

    fn table(&self, value: &Spanned<Value>) -> Result<Table> {
        if let Some(name) = value.get_ref().as_str() {
            return self
                .part_named(&Spanned::new(value.span(), name.into()))
                .map(Table::Stored);
        }
        match value.get_ref().clone().try_into() {
            Ok(values) => Ok(Table::Listed(values)),
            Err(_) => self
                .source
                .fail(value, "expected a list of numbers, or a tensor's name"),
        }
    }
}
