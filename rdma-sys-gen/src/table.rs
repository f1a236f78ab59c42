//! The shape of a run-time function table.

/// A function that the loaded library does not have.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the RDMA library has no `{0}`; install a newer rdma-core package")]
pub struct MissingSymbol(pub &'static str);

/// Declares a table with one optional pointer, and one method that calls it, per C function.
macro_rules! function_table {
    ($table:ident; $(pub fn $name:ident($($arg:ident: $ty:ty),* $(,)?) $(-> $ret:ty)?;)*) => {
        /// The library's exported functions. One that it lacks is `None`.
        #[derive(Clone, Copy, Debug)]
        #[non_exhaustive]
        pub struct $table {
            $(pub $name: Option<unsafe extern "C" fn($($ty),*) $(-> $ret)?>,)*
        }

        impl $table {
            /// A table with no functions, for a device to fill in.
            pub const EMPTY: Self = Self { $($name: None,)* };

            /// Fills a table by looking up each name.
            ///
            /// # Safety
            /// `lookup` must give null, or a function with the signature of the C function of
            /// that name, which stays loaded as long as the table is used.
            pub unsafe fn from_lookup(mut lookup: impl FnMut(&str) -> *mut core::ffi::c_void) -> Self {
                Self {
                    // SAFETY: the caller vouches for the signature, and null is `None`.
                    $($name: unsafe { core::mem::transmute(lookup(stringify!($name))) },)*
                }
            }

            $(
                #[doc = concat!("Calls `", stringify!($name), "`.")]
                ///
                /// # Safety
                /// As for the C function.
                pub unsafe fn $name(&self, $($arg: $ty),*) -> Result<($($ret)?), $crate::MissingSymbol> {
                    let function = self.$name.ok_or($crate::MissingSymbol(stringify!($name)))?;
                    // SAFETY: the caller keeps the C function's contract.
                    Ok(unsafe { function($($arg),*) })
                }
            )*
        }
    };
}
