//! A frame's text and tensors as bytes. Integers are little-endian.
//!
//! ```text
//! text length u32, tensors u32, text
//! for each tensor:  type u8, dimensions u8, levels u8, name length u16, name,
//!                   each dimension u64, and for each level: length u64, each offset i64
//! for each tensor:  zeros up to a multiple of 64 bytes, values
//! ```

use bytes::{Buf, BufMut, BytesMut};
use zerocopy::IntoBytes;

use crate::tensor::{ALIGN, Layout, MAX_TENSORS};
use crate::{DType, Error, Result, Tensor, Tensors};

const _: () = assert!(
    cfg!(target_endian = "little"),
    "values are sent as they lie in memory"
);

/// Everything before the first tensor's padding. Without text or tensors, that is nothing.
pub(super) fn describe(text: &str, tensors: &Tensors) -> Vec<u8> {
    if text.is_empty() && tensors.is_empty() {
        return Vec::new();
    }
    let mut out = Vec::with_capacity(ALIGN * (1 + tensors.len()) + text.len());
    out.put_u32_le(text.len() as u32);
    out.put_u32_le(tensors.len() as u32);
    out.put_slice(text.as_bytes());
    for tensor in tensors.iter() {
        let (shape, levels) = (tensor.shape(), tensor.offsets());
        out.put_slice(&[tensor.dtype() as u8, shape.len() as u8, levels.len() as u8]);
        out.put_u16_le(tensor.name().len() as u16);
        out.put_slice(tensor.name().as_bytes());
        shape
            .iter()
            .for_each(|&dimension| out.put_u64_le(dimension as u64));
        for level in levels {
            out.put_u64_le(level.len() as u64);
            out.put_slice(level.as_bytes());
        }
    }
    out
}

/// Checks an aligned private buffer, and divides it among the tensors without copying.
pub(super) fn decode(mut body: BytesMut) -> Result<(String, Tensors)> {
    let total = body.len();
    let mut reader = Reader(&body);
    let (text_len, count) = (reader.integer::<4>()?, reader.integer::<4>()?);
    let text = reader.text(text_len)?;
    if count > MAX_TENSORS {
        return Err(Error::invalid(format!("it has over {MAX_TENSORS} tensors")));
    }
    let layouts = (0..count)
        .map(|_| reader.layout())
        .collect::<Result<Vec<_>>>()?;
    body.advance(total - reader.0.len());

    let mut tensors = Vec::with_capacity(count);
    for (layout, len) in layouts {
        let padding = (total - body.len()).wrapping_neg() % ALIGN;
        if body.len() < padding + len {
            return Err(cut_short());
        }
        body.advance(padding);
        let mut values = body.split_to(len);
        if layout.dtype == DType::Bool {
            // A sender can have written anything through `Tensor::data_mut`.
            values.iter_mut().for_each(|byte| *byte = (*byte).min(1));
        }
        tensors.push(Tensor::from_parts(layout, values.into())?);
    }
    if !body.is_empty() {
        return Err(Error::invalid("it goes on after its last tensor"));
    }
    Ok((text, Tensors::new(tensors)?))
}

struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    fn bytes(&mut self, len: usize) -> Result<&'a [u8]> {
        self.0.split_off(..len).ok_or_else(cut_short)
    }

    fn integer<const BYTES: usize>(&mut self) -> Result<usize> {
        Ok(self.bytes(BYTES)?.get_uint_le(BYTES) as usize)
    }

    fn text(&mut self, len: usize) -> Result<String> {
        let text = str::from_utf8(self.bytes(len)?);
        text.map(Into::into)
            .map_err(|_| Error::invalid("its text is not UTF-8"))
    }

    /// A valid layout, and the size of its values.
    fn layout(&mut self) -> Result<(Layout, usize)> {
        let code = self.integer::<1>()?;
        let dtype = DType::ALL.into_iter().find(|&dtype| dtype as usize == code);
        let dtype =
            dtype.ok_or_else(|| Error::invalid(format!("tensor type {code} is unknown")))?;
        let (dimensions, levels) = (self.integer::<1>()?, self.integer::<1>()?);
        let name_len = self.integer::<2>()?;
        let layout = Layout {
            name: self.text(name_len)?,
            dtype,
            shape: (0..dimensions)
                .map(|_| self.integer::<8>())
                .collect::<Result<_>>()?,
            offsets: (0..levels).map(|_| self.level()).collect::<Result<_>>()?,
        };
        layout.check().map(|len| (layout, len))
    }

    fn level(&mut self) -> Result<Vec<i64>> {
        let len = self.integer::<8>()?;
        let offsets = self.bytes(len.saturating_mul(8))?.as_chunks().0;
        Ok(offsets.iter().copied().map(i64::from_le_bytes).collect())
    }
}

fn cut_short() -> Error {
    Error::invalid("it is cut short")
}
