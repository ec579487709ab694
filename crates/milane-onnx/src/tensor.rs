//! Element types, and tensors stored in the model or beside it.

use std::cell::RefCell;
use std::collections::HashMap;
use std::path::{Component, Path, PathBuf};

use bytes::Bytes;
use milane_graph::{Array, DataType, Error, Result, Type, map_file};

use crate::proto;

pub const BOOL: i32 = 9;

/// Truth values are `uint8`, as in WebNN.
pub fn data_type(element: impl Into<i64>) -> Result<DataType> {
    let element = element.into();
    let name = match element {
        1 => return Ok(DataType::F32),
        2 | 9 => return Ok(DataType::U8),
        3 => return Ok(DataType::I8),
        6 => return Ok(DataType::I32),
        7 => return Ok(DataType::I64),
        10 => return Ok(DataType::F16),
        12 => return Ok(DataType::U32),
        13 => return Ok(DataType::U64),
        16 => return Ok(DataType::Bf16),
        21 => return Ok(DataType::U4),
        22 => return Ok(DataType::I4),
        4 => "uint16",
        5 => "int16",
        8 => "string",
        11 => "float64",
        14 | 15 => "complex",
        17..=20 | 24 => "float8",
        23 => "float4",
        25 | 26 => "int2",
        27 | 28 => "float6",
        _ => &element.to_string(),
    };
    Err(Error::NotSupported(format!(
        "the element type {name} is not supported"
    )))
}

/// Reads tensors, and maps each file of external data once.
pub struct Reader {
    model: PathBuf,
    files: RefCell<HashMap<String, Bytes>>,
}

impl Reader {
    pub fn beside(model: &Path) -> Self {
        Self {
            model: model.to_owned(),
            files: RefCell::default(),
        }
    }

    pub fn array(&self, tensor: &proto::Tensor) -> Result<Array> {
        let ty = Type::new(data_type(tensor.element)?, &tensor.dims);
        ty.validate()?;
        let bytes = match &tensor.raw {
            _ if tensor.is_external => self.external(tensor, ty.bytes())?,
            Some(raw) => raw.clone(),
            None => typed_bytes(tensor, ty.dtype).into(),
        };
        Array::from_bytes(ty, bytes)
    }

    fn external(&self, tensor: &proto::Tensor, wanted: usize) -> Result<Bytes> {
        let field = |key: &str| {
            let entry = tensor.external.iter().find(|entry| entry.key == key);
            entry.map(|entry| entry.value.as_str())
        };
        let number = |key, default: usize| {
            let parsed = field(key).map_or(Ok(default), str::parse);
            parsed.map_err(|cause| Error::Type(format!("the {key} of its external data: {cause}")))
        };
        let location = field("location").unwrap_or_default();
        let (offset, length) = (number("offset", 0)?, number("length", wanted)?);
        let mut files = self.files.borrow_mut();
        if !files.contains_key(location) {
            let bytes = self.map(location.as_ref());
            let bytes = bytes.map_err(|cause| Error::Type(format!("{location:?}: {cause}")))?;
            files.insert(location.to_owned(), bytes);
        }
        let (file, end) = (&files[location], offset.saturating_add(length));
        require!(
            end <= file.len(),
            "{location:?} is cut off: it has {} bytes, and this tensor ends at {end}",
            file.len()
        );
        Ok(file.slice(offset..end))
    }

    /// Links may lead only into the model's folder, or into the folder that the model's own link
    /// leads to, which is how the Hugging Face cache stores a model.
    fn map(&self, location: &Path) -> std::io::Result<Bytes> {
        let outside = || std::io::Error::other("external data must be inside the model's folder");
        let is_plain = |part| matches!(part, Component::Normal(_) | Component::CurDir);
        if !location.components().all(is_plain) {
            return Err(outside());
        }
        let folder = std::path::absolute(&self.model)?.with_file_name("");
        let missing = |cause| format!("this part of the model must lie beside it: {cause}");
        let file = folder.join(location).canonicalize();
        let file = file.map_err(|cause| std::io::Error::other(missing(cause)))?;
        let is_inside = file.starts_with(folder.canonicalize()?)
            || file.parent() == self.model.canonicalize()?.parent();
        if is_inside {
            map_file(&file)
        } else {
            Err(outside())
        }
    }
}

/// Types narrower than 32 bits take one `int32` for each element, or each pair of 4-bit ones.
fn typed_bytes(tensor: &proto::Tensor, dtype: DataType) -> Vec<u8> {
    let width = dtype.bytes(1);
    let low_bytes = |word: u64| word.to_le_bytes().into_iter().take(width);
    let words: Box<dyn Iterator<Item = u64>> = match dtype {
        DataType::F32 => Box::new(tensor.floats.iter().map(|value| value.to_bits().into())),
        DataType::I64 => Box::new(tensor.int64s.iter().map(|&value| value as u64)),
        DataType::U32 | DataType::U64 => Box::new(tensor.uint64s.iter().copied()),
        _ => Box::new(tensor.int32s.iter().map(|&value| value as u64)),
    };
    words.flat_map(low_bytes).collect()
}
