//! Adapters with little memory, and with Metal's faults.

use super::{Machine, assert_says, number_before};

/// No adapter holds this context, so kgen measures the bandwidth, and then says what is free.
const BENCH: &str = "bench tiny.gguf --device wgpu --ctx 2000000000 --test tg4";
const FREE: &str = " GB are free";

const SMALL: &str = "GPU_LOCAL_MB=1000 GPU_HOST_MB=4000 GPU_BUDGET_MB=20";

/// `icd.json` names the stand-in, and `mesa.json` the software driver as it is.
fn machine() -> Machine {
    let machine = Machine::new().with_library("gpu.so", "vulkan.cpp", "-ldl");
    for (name, library) in [
        ("icd.json", machine.path("gpu.so")),
        ("mesa.json", "libvulkan_lvp.so".into()),
    ] {
        let manifest = serde_json::json!({
            "file_format_version": "1.0.0",
            "ICD": {"library_path": library, "api_version": "1.3.0"},
        });
        machine.write(name, manifest.to_string());
    }
    machine
}

#[test]
#[ignore = "needs Mesa's software driver"]
fn the_drivers_budget_is_used_and_only_an_estimate_can_be_raised() {
    let machine = machine();
    let free = |settings: &str, flags: &str| {
        let line = format!("run tiny.gguf -p a --device wgpu --ctx 2000000000 {flags}");
        let text = machine.run(&format!("GPU_HOST_MB=8000 {settings}"), &line, 1);
        (number_before(&text, FREE), text.contains("is followed"))
    };
    let (untold, told) = ("GPU_LOCAL_MB=4000", "GPU_LOCAL_MB=4000 GPU_BUDGET_MB=1500");
    assert_eq!(free(untold, ""), (3.6, false));
    assert_eq!(free(told, ""), (1.5, false));
    assert_eq!(free(told, "--gpu-memory 20GB"), (1.5, false));
    for settings in [untold, &format!("{told} GPU_INTEGRATED=1")] {
        assert!(matches!(
            free(settings, "--gpu-memory 20GB"),
            (19.0..20.0, true)
        ));
    }
}

#[test]
#[ignore = "needs Mesa's software driver"]
fn a_laptop_with_a_small_heap_uses_its_large_one() {
    // The bandwidth is measured on half of what is free, which the small heap cannot hold.
    let text = machine().run(
        "GPU_INTEGRATED=1 GPU_LOCAL_MB=256 GPU_HOST_MB=1200",
        BENCH,
        1,
    );
    assert_says(&text, &["GB/s", "1.08 GB are free"]);
}

#[test]
#[ignore = "needs Mesa's software driver"]
fn auto_says_why_it_passes_over_cuda_and_an_adapter() {
    let (machine, line) = (machine().with_driver(), "run tiny.gguf -p a -n 2");
    let settings = format!("{SMALL} CARD_CAPABILITY=61");
    assert_says(
        &machine.run(&settings, line, 0),
        &[
            "running through WebGPU, since this GPU has compute capability 6.1",
            "running on the CPU, since the model does not fit on llvmpipe",
            "device: CPU",
        ],
    );
    for flags in ["--device wgpu", "--gpu-memory 1GB"] {
        let text = machine.run(&settings, &format!("{line} {flags}"), 1);
        assert_says(&text, &["error: the model does not fit"]);
    }
}

#[test]
#[ignore = "needs Mesa's software driver"]
fn a_step_that_the_driver_drops_without_a_word_is_an_error() {
    let machine = machine();
    for timers in ["", "GPU_ZERO_TIMESTAMPS=1"] {
        let text = machine.run(&format!("{SMALL} GPU_ABORTS=1 {timers}"), BENCH, 1);
        assert_says(&text, &["the driver gave up on a step"]);
        assert!(!text.contains("GB/s"), "{text}");
    }
}

#[test]
#[ignore = "needs Mesa's software driver"]
fn zero_timestamps_give_way_to_the_wall_clock() {
    let machine = machine();
    assert!(!machine.run(SMALL, BENCH, 1).contains("wall clock"));
    let text = machine.run(&format!("{SMALL} GPU_ZERO_TIMESTAMPS=1"), BENCH, 1);
    assert_says(&text, &["timed by the wall clock"]);
    assert!(number_before(&text, " GB/s").is_finite(), "{text}");
}

#[test]
#[ignore = "needs Mesa's software driver"]
fn gpus_picks_an_adapter_by_its_place_in_the_list() {
    let machine = machine();
    let run = |index: usize, status| {
        let line = format!("run tiny.gguf -p a --device wgpu --ctx 2000000000 --gpus {index}");
        machine.run(
            &format!("{SMALL} VK_ICD_FILENAMES=./icd.json:./mesa.json"),
            &line,
            status,
        )
    };
    let is_small = [0, 1].map(|index| number_before(&run(index, 1), FREE) == 0.02);
    assert_ne!(is_small[0], is_small[1]);
    assert_says(&run(2, 2), &["there is no GPU 2"]);
}

#[test]
#[ignore = "needs Mesa's software driver"]
fn gpus_alone_takes_no_software_adapter() {
    let machine = machine();
    let mesa = "VK_ICD_FILENAMES=./mesa.json";
    let line = "run tiny.gguf -p a --ctx 2000000000 --gpus 0";
    assert_says(&machine.run(mesa, line, 1), &["or use --device cpu"]);
    let asked = machine.run(mesa, &format!("{line} --device wgpu"), 1);
    assert_says(&asked, &[FREE]);
}
