//! The contest for one product: every kernel is checked, the right ones are timed, and one wins.

use super::fixture::Fixture;
use super::reference::Case;
use crate::codegen::{Candidate, Generator, Pace, Product};
use crate::device::{Device, Recording};
use crate::error::{Error, Result};
use crate::kernels::ProductKernel;
use crate::report::Report;
use crate::spec::Precision;

/// Replays of each graph, after one to warm up.
const TUNING_ROUNDS: usize = 7;
const BENCHMARK_ROUNDS: usize = 21;

/// What a benchmark's weights rotate through.
const BENCHMARK_BYTES: usize = 800_000_000;

/// A rival must beat the default by this share at least, and by the spread of the two's timings.
const LEAST_GAIN: f64 = 0.01;

/// Rivals within this factor of the winner's time get a second chance inside a model.
const CLOSE: f64 = 1.5;
const MOST_FINALISTS: usize = 8;

pub struct Contest {
    pub product: Product,
    /// The cheapest by the cost models first.
    pub trials: Vec<Trial>,
    /// The winner and then its closest rivals, by their index in `trials`.
    pub finalists: Vec<(usize, ProductKernel)>,
}

pub struct Trial {
    pub candidate: Candidate,
    pub outcome: Outcome,
}

pub enum Outcome {
    Timed {
        microseconds: f64,
        /// Its output has the same bits as that of the default, the first that was timed.
        identical: bool,
    },
    /// It spills registers, does not compile, or gives a wrong result.
    Dropped(String),
}

struct Runner {
    trial: usize,
    kernel: ProductKernel,
    graph: Box<dyn Recording>,
    calls: usize,
    /// Microseconds for one call.
    times: Vec<f64>,
    identical: bool,
}

impl Runner {
    fn quantile(&self, quarters: usize) -> f64 {
        self.times[(self.times.len() - 1) * quarters / 4]
    }

    fn median(&self) -> f64 {
        self.quantile(2)
    }

    fn spread(&self) -> f64 {
        self.quantile(3) - self.quantile(1)
    }
}

impl Contest {
    pub fn winner(&self) -> &Trial {
        &self.trials[self.finalists[0].0]
    }

    pub fn run(
        device: &dyn Device,
        generator: &Generator,
        product: &Product,
        entries: Vec<(Candidate, Result<ProductKernel>)>,
        report: &dyn Report,
    ) -> Result<Self> {
        let kernels: Vec<&ProductKernel> = entries.iter().flat_map(|(_, kernel)| kernel).collect();
        let spill =
            |kernel: &Result<ProductKernel>| kernel.as_ref().ok().map(ProductKernel::spilled_bytes);
        let spills = entries
            .iter()
            .map(|(candidate, kernel)| (candidate, spill(kernel)));
        let any_compiled = !kernels.is_empty();
        let spills_needlessly = needless_spills(&Vec::from_iter(spills));
        let case = Case::for_tuning(product);
        let fixture = Fixture::new(
            device,
            generator,
            case,
            &kernels,
            3 * device.info().l2_bytes,
            report,
        )?;

        let runner = |trial, kernel: ProductKernel, identical| -> Result<Runner> {
            let (launches, calls) = fixture.chain(&kernel, calls_worth_timing(product))?;
            let (graph, times) = (device.record(&launches)?, Vec::new());
            Ok(Runner {
                trial,
                kernel,
                graph,
                calls,
                times,
                identical,
            })
        };
        let (mut trials, mut runners, mut default_bits) = (Vec::new(), Vec::new(), None);
        for (trial, (candidate, kernel)) in entries.into_iter().enumerate() {
            let fault = |fault: String| {
                report.note(&format!("dropped {candidate} for {product}: {fault}"));
                fault.lines().next().unwrap_or_default().to_owned()
            };
            let verdict = match kernel {
                Err(error) => Err(fault(error.to_string())),
                Ok(kernel) if spills_needlessly[trial] => {
                    Err(format!("spills {} bytes", kernel.spilled_bytes()))
                }
                Ok(kernel) => match fixture.check(&kernel, candidate.variant.precision())? {
                    Ok(bits) => Ok((kernel, bits)),
                    Err(wrong) => Err(fault(format!("wrong: {wrong}"))),
                },
            };
            let mut reason = String::new();
            match verdict {
                Ok((kernel, bits)) => {
                    let identical = *default_bits.get_or_insert_with(|| bits.clone()) == bits;
                    runners.push(runner(trial, kernel, identical)?);
                }
                Err(text) => reason = text,
            }
            trials.push(Trial {
                candidate,
                outcome: Outcome::Dropped(reason),
            });
        }
        race(&mut runners)?;

        // The faster kernels try every pace, and each keeps its best.
        let best = runners
            .iter()
            .map(Runner::median)
            .fold(f64::INFINITY, f64::min);
        for own in runners
            .iter_mut()
            .filter(|it| is_paced(device, product) && it.median() < CLOSE * best)
        {
            let others = Pace::all().filter(|&pace| pace != own.kernel.pace);
            let paces = [own.kernel.pace].into_iter().chain(others);
            let paced = paces.map(|pace| runner(own.trial, own.kernel.at(pace), own.identical));
            let mut paced = paced.collect::<Result<Vec<_>>>()?;
            race(&mut paced)?;
            *own = paced.swap_remove(pick(&paced).unwrap_or(0));
        }
        for runner in &runners {
            let (microseconds, identical) = (runner.median(), runner.identical);
            trials[runner.trial].outcome = Outcome::Timed {
                microseconds,
                identical,
            };
            trials[runner.trial].candidate.pace = runner.kernel.pace;
        }
        let winner = pick(&runners).map(|index| &runners[index]).ok_or_else(|| {
            let (info, mut faults) = (device.info(), String::new());
            for Trial { candidate, outcome } in &trials {
                if let Outcome::Dropped(reason) = outcome {
                    faults += &format!("\n  {candidate}: {reason}");
                }
            }
            if !any_compiled {
                return Error::Tune(format!(
                    "no candidate for {product} compiles with {}:{faults}\n\
                     Mend the variant's template, or choose another with --variant",
                    info.compiler
                ));
            }
            let message = format!(
                "no candidate for {product} gives the right result on {} ({}) with {}:{faults}\n\
                 Update the driver, or use --device cpu; `kgen check` finds a small failing case",
                info.name, info.arch.name, info.compiler
            );
            match info.arch.is_wgsl() {
                true => Error::Tune(message),
                false => Error::Miscompiled(message),
            }
        })?;
        let close =
            |it: &&Runner| it.trial != winner.trial && it.median() < CLOSE * winner.median();
        let mut rivals: Vec<&Runner> = runners.iter().filter(close).collect();
        rivals.sort_by(|a, b| a.median().total_cmp(&b.median()));
        let finalists = [winner].into_iter().chain(rivals);
        Ok(Self {
            product: product.clone(),
            trials,
            finalists: finalists
                .take(MOST_FINALISTS)
                .map(|it| (it.trial, it.kernel.clone()))
                .collect(),
        })
    }
}

/// Which candidates are dropped for the bytes that they spill, if they compiled. A spill costs far less
/// than the wrong variant, so it loses only to a sibling that spills less.
pub fn needless_spills(spills: &[(&Candidate, Option<usize>)]) -> Vec<bool> {
    let is_needless = |&(candidate, bytes): &(&Candidate, Option<usize>)| {
        let siblings = spills
            .iter()
            .filter(|it| it.0.variant.name == candidate.variant.name);
        siblings
            .filter_map(|it| it.1)
            .any(|other| Some(other) < bytes)
    };
    spills.iter().map(is_needless).collect()
}

/// Whether the pace is worth tuning. A large batch keeps memory far from its limit.
pub fn is_paced(device: &dyn Device, product: &Product) -> bool {
    device.info().arch.has("dependent_launch") && product.m <= 8
}

/// Times the runners. Taking turns spreads any drift of the clocks evenly.
fn race(runners: &mut [Runner]) -> Result<()> {
    for round in 0..=TUNING_ROUNDS {
        for runner in runners.iter_mut() {
            let time = runner.graph.time()? / runner.calls as f64;
            runner.times.extend((round > 0).then_some(time));
        }
    }
    runners
        .iter_mut()
        .for_each(|runner| runner.times.sort_by(f64::total_cmp));
    Ok(())
}

/// The first runner's index, unless another is faster by more than the noise.
fn pick(runners: &[Runner]) -> Option<usize> {
    let by_time =
        |a: &(usize, &Runner), b: &(usize, &Runner)| a.1.median().total_cmp(&b.1.median());
    let (default, (index, fastest)) = (
        runners.first()?,
        runners.iter().enumerate().min_by(by_time)?,
    );
    let noise = (LEAST_GAIN * default.median()).max((default.spread() + fastest.spread()) / 2.0);
    Some(if default.median() - fastest.median() > noise {
        index
    } else {
        0
    })
}

/// Enough calls that launching their graph is a small part of its time.
fn calls_worth_timing(product: &Product) -> usize {
    ((1 << 30) / (product.weight_bytes() * product.m)).clamp(2, 64)
}

/// Microseconds for one call of `kernel`: the median over replays of a chain of calls, each of which
/// waits for the one before and finds none of its weights in L2.
pub fn time_cold(
    device: &dyn Device,
    generator: &Generator,
    product: &Product,
    (kernel, precision): (&ProductKernel, Precision),
    report: &dyn Report,
) -> Result<f64> {
    let cold_bytes = BENCHMARK_BYTES.min(device.free_bytes()? / 2);
    let case = Case::for_tuning(product);
    let fixture = Fixture::new(device, generator, case, &[kernel], cold_bytes, report)?;
    (fixture.check(kernel, precision)?)
        .map_err(|wrong| Error::Tune(format!("the kernel for {product} is wrong: {wrong}")))?;
    let (launches, calls) = fixture.chain(kernel, calls_worth_timing(product))?;
    let graph = device.record(&launches)?;
    graph.time()?;
    let mut times = (0..BENCHMARK_ROUNDS)
        .map(|_| graph.time())
        .collect::<Result<Vec<_>>>()?;
    times.sort_by(f64::total_cmp);
    Ok(times[BENCHMARK_ROUNDS / 2] / calls as f64)
}
