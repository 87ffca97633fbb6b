//! The cache in a folder that also holds the user's files.

use std::fs;

use crate::jit::{CachePart, trim_cache};

const PROFILE: &str =
    "version = 1\ngpu = 'NVIDIA RTX 4090'\narch = 'sm_89'\ncompiler = 'NVRTC 13.0'";
const SIDECAR: &str = r#"{"format_version":1,"digest":"0","registers":8,"spilled_bytes":0}"#;

/// Paths and contents. `#` stands for a digest.
type Files = &'static [(&'static str, &'static str)];

const KERNELS: Files = &[
    ("cubins/sm_80/matmul-#.cubin", "image"),
    ("cubins/sm_80/matmul-#.json", SIDECAR),
    ("cubins/sm_80/.kgen-abc123.partial", "im"),
    ("emulator/#/matmul-#.so", "object"),
    ("emulator/#/matmul-#.cpp", "source"),
    ("emulator/#/matmul-#.77.partial", "ob"),
];
const RUNTIME: Files = &[
    ("emulator/#/runtime.cpp", "c"),
    ("emulator/#/runtime.so", "so"),
];
const PROFILES: Files = &[(
    "profiles/NVIDIA-RTX-4090-128-sm-89-NVRTC-13-0.toml",
    PROFILE,
)];
const NVRTC: Files = &[
    ("nvrtc-13.0.88/nvidia/cu13/lib/libnvrtc.so.13", "so"),
    (
        "nvrtc-13.0.88/nvidia_cuda_nvrtc-13.0.88.dist-info/RECORD",
        "r",
    ),
];
const FOREIGN: Files = &[
    ("notes.txt", "mine"),
    ("cubins/my-kernel.cubin", "mine"),
    ("cubins/sm_80/my-kernel.cubin", "mine"),
    ("cubins/sm_80/mine-#.cubin", "mine"),
    ("cubins/sm_80/mine-#.json", "{}"),
    ("cubins/sm_80/.hidden", "mine"),
    ("emulator/android/system-image.img", "mine"),
    ("emulator/android/lib-#.so", "mine"),
    ("emulator/#/my-notes.txt", "mine"),
    ("profiles/browser/bookmarks.html", "mine"),
    ("profiles/work-1.toml", "colour = 'red'"),
    ("profiles/pinned-128.toml", PROFILE),
    ("nvrtc-12.9.86/my-build.sh", "mine"),
];

#[test]
fn only_what_kgen_wrote_is_counted_evicted_or_cleared() {
    let folder = tempfile::tempdir().unwrap();
    let cache = folder.path();
    let path = |name: &str| cache.join(name.replace('#', &"0a".repeat(16)));
    let kinds = [KERNELS, RUNTIME, PROFILES, NVRTC, FOREIGN];
    for (name, text) in kinds.concat() {
        fs::create_dir_all(path(name).parent().unwrap()).unwrap();
        fs::write(path(name), text).unwrap();
    }
    let left = || kinds.map(|files| files.iter().filter(|it| path(it.0).exists()).count());
    let parts = [CachePart::Kernels, CachePart::Profiles, CachePart::Nvrtc];
    assert_eq!(parts.map(|part| part.sizes(cache).len()), [8, 1, 2]);

    trim_cache(cache, 1000);
    assert_eq!(left(), kinds.map(<[_]>::len));
    trim_cache(cache, 0);
    assert_eq!(left(), [0, 2, 1, 2, FOREIGN.len()]);
    parts.iter().for_each(|part| part.clear(cache).unwrap());
    assert_eq!(left(), [0, 0, 0, 0, FOREIGN.len()]);
    assert!(!path("nvrtc-13.0.88").exists());
}
