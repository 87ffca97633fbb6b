//! Finds an adapter, and what it offers.

use wgpu::{CooperativeScalarType, DeviceType, Features};

use super::budget::DriverBudget;
use crate::device::DeviceInfo;
use crate::error::{Error, Result};
use crate::spec::Arch;

/// What kernels and their timing use, where an adapter has it.
pub const WANTED: Features = Features::SUBGROUP
    .union(Features::SHADER_F16)
    .union(Features::TIMESTAMP_QUERY)
    .union(Features::TIMESTAMP_QUERY_INSIDE_PASSES);

pub fn adapters() -> Vec<wgpu::Adapter> {
    let instance = wgpu::Instance::new(wgpu::InstanceDescriptor {
        flags: wgpu::InstanceFlags::empty(),
        ..wgpu::InstanceDescriptor::new_without_display_handle()
    });
    pollster::block_on(instance.enumerate_adapters(wgpu::Backends::PRIMARY))
}

/// The best adapter. One that runs on the CPU is the last resort, and only if `software` allows it.
pub fn find_adapter(software: bool) -> Result<wgpu::Adapter> {
    let ranked = adapters().into_iter().filter_map(|adapter| {
        let info = adapter.get_info();
        let rank = preference(info.device_type, software)?;
        Some(((rank, info.backend == wgpu::Backend::Dx12), adapter))
    });
    let best = ranked.min_by_key(|(rank, _)| *rank);
    best.map(|(_, adapter)| adapter).ok_or_else(|| {
        Error::Device(
            "no GPU answers through Vulkan, Metal or DirectX 12; install its driver".into(),
        )
    })
}

/// The lowest is taken.
pub fn preference(kind: DeviceType, software: bool) -> Option<u8> {
    match kind {
        DeviceType::DiscreteGpu => Some(0),
        DeviceType::IntegratedGpu => Some(1),
        DeviceType::VirtualGpu | DeviceType::Other => Some(2),
        DeviceType::Cpu => software.then_some(3),
    }
}

/// The side of the largest cooperative matrices that kernels can use: squares of `f16` with sums in
/// `f32`. Kernels count on a subgroup for every 32 threads, and load matrices from arrays of
/// vectors, which has been tried in SPIR-V alone.
pub fn matrix_side(adapter: &wgpu::Adapter) -> Option<u32> {
    let (info, needed) = (
        adapter.get_info(),
        Features::EXPERIMENTAL_COOPERATIVE_MATRIX,
    );
    let is_able = (adapter.features()).contains(needed | Features::SUBGROUP | Features::SHADER_F16)
        && info.backend == wgpu::Backend::Vulkan
        && info.subgroup_max_size <= 32;
    let squares = (adapter.cooperative_matrix_properties().into_iter()).filter(|it| {
        (it.ab_type, it.cr_type) == (CooperativeScalarType::F16, CooperativeScalarType::F32)
            && [it.n_size, it.k_size] == [it.m_size; 2]
    });
    squares.map(|it| it.m_size).max().filter(|_| is_able)
}

/// The adapter with `limits`, and those of its features that kgen wants.
pub fn request(
    adapter: &wgpu::Adapter,
    limits: wgpu::Limits,
    budget: DriverBudget,
) -> Result<(wgpu::Device, wgpu::Queue)> {
    let mut features = adapter.features() & WANTED;
    features.set(Features::MAPPABLE_PRIMARY_BUFFERS, budget.needs_mapping);
    let has_matrices = matrix_side(adapter).is_some();
    features.set(Features::EXPERIMENTAL_COOPERATIVE_MATRIX, has_matrices);
    let descriptor = wgpu::DeviceDescriptor {
        // SAFETY: wgpu does not vouch for cooperative matrices. Like the rest of a kernel they are
        // trusted to stay within their operands, which here are all in shared memory.
        experimental_features: unsafe { wgpu::ExperimentalFeatures::enabled() },
        required_features: features,
        required_limits: limits,
        ..Default::default()
    };
    let opened = pollster::block_on(adapter.request_device(&descriptor));
    opened
        .map_err(|error| Error::Device(format!("cannot open {}: {error}", adapter.get_info().name)))
}

/// Only an adapter tells its [`matrix_side`], and a device does not.
pub fn describe(device: &wgpu::Device, matrix_side: Option<u32>) -> DeviceInfo {
    let (info, limits) = (device.adapter_info(), device.limits());
    let threads =
        (limits.max_compute_invocations_per_workgroup).min(limits.max_compute_workgroup_size_x);
    let features = [
        ("subgroups", device.features().contains(Features::SUBGROUP)),
        // Where the hardware lacks it, wgpu spells it out.
        ("packed_dot", true),
        ("f16", device.features().contains(Features::SHADER_F16)),
        ("wide_blocks", threads >= 1024),
        ("matrices", matrix_side.is_some()),
        ("small_matrices", matrix_side == Some(8)),
    ];
    let features = features.iter().filter(|it| it.1).map(|it| it.0);
    // WebGPU tells neither. They only steer the cost models, and size the tuner's copies of weights.
    let (sms, l2_bytes) = match info.device_type {
        DeviceType::DiscreteGpu => (128, 64 << 20),
        DeviceType::Cpu => (4, 0),
        _ => (16, 16 << 20),
    };
    DeviceInfo {
        name: format!("{} ({:?})", info.name, info.backend),
        arch: Arch::wgsl(features, limits.max_compute_workgroup_storage_size as usize),
        sms,
        l2_bytes,
        is_integrated: info.device_type != DeviceType::DiscreteGpu,
        compiler: format!("{} {}", info.driver, info.driver_info),
        shipment: None,
    }
}
