//! Old and new drivers and compilers, integrated GPUs, and limits on pinned memory.

use std::fs;

use super::{Machine, assert_says, number_before, support};

const RUN: &str = "run tiny.gguf -p a -n 2 --tune off --offline";
const PTX: &str = "gen --emit ptx --format Q8_0 --offline --arch";
const PINNED_12: &str = "my cache/nvrtc-12.9.86/nvidia/cuda_nvrtc/lib";

/// As an RTX 50 is to NVRTC 12.4. No real toolkit that this machine may have knows this one either.
const NEW_CARD: &str = "CARD_DRIVER=12080 CARD_CAPABILITY=127";

impl Machine {
    pub(super) fn with_driver(self) -> Self {
        self.with_library("loader/libcuda.so", "cuda.cpp", "")
    }

    fn with_nvrtc(self, folder: &str, (major, minor): (u32, u32)) -> Self {
        let capabilities = match (major, minor) {
            (12, ..8) => "75,87,90",
            _ => "75,87,90,103,110,120,121,127",
        };
        let flags = format!("-DMAJOR={major} -DMINOR={minor} -DCAPABILITIES={capabilities}");
        let builtins = format!("{folder}/libnvrtc-builtins.so.{major}.{minor}");
        self.with_library(
            &format!("{folder}/libnvrtc.so.{major}"),
            "nvrtc.cpp",
            &flags,
        )
        .with_library(&builtins, "nvrtc.cpp", &flags)
    }

    pub(super) fn with_cuda() -> Self {
        Self::new().with_driver().with_nvrtc("loader", (12, 9))
    }
}

#[test]
fn an_nvrtc_that_is_too_old_for_the_card_gives_way_to_the_pinned_one() {
    let machine = Machine::new().with_driver().with_nvrtc("loader", (12, 4));
    let refusal = "NVRTC 12.4 (libnvrtc.so.12) does not know sm_127";
    assert_says(
        &machine.run(NEW_CARD, RUN, 1),
        &[
            refusal,
            "--offline forbids",
            "CUDA_HOME",
            "nvidia-cuda-nvrtc-cu12==12.9.86",
        ],
    );
    let machine = machine.with_nvrtc(PINNED_12, (12, 9));
    assert_says(
        &machine.run(NEW_CARD, RUN, 0),
        &[refusal, "so kgen takes NVRTC 12.9"],
    );
    assert!(!machine.run("CARD_DRIVER=12080", RUN, 0).contains("NVRTC"));
    assert_says(
        &machine.run("CARD_DRIVER=12080 CARD_CAPABILITY=128", RUN, 1),
        &["libnvrtc.so.12) does not know sm_128; set CUDA_HOME to a newer toolkit"],
    );
}

#[test]
fn a_wheel_with_the_pinned_name_and_other_bytes_is_not_installed() {
    let machine = Machine::new().with_driver();
    machine.write(
        "wheels/nvidia_cuda_nvrtc_cu12-12.9.86-py3-none-any.whl",
        "other bytes",
    );
    let settings = format!("{NEW_CARD} PIP_NO_INDEX=1 PIP_FIND_LINKS=wheels");
    let text = machine.run(&settings, "run tiny.gguf -p a", 1);
    assert_says(&text, &["installing it failed", "DO NOT MATCH THE HASHES"]);
    assert!(!machine.path(PINNED_12).exists());
}

#[test]
fn cuda_home_wins_over_the_loaders_path_if_it_suits() {
    let machine = (Machine::with_cuda().with_nvrtc("loader", (13, 0)))
        .with_nvrtc("old/lib64", (12, 4))
        .with_nvrtc("new/lib64", (13, 1));
    for (settings, arch, version) in [
        ("", "sm_90a", "13.0"),
        ("CUDA_HOME=new", "sm_90a", "13.1"),
        ("CUDA_HOME=old", "sm_90a", "12.4"),
        ("CUDA_HOME=old", "sm_120a", "13.0"),
    ] {
        let text = machine.run(settings, &format!("{PTX} {arch}"), 0);
        assert_says(&text, &[&format!("compiled by {version}")]);
    }
    assert_says(
        &machine.run("CUDA_HOME=new CARD_DRIVER=12080", RUN, 0),
        &["is too new for a driver of CUDA 12, so kgen takes NVRTC 12.9"],
    );
}

#[test]
fn driver_535_runs_and_times_kernels_and_an_older_one_is_explained() {
    let machine = Machine::with_cuda();
    let bench = "bench tiny.gguf --test tg4 --tune off";
    let text = machine.run("CARD_DRIVER=12020", bench, 0);
    // Half of its 8 GB in 2 ms.
    assert_says(
        &text,
        &["Stand-in reads 2000 GB/s", "kernels will not overlap"],
    );
    assert_says(
        &machine.run("CARD_DRIVER=12030", RUN, 0),
        &["launches overlap"],
    );
    assert_says(
        &machine.run("CARD_DRIVER=12000", RUN, 0),
        &[
            "running on the CPU, since the NVIDIA driver is for CUDA 12.0",
            "driver 535",
        ],
    );
}

#[test]
fn orin_b300_and_thor_have_specs() {
    let machine = Machine::with_cuda();
    for (capability, arch) in [(87, "sm_87"), (103, "sm_103a"), (110, "sm_110a")] {
        let text = machine.run(&format!("CARD_CAPABILITY={capability}"), RUN, 0);
        assert!(!text.contains("no spec"), "{text}");
        assert!(machine.path("my cache/cubins").join(arch).exists());
    }
}

#[test]
fn an_integrated_gpu_counts_the_page_cache_as_free_and_leaves_half() {
    let (machine, mut model) = (Machine::with_cuda(), support::llama());
    model.set("llama.context_length", 2_000_000_000u32);
    model.write(machine.path("tiny.gguf"));
    assert_says(
        &machine.run("CARD_FREE_MB=100", RUN, 1),
        &["0.10 GB are free"],
    );

    let settings = "CARD_FREE_MB=100 CARD_INTEGRATED=1";
    let all = machine.run(settings, &format!("{RUN} --ctx 2000000000"), 1);
    let free = number_before(&all, " GB are free");
    let memory = fs::read_to_string("/proc/meminfo").unwrap();
    assert!(free > 0.5 && free * 1e9 < 1024.0 * number_before(&memory, " kB"));
    let kv = number_before(&machine.run(settings, RUN, 0), " GB of keys");
    assert!((0.25 * free..0.6 * free).contains(&kv), "{kv} of {free}");
}

/// Two layers, each with 453 MB of experts.
const LARGE_EXPERTS: &str = r#"{
    "architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "num_hidden_layers": 2,
    "hidden_size": 1024, "intermediate_size": 1024, "moe_intermediate_size": 2048, "num_experts": 128,
    "num_experts_per_tok": 2, "num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 128,
    "vocab_size": 1024, "max_position_embeddings": 4096, "rms_norm_eps": 1e-6, "norm_topk_prob": true
}"#;

#[test]
fn experts_are_pinned_in_pieces_and_before_tuning() {
    let machine = Machine::with_cuda();
    machine.write("large/config.json", LARGE_EXPERTS);
    let bench = |settings: &str, tune: &str, status| {
        let line = format!("bench large --random-weights Q4_0 --test pp4 --tune {tune}");
        machine.run(&format!("CARD_FREE_MB=550 {settings}"), &line, status)
    };
    let text = bench("CARD_PINNABLE_MB=600", "quick", 1);
    let [needed, given] = [" GB of experts need pinned", " GB (CUDA failed to pin"];
    assert!(number_before(&text, needed) > 0.7, "{text}");
    assert!((0.3..0.6).contains(&number_before(&text, given)), "{text}");
    // The one that measures the bandwidth.
    assert_eq!(text.matches("compiled").count(), 1, "{text}");

    assert_says(&bench("", "off", 0), &["in pinned host memory"]);
}

#[test]
fn a_variant_for_one_row_alone_runs_without_the_default_drafts() {
    let machine = Machine::with_cuda();
    let spec = include_str!("../../specs/variants/dp4a.toml").replace("\"dp4a\"", "\"narrow\"");
    let rule = "[[require]]\nthat = \"m == 1\"\nbecause = \"it has one column\"";
    machine.write("mine/variants/narrow.toml", format!("{spec}\n{rule}"));
    let line = format!("{RUN} --specs mine --variant narrow");
    assert_says(&machine.run("", &line, 0), &["there are no drafts, since"]);
    machine.run("", &format!("{line} --draft ngram"), 1);
}
