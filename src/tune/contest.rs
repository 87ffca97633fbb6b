//! The contest for one problem: every kernel is checked, the right ones are timed, and one wins.

use super::{Problem, Testbed};
use crate::codegen::Candidate;
use crate::device::{Device, Recording};
use crate::error::{Error, Result};
use crate::kernels::Compiled;

/// Replays of each graph, after one to warm up.
const TUNING_ROUNDS: usize = 7;
const BENCHMARK_ROUNDS: usize = 21;

/// What a benchmark's weights rotate through.
const BENCHMARK_BYTES: usize = 800_000_000;

/// A rival must beat the default by this share at least, and by the spread of the two's timings.
const LEAST_GAIN: f64 = 0.01;

const MOST_FINALISTS: usize = 8;

/// So few are usually spilled once, in a prologue, and such a kernel may well win.
const HARMLESS_SPILL_BYTES: usize = 64;

pub struct Contest {
    /// The cheapest by the cost models first.
    pub trials: Vec<Trial>,
    /// The winner and then its closest rivals, by their index in `trials`.
    pub finalists: Vec<(usize, Compiled)>,
}

pub struct Trial {
    pub candidate: Candidate,
    pub result: TrialResult,
}

pub enum TrialResult {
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
    kernel: Compiled,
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
        testbed: Testbed,
        problem: &dyn Problem,
        entries: Vec<(Candidate, Result<Compiled>)>,
    ) -> Result<Self> {
        let Testbed { device, report, .. } = testbed;
        let kernels: Vec<&Compiled> = entries.iter().flat_map(|(_, kernel)| kernel).collect();
        let spill = |kernel: &Result<Compiled>| kernel.as_ref().ok().map(Compiled::spilled_bytes);
        let spills = entries
            .iter()
            .map(|(candidate, kernel)| (candidate, spill(kernel)));
        let any_compiled = !kernels.is_empty();
        let spills_needlessly = needless_spills(&Vec::from_iter(spills));
        let fixture = problem.fixture(testbed, &kernels, 3 * device.info().l2_bytes)?;
        let (close, tries_paces) = (problem.close_factor(), is_paced(device, problem));

        let runner = |trial, kernel: Compiled, identical| -> Result<Runner> {
            let (launches, calls) = fixture.chain(&kernel)?;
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
                report.note(&format!("dropped {candidate} for {problem}: {fault}"));
                fault.lines().next().unwrap_or_default().to_owned()
            };
            let verdict = match kernel {
                Err(error) => Err(fault(error.to_string())),
                Ok(kernel) if spills_needlessly[trial] => {
                    Err(format!("spills {} bytes", kernel.spilled_bytes()))
                }
                Ok(kernel) => match fixture.check(&kernel, &candidate)? {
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
                result: TrialResult::Dropped(reason),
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
            .filter(|it| tries_paces && it.median() < close * best)
        {
            let paces = own.kernel.pace.and_others();
            let paced = paces.map(|pace| runner(own.trial, own.kernel.at(pace), own.identical));
            let mut paced = paced.collect::<Result<Vec<_>>>()?;
            race(&mut paced)?;
            *own = paced.swap_remove(pick(&paced).unwrap_or(0));
        }
        for runner in &runners {
            let (microseconds, identical) = (runner.median(), runner.identical);
            trials[runner.trial].result = TrialResult::Timed {
                microseconds,
                identical,
            };
            trials[runner.trial].candidate.pace = runner.kernel.pace;
        }
        let winner = pick(&runners).map(|index| &runners[index]).ok_or_else(|| {
            let (info, mut faults) = (device.info(), String::new());
            for Trial { candidate, result } in &trials {
                if let TrialResult::Dropped(reason) = result {
                    faults += &format!("\n  {candidate}: {reason}");
                }
            }
            if !any_compiled {
                return Error::Tune(format!(
                    "no candidate for {problem} compiles with {}:{faults}\n\
                     Mend the variant's template, or choose another with --variant",
                    info.compiler
                ));
            }
            let message = format!(
                "no candidate for {problem} gives the right result on {} ({}) with {}:{faults}\n\
                 Update the driver, or use --device cpu; `kgen check` finds a small failing case",
                info.name, info.arch.name, info.compiler
            );
            match info.arch.is_wgsl() {
                true => Error::Tune(message),
                false => Error::Miscompiled(message),
            }
        })?;
        let finalists = finalists(winner, &runners, close, tries_paces);
        Ok(Self {
            trials,
            finalists: Vec::from_iter(finalists.iter().map(|it| (it.trial, it.kernel.clone()))),
        })
    }
}

/// The winner, and those within the factor `close` of it. Where kernels overlap, a further pass costs
/// much less in a step than alone, and lets weights load earlier. So the fastest with one is among them.
fn finalists<'a>(
    winner: &'a Runner,
    runners: &'a [Runner],
    close: f64,
    overlaps: bool,
) -> Vec<&'a Runner> {
    let mut rivals = Vec::from_iter(runners.iter().filter(|it| it.trial != winner.trial));
    rivals.sort_by(|a, b| a.median().total_cmp(&b.median()));
    let longer =
        (rivals.iter()).position(|it| overlaps && it.kernel.passes() == winner.kernel.passes() + 1);
    let longer = longer.map(|index| rivals.remove(index));
    rivals.retain(|it| it.median() < close * winner.median());
    let finalists = [winner].into_iter().chain(longer).chain(rivals);
    finalists.take(MOST_FINALISTS).collect()
}

/// Which candidates are dropped for the bytes that they spill, if they compiled. A spill costs far less
/// than the wrong variant, so it loses only to a sibling that spills less. The few candidates of an
/// operation without variants differ in more than that, and are all timed.
pub fn needless_spills(spills: &[(&Candidate, Option<usize>)]) -> Vec<bool> {
    let is_needless = |&(candidate, bytes): &(&Candidate, Option<usize>)| {
        let siblings = spills
            .iter()
            .filter(|it| it.0.spec.is_some() && it.0.name == candidate.name);
        siblings
            .filter_map(|it| it.1)
            .any(|other| Some(other + HARMLESS_SPILL_BYTES) < bytes)
    };
    spills.iter().map(is_needless).collect()
}

/// Whether the pace is worth tuning, which takes a card on which kernels overlap.
pub fn is_paced(device: &dyn Device, problem: &dyn Problem) -> bool {
    device.info().arch.has("dependent_launch") && problem.is_paced()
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

/// Microseconds for one call of `kernel`: the median over replays of a chain of calls, each of which
/// waits for the one before and finds none of its weights in L2.
pub fn time_cold(
    testbed: Testbed,
    problem: &dyn Problem,
    candidate: &Candidate,
    kernel: &Compiled,
) -> Result<f64> {
    let device = testbed.device;
    let cold_bytes = BENCHMARK_BYTES.min(device.free_bytes()? / 2);
    let fixture = problem.fixture(testbed, &[kernel], cold_bytes)?;
    (fixture.check(kernel, candidate)?)
        .map_err(|wrong| Error::Tune(format!("the kernel for {problem} is wrong: {wrong}")))?;
    let (launches, calls) = fixture.chain(kernel)?;
    let graph = device.record(&launches)?;
    graph.time()?;
    let mut times = (0..BENCHMARK_ROUNDS)
        .map(|_| graph.time())
        .collect::<Result<Vec<_>>>()?;
    times.sort_by(f64::total_cmp);
    Ok(times[BENCHMARK_ROUNDS / 2] / calls as f64)
}
