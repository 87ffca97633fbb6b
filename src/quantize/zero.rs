//! Zero points: offsets that are the scale times a field, so that the two must be chosen together.

use std::array::from_fn;

use super::factored::{Factored, Multiplier, Term};
use super::ladder::Rung;
use super::search::{Codebook, Group, LANES, Line};
use crate::spec::Format;

/// The ratio of a group's offset to its scale.
pub struct ZeroPoint(pub Multiplier);

impl ZeroPoint {
    /// If `offset` is `scale` times one more field.
    pub fn of(scale: &Factored, offset: &Factored, format: &Format) -> Option<Self> {
        let (common, terms): (Vec<Term>, Vec<Term>) =
            offset.terms.iter().partition(|it| scale.terms.contains(it));
        let constant = offset.constant / scale.constant;
        if common.is_empty() || common != scale.terms || terms.len() != 1 {
            return None;
        }
        let is_own = scale.terms.iter().all(|it| it.field != terms[0].field);
        let ratio = Multiplier::new(&Factored { constant, terms }, format).ok();
        ratio.filter(|_| is_own).map(Self)
    }

    /// The best line whose ratio is in reach.
    pub fn wish(&self, codebook: &Codebook, group: Group) -> Line {
        let (low, high) = self.0.ends(1.0);
        let bound = |end: f32, open: f32| if end * open.signum() > 0.0 { open } else { 0.0 };
        let line = codebook.fit_line(group, (bound(low, f32::MIN), bound(high, f32::MAX)));
        let least = line.offset / if line.offset < 0.0 { low } else { high };
        Line {
            scale: line.scale.max(least),
            ..line
        }
    }

    /// The best of the ratios near the `wished` one, and the scale that suits it.
    pub fn choose(&self, codebook: &Codebook, group: Group, wished: Line) -> (f32, Rung) {
        const STRETCHES: [f32; 4] = [1.0, 0.96, 1.04, 1.08];
        let wanted = if wished.scale > 0.0 {
            wished.offset / wished.scale
        } else {
            0.0
        };
        let ratios = self.0.around::<4>(1.0, wanted);
        let lines: [Line; LANES] = from_fn(|lane| {
            let scale = wished.scale * STRETCHES[lane % 4];
            let offset = scale * ratios[lane / 4].value;
            Line { scale, offset }
        });
        let (lane, scale) = codebook.refit_in_proportion(group, &lines);
        (scale, ratios[lane / 4])
    }
}
