//! The indexed expert product in WGSL as other engines meet it: through the library, and as exported
//! files. Both get a device with WebGPU's default limits and no features.

use std::collections::HashMap;

use bytemuck::cast_slice;
use fastrand::Rng;
use serde_json::Value;
use wgpu::util::DeviceExt;
use wgpu::{Buffer, BufferUsages};

use crate::codegen::Generator;
use crate::device::find_adapter;
use crate::ops::product::Product;
use crate::spec::{Operation, ShapeCase, Specs};
use crate::tune::random_blocks;
use crate::webgpu::Library;
use crate::{Batch, Effort, ErrorKind, InputRows, Options};

const FORMAT: &str = "IQ4_NL";
const EXPERTS: usize = 3;
const N: usize = 21;
const K: usize = 160;
const USED: usize = 2;
const IDS: [u32; 6] = [2, 0, 1, 1, 0, 2];
const SCALES: [f32; EXPERTS] = [1.0, 0.5, 3.0];

struct Caller {
    device: wgpu::Device,
    queue: wgpu::Queue,
    specs: Specs,
    blocks: Vec<u8>,
}

impl Caller {
    fn new() -> Self {
        let request = find_adapter(true)
            .unwrap()
            .request_device(&Default::default());
        let ((device, queue), specs) = (
            pollster::block_on(request).unwrap(),
            Specs::load(None).unwrap(),
        );
        let format = specs.format(FORMAT).unwrap();
        Self {
            blocks: random_blocks(&format, EXPERTS * N * K, &mut Rng::with_seed(1)),
            device,
            queue,
            specs,
        }
    }

    fn buffer(&self, contents: &[u8]) -> Buffer {
        let usage = BufferUsages::STORAGE | BufferUsages::UNIFORM | BufferUsages::COPY_SRC;
        (self.device).create_buffer_init(&wgpu::util::BufferInitDescriptor {
            label: None,
            contents,
            usage,
        })
    }

    fn submit<T>(&self, work: impl FnOnce(&mut wgpu::ComputePass) -> T) -> T {
        let mut encoder = self.device.create_command_encoder(&Default::default());
        let outcome = work(&mut encoder.begin_compute_pass(&Default::default()));
        self.queue.submit([encoder.finish()]);
        outcome
    }

    /// `x` has one row for each `slots_per_row` ids.
    fn check(&self, out: &Buffer, x: &[f32], slots_per_row: usize) {
        let (sender, received) = std::sync::mpsc::channel();
        let (device, queue) = (&self.device, &self.queue);
        wgpu::util::DownloadBuffer::read_buffer(device, queue, &out.slice(..), move |bytes| {
            let values = cast_slice::<u8, f32>(&bytes.unwrap()).to_vec();
            sender.send(values).unwrap();
        });
        device.poll(wgpu::PollType::wait_indefinitely()).unwrap();
        let mut weights = vec![0.0; EXPERTS * N * K];
        (self.specs.format(FORMAT).unwrap()).decode(&self.blocks, &mut weights);
        for (index, got) in received.recv().unwrap().into_iter().enumerate() {
            let (slot, id) = (index / N, IDS[index / N] as usize);
            let row = &weights[(id * N + index % N) * K..][..K];
            let terms = row.iter().zip(&x[slot / slots_per_row * K..]);
            let terms = terms.map(|(weight, x)| SCALES[id] * weight * x);
            let (sum, size) = (terms.clone().sum::<f32>(), terms.map(f32::abs).sum::<f32>());
            assert!((got - sum).abs() < 1e-5 * size, "{index}: {got}, not {sum}");
        }
    }

    /// Runs a kernel from nothing but its files.
    fn dispatch(
        &self,
        files: &HashMap<String, String>,
        kernel: &Value,
        (operands, values): (&HashMap<&str, Buffer>, &[(&str, usize)]),
        times: usize,
    ) {
        let list = |key: &str| kernel[key].as_array().unwrap().iter();
        let value = |name: &Value| values.iter().find(|it| name == it.0).map_or(0, |it| it.1);
        let mut words: Vec<u32> = list("arguments").map(|it| value(it) as u32).collect();
        words.resize(words.len().next_multiple_of(4), 0);
        let table = Vec::from_iter(list("table").map(|it| it.as_u64().unwrap() as u32));
        let mut buffers = vec![(0, self.buffer(cast_slice(&words)))];
        buffers.extend(list("bindings").map(|binding| {
            let buffer = match binding["name"].as_str().unwrap() {
                "table" => self.buffer(cast_slice(&table)),
                name => operands[name].clone(),
            };
            (binding["binding"].as_u64().unwrap() as u32, buffer)
        }));
        let module = (self.device).create_shader_module(wgpu::ShaderModuleDescriptor {
            label: None,
            source: wgpu::ShaderSource::Wgsl(
                files[kernel["file"].as_str().unwrap()].as_str().into(),
            ),
        });
        let pipeline = (self.device).create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label: None,
            layout: None,
            module: &module,
            entry_point: kernel["entry_point"].as_str(),
            compilation_options: Default::default(),
            cache: None,
        });
        let entries = buffers
            .iter()
            .map(|(binding, buffer)| wgpu::BindGroupEntry {
                binding: *binding,
                resource: buffer.as_entire_binding(),
            });
        let group = self.device.create_bind_group(&wgpu::BindGroupDescriptor {
            label: None,
            layout: &pipeline.get_bind_group_layout(0),
            entries: &Vec::from_iter(entries),
        });
        self.submit(|pass| {
            pass.set_pipeline(&pipeline);
            pass.set_bind_group(0, &group, &[]);
            let workgroups = kernel["workgroups"].as_u64().unwrap() as usize * times;
            pass.dispatch_workgroups(workgroups as u32, 1, 1);
        });
    }
}

/// Rows that int8 holds exactly.
fn input(rows: usize) -> Vec<f32> {
    let mut rng = Rng::with_seed(2);
    let code = |at| if at % 32 == 0 { 127 } else { rng.i8(-127..) };
    (0..rows * K).map(code).map(f32::from).collect()
}

#[test]
#[ignore = "needs a WebGPU adapter"]
fn the_library_takes_shared_and_per_slot_input_on_an_adapter() {
    let (caller, cache) = (Caller::new(), tempfile::tempdir().unwrap());
    let options = Options::default().effort(Effort::Off).cache(cache.path());
    let library = Library::new(&caller.device, &caller.queue, &options).unwrap();
    let weights = library.weights(FORMAT, [EXPERTS, N, K], &[&caller.blocks], Some(&SCALES));
    let (weights, ids) = (weights.unwrap(), caller.buffer(cast_slice(&IDS)));
    for (rows, slots_per_row) in [(InputRows::Shared, USED), (InputRows::PerSlot, 1)] {
        let mut indexed = library.indexed(&weights, USED, rows, Batch::of(1)).unwrap();
        let values = input(IDS.len() / slots_per_row);
        let x = caller.buffer(cast_slice(&[&[9.0; 4], &values[..]].concat()));
        let out = caller.buffer(&[0xFF; 4 * N * IDS.len()]);
        let mut call = |x, ids: &Buffer| {
            caller.submit(|pass| indexed.encode(pass, x, ids.slice(..), out.slice(..)))
        };
        call(x.slice(16..), &ids).unwrap();
        caller.check(&out, &values, slots_per_row);
        assert!(!library.take_id_fault().unwrap());

        for wrong in [x.slice(..), x.slice(12..x.size() - 4)] {
            assert_eq!(call(wrong, &ids).unwrap_err().kind(), ErrorKind::Usage);
        }
        call(x.slice(16..), &caller.buffer(&[0xFF; 4 * IDS.len()])).unwrap();
        assert!(library.take_id_fault().unwrap());
    }
}

#[test]
#[ignore = "needs a WebGPU adapter"]
fn exported_files_are_enough_to_run_the_product_on_an_adapter() {
    let (caller, tokens) = (Caller::new(), IDS.len() / USED);
    let case = ShapeCase {
        operation: Operation::MoeMatmul,
        format: FORMAT.into(),
        m: tokens,
        n: N,
        k: K,
        experts: EXPERTS,
        used: USED,
    };
    let (specs, x) = (&caller.specs, input(tokens));
    let product = Product::from_case(&case, specs).unwrap();
    let generator = Generator::new(specs, &specs.arch("wgsl").unwrap()).unwrap();
    let candidates = product.candidates_among(&generator, specs.wgsl_variants(), 4);
    let mut candidates = candidates.unwrap().into_iter();
    let in_two_passes = candidates.find(|it| it.configuration.values["inline"] == 0);
    let files = generator.export_wgsl(&product, &in_two_passes.unwrap());
    let files = HashMap::from_iter(files.unwrap());
    let manifest = &files["kgen_moe_matmul_iq4_nl_m3_n21_k160_2of3.json"];
    let manifest: Value = serde_json::from_str(manifest).unwrap();
    let size = |key: &str| manifest[key].as_u64().unwrap() as usize;

    let (chunks, stride) = (tokens.div_ceil(size("chunk_tokens")), size("weight_bytes"));
    let entry = |id: usize| [(id * stride) as u32, 0, SCALES[id].to_bits(), 0];
    let empty = |bytes| caller.buffer(&vec![0xFF; bytes]);
    let tiles = empty(EXPERTS * stride);
    let operands = HashMap::from([
        ("blocks", caller.buffer(&caller.blocks)),
        ("tiles", tiles.clone()),
        ("weights0", tiles),
        ("table0", caller.buffer(cast_slice(&[0, 1, 2].map(entry)))),
        ("ids", caller.buffer(cast_slice(&IDS))),
        ("fault", empty(4)),
        ("x", caller.buffer(cast_slice(&x))),
        ("staged", empty(chunks * size("chunk_scratch_bytes"))),
        ("out0", empty(4 * N * IDS.len())),
    ]);
    let arguments = (&operands, &[("n", N), ("k", K), ("tokens", tokens)][..]);
    caller.dispatch(&files, &manifest["repack"], arguments, EXPERTS);
    for pass in manifest["passes"].as_array().unwrap() {
        caller.dispatch(&files, pass, arguments, chunks);
    }
    caller.check(&operands["out0"], &x, USED);
}
