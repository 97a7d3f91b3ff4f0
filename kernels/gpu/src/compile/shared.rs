//! Types with one layout on the host and on the device.

use std::marker::PhantomData;

/// A value that kernels read, laid out as C would.
pub trait Shared: Copy + Default {
    fn c_name() -> String;

    /// Writes the value into the first `size_of::<Self>()` bytes.
    fn put(&self, out: &mut [u8]);

    /// Reads the value from the first `size_of::<Self>()` bytes.
    fn get(bytes: &[u8]) -> Self;
}

/// The bits of a bfloat16.
pub type Bf16 = u16;

macro_rules! shared_numbers {
    ($($type:ty = $name:literal),*) => {$(
        impl Shared for $type {
            fn c_name() -> String {
                $name.into()
            }

            fn put(&self, out: &mut [u8]) {
                out[..size_of::<Self>()].copy_from_slice(&self.to_le_bytes());
            }

            fn get(bytes: &[u8]) -> Self {
                bytemuck::pod_read_unaligned(&bytes[..size_of::<Self>()])
            }
        }
    )*};
}
shared_numbers!(u8 = "u8", u16 = "bf16", u32 = "u32", u64 = "u64", f32 = "float");

/// An address as the device sees it. The default is null.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[repr(transparent)]
pub struct Ptr<T>(pub u64, PhantomData<T>);

impl<T> Ptr<T> {
    pub fn new(address: u64) -> Self {
        Self(address, PhantomData)
    }

    /// The address `count` values further on.
    pub fn at(self, count: usize) -> Self {
        Self::new(self.0 + (count * size_of::<T>()) as u64)
    }

    pub fn cast<U>(self) -> Ptr<U> {
        Ptr::new(self.0)
    }
}

impl<T: Shared> Shared for Ptr<T> {
    fn c_name() -> String {
        T::c_name() + "*"
    }

    fn put(&self, out: &mut [u8]) {
        self.0.put(out);
    }

    fn get(bytes: &[u8]) -> Self {
        Self::new(u64::get(bytes))
    }
}

/// Writes values one after another.
pub fn put_all<T: Shared>(values: &[T], out: &mut [u8]) {
    let out = &mut out[..size_of_val(values)];
    values.iter().zip(out.chunks_exact_mut(size_of::<T>())).for_each(|(value, out)| value.put(out));
}

pub fn to_bytes<T: Shared>(values: &[T]) -> Vec<u8> {
    let mut bytes = vec![0; size_of_val(values)];
    put_all(values, &mut bytes);
    bytes
}

pub fn get_all<T: Shared>(bytes: &[u8]) -> Vec<T> {
    bytes.chunks_exact(size_of::<T>()).map(T::get).collect()
}

/// Defines structs, and a function `declarations` that spells them in C with a check of their sizes.
macro_rules! shared_structs {
    ($($(#[$doc:meta])* $name:ident { $($(#[$field_doc:meta])* $field:ident: $type:ty),* $(,)? })*) => {
        $(
            $(#[$doc])*
            #[derive(Debug, Clone, Copy, Default)]
            #[repr(C)]
            pub struct $name {
                $($(#[$field_doc])* pub $field: $type),*
            }

            impl Shared for $name {
                fn c_name() -> String {
                    stringify!($name).into()
                }

                fn put(&self, out: &mut [u8]) {
                    $(self.$field.put(&mut out[std::mem::offset_of!(Self, $field)..]);)*
                }

                fn get(bytes: &[u8]) -> Self {
                    Self { $($field: Shared::get(&bytes[std::mem::offset_of!(Self, $field)..])),* }
                }
            }
        )*

        fn declarations() -> String {
            [$({
                let fields = [$(format!("{} {}; ", <$type>::c_name(), stringify!($field))),*].concat();
                let (name, size) = (stringify!($name), size_of::<$name>());
                format!("struct {name} {{ {fields}}};\nstatic_assert(sizeof({name}) == {size}, \"{name}\");\n")
            }),*].concat()
        }
    };
}
pub(crate) use shared_structs;
