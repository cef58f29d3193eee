//! The types that a tensor's values may have.

use std::fmt;
use std::str::FromStr;

use zerocopy::{FromBytes, Immutable, IntoBytes, TryFromBytes};

use crate::{Error, Result};

/// The type of a tensor's values. Rust has no 16-bit floats, so those are handled as bytes.
///
/// ```
/// use sparsewire_pipeline::DType;
///
/// assert_eq!("bf16".parse::<DType>()?.size_bytes(), 2);
/// # Ok::<(), sparsewire_pipeline::Error>(())
/// ```
// The numbers travel between processes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DType {
    /// IEEE single precision.
    F32 = 1,
    /// IEEE double precision.
    F64 = 2,
    /// IEEE half precision.
    F16 = 3,
    /// The upper half of an `f32`.
    Bf16 = 4,
    /// Signed, 32 bits.
    I32 = 5,
    /// Signed, 64 bits.
    I64 = 6,
    /// Unsigned, 8 bits.
    U8 = 7,
    /// One byte, 0 or 1.
    Bool = 8,
}

impl DType {
    pub(crate) const ALL: [Self; 8] = [
        Self::F32,
        Self::F64,
        Self::F16,
        Self::Bf16,
        Self::I32,
        Self::I64,
        Self::U8,
        Self::Bool,
    ];

    /// The size of one value.
    pub fn size_bytes(self) -> usize {
        match self {
            Self::U8 | Self::Bool => 1,
            Self::F16 | Self::Bf16 => 2,
            Self::F32 | Self::I32 => 4,
            Self::F64 | Self::I64 => 8,
        }
    }

    /// Its name, such as `"f32"`.
    pub fn name(self) -> &'static str {
        match self {
            Self::F32 => "f32",
            Self::F64 => "f64",
            Self::F16 => "f16",
            Self::Bf16 => "bf16",
            Self::I32 => "i32",
            Self::I64 => "i64",
            Self::U8 => "u8",
            Self::Bool => "bool",
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl FromStr for DType {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Self::ALL
            .into_iter()
            .find(|dtype| dtype.name() == name)
            .ok_or_else(|| {
                let known = Self::ALL.map(Self::name).join(", ");
                Error::invalid(format!(
                    "unknown tensor type {name:?}: the known ones are {known}"
                ))
            })
    }
}

/// A Rust type that a tensor can hold: `f32`, `f64`, `i32`, `i64`, `u8` or `bool`.
pub trait Element: Sealed {
    /// The type of a tensor of these.
    const DTYPE: DType;
}

pub trait Sealed: IntoBytes + Immutable + Sized {
    fn view(bytes: &[u8]) -> Option<&[Self]>;
}

macro_rules! elements {
    ($($rust:ty: $dtype:ident by $view:ident),*) => {$(
        impl Element for $rust {
            const DTYPE: DType = DType::$dtype;
        }

        impl Sealed for $rust {
            fn view(bytes: &[u8]) -> Option<&[Self]> {
                <[Self]>::$view(bytes).ok()
            }
        }
    )*};
}

elements!(
    f32: F32 by ref_from_bytes,
    f64: F64 by ref_from_bytes,
    i32: I32 by ref_from_bytes,
    i64: I64 by ref_from_bytes,
    u8: U8 by ref_from_bytes,
    bool: Bool by try_ref_from_bytes
);
