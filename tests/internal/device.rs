//! What every device must do, asked of the emulator and of the card, and the two compared.

use crate::codegen::Source;
use crate::device::{Card, Device, Launch};
use crate::error::Error;
use crate::jit;
use crate::report::Silent;
use crate::spec::{Arch, Specs};
use crate::tests::emulator::Emulator;

fn specs() -> Specs {
    Specs::load(None).unwrap()
}

fn emulator() -> Emulator {
    Emulator::new(specs().arch("sm_90a").unwrap(), 4)
}

fn card() -> Card {
    Card::open(
        0,
        &specs(),
        &jit::cache_folder().unwrap(),
        false,
        None,
        &Silent,
    )
    .unwrap()
}

fn prelude(arch: &Arch) -> String {
    crate::codegen::Generator::new(&specs(), arch)
        .unwrap()
        .prelude()
        .to_owned()
}

/// What each thread of `primitives.cu` writes.
const WORDS: usize = 60;
const THREADS: usize = 128;

fn primitives(arch: &Arch) -> Source {
    Source::handwritten(
        "primitives",
        prelude(arch),
        include_str!("emulator/primitives.cu").into(),
        [128, 2064],
    )
}

/// Adds `amount` to each word, by way of the end of all the shared memory that a block may have.
fn add(arch: &Arch) -> Source {
    let shared_bytes = arch.shared_bytes_per_block;
    let body = format!(
        "KERNEL(128, 1) add(u32* data, i64 amount) {{
           u32* last = shared_memory<u32[{shared_bytes} / 4]>() + {shared_bytes} / 4 - 128;
           u32& word = data[block_index() * 128 + thread_index()];
           release_successor();
           await_inputs();
           last[thread_index()] = amount;
           sync_block();
           word += last[127 - thread_index()];
         }}"
    );
    Source::handwritten("add", prelude(arch), body, [128, shared_bytes])
}

fn random_words(count: usize) -> Vec<u32> {
    let mut state = 1_u64;
    let next = || {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1);
        (state >> 32) as u32
    };
    std::iter::repeat_with(next).take(count).collect()
}

fn read_words(device: &dyn Device, from: u64, count: usize) -> Vec<u32> {
    let mut words = vec![0; count];
    device
        .read(from, bytemuck::cast_slice_mut(&mut words))
        .unwrap();
    words
}

fn check_launches(device: &dyn Device) {
    let source = add(&device.info().arch);
    let function = device.compile(&[&source], &Silent).remove(0).unwrap();
    let words = random_words(3 * 128);
    let data = device.allocate(4 * words.len()).unwrap();
    device
        .write(data.address, bytemuck::cast_slice(&words))
        .unwrap();
    let launches = [1, 20, 300].map(|amount| Launch {
        function: function.clone(),
        blocks: 3,
        arguments: vec![data.address, amount],
    });
    device.launch(&launches).unwrap();
    let graph = device.record(&launches).unwrap();
    drop((launches, function));
    graph.replay().unwrap();
    graph.replay().unwrap();
    let expected: Vec<_> = words
        .iter()
        .map(|word| word.wrapping_add(3 * 321))
        .collect();
    assert_eq!(read_words(device, data.address, words.len()), expected);
}

/// Moves more than the card's staging memory holds, in large and in small pieces.
fn check_transfers(device: &dyn Device) {
    let mut words = random_words(20_000_001);
    let bytes = 4 * words.len();
    let [first, second] = [(); 2].map(|()| device.allocate(bytes).unwrap());
    device
        .write(first.address, bytemuck::cast_slice(&words))
        .unwrap();
    for (i, word) in words.iter_mut().enumerate().step_by(99_991) {
        *word = i as u32;
        device
            .write(first.address + 4 * i as u64, &word.to_ne_bytes())
            .unwrap();
    }
    device.fill(first.address + 8, 0xAB, 12).unwrap();
    words[2..5].fill(0xABAB_ABAB);
    device.copy(second.address, first.address, bytes).unwrap();
    drop(first);
    assert!(read_words(device, second.address, words.len()) == words);
    device.wait().unwrap();

    let too_large = device.allocate(device.free_bytes().unwrap() + (1 << 40));
    assert!(matches!(too_large, Err(Error::Device(why)) if why.contains("out of memory")));
}

fn run_primitives(device: &dyn Device) -> Vec<u32> {
    let source = primitives(&device.info().arch);
    let [input, output, counter] =
        [THREADS * 4, THREADS * WORDS, 1].map(|words| device.allocate(4 * words).unwrap());
    device
        .write(
            input.address,
            bytemuck::cast_slice(&random_words(THREADS * 4)),
        )
        .unwrap();
    device.fill(output.address, 0, output.bytes).unwrap();
    device.write(counter.address, &7_u32.to_ne_bytes()).unwrap();
    let launch = Launch {
        function: device.compile(&[&source], &Silent).remove(0).unwrap(),
        blocks: 1,
        arguments: vec![input.address, output.address, counter.address],
    };
    device.launch(&[launch]).unwrap();
    assert_eq!(read_words(device, counter.address, 1), [8]);
    read_words(device, output.address, THREADS * WORDS)
}

#[test]
fn the_emulator_launches_and_transfers() {
    check_launches(&emulator());
    check_transfers(&emulator());
}

#[test]
fn every_primitive_compiles_for_every_arch_and_runs_in_the_emulator() {
    let compiler = crate::tests::jit::compiler(&jit::cache_folder().unwrap());
    let specs = specs();
    for arch in specs.archs() {
        for cubin in compiler.compile(&[&primitives(arch), &add(arch)], arch, &Silent) {
            cubin.unwrap_or_else(|error| panic!("{error}"));
        }
    }
    let source = primitives(&specs.archs()[0]);
    let declarations = source.prelude.lines().filter(|line| !line.starts_with('#'));
    for declaration in declarations.filter_map(|line| line.split("DEVICE ").nth(1)) {
        let name = declaration.split([' ', '(']).nth(1).unwrap();
        assert!(source.body.contains(name), "primitives.cu lacks {name}");
    }
    // The second thread's three identities.
    assert_eq!(run_primitives(&emulator())[WORDS + 20..][..3], [1; 3]);
}

#[test]
fn probing_finds_a_card_or_gives_the_remedy() {
    match Card::probe() {
        Ok(probe) => assert!(!probe.name.is_empty() && probe.driver_major >= 12),
        Err(error) => assert!(error.to_string().contains("NVIDIA"), "{error}"),
    }
}

#[test]
#[ignore = "needs a GPU"]
fn the_gpu_transfers() {
    check_transfers(&card());
}

#[test]
#[ignore = "needs a GPU"]
fn the_gpu_launches_replays_and_times() {
    let card = card();
    check_launches(&card);
    let data = card.allocate(512).unwrap();
    card.fill(data.address, 0, data.bytes).unwrap();
    let launch = Launch {
        function: card
            .compile(&[&add(&card.info().arch)], &Silent)
            .remove(0)
            .unwrap(),
        blocks: 1,
        arguments: vec![data.address, 1],
    };
    assert!(card.record(&vec![launch; 100]).unwrap().time().unwrap() > 0.0);
    assert_eq!(read_words(&card, data.address, 128), [100; 128]);
}

#[test]
#[ignore = "needs a GPU"]
fn the_gpu_and_the_emulator_agree_on_every_primitive() {
    let (real, emulated) = (run_primitives(&card()), run_primitives(&emulator()));
    for (thread, (real, emulated)) in real.chunks(WORDS).zip(emulated.chunks(WORDS)).enumerate() {
        assert_eq!(real, emulated, "thread {thread}");
    }
}
