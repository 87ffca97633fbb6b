//! The tuning flags, and the card that they apply to.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::rc::Rc;

use clap::{Args, ValueEnum};

use super::Session;
use super::selection::{SELECTION, Selection};
use crate::codegen::Generator;
use crate::device::{Adapter, Card, Device, Limited, Tracer};
use crate::error::Result;
use crate::jit::{Compiler, CompilerOptions, cache_folder};
use crate::kernels::{measure_bandwidth, measure_pinned_bandwidth};
use crate::ops::product::Product;
use crate::report::Report;
use crate::spec::{Arch, Specs};
use crate::tune::{Effort, Profile, SearchSpace, Store, TuneOptions, Tuner};

#[derive(Args)]
#[command(next_help_heading = "Tuning")]
pub struct EffortArgs {
    /// How hard to look for the fastest kernels
    #[arg(long, value_enum, default_value_t = Effort::Quick)]
    tune: Effort,
    /// Use only this variant, such as `vsm2`, `moe_down=dp4a` or `"dp4a slices=8"`; may be repeated
    #[arg(long, value_name = SELECTION)]
    variant: Vec<String>,
}

#[derive(Args)]
#[command(next_help_heading = "Tuning")]
pub struct TuningArgs {
    #[command(flatten)]
    effort: EffortArgs,
    /// Ignore the stored and the shipped profile, and tune again
    #[arg(long)]
    retune: bool,
    /// Use the choices in a profile that `kgen tune --out` wrote
    #[arg(long, value_name = "FILE", conflicts_with = "retune")]
    pub tuning: Option<PathBuf>,
}

impl EffortArgs {
    /// A variant that is given with no operation must have a part in `products`, if there are any.
    pub fn resolve(&self, specs: &Specs, products: &[Product]) -> Result<TuneOptions> {
        let mut forced = BTreeMap::new();
        for text in &self.variant {
            let selection = Selection::parse(specs, text)?;
            if selection.operation.is_none() {
                selection.expect_among(specs, products)?;
            }
            let variant = selection.variant;
            forced.extend(variant.operations.iter().map(|&it| (it, variant.clone())));
        }
        Ok(TuneOptions {
            effort: self.tune,
            retune: false,
            pinned: None,
            lossy: None,
            forced,
        })
    }
}

impl TuningArgs {
    pub fn resolve(&self, specs: &Specs, products: &[Product]) -> Result<TuneOptions> {
        Ok(TuneOptions {
            retune: self.retune,
            pinned: self.tuning.as_deref().map(Profile::read).transpose()?,
            ..self.effort.resolve(specs, products)?
        })
    }
}

/// The `--device` of commands that are about kernels, and so never take the CPU's back end.
#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum GpuFlag {
    Cuda,
    Wgpu,
}

/// For when no card will load its cubins. `may_install` allows a download.
pub fn compiler_without_card(
    session: &Session,
    arch: &Arch,
    may_install: bool,
) -> Result<Compiler> {
    let options = CompilerOptions {
        cache: cache_folder()?,
        offline: session.offline || !may_install,
        driver_major: None,
        capability: Some(arch.capability),
    };
    Compiler::open(&options, &session.report)
}

/// An open card, with templates for its architecture.
pub struct Gpu<'a> {
    session: &'a Session,
    cache: PathBuf,
    pub card: Rc<dyn Device>,
    /// Among the CUDA cards.
    pub ordinal: usize,
    /// Present if it was asked for; `card` is then the same device.
    pub tracer: Option<Tracer>,
    pub generator: Generator,
}

impl<'a> Gpu<'a> {
    /// The first card, with all that it offers, or only what `arch` has.
    pub fn open(session: &'a Session, arch: Option<&Arch>) -> Result<Self> {
        Self::open_card(session, 0, arch)
    }

    /// The same for any card. Each call gives a stream of its own.
    pub fn open_card(session: &'a Session, ordinal: usize, arch: Option<&Arch>) -> Result<Self> {
        let cache = cache_folder()?;
        let (specs, shipping) = (&session.specs, session.shipping.as_deref());
        let mut card = Card::open(
            ordinal,
            specs,
            &cache,
            session.offline,
            shipping,
            &session.report,
        )?;
        if let Some(target) = arch {
            card = card.hold_to(target)?;
        }
        Ok(Self {
            ordinal,
            ..Self::new(session, Rc::new(card))?
        })
    }

    /// With all that the adapter offers, or only what `arch` has.
    pub fn on_adapter(
        session: &'a Session,
        adapter: &wgpu::Adapter,
        arch: Option<&Arch>,
    ) -> Result<Self> {
        Self::on_adapter_with(session, adapter, arch, None)
    }

    /// As [`Self::on_adapter`], where the user says that it has `bytes` of memory.
    pub fn on_adapter_with(
        session: &'a Session,
        adapter: &wgpu::Adapter,
        arch: Option<&Arch>,
        bytes: Option<usize>,
    ) -> Result<Self> {
        let (adapter, report) = (Adapter::open(adapter, arch)?, &session.report);
        let name = &adapter.info().name;
        if let Some(estimate) = bytes.and_then(|it| adapter.raise_estimate(it)) {
            report.note(&format!(
                "--gpu-memory is above the {:.2} GB that {name} seems to have free, and is followed",
                estimate as f64 / 1e9
            ));
        }
        if !adapter.try_timers()? {
            report.note(&format!(
                "{name} gives no timestamps, so kernels are timed by the wall clock"
            ));
        }
        Self::new(session, Rc::new(adapter))
    }

    pub fn new(session: &'a Session, card: Rc<dyn Device>) -> Result<Self> {
        Ok(Self {
            session,
            cache: cache_folder()?,
            generator: Generator::new(&session.specs, &card.info().arch)?,
            card,
            ordinal: 0,
            tracer: None,
        })
    }

    /// With at most `bytes` of its memory, if they are given.
    pub fn within(mut self, bytes: Option<usize>) -> Self {
        if let Some(bytes) = bytes {
            self.card = Rc::new(Limited::new(self.card, bytes));
        }
        self
    }

    pub fn with_tracer(mut self) -> Result<Self> {
        let tracer = Tracer::new(self.card, self.generator.stopwatch()?)?;
        (self.card, self.tracer) = (Rc::new(tracer.clone()), Some(tracer));
        Ok(self)
    }

    pub fn tuner<'b>(&'b self, options: &'b TuneOptions) -> Tuner<'b> {
        let (info, report) = (self.card.info(), &self.session.report);
        if options.pinned.is_some() && options.standing().is_none() {
            report.note("the tuning file was made with no card, so its shapes are tuned here");
        }
        if let Some(pinned) = options.standing().filter(|it| it.gpu != info.name) {
            report.note(&format!(
                "the tuning file was made on {}, not on {}",
                pinned.gpu, info.name
            ));
        }
        Tuner {
            device: &*self.card,
            space: SearchSpace {
                specs: &self.session.specs,
                generator: &self.generator,
                options,
                sms: info.sms,
                shipment: info.shipment.as_deref(),
            },
            store: Store::open(&self.cache, info, report),
            report,
        }
    }

    /// How fast kernels read host memory, in bytes a second.
    pub fn pinned_bandwidth(&self) -> Result<f64> {
        measure_pinned_bandwidth(&*self.card, &self.generator, &self.session.report)
    }

    /// In bytes a second.
    pub fn bandwidth(&self) -> Result<f64> {
        let bandwidth = measure_bandwidth(&*self.card, &self.generator, &self.session.report)?;
        let name = &self.card.info().name;
        self.session
            .report
            .note(&format!("{name} reads {:.0} GB/s", bandwidth / 1e9));
        Ok(bandwidth)
    }
}
