//! `kgen tune` for a card that is absent: the candidates are compiled, and listed by estimated cost.

use std::fmt;

use serde::Serialize;

use super::Session;
use super::bench::round;
use super::console::print_line;
use super::gpu::compiler_without_card;
use crate::error::Result;
use crate::jit::Cubin;
use crate::ops::product::as_product;
use crate::spec::Arch;
use crate::spec::Lossy;
use crate::tune::{Entrant, Problem, Profile, SearchSpace, erased, needless_spills};

#[derive(Serialize)]
struct Row {
    product: String,
    candidate: String,
    default: bool,
    estimated_us: Option<f64>,
    /// `None` if it does not compile.
    #[serde(flatten)]
    build: Option<Build>,
}

/// The spills are those of all passes, and the rest is the main one's.
#[derive(Serialize)]
struct Build {
    threads: u32,
    blocks: usize,
    registers: usize,
    shared_bytes: usize,
    spilled_bytes: usize,
    occupancy: f64,
    /// The tuner would not time it, for its spills.
    dropped: bool,
    cubin: String,
}

impl Build {
    fn new(problem: &dyn Problem, entrant: &Entrant, cubins: &[Cubin], arch: &Arch) -> Self {
        let (pass, cubin) = (
            &entrant.source.passes[entrant.source.main],
            &cubins[entrant.source.main],
        );
        let (threads, shared_bytes) = (pass.source.threads, pass.source.shared_bytes);
        Self {
            threads,
            blocks: pass.blocks.of(problem.tokens()),
            registers: cubin.registers,
            shared_bytes,
            spilled_bytes: cubins.iter().map(|it| it.spilled_bytes).sum(),
            occupancy: round(
                arch.occupancy(threads as usize, cubin.registers, shared_bytes),
                3,
            ),
            dropped: false,
            cubin: cubin.path.display().to_string(),
        }
    }
}

impl fmt::Display for Row {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "  {:<76} ", self.candidate)?;
        let Some(build) = &self.build else {
            return formatter.write_str("does not compile");
        };
        let estimate = self.estimated_us.map(|it| format!("~{it:.1} us"));
        write!(
            formatter,
            "{:>11} {:>4} threads {:>6} blocks {:>3} registers {:>6} bytes shared {:>4} spilled \
             {:>3.0}% occupancy  {}  {}{}not timed",
            estimate.unwrap_or_default(),
            build.threads,
            build.blocks,
            build.registers,
            build.shared_bytes,
            build.spilled_bytes,
            100.0 * build.occupancy,
            build.cubin,
            if self.default { "default, " } else { "" },
            if build.dropped { "dropped, " } else { "" },
        )
    }
}

/// Prints each problem's candidates, and gives the defaults. The first that does not compile is the
/// error, once all are listed.
pub fn rank(
    session: &Session,
    space: &SearchSpace,
    problems: &[&dyn Problem],
    as_json: bool,
) -> Result<Profile> {
    let (report, arch, options) = (&session.report, space.generator.arch(), space.options);
    let compiler = compiler_without_card(session, arch, true)?;
    let (mut defaults, mut failure) = (Vec::new(), Ok(()));
    // Unless they are all that is wanted, the candidates for 4-bit activations come as extras.
    let extras = problems.iter().filter_map(|&it| as_product(it)?.in_lossy(Lossy::Fp4));
    let extras =
        extras.filter(|_| arch.has("fp4_mma") && options.lossy.is_none() && options.forced.is_empty());
    let extras = Vec::from_iter(extras);
    for problem in problems.iter().copied().chain(erased(&extras)) {
        let mut shortlist = space.shortlist(problem, report)?;
        let sources = Vec::from_iter(shortlist.iter().flat_map(|it| it.source.kernels()));
        let mut cubins = compiler.compile(&sources, arch, report).into_iter();
        let mut builds = Vec::new();
        for entrant in &shortlist {
            let own = Vec::from_iter(cubins.by_ref().take(entrant.source.passes.len()));
            builds.push(match own.into_iter().collect::<Result<Vec<_>>>() {
                Ok(own) => Some(Build::new(problem, entrant, &own, arch)),
                Err(error) => {
                    failure = failure.and(Err(error));
                    None
                }
            });
        }
        let spills = (shortlist.iter().zip(&builds))
            .map(|(it, build)| (&it.candidate, build.as_ref().map(|it| it.spilled_bytes)));
        let dropped = needless_spills(&Vec::from_iter(spills));
        if !as_json {
            print_line(problem)?;
        }
        for (index, (Entrant { candidate, .. }, build)) in shortlist.iter().zip(builds).enumerate()
        {
            let row = Row {
                product: problem.to_string(),
                candidate: candidate.to_string(),
                default: index == 0,
                estimated_us: candidate.configuration.cost().map(|it| it as f64 / 1e3),
                build: build.map(|it| Build {
                    dropped: dropped[index],
                    ..it
                }),
            };
            match as_json {
                true => print_line(serde_json::json!(row))?,
                false => print_line(row)?,
            }
        }
        defaults.push((problem, shortlist.swap_remove(0)));
    }
    failure.map(|()| Profile::untimed(space, compiler.version(), &defaults))
}
