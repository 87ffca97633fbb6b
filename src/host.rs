//! The memory of the machine itself. `None` where the system does not tell.

use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};

/// A container's limit counts too.
pub fn free_host_bytes() -> Option<usize> {
    let mut system = System::new().ok()?;
    system.refresh_memory();
    let limits = system.cgroup_limits();
    let allowed = limits.map_or(u64::MAX, |it| it.total_memory.saturating_sub(it.rss));
    (system.total_memory() > 0).then(|| system.available_memory().min(allowed) as usize)
}

/// Of this process.
pub fn resident_bytes() -> Option<usize> {
    let (mut system, own) = (System::new().ok()?, sysinfo::get_current_pid().ok()?);
    let memory = ProcessRefreshKind::nothing().with_memory().without_tasks();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[own]), false, memory);
    Some(system.process(own)?.memory() as usize)
}
