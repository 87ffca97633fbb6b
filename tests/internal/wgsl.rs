//! The WGSL back end. Every shader is validated with naga, which needs no adapter. The rest is
//! ignored unless asked for, and any adapter will do for it, Mesa's software one included.

use std::collections::HashSet;
use std::rc::Rc;
use std::sync::Arc;

use wgpu::naga;

use super::products::{Kernel, check_all, draw_kernels};
use super::rig::{Rig, shapes_to_draw};
use super::{expressions, operations};
use crate::codegen::{Binding, Generator, Source};
use crate::device::{Adapter, find_adapter, preference};
use crate::ops::embed::EmbedShape;
use crate::spec::{Specs, Variant};
use crate::tune::Problem;

const PORTABLE: &str = "wgsl";
const EVERYTHING: &str = "wgsl+subgroups+packed_dot+f16+wide_blocks+matrices";

impl Rig {
    /// With all that the adapter offers.
    pub fn adapter() -> Self {
        Self::adapter_within(None, |_| {})
    }

    fn adapter_within(arch: Option<&str>, lower: impl Fn(&mut wgpu::Limits)) -> Self {
        let (specs, adapter) = (Specs::load(None).unwrap(), find_adapter(true).unwrap());
        let (arch, mut limits) = (arch.map(|it| specs.arch(it).unwrap()), adapter.limits());
        lower(&mut limits);
        let adapter = Adapter::open_within(&adapter, limits, arch.as_ref()).unwrap();
        Self::new(specs, Rc::new(adapter))
    }

    /// It renders WGSL, and cannot run it.
    fn rendering(arch: &str) -> Self {
        let rig = Self::emulated_with(Specs::load(None).unwrap());
        Self {
            generator: Generator::new(&rig.specs, &rig.specs.arch(arch).unwrap()).unwrap(),
            ..rig
        }
    }
}

/// Checks a kernel in its plain form and with its operands in windows, against what its target allows.
fn validate(rig: &Rig, source: &Source) {
    use naga::valid::{Capabilities, ValidationFlags, Validator};
    let arch = rig.generator.arch();
    let mut allowed = Capabilities::default();
    allowed.set(Capabilities::SUBGROUP, arch.has("subgroups"));
    allowed.set(Capabilities::SHADER_FLOAT16, arch.has("f16"));
    allowed.set(Capabilities::COOPERATIVE_MATRIX, arch.has("matrices"));
    let split = Binding {
        windows: 3,
        writable: true,
    };
    let split = source.link(&vec![split; source.plain_bindings().len()], 1 << 20);
    for text in [source.to_module(), split] {
        let module = naga::front::wgsl::parse_str(&text).unwrap_or_else(|error| {
            panic!("{:?}: {}", source.title(), error.emit_to_string(&text))
        });
        let outcome = Validator::new(ValidationFlags::all(), allowed).validate(&module);
        outcome.unwrap_or_else(|it| panic!("{:?}: {}", source.title(), it.emit_to_string(&text)));
        assert_eq!(module.entry_points.len(), source.entry_points.len());

        let shared = module.global_variables.iter().map(|(_, it)| it);
        let shared = shared.filter(|it| it.space == naga::AddressSpace::WorkGroup);
        let size = |it: &naga::GlobalVariable| module.types[it.ty].inner.size(module.to_ctx());
        let bytes: u32 = shared.map(|it| size(it).next_multiple_of(16)).sum();
        assert!(
            bytes as usize <= arch.shared_bytes_per_block
                && (source.threads <= 256 || arch.has("wide_blocks")),
            "{:?} takes {bytes} bytes and {} threads",
            source.title(),
            source.threads
        );
    }
}

/// For each variant and each `stride`th format from `first`, products of each operation in turn.
fn kernels(rig: &Rig, first: usize, stride: usize) -> Vec<Kernel> {
    let mut kernels = Vec::new();
    let is_offered = |it: &&Arc<Variant>| it.features.iter().all(|it| rig.generator.arch().has(it));
    for variant in rig.specs.wgsl_variants().iter().filter(is_offered) {
        let formats = rig.specs.formats().iter().skip(first).step_by(stride);
        for (format, &operation) in formats.zip(variant.operations.iter().cycle()) {
            let drawn = draw_kernels(rig, format, variant, &[operation], shapes_to_draw(1));
            assert!(!drawn.is_empty(), "no {operation} in {}", format.name);
            kernels.extend(drawn);
        }
    }
    kernels
}

#[test]
fn every_shader_is_valid_and_within_its_targets_limits() {
    for rig in [PORTABLE, EVERYTHING].map(Rig::rendering) {
        let generator = &rig.generator;
        let (mut sources, mut problems) = (vec![generator.read()], operations::problems());
        problems.extend(
            expressions::row_shapes(12)
                .into_iter()
                .map(|it| Box::new(it) as _),
        );
        problems.extend(super::classic::problems());
        for format in rig.specs.formats() {
            sources.push(generator.repack(format));
            let format = format.clone();
            problems.push(Box::new(EmbedShape::by_token(format, 256)));
        }
        let render = |(product, candidate): Kernel| product.render(generator, &candidate).unwrap();
        let products = kernels(&rig, 0, 1).into_iter().map(render);
        for rendered in products.chain(operations::sources(&rig, &problems)) {
            let distinct: HashSet<_> = rendered.kernels().cloned().collect();
            sources.extend(distinct.into_iter().map(Ok));
        }
        (sources.into_iter()).for_each(|source| validate(&rig, &source.unwrap()));
    }
}

#[test]
fn auto_never_takes_a_software_adapter_and_wgpu_takes_one_last() {
    use wgpu::DeviceType::{Cpu, DiscreteGpu, IntegratedGpu};
    assert_eq!(preference(Cpu, false), None);
    let ranks = [DiscreteGpu, IntegratedGpu, Cpu].map(|kind| preference(kind, true).unwrap());
    assert!(ranks[0] < ranks[1] && ranks[1] < ranks[2]);
}

mod on_an_adapter {
    use super::*;
    use crate::spec::Operation;
    use crate::tests::models::{capacity_for, logits_of, open, plan_of};
    use crate::tests::planted::specs_with;
    use crate::tests::support;

    #[test]
    #[ignore = "needs a WebGPU adapter"]
    fn the_portable_form_matches_the_reference() {
        let rig = Rig::adapter_within(Some(PORTABLE), |_| {});
        check_all(&rig, &kernels(&rig, 1, 3), 1);
    }

    /// The adapter, with `from_f16s` flushing subnormals as WGSL allows, and with `decoder` for a
    /// weight's `f16`, if that is given.
    fn flushing(decoder: Option<&str>) -> Rig {
        let Rig { specs, device, .. } = Rig::adapter_within(Some(PORTABLE), |_| {});
        let edited = |name: &str, old: &str, new: &str| {
            let text = &specs.shaders()[name];
            assert!(text.contains(old), "{name} no longer has `{old}`");
            (format!("templates/wgsl/{name}"), text.replace(old, new))
        };
        let flushed = "select(unpack2x16float(word), vec2(0.0), (vec2(word, word >> 16u) & vec2(0x7C00u)) == vec2(0u))";
        let mut files = vec![edited(
            "prelude.wgsl.tera",
            "unpack2x16float(word)",
            flushed,
        )];
        let exact = "select(from_f16s(bits).x, subnormal, (bits & 0x7C00u) == 0u)";
        files.extend(decoder.map(|it| edited("layout.wgsl.tera", exact, it)));
        let files = Vec::from_iter(files.iter().map(|(path, text)| (&**path, &**text)));
        Rig::new(specs_with(&files), device)
    }

    #[test]
    #[ignore = "needs a WebGPU adapter"]
    fn subnormal_scales_survive_flushing_and_the_tuner_checks_them() {
        let verdict = |rig: &Rig, format: &str| {
            let (format, variant) = (
                rig.specs.format(format).unwrap(),
                &rig.specs.variant("wgsl_tile").unwrap(),
            );
            let kernels = draw_kernels(rig, &format, variant, &[Operation::Matmul], 1);
            let (product, candidate) = &kernels[0];
            let compiled = rig.checker().compile([(product, candidate)].into_iter());
            let kernel = compiled.unwrap().remove(0).unwrap();
            let fixture = product.fixture(rig.testbed(), &[&kernel], 0).unwrap();
            fixture.check(&kernel, candidate).unwrap().map(drop)
        };
        let exact = flushing(None);
        for format in ["Q6_K", "F16", "NVFP4"] {
            assert_eq!(verdict(&exact, format), Ok(()), "{format}");
        }
        assert!(verdict(&flushing(Some("from_f16s(bits).x")), "Q6_K").is_err());
    }

    /// Weights, caches and activations all pass these limits.
    #[test]
    #[ignore = "needs a WebGPU adapter"]
    fn small_bindings_and_dispatches_change_no_logit() {
        let cramped = Rig::adapter_within(None, |limits| {
            limits.max_storage_buffer_binding_size = 32 << 10;
            limits.max_buffer_size = 1 << 20;
            limits.max_compute_workgroups_per_dimension = 7;
        });
        let [whole, split] = [Rig::adapter(), cramped].map(|rig| {
            let plan = plan_of(&rig, &support::qwen3_moe());
            let mut backend = open(&rig, &plan, capacity_for(&[130], 2)).unwrap();
            logits_of(&mut backend, plan.vocabulary(), &[130], 2)
        });
        assert!(whole == split && whole.concat().iter().any(|it| it.abs() > 0.1));
    }

    #[test]
    #[ignore = "needs a WebGPU adapter"]
    fn every_format_and_variant_matches_the_reference() {
        let rig = Rig::adapter();
        for format in rig.specs.formats() {
            rig.checker().embedding(format).unwrap();
        }
        check_all(&rig, &kernels(&rig, 0, 1), 2);
    }
}
