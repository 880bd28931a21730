//! Element types.

use std::fmt;

use bytemuck::NoUninit;
use float8::{F8E4M3, F8E5M2};
use half::{bf16, f16};
use num_complex::Complex;

/// A Rust type that a tensor's elements can be read as.
pub trait Element: NoUninit + Send + Sync + sealed::Sealed {
    /// The matching dtype.
    const DTYPE: DType;
}

mod sealed {
    /// Casts fail only for `bool`, whose bytes are checked. The others take no time.
    pub trait Sealed: bytemuck::CheckedBitPattern {
        fn cast(bytes: &[u8]) -> Option<&[Self]>;
        fn cast_mut(bytes: &mut [u8]) -> Option<&mut [Self]>;
    }
}

/// A dtype's position in this list is its number on the wire.
macro_rules! dtypes {
    ($($(#[$doc:meta])* $variant:ident $name:literal $size:literal $($element:ty, $($casts:ident)::+)?;)*) => {
        /// The type of a tensor's elements.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
        #[non_exhaustive]
        pub enum DType {
            $($(#[$doc])* $variant,)*
        }

        impl DType {
            /// Every dtype.
            pub const ALL: [Self; [$($size),*].len()] = [$(Self::$variant),*];

            /// The size of one element in bytes.
            #[inline]
            pub const fn size(self) -> usize {
                match self {
                    $(Self::$variant => $size,)*
                }
            }
        }

        impl fmt::Display for DType {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(match self {
                    $(Self::$variant => $name,)*
                })
            }
        }

        $($(
            const _: () = assert!(size_of::<$element>() == $size);
            impl sealed::Sealed for $element {
                fn cast(bytes: &[u8]) -> Option<&[Self]> {
                    $($casts)::+::try_cast_slice(bytes).ok()
                }

                fn cast_mut(bytes: &mut [u8]) -> Option<&mut [Self]> {
                    $($casts)::+::try_cast_slice_mut(bytes).ok()
                }
            }
            impl Element for $element {
                const DTYPE: DType = DType::$variant;
            }
        )?)*
    };
}

dtypes! {
    /// `bool`, one byte each.
    Bool "bool" 1 bool, bytemuck::checked;
    /// `u8`.
    U8 "u8" 1 u8, bytemuck;
    /// `u16`.
    U16 "u16" 2 u16, bytemuck;
    /// `u32`.
    U32 "u32" 4 u32, bytemuck;
    /// `u64`.
    U64 "u64" 8 u64, bytemuck;
    /// `i8`.
    I8 "i8" 1 i8, bytemuck;
    /// `i16`.
    I16 "i16" 2 i16, bytemuck;
    /// `i32`.
    I32 "i32" 4 i32, bytemuck;
    /// `i64`.
    I64 "i64" 8 i64, bytemuck;
    /// IEEE half precision.
    F16 "f16" 2 f16, bytemuck;
    /// bfloat16.
    BF16 "bf16" 2 bf16, bytemuck;
    /// `f32`.
    F32 "f32" 4 f32, bytemuck;
    /// `f64`.
    F64 "f64" 8 f64, bytemuck;
    /// Complex, of two `f16`.
    C32 "c32" 4 Complex<f16>, bytemuck;
    /// Complex, of two `f32`.
    C64 "c64" 8 Complex<f32>, bytemuck;
    /// Complex, of two `f64`.
    C128 "c128" 16 Complex<f64>, bytemuck;
    /// PyTorch's `float8_e4m3fn`.
    F8E4M3 "f8e4m3" 1 F8E4M3, bytemuck;
    /// PyTorch's `float8_e5m2`.
    F8E5M2 "f8e5m2" 1 F8E5M2, bytemuck;
    /// PyTorch's `float8_e4m3fnuz`. It has no Rust type: use the bytes.
    F8E4M3Fnuz "f8e4m3fnuz" 1;
    /// PyTorch's `float8_e5m2fnuz`. It has no Rust type: use the bytes.
    F8E5M2Fnuz "f8e5m2fnuz" 1;
    /// PyTorch's `float8_e8m0fnu`. It has no Rust type: use the bytes.
    F8E8M0 "f8e8m0" 1;
}

impl DType {
    /// The alignment that its Rust type needs.
    #[inline]
    pub(crate) const fn alignment(self) -> usize {
        match self {
            Self::C32 | Self::C64 | Self::C128 => self.size() / 2,
            _ => self.size(),
        }
    }
}
