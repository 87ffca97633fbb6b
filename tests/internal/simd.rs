//! The CPU's inner loops, in every instruction set that this processor has, against plain sums.
//! Like the loops, these use the standard library alone: `.ci/neon` runs them under qemu.

use crate::cpu::simd::{
    Codes, Element, FloatTiles, GROUP, Group, LANES, QuantizedLayout, Simd, Term,
};
use crate::ir::{Binary, Unary};

const ELEMENTS: [Element; 4] = [Element::I8, Element::F16, Element::Bf16, Element::F32];

struct Random(u64);

impl Random {
    fn bits(&mut self) -> u32 {
        self.0 = (self.0.wrapping_mul(6_364_136_223_846_793_005)).wrapping_add(1);
        (self.0 >> 32) as u32
    }

    fn below(&mut self, bound: usize) -> usize {
        self.bits() as usize % bound
    }

    fn floats(&mut self, count: usize) -> Vec<f32> {
        Vec::from_iter((0..count).map(|_| self.bits() as i32 as f32 / 3e8))
    }

    /// Writes a finite element at the start of `to`, and gives its value.
    fn element(&mut self, element: Element, to: &mut [u8]) -> f64 {
        let (bits, sign) = (self.bits(), self.below(2) as u32);
        let (stored, value) = match element {
            Element::I8 => (bits, f64::from(bits as i8)),
            Element::F16 => {
                let (exponent, mantissa) = (bits % 17, bits >> 22);
                let size = f64::from(mantissa + 1024 * exponent.min(1)) / 2f64.powi(25);
                let size = size * f64::from(1 << exponent.max(1));
                let signed = if sign == 0 { size } else { -size };
                (sign << 15 | exponent << 10 | mantissa, signed)
            }
            Element::Bf16 | Element::F32 => {
                let spare = 32 - 8 * element.bytes();
                let stored = self.floats(1)[0].to_bits() >> spare;
                (stored, f32::from_bits(stored << spare).into())
            }
        };
        to[..element.bytes()].copy_from_slice(&stored.to_le_bytes()[..element.bytes()]);
        value
    }
}

/// Gives the portable result, once every other instruction set has matched it to the bit.
fn in_every_set(case: &str, run: impl Fn(Simd) -> Vec<f32>) -> Vec<f32> {
    let mut results: Vec<_> = Simd::available().map(|simd| (simd, run(simd))).collect();
    let (_, portable) = results.pop().unwrap();
    for (simd, result) in results {
        let bits = |values: &[f32]| Vec::from_iter(values.iter().map(|it| it.to_bits()));
        assert!(
            bits(&result) == bits(&portable),
            "{simd:?} differs on {case}"
        );
    }
    portable
}

fn assert_is_sum(found: f32, terms: impl Iterator<Item = (f64, f64)>, case: &str) {
    let (sum, size) = terms.fold((0.0, 0.0), |(sum, size), it| (sum + it.0, size + it.1));
    let error = (f64::from(found) - sum).abs();
    assert!(error <= 1e-6 * size, "{found} is not {sum} on {case}");
}

fn quantize(simd: Simd, values: &[f32]) -> Vec<Group> {
    let mut groups = vec![Group::default(); values.len() / GROUP];
    simd.quantize(values, &mut groups);
    groups
}

/// Random tiles. For each row, each weight, and the size of the parts that it is the sum of.
/// The first two rows of a tile hold only the least and the greatest code.
fn draw_tile(
    layout: &QuantizedLayout,
    k: usize,
    random: &mut Random,
) -> (Vec<u8>, Vec<Vec<(f64, f64)>>) {
    let mut tile = vec![0; layout.tile_bytes(k)];
    let (most, bias) = match layout.codes {
        Codes::Direct { bits, bias } => (u8::MAX >> (8 - bits), f64::from(bias)),
        codes => (u8::MAX >> (8 - codes.bits()), 0.0),
    };
    let draw_row = |lane: usize| {
        let stored = Vec::from_iter((0..k).map(|_| match (lane, layout.codes) {
            (0, Codes::Bytes) => 128,
            (1, Codes::Bytes) => 127,
            (0, _) => 0,
            (1, _) => most,
            _ => random.bits() as u8 & most,
        }));
        layout.write_codes(&stored, &layout.group_starts(k), lane, &mut tile);
        let terms = [(0, Some(layout.scale)), (1, layout.offset)];
        let [scales, offsets] = terms.map(|(index, term)| {
            let mut values = vec![term.map_or(0.0, |it| f64::from(it.constant)); k];
            for (element, starts) in [
                (
                    term.and_then(|it| it.block),
                    layout.block_factor_starts(index, k),
                ),
                (
                    term.and_then(|it| it.span),
                    layout.span_factor_starts(index, k),
                ),
            ] {
                let Some(element) = element else { continue };
                for (values, start) in values.chunks_mut(k / starts.len()).zip(starts) {
                    let to = &mut tile[start + lane * element.bytes()..];
                    let factor = random.element(element, to);
                    values.iter_mut().for_each(|it| *it *= factor);
                }
            }
            values
        });
        let weight = |at: usize| {
            let code = f64::from(match layout.codes {
                Codes::Table { values, .. } => values[usize::from(stored[at])],
                _ => stored[at] as i8,
            });
            let size = scales[at].abs() * (code.abs() + bias.abs()) + offsets[at].abs();
            (scales[at] * (code + bias) + offsets[at], size)
        };
        Vec::from_iter((0..k).map(weight))
    };
    let rows = Vec::from_iter((0..LANES).map(draw_row));
    (tile, rows)
}

fn check_product(layout: &QuantizedLayout, random: &mut Random) {
    let (case, k) = (format!("{layout:?}"), 3 * layout.block_groups * GROUP);
    let (tiles, rows): (Vec<_>, Vec<_>) = (0..2).map(|_| draw_tile(layout, k, random)).unzip();
    let (tiles, rows) = (tiles.concat(), rows.concat());
    // The first two would overflow 16-bit sums that were kept too long.
    let mut inputs = vec![vec![1.0; k], vec![-3.0; k]];
    inputs.extend((0..7).map(|_| random.floats(k)));
    let groups = Vec::from_iter(inputs.iter().map(|it| quantize(Simd::best(), it)));
    let groups = Vec::from_iter(groups.iter().map(Vec::as_slice));
    let multiply = |simd: Simd, inputs: &[&[Group]]| {
        let mut sums = vec![f32::NAN; inputs.len() * rows.len()];
        simd.multiply(layout, &tiles, inputs, &mut sums);
        sums
    };
    let together = in_every_set(&case, |simd| multiply(simd, &groups));
    for (&input, sums) in groups.iter().zip(together.chunks(rows.len())) {
        assert_eq!(in_every_set(&case, |simd| multiply(simd, &[input])), sums);
        let value = |it: &Group| it.codes.map(|code| f64::from(code) * f64::from(it.scale));
        for (weights, &sum) in rows.iter().zip(sums) {
            let pairs = weights.iter().zip(input.iter().flat_map(value));
            let terms = pairs.map(|((weight, size), x)| (weight * x, size * x.abs()));
            assert_is_sum(sum, terms, &case);
        }
    }
}

#[test]
fn quantized_products_are_right_for_every_layout() {
    // Shown with `--nocapture`, since what is tested depends on the processor.
    println!("{:?}", Vec::from_iter(Simd::available().map(Simd::name)));
    let random = &mut Random(1);
    let mut classes = vec![Codes::Bytes];
    classes.extend((2..=6).map(|bits| Codes::Direct {
        bits,
        bias: -(random.below(1 << bits) as i8),
    }));
    for bits in 1..=4 {
        let mut values = [0; 16].map(|_| random.bits() as i8);
        (values[0], values[(1 << bits) - 1]) = (i8::MIN, i8::MAX);
        classes.push(Codes::Table { bits, values });
    }
    for codes in classes {
        for (span, has_offset) in [8, 16, 32]
            .into_iter()
            .flat_map(|it| [(it, false), (it, true)])
        {
            let mut term = || Term {
                constant: random.floats(1)[0],
                block: ELEMENTS.get(random.below(5)).copied(),
                span: ELEMENTS.get(random.below(5)).copied(),
            };
            let layout = QuantizedLayout {
                codes,
                span,
                scale: term(),
                offset: has_offset.then(term),
                block_groups: 1 + random.below(3),
            };
            check_product(&layout, random);
        }
    }
}

#[test]
fn float_products_are_right_for_any_number_of_tiles_and_inputs() {
    let (random, steps) = (&mut Random(2), 21);
    for element in ELEMENTS {
        for (count, rows) in [(1, 1), (7, 1), (7, 2), (2, 3), (5, 9), (4, 6)] {
            let case = format!("{count} tiles of {element:?} by {rows}");
            // Both have gaps, which must be passed over.
            let (length, stride) = (LANES * (steps + 2), LANES * count + 3);
            let mut bytes = vec![0; count * length * element.bytes()];
            let places = bytes.chunks_mut(element.bytes());
            let weights = Vec::from_iter(places.map(|to| random.element(element, to)));
            let inputs = Vec::from_iter((0..rows).map(|_| random.floats(steps)));
            let inputs = Vec::from_iter(inputs.iter().map(Vec::as_slice));
            let before = random.floats(rows * stride);
            let tiles = FloatTiles {
                bytes: &bytes,
                element,
                count,
                tile_bytes: length * element.bytes(),
                steps,
            };
            let after = in_every_set(&case, |simd| {
                let mut sums = before.clone();
                simd.accumulate(tiles, &inputs, &mut sums, stride);
                sums
            });
            for (at, (&before, after)) in before.iter().zip(after).enumerate() {
                let (input, column) = (inputs[at / stride], at % stride);
                let own = weights
                    .iter()
                    .skip(column / LANES * length + column % LANES);
                let products = own
                    .step_by(LANES)
                    .zip(input)
                    .map(|(w, &x)| w * f64::from(x));
                let terms = products.chain([before.into()]).map(|it| (it, it.abs()));
                assert_is_sum(after, terms, &case);
            }
        }
    }
}

#[test]
fn activations_round_to_the_nearest_code_and_keep_what_is_not_finite() {
    let mut values = Random(3).floats(6 * GROUP);
    values[..4].copy_from_slice(&[-127.0, 0.5, 1.5, -2.5]);
    values[GROUP..2 * GROUP].fill(0.0);
    values[2 * GROUP..3 * GROUP].fill(1e-42);
    (values[4 * GROUP], values[5 * GROUP + 9]) = (f32::NEG_INFINITY, f32::NAN);
    for simd in Simd::available() {
        let groups = quantize(simd, &values);
        assert_eq!(groups[0].codes[..4], [-127, 0, 2, -2]);
        for (group, values) in groups[..4].iter().zip(values.chunks(GROUP)) {
            for (&code, value) in group.codes.iter().zip(values) {
                let error = (f32::from(code) * group.scale - value).abs();
                assert!(code != -128 && error <= 0.5001 * group.scale + 1e-40);
            }
        }
        assert!(groups[4].scale.is_infinite() && groups[5].scale.is_nan());
    }
}

#[test]
fn exponentials_are_within_two_units_in_the_last_place() {
    let scores = Vec::from_iter((0..9001).map(|it| it as f32 / -50.0));
    let found = in_every_set("scores", |simd| {
        let mut odds = scores.clone();
        let (largest, total) = simd.exponentiate(&mut odds, 0.5);
        [odds, vec![largest, total]].concat()
    });
    let exact = Vec::from_iter(scores.iter().map(|&it| f64::from(it * 0.5).exp()));
    for (&found, exact) in found.iter().zip(&exact) {
        let bound = exact * f64::from(f32::EPSILON) + 2e-38;
        assert!((f64::from(found) - exact).abs() <= bound, "{found} {exact}");
    }
    assert_eq!(found[9001], 0.0);
    assert_is_sum(found[9002], exact.iter().map(|&it| (it, it)), "the total");

    let mut scores = [f32::INFINITY, 3.0, f32::NEG_INFINITY];
    let (_, total) = Simd::best().exponentiate(&mut scores, 1.0);
    assert_eq!((scores, total), ([1.0, 0.0, 0.0], 1.0));
}

#[test]
fn swiglu_follows_its_formula() {
    let mut gates = Random(4).floats(100);
    gates.extend([-1e30, -100.0, -87.5, 0.0, 87.5, 100.0, 1e30]);
    let ups = Random(5).floats(gates.len());
    for limit in [f32::INFINITY, 2.0] {
        let found = in_every_set("gates", |simd| {
            let (mut out, mut ups) = (gates.clone(), ups.clone());
            let [most, least] = [limit, -limit].map(|it| vec![it; ups.len()]);
            simd.map(Unary::Silu, &mut out);
            simd.zip(Binary::Min, &mut out, &most);
            simd.zip(Binary::Min, &mut ups, &most);
            simd.zip(Binary::Max, &mut ups, &least);
            simd.zip(Binary::Multiply, &mut out, &ups);
            out
        });
        for ((&gate, up), found) in gates.iter().zip(&ups).zip(found) {
            let silu = f64::from(gate) / (1.0 + f64::from(-gate).exp());
            let exact = silu.min(limit.into()) * f64::from(up.clamp(-limit, limit));
            assert_is_sum(
                found,
                [(exact, exact.abs().max(1e-30))].into_iter(),
                "a gate",
            );
        }
    }
}
