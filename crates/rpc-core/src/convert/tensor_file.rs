//! The safetensors format.

use std::borrow::Cow;
use std::fmt;

use bytes::Bytes;
use safetensors::tensor::Metadata;
use safetensors::{Dtype, SafeTensors, View};

use super::ConvertError;
use crate::device::Storage;
use crate::tensor::{DType, Tensor};

const LIBRARY: &str = "safetensors";

const DTYPES: [(DType, Dtype); 19] = [
    (DType::Bool, Dtype::BOOL),
    (DType::U8, Dtype::U8),
    (DType::U16, Dtype::U16),
    (DType::U32, Dtype::U32),
    (DType::U64, Dtype::U64),
    (DType::I8, Dtype::I8),
    (DType::I16, Dtype::I16),
    (DType::I32, Dtype::I32),
    (DType::I64, Dtype::I64),
    (DType::F16, Dtype::F16),
    (DType::BF16, Dtype::BF16),
    (DType::F32, Dtype::F32),
    (DType::F64, Dtype::F64),
    (DType::C64, Dtype::C64),
    (DType::F8E4M3, Dtype::F8_E4M3),
    (DType::F8E5M2, Dtype::F8_E5M2),
    (DType::F8E4M3Fnuz, Dtype::F8_E4M3FNUZ),
    (DType::F8E5M2Fnuz, Dtype::F8_E5M2FNUZ),
    (DType::F8E8M0, Dtype::F8_E8M0),
];

/// The contents of a safetensors file, from which tensors are taken by name.
pub struct TensorFile {
    header: Metadata,
    /// What follows the header.
    data: Bytes,
}

impl TensorFile {
    /// Checks the header of a whole file, such as a vector or a mapping. The tensors keep `file` alive.
    pub fn new(file: impl AsRef<[u8]> + Send + 'static) -> Result<Self, ConvertError> {
        let file = Bytes::from_owner(file);
        let (header_len, header) = SafeTensors::read_metadata(&file).map_err(malformed)?;
        let data = file.slice(size_of::<u64>() + header_len..);
        // safetensors checks this too, but with a sum that can wrap.
        match header.data_len() == data.len() {
            true => Ok(Self { header, data }),
            false => Err(malformed("the tensors do not fill the file")),
        }
    }

    /// The names of the tensors, in the file's order.
    pub fn names(&self) -> Vec<String> {
        self.header.offset_keys()
    }

    /// An entry of the header's free-form text.
    pub fn metadata(&self, key: &str) -> Option<&str> {
        Some(self.header.metadata().as_ref()?.get(key)?)
    }

    /// The tensor of this name, over the file's own bytes. Writing to it copies them first.
    ///
    /// The format does not promise alignment, and older files lack it. Such a tensor is copied.
    pub fn tensor(&self, name: &str) -> Result<Tensor, ConvertError> {
        let info = self.header.info(name);
        let info = info.ok_or_else(|| ConvertError::NotFound(name.to_owned()))?;
        let known = DTYPES.iter().find(|known| known.1 == info.dtype);
        let &(dtype, _) = known.ok_or_else(|| ConvertError::ForeignDType {
            library: LIBRARY,
            dtype: info.dtype.to_string(),
        })?;
        let bytes = self.data.slice(info.data_offsets.0..info.data_offsets.1);
        let is_aligned = bytes.as_ptr().addr().is_multiple_of(dtype.alignment());
        Ok(match is_aligned {
            true => Tensor::filling(Storage::from_owner(bytes), dtype, &info.shape)?,
            false => Tensor::from_bytes(&bytes, dtype, &info.shape)?,
        })
    }
}

/// Shows the names, and never the contents.
impl fmt::Debug for TensorFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("TensorFile").field(&self.names()).finish()
    }
}

fn malformed(reason: impl ToString) -> ConvertError {
    ConvertError::Malformed {
        library: LIBRARY,
        reason: reason.to_string(),
    }
}

impl Tensor {
    /// What `safetensors::serialize` and `serialize_to_file` take. They read a contiguous tensor in place.
    /// Any other is copied now, since the format has no strides.
    pub fn to_safetensors(&self) -> Result<impl View + use<>, ConvertError> {
        let known = DTYPES.iter().find(|known| known.0 == self.dtype());
        let &(_, dtype) = known.ok_or(ConvertError::UnsupportedDType {
            library: LIBRARY,
            dtype: self.dtype(),
        })?;
        self.view.host_bytes()?;
        Ok(Entry(self.contiguous()?, dtype))
    }
}

/// A contiguous tensor on the host.
struct Entry(Tensor, Dtype);

impl View for Entry {
    fn dtype(&self) -> Dtype {
        self.1
    }

    fn shape(&self) -> &[usize] {
        self.0.shape()
    }

    fn data(&self) -> Cow<'_, [u8]> {
        Cow::Borrowed(self.0.as_bytes().expect("it is contiguous, on the host"))
    }

    fn data_len(&self) -> usize {
        self.data().len()
    }
}
