//! Reads GGUF versions 2 and 3. No count in the header is trusted with an allocation.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::embedded::EmbeddedFormats;
use super::mapping::{FileWatch, Mapping};
use super::metadata::{Entry, GgufMetadata, Values};
use super::shards::ShardName;
use super::{
    Checkpoint, Metadata, Tensor, Unreadable, bad_file, check_not_placeholder, cut_short, map_file,
};
use crate::error::{Error, Result};
use crate::spec::{Format, Specs};

pub const MAGIC: &[u8] = b"GGUF";
pub(super) const DEFAULT_ALIGNMENT: i64 = 32;
pub(super) const ARRAY_TYPE: u32 = 9;
const MAX_DIMS: usize = 4;
/// Far above any real count of keys, tensors or tokens.
const MAX_COUNT: usize = 1 << 24;
/// Leaves room for a whole `tokenizer.json`, which some files carry.
const MAX_STRING_BYTES: usize = 1 << 27;

pub(super) fn open(path: &Path, specs: &Specs) -> Result<Checkpoint> {
    read(path, specs, true)
}

/// The files may end after their headers, so the tensors must not be read.
pub(super) fn open_headers(path: &Path, specs: &Specs) -> Result<Checkpoint> {
    read(path, specs, false)
}

/// Whether a file is absent, or ends within a header that is sound so far.
pub(super) fn needs_more_header(path: &Path) -> bool {
    let Ok(map) = map_file(path) else {
        return true;
    };
    let mut reader = Reader {
        path,
        bytes: &map,
        position: 0,
    };
    reader.header().is_err() && reader.position > map.len()
}

fn read(path: &Path, specs: &Specs, needs_data: bool) -> Result<Checkpoint> {
    let given = File::open(path)?;
    let stem = path.file_stem().unwrap_or_default().to_string_lossy();
    let (name, mut files) = match given.shards()? {
        None => (stem.into_owned(), vec![given]),
        Some((name, paths)) => (name, open_shards(path, &paths)?),
    };
    let mut tensors = BTreeMap::new();
    let mut unreadable = Unreadable::default();
    let embedded = EmbeddedFormats::read(&files[0].metadata, specs)?;
    let format_of = |tensor_type| {
        let embedded = embedded.format_of_type(tensor_type);
        embedded.or_else(|| specs.format_of_ggml_type(tensor_type))
    };
    let mut watch = FileWatch::default();
    for file in &files {
        watch.add(&file.map);
        file.add_tensors(format_of, needs_data, &mut tensors, &mut unreadable)?;
    }
    files[0].metadata.shards = Vec::from_iter(files.iter().map(|it| it.metadata.path.clone()));
    Ok(Checkpoint {
        name,
        metadata: Metadata::Gguf(files.swap_remove(0).metadata),
        tensors,
        problems: unreadable.problems(),
        watch,
    })
}

/// Of a model's shards, only the first has its metadata.
pub(super) fn metadata(path: &Path) -> Result<GgufMetadata> {
    let given = File::open(path)?;
    match given.shards()? {
        Some((_, paths)) if paths[0] != path => Ok(File::open(&paths[0])?.metadata),
        _ => Ok(given.metadata),
    }
}

fn open_shards(given: &Path, paths: &[PathBuf]) -> Result<Vec<File>> {
    let missing = paths.iter().filter(|path| !path.exists());
    let missing: Vec<_> = missing.filter_map(|it| it.file_name()?.to_str()).collect();
    if !missing.is_empty() {
        let (count, list) = (paths.len(), missing.join(", "));
        let message = format!("its folder lacks {list}; download all {count} shards into it");
        return Err(bad_file(given, message));
    }
    let files = paths.iter().map(|path| File::open(path));
    let files = files.collect::<Result<Vec<_>>>()?;
    let total = files.iter().map(|file| file.records.len() as i64).sum();
    for (index, File { metadata, .. }) in files.iter().enumerate() {
        for (key, expected) in [
            ("split.no", index as i64),
            ("split.count", files.len() as i64),
            ("split.tensors.count", total),
        ] {
            if let Some(found) = metadata.integer(key)?.filter(|&found| found != expected) {
                let problem = format!("{key} is {found}, expected {expected}");
                let message = format!("{problem}; the shards do not belong together");
                return Err(bad_file(&metadata.path, message));
            }
        }
    }
    Ok(files)
}

/// A whole model, or one shard.
struct File {
    metadata: GgufMetadata,
    records: Vec<Record>,
    header_bytes: usize,
    map: Arc<Mapping>,
}

impl File {
    fn open(path: &Path) -> Result<Self> {
        let map = map_file(path)?;
        check_not_placeholder(path, &map)?;
        let mut reader = Reader {
            path,
            bytes: &map,
            position: 0,
        };
        let header = reader.header();
        let (metadata, records) = map.check().and(header)?;
        Ok(Self {
            metadata,
            records,
            header_bytes: reader.position,
            map,
        })
    }

    /// If this is a shard: the model's name, and the paths of all its shards.
    fn shards(&self) -> Result<Option<(String, Vec<PathBuf>)>> {
        let Some(count @ 2..) = self.metadata.integer("split.count")? else {
            return Ok(None);
        };
        let path = &self.metadata.path;
        let name = path
            .file_name()
            .and_then(|it| ShardName::parse(it.to_str()?));
        let Some(name) = name.filter(|name| name.count as i64 == count) else {
            let pattern = format!("NAME-00001-of-{count:05}.gguf");
            let message = format!("this is one of {count} shards; name them {pattern} and so on");
            return Err(bad_file(path, message));
        };
        let paths = name.all().map(|name| path.with_file_name(name));
        Ok(Some((name.stem.to_owned(), paths.collect())))
    }

    fn add_tensors(
        &self,
        format_of: impl Fn(u32) -> Option<Arc<Format>>,
        needs_data: bool,
        tensors: &mut BTreeMap<String, Tensor>,
        unreadable: &mut Unreadable,
    ) -> Result<()> {
        let path = &self.metadata.path;
        let alignment = alignment(&self.metadata)?;
        let data_start = self.header_bytes.next_multiple_of(alignment);
        let (mut needed, mut places) = (0, Vec::new());
        for record in &self.records {
            let name = record.name.clone();
            let Some(format) = format_of(record.ggml_type) else {
                unreadable.add(format!("type {}", record.ggml_type), name);
                continue;
            };
            let damaged = |problem: &str| damaged(path, &format!("tensor {name} {problem}"));
            let size = Tensor::size(&format, &record.dims).map_err(|problem| damaged(&problem))?;
            if !record.offset.is_multiple_of(alignment) {
                return Err(damaged(&format!("is not aligned to {alignment} bytes")));
            }
            if tensors.contains_key(&name) {
                return Err(damaged("appears twice"));
            }
            let start = data_start.saturating_add(record.offset);
            let range = start..start.saturating_add(size);
            needed = needed.max(range.end);
            places.extend((size > 0).then_some((range.start, range.end, &record.name)));
            let tensor = Tensor::within(name, format, record.dims.clone(), self.map.clone(), range);
            tensors.insert(tensor.name.clone(), tensor);
        }
        if needs_data && needed > self.map.len() {
            return Err(bad_file(path, cut_short(self.map.len(), needed)));
        }
        places.sort_unstable();
        match (places.array_windows()).find(|[(_, end, _), (start, ..)]| start < end) {
            Some([(.., first), (.., second)]) => Err(damaged(
                path,
                &format!("tensors {first} and {second} overlap"),
            )),
            None => Ok(()),
        }
    }
}

fn alignment(metadata: &GgufMetadata) -> Result<usize> {
    let stated = metadata.integer("general.alignment")?;
    let stated = stated.unwrap_or(DEFAULT_ALIGNMENT);
    match u32::try_from(stated) {
        Ok(alignment) if alignment.is_power_of_two() => Ok(alignment as usize),
        _ => Err(bad_file(
            &metadata.path,
            format!("general.alignment is {stated}, expected a power of two"),
        )),
    }
}

/// A tensor as the header describes it.
struct Record {
    name: String,
    dims: Vec<usize>,
    ggml_type: u32,
    /// From the start of the data, which follows the header.
    offset: usize,
}

struct Reader<'a> {
    path: &'a Path,
    bytes: &'a Arc<Mapping>,
    position: usize,
}

impl<'a> Reader<'a> {
    fn header(&mut self) -> Result<(GgufMetadata, Vec<Record>)> {
        self.magic_and_version()?;
        let tensor_count = self.count("tensors", MAX_COUNT)?;
        let mut entries = BTreeMap::new();
        let mut places = Vec::new();
        for _ in 0..self.count("keys", MAX_COUNT)? {
            let start = self.position;
            let key = self.string()?;
            if entries.contains_key(&key) {
                return Err(self.damaged(&format!("the key {key} appears twice")));
            }
            let entry = self.entry(&key)?;
            places.push((key.clone(), start..self.position));
            entries.insert(key, entry);
        }
        let records = self.repeat(tensor_count, Self::record)?;
        let metadata = GgufMetadata {
            path: self.path.to_owned(),
            entries,
            file: self.bytes.clone(),
            places,
            shards: Vec::new(),
        };
        Ok((metadata, records))
    }

    fn magic_and_version(&mut self) -> Result<()> {
        if self.take(MAGIC.len())? != MAGIC {
            let message = "this is not a GGUF file; for safetensors, name the folder that holds \
                           config.json";
            return Err(bad_file(self.path, message));
        }
        let problem = match self.u32()? {
            2 | 3 => return Ok(()),
            version if matches!(version.swap_bytes(), 2 | 3) => "is big-endian".to_owned(),
            version => format!("has GGUF version {version}"),
        };
        let message = format!("the file {problem}; kgen reads little-endian versions 2 and 3");
        Err(bad_file(self.path, message))
    }

    fn entry(&mut self, key: &str) -> Result<Entry> {
        let kind = self.u32()?;
        if kind != ARRAY_TYPE {
            return self.values(key, kind, 1).map(Entry::Scalar);
        }
        let kind = self.u32()?;
        let count = self.count("elements in an array", MAX_COUNT)?;
        self.values(key, kind, count).map(Entry::Array)
    }

    fn values(&mut self, key: &str, kind: u32, count: usize) -> Result<Values> {
        use Values::{Booleans, Floats, Integers, Strings};
        Ok(match kind {
            0 => Integers(self.numbers(count, u8::from_le_bytes)?),
            1 => Integers(self.numbers(count, i8::from_le_bytes)?),
            2 => Integers(self.numbers(count, u16::from_le_bytes)?),
            3 => Integers(self.numbers(count, i16::from_le_bytes)?),
            4 => Integers(self.numbers(count, u32::from_le_bytes)?),
            5 => Integers(self.numbers(count, i32::from_le_bytes)?),
            6 => Floats(self.numbers(count, f32::from_le_bytes)?),
            7 => Booleans(self.numbers(count, |[byte]| byte != 0)?),
            8 => Strings(self.repeat(count, Self::string)?),
            // An unsigned value from 2^63 up turns negative, which no count or id accepts.
            10 | 11 => Integers(self.numbers(count, i64::from_le_bytes)?),
            12 => Floats(self.numbers(count, f64::from_le_bytes)?),
            _ => return Err(self.damaged(&format!("{key} has values of unknown type {kind}"))),
        })
    }

    fn record(&mut self) -> Result<Record> {
        let name = self.string()?;
        let rank = self.u32()? as usize;
        if rank > MAX_DIMS {
            return Err(self.damaged(&format!("tensor {name} has {rank} dimensions")));
        }
        Ok(Record {
            name,
            dims: self.repeat(rank, Self::size)?,
            ggml_type: self.u32()?,
            offset: self.size()?,
        })
    }

    /// Some vocabularies hold tokens that are not UTF-8, and should load all the same.
    fn string(&mut self) -> Result<String> {
        let length = self.count("bytes in a string", MAX_STRING_BYTES)?;
        Ok(String::from_utf8_lossy(self.take(length)?).into_owned())
    }

    fn count(&mut self, what: &str, limit: usize) -> Result<usize> {
        match self.size()? {
            count if count <= limit => Ok(count),
            count => Err(self.damaged(&format!("it claims {count} {what}"))),
        }
    }

    fn size(&mut self) -> Result<usize> {
        let size = u64::from_le_bytes(self.array()?);
        Ok(usize::try_from(size).unwrap_or(usize::MAX))
    }

    fn u32(&mut self) -> Result<u32> {
        self.array().map(u32::from_le_bytes)
    }

    fn numbers<const N: usize, Narrow: Into<Wide>, Wide>(
        &mut self,
        count: usize,
        parse: fn([u8; N]) -> Narrow,
    ) -> Result<Vec<Wide>> {
        self.repeat(count, |reader| Ok(parse(reader.array()?).into()))
    }

    fn repeat<T>(&mut self, count: usize, read: impl Fn(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        (0..count).map(|_| read(self)).collect()
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut array = [0; N];
        array.copy_from_slice(self.take(N)?);
        Ok(array)
    }

    fn take(&mut self, length: usize) -> Result<&'a [u8]> {
        let (start, end) = (self.position, self.position + length);
        self.position = end;
        (self.bytes.get(start..end))
            .ok_or_else(|| bad_file(self.path, cut_short(self.bytes.len(), end)))
    }

    fn damaged(&self, problem: &str) -> Error {
        damaged(self.path, problem)
    }
}

fn damaged(path: &Path, problem: &str) -> Error {
    let message = format!("the header is damaged: {problem}; download the file again");
    bad_file(path, message)
}
