//! The file of a model. It is a safetensors file, whose metadata holds all that is not a weight.

use std::collections::BTreeMap;
use std::io::Write;
use std::ops::Range;
use std::path::Path;

use firesteel_ir::DType;
use memmap2::{Mmap, MmapMut, MmapOptions};
use safetensors::tensor::{Dtype, SafeTensors, TensorInfo};
use serde::{Deserialize, Serialize};

use crate::Error;
use crate::error::{Failure, ensure};
use crate::host::CACHE_LINE;
use crate::signature::Signature;
use crate::tensor::TensorView;
use crate::variant::StoredVariant;

/// The version of the format that this build writes. It reads no later one.
pub const VERSION: u32 = 1;

/// The header follows its own length. It starts with `START`, the version, `CHECKSUM` and eight
/// hexadecimal digits, so that these can be read before anything is parsed.
const LENGTH_BYTES: usize = 8;
const START: &str = r#"{"__metadata__":{"firesteel":""#;
const CHECKSUM: &str = r#"","crc32":""#;
const CHECKSUM_DIGITS: usize = 8;

const DTYPES: [(DType, Dtype); 10] = [
    (DType::Bool, Dtype::BOOL),
    (DType::U8, Dtype::U8),
    (DType::I8, Dtype::I8),
    (DType::I16, Dtype::I16),
    (DType::I32, Dtype::I32),
    (DType::I64, Dtype::I64),
    (DType::F16, Dtype::F16),
    (DType::BF16, Dtype::BF16),
    (DType::F32, Dtype::F32),
    (DType::F64, Dtype::F64),
];

/// All of a model but its weights.
#[derive(Serialize, Deserialize)]
pub struct Manifest {
    pub signature: Signature,
    pub variants: Vec<StoredVariant>,
}

/// A weight that is to be written.
pub struct Weight<'a> {
    pub name: &'a str,
    pub tensor: TensorView<'a>,
}

#[derive(Clone)]
pub struct StoredWeight {
    pub dtype: DType,
    /// Its bytes in the file.
    pub range: Range<usize>,
}

/// The bytes of a file, whose checksum is right.
pub struct Contents {
    pub bytes: Mmap,
    pub weights: BTreeMap<String, StoredWeight>,
}

pub fn map(path: &Path) -> Result<Mmap, Error> {
    let map = || {
        let file = std::fs::File::open(path)?;
        if file.metadata()?.is_dir() {
            return Err(std::io::ErrorKind::IsADirectory.into());
        }
        // SAFETY: `Model::load` asks that the file not be changed in place.
        unsafe { MmapOptions::new().populate().map(&file) }
    };
    map().map_err(|source| Error::Io { path: path.into(), source })
}

pub fn read(bytes: Mmap, name: &str) -> Result<(Contents, Manifest), Error> {
    check(&bytes).map_err(|problem| Error::File { name: name.into(), problem })?;
    let (weights, manifest) = parse(&bytes).map_err(|failure| failure.in_file(name))?;
    Ok((Contents { bytes, weights }, manifest))
}

/// Checks the version and the checksum. An error is the end of a sentence about the file.
fn check(bytes: &[u8]) -> Result<(), String> {
    let damaged = || "is damaged or cut short: its checksum is wrong".to_string();
    let rest = bytes.get(LENGTH_BYTES..).and_then(|header| header.strip_prefix(START.as_bytes()));
    let rest = rest.ok_or("is not an exported Firesteel model, or its start is damaged")?;
    let digits = rest.iter().take(9).take_while(|byte| byte.is_ascii_digit()).count();
    let version: u32 = String::from_utf8_lossy(&rest[..digits]).parse().map_err(|_| damaged())?;
    if version > VERSION {
        return Err(format!(
            "has version {version} of the format, and needs a newer Firesteel: this one reads up to {VERSION}"
        ));
    }
    let place = checksum_place();
    match bytes.get(place) {
        Some(stored) if version == VERSION && stored == checksum(bytes).as_bytes() => Ok(()),
        _ => Err(damaged()),
    }
}

fn checksum_place() -> Range<usize> {
    let start = LENGTH_BYTES + format!("{START}{VERSION}{CHECKSUM}").len();
    start..start + CHECKSUM_DIGITS
}

/// The checksum of all the bytes but its own digits.
fn checksum(bytes: &[u8]) -> String {
    let place = checksum_place();
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(&bytes[..place.start]);
    hasher.update(&bytes[place.end..]);
    format!("{:08x}", hasher.finalize())
}

fn parse(bytes: &[u8]) -> Result<(BTreeMap<String, StoredWeight>, Manifest), Failure> {
    let invalid = |error: &dyn std::error::Error| Failure::Invalid(error.to_string());
    let (length, header) = SafeTensors::read_metadata(bytes).map_err(|error| invalid(&error))?;
    let text = header.metadata().as_ref().and_then(|metadata| metadata.get("model"));
    let manifest = serde_json::from_str(text.map_or("", |text| text));
    let mut weights = BTreeMap::new();
    for (name, info) in header.tensors() {
        let dtype = DTYPES.iter().find(|pair| pair.1 == info.dtype).map(|pair| pair.0);
        let dtype = dtype.ok_or_else(|| Failure::Invalid(format!("{name} is {}", info.dtype)))?;
        let (start, end) = info.data_offsets;
        let range = LENGTH_BYTES + length + start..LENGTH_BYTES + length + end;
        ensure(range.start.is_multiple_of(dtype.bytes()), "a weight is not aligned")?;
        weights.insert(name, StoredWeight { dtype, range });
    }
    Ok((weights, manifest.map_err(|error| invalid(&error))?))
}

/// Makes the bytes of a file, in memory.
pub fn assemble(manifest: &Manifest, weights: &[Weight]) -> Result<Mmap, Error> {
    // The format allows no gaps. In this order each weight is aligned as well as its length is.
    let mut weights: Vec<_> = weights.iter().collect();
    weights
        .sort_by_key(|it| std::cmp::Reverse((it.tensor.bytes.len() | CACHE_LINE).trailing_zeros()));
    let mut header = format!("{START}{VERSION}{CHECKSUM}{}\"", "0".repeat(CHECKSUM_DIGITS));
    header += &format!(r#","model":{}}}"#, json(&json(manifest)));
    let mut end = 0;
    for Weight { name, tensor } in &weights {
        let dtype = DTYPES.iter().find(|pair| pair.0 == tensor.dtype);
        let dtype = dtype.ok_or_else(|| Error::Type(format!("the weight {name} is complex")))?.1;
        let data_offsets = (end, end + tensor.bytes.len());
        let info = TensorInfo { dtype, shape: tensor.sizes.into(), data_offsets };
        header += &format!(",{}:{}", json(name), json(&info));
        end = data_offsets.1;
    }
    header.push('}');
    let start = (LENGTH_BYTES + header.len()).next_multiple_of(CACHE_LINE);
    header += &" ".repeat(start - LENGTH_BYTES - header.len());

    let out_of_memory = |_| Error::Memory { bytes: start + end };
    let mut bytes = MmapMut::map_anon(start + end).map_err(out_of_memory)?;
    let length = (header.len() as u64).to_le_bytes();
    let parts = [&length, header.as_bytes()].into_iter();
    let mut rest = &mut bytes[..];
    for part in parts.chain(weights.iter().map(|weight| weight.tensor.bytes)) {
        rest.write_all(part).expect("the parts have been measured");
    }
    let digits = checksum(&bytes);
    bytes[checksum_place()].copy_from_slice(digits.as_bytes());
    bytes.make_read_only().map_err(out_of_memory)
}

fn json(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("no map has keys that are not strings")
}

/// Writes a new file beside `path` and renames it, so that `path` never holds part of a model.
pub fn save(bytes: &[u8], path: &Path) -> Result<(), Error> {
    let save = || {
        // A link stays a link.
        let path = path.canonicalize().or_else(|_| std::path::absolute(path))?;
        let folder = path.parent().ok_or(std::io::ErrorKind::IsADirectory)?;
        let create = |path: &Path| std::fs::File::create_new(path);
        let mut file = tempfile::Builder::new().prefix(".firesteel").make_in(folder, create)?;
        if let Ok(earlier) = path.metadata() {
            file.as_file().set_permissions(earlier.permissions())?;
        }
        file.write_all(bytes)?;
        file.as_file().sync_all()?;
        file.persist(&path).map(drop).map_err(|error| error.error)
    };
    save().map_err(|source| Error::Io { path: path.into(), source })
}
