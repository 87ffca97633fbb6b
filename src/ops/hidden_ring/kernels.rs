//! The kernels that remember and join hidden rows. A block takes one row.

use std::fmt;

use fastrand::Rng;
use serde::Serialize;

use super::{HiddenRing, RING};
use crate::codegen::{
    Access, Candidate, Extent, Generator, Head, Pass, Rendered, Type, common, context_of,
};
use crate::error::Result;
use crate::kernels::Compiled;
use crate::ops::{Example, random_norm};
use crate::tune::{Fixture, Key, Problem, SearchSpace, Testbed, write_name};

/// Results are normed, so they stay below 4, and only the sums of squares round differently.
const TOLERANCE: f64 = 1e-4;

#[derive(Serialize)]
pub struct RingShape {
    pub width: usize,
    pub normed: bool,
    pub joins: bool,
}

impl fmt::Display for RingShape {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write_name(formatter, "hidden_ring", self)
    }
}

impl Problem for RingShape {
    fn key(&self) -> Key {
        Key::of(self)
    }

    fn tokens(&self) -> usize {
        1
    }

    fn candidates(&self, _: &SearchSpace) -> Result<Vec<Candidate>> {
        Ok(vec![Candidate::listed("ring", &[], &[])])
    }

    fn render(&self, generator: &Generator, candidate: &Candidate) -> Result<Rendered> {
        let access = if self.joins {
            Access::Read
        } else {
            Access::Write
        };
        let signature = (generator
            .signature()
            .read(common::ROWS, Type::ROW)
            .read("hidden", Type::F32))
        .when(self.normed, |it| it.norm("hidden_"))
        .with(access, common::STATE, "rings", Type::F32)
        .when(!self.joins, |it| it.count())
        .when(self.joins, |it| {
            (it.read("embedded", Type::F32)
                .norm("embedded_")
                .norm("before_"))
            .write("out", Type::F32)
        });
        let threads = generator.dialect().pick(1024, 64);
        let head = Head::new(
            if self.joins { "join" } else { "remember" },
            threads,
            signature,
        );
        let mut context = context_of(self)?;
        context.insert("ring", &RING);
        let source =
            generator.kernel("hidden_ring/ring", head.shared(4 * threads / 32), context)?;
        Ok(Rendered::new(
            candidate,
            vec![Pass::new(source, Extent::chunked(1, 1))],
        ))
    }

    fn fixture<'a>(
        &self,
        testbed: Testbed<'a>,
        kernels: &[&Compiled],
        cold_bytes: usize,
    ) -> Result<Box<dyn Fixture + 'a>> {
        let rng = &mut Rng::with_seed(0);
        let mut norm = || random_norm(self.width, 1e-3, rng);
        let op = HiddenRing {
            width: self.width,
            norm: self.normed.then(&mut norm),
            join: self.joins.then(|| [norm(), norm()]),
        };
        Example::new(op, TOLERANCE).fixture(testbed, kernels, cold_bytes)
    }
}
