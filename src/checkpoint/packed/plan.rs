//! What all matrices of one packing and shape have in common: their format, and where its bits
//! come from.

use std::collections::HashMap;
use std::fmt::Write;
use std::sync::Arc;

use super::fit::Fit;
use super::moves::Moves;
use super::positions::Positions;
use crate::spec::packing::{Place, Table};
use crate::spec::{Expr, Field, FieldKind, Format, Specs};

/// The error says what is wrong, in words that fit many tensors.
pub type Outcome<T> = Result<T, String>;

pub struct Plan {
    /// Its fields have the names of parts, or of what the packing computes. The codes come last.
    pub format: Arc<Format>,
    /// One for each part that holds elements.
    pub sources: Vec<Option<Source>>,
    /// One for each field that is a copy of a part.
    pub moves: Vec<Option<Moves>>,
}

pub struct Source {
    pub kind: FieldKind,
    /// Elements from one matrix of a stack to the next.
    pub stride: usize,
    pub index: Index,
}

pub enum Index {
    At(Positions),
    /// The element of this part.
    By(usize),
}

pub struct Plans<'s> {
    pub specs: &'s Specs,
    plans: HashMap<String, Arc<Plan>>,
    /// Matrices of several shapes share one.
    formats: Vec<Arc<Format>>,
}

impl<'s> Plans<'s> {
    pub fn new(specs: &'s Specs) -> Self {
        Self {
            specs,
            plans: HashMap::new(),
            formats: specs.formats().to_vec(),
        }
    }

    pub fn of(&mut self, fit: &Fit) -> Outcome<Arc<Plan>> {
        let table = match &fit.packing.table {
            None => Vec::new(),
            Some(Table::Listed(values)) => values.clone(),
            &Some(Table::Stored(part)) => {
                let tensor = fit.parts[part]
                    .as_ref()
                    .ok_or("a matrix without its table")?;
                tensor.tensor("", self.specs)?.to_f32()
            }
        };
        // Floats that only a computed field uses may differ for each matrix.
        let integers = Vec::from_iter(fit.values.values().filter(|it| matches!(it, Expr::Int(_))));
        let parts = Vec::from_iter(
            fit.parts
                .iter()
                .map(|it| it.as_ref().map(|it| (&it.dtype, &it.dims))),
        );
        let key = format!(
            "{:?}",
            (&fit.packing.name, integers, parts, terms(fit), &table)
        );
        if let Some(plan) = self.plans.get(&key) {
            return Ok(plan.clone());
        }
        let file = &fit.packing.location.file;
        let plan = self
            .make(fit, &table)
            .map_err(|it| format!("a matrix for which {file} gives {it}"))?;
        Ok(self.plans.entry(key).or_insert(Arc::new(plan)).clone())
    }

    fn make(&mut self, fit: &Fit, table: &[f32]) -> Outcome<Plan> {
        let sources = (0..fit.parts.len()).map(|part| source(fit, part));
        let sources: Vec<_> = sources.collect::<Outcome<_>>()?;
        let codes = sources[0].as_ref().ok_or("codes of no type")?;
        let text = format_text(fit, &sources, codes.kind, table)?;
        let own = Format::parse("its format", &text).map_err(|it| format!("a fault in {it}"))?;
        let is_it = |it: &&Arc<Format>| it.has_fields_of(&own) && it.row_bytes(fit.k).is_some();
        let format = match self.formats.iter().find(is_it) {
            Some(known) => known.clone(),
            None if own.row_bytes(fit.k).is_none() => {
                return Err(format!(
                    "rows of {} weights, which 32 does not divide",
                    fit.k
                ));
            }
            None => {
                self.formats.push(Arc::new(own));
                self.formats[self.formats.len() - 1].clone()
            }
        };
        let moves = |field: &Field| {
            let source = sources[fit.packing.part_index(&field.name)?].as_ref()?;
            match &source.index {
                Index::At(positions) => Moves::new(&format, field, source.kind, positions),
                Index::By(_) => None,
            }
        };
        Ok(Plan {
            moves: format.fields.iter().map(moves).collect(),
            format,
            sources,
        })
    }
}

/// `None` for a part that is absent, or holds wide integers.
fn source(fit: &Fit, index: usize) -> Outcome<Option<Source>> {
    let (part, Some(tensor)) = (&fit.packing.parts[index], &fit.parts[index]) else {
        return Ok(None);
    };
    let kind = match (
        part.kind,
        part.bits.as_ref().map(|it| fit.integer(it)),
        &*tensor.dtype,
    ) {
        (Some(kind), ..) => kind,
        (_, Some(Some(bits @ 1..=8)), _) => FieldKind::Unsigned(bits as u32),
        (_, Some(_), _) => return Err(format!("`{}` other than 1 to 8 bits", part.name)),
        (.., "U8") => FieldKind::Unsigned(8),
        (.., "I8") => FieldKind::Signed(8),
        (.., "F8_E4M3") => FieldKind::E4m3,
        (.., "F16") => FieldKind::F16,
        (.., "BF16") => FieldKind::Bf16,
        (.., "F32") => FieldKind::F32,
        _ => return Ok(None),
    };
    let all = 8 * tensor.bytes().len() / kind.width() as usize;
    let stride = all / fit.matrices();
    let count = if stride == 0 { all } else { stride };
    let index = match part.place {
        Place::At(ref at) => Positions::new(&fit.bind(at), [fit.n, fit.k], count).map(Index::At),
        Place::IndexedBy(other) => match source(fit, other)? {
            Some(other_source) if count >> other_source.kind.width() > 0 => Ok(Index::By(other)),
            _ => Err("an element beyond its end"),
        },
    };
    let key = match part.place {
        Place::At(_) => "at",
        Place::IndexedBy(_) => "indexed_by",
    };
    let index = index.map_err(|fault| format!("{fault} in `tensors.{}.{key}`", part.name))?;
    Ok(Some(Source {
        kind,
        stride,
        index,
    }))
}

/// The scale, and the zero point or the offset unless that comes to nothing.
fn terms(fit: &Fit) -> Vec<(&'static str, Expr)> {
    let bound = fit
        .packing
        .terms
        .iter()
        .map(|(key, term)| (*key, fit.bind(term)));
    bound.filter(|it| it.1 != Expr::Int(0)).collect()
}

/// The kind of the field for a part or a computed value, and how many weights share an element.
fn field(fit: &Fit, sources: &[Option<Source>], name: &str) -> Outcome<(FieldKind, usize)> {
    if let Some((_, computed)) = fit.packing.computed.iter().find(|it| it.0 == name) {
        let computed = fit.bind(computed);
        let pers = computed
            .names()
            .into_iter()
            .map(|it| Ok(field(fit, sources, it)?.1));
        let pers: Vec<usize> = pers.collect::<Outcome<_>>()?;
        return Ok((FieldKind::F32, pers.into_iter().min().unwrap_or(32)));
    }
    let source = fit
        .packing
        .part_index(name)
        .and_then(|it| sources[it].as_ref());
    let source = source.ok_or_else(|| format!("`{name}` no value or type"))?;
    let per = match &source.index {
        Index::At(positions) => positions.per(),
        &Index::By(other) => field(fit, sources, &fit.packing.parts[other].name)?.1,
    };
    // Blocks are whole bytes.
    Ok(match source.kind {
        FieldKind::Unsigned(..8) => (FieldKind::Unsigned(8), per),
        kind => (kind, per),
    })
}

/// The spec of a format that holds the matrix's fields end to end.
fn format_text(
    fit: &Fit,
    sources: &[Option<Source>],
    code: FieldKind,
    table: &[f32],
) -> Outcome<String> {
    let (packing, mut terms, mut fields) = (fit.packing, terms(fit), Vec::new());
    if code.range().is_some() && terms.iter().all(|(key, _)| *key != "scale") {
        terms.insert(0, ("scale", Expr::Int(1)));
    }
    for name in terms.iter().flat_map(|(_, term)| term.names()) {
        if fields.iter().all(|(other, _)| *other != name) {
            fields.push((name, field(fit, sources, name)?));
        }
    }
    let pers = || fields.iter().map(|(_, (_, per))| *per);
    let values = if terms.is_empty() {
        1
    } else {
        pers().fold(32, usize::max)
    };
    let group = pers().fold(values, usize::min);
    let codes = packing.parts[0].name.as_str();
    fields.push((codes, (code, 1)));

    let (mut body, mut bits) = (String::new(), 0);
    for (key, term) in &terms {
        _ = writeln!(body, "{key} = '{term}'");
    }
    _ = match fit
        .integer(&packing.bias)
        .ok_or("a bias that is no integer")?
    {
        _ if !table.is_empty() => {
            let table = Vec::from_iter(table.iter().map(f32::to_string));
            writeln!(
                body,
                "code = {{ field = '{codes}', table = [{}] }}",
                table.join(", ")
            )
        }
        0 => writeln!(body, "code = {{ field = '{codes}' }}"),
        bias => writeln!(body, "code = {{ field = '{codes}', bias = {bias} }}"),
    };
    for (name, (kind, per)) in fields {
        let place = format!("{{ byte = 0, bit = '{bits} + {} * i' }}", kind.width());
        _ = writeln!(
            body,
            "fields.{name} = {{ type = '{kind}', per = {per}, place = [{place}] }}"
        );
        bits += kind.width() as usize * values / per;
    }
    _ = writeln!(
        body,
        "block = {{ values = {values}, bytes = {} }}",
        bits / 8
    );
    // Kernels and profiles know a format by its name, so that follows from all the rest.
    let digest = body.bytes().fold(0x811C_9DC5u32, |sum, it| {
        (sum ^ u32::from(it)).wrapping_mul(0x0100_0193)
    });
    let name = format!("{code}_G{group}_{:06X}", digest >> 8).to_uppercase();
    Ok(format!(
        "version = 1\nname = '{name}'\nsummary = 'Codes of {code} in groups of {group}, from a packing'\n{body}"
    ))
}
