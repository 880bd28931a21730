//! Makes a managed tensor in one allocation, with its dimensions and its owner.

use std::ptr;

use dlpark::ffi::DLTensor;
use dlpark::{DlpackFlags, Managed, ManagedTensorBase};
use smallvec::SmallVec;

use super::span::{Span, data_type, dl_device};
use crate::convert::ConvertError;

#[repr(C)]
struct Allocation<M, O> {
    /// First, so that the deleter's pointer to it is one to the whole.
    tensor: M,
    /// The shape, and then the strides.
    dims: SmallVec<i64, 8>,
    _owner: O,
}

unsafe extern "C" fn delete<M, O>(tensor: *mut M) {
    // SAFETY: `into_managed` boxed it, and its one owner calls this once.
    drop(unsafe { Box::from_raw(tensor.cast::<Allocation<M, O>>()) });
}

impl Span {
    /// A managed tensor over this span. Its deleter drops `owner`, on whichever thread calls it. A legacy
    /// tensor has no place for `flags`.
    ///
    /// # Safety
    /// The span must have a stride for each size, and be memory that lives as long as `owner`. Unless the
    /// tensor is flagged `READ_ONLY`, it must be writable, and nothing else may use it.
    #[inline]
    pub unsafe fn into_managed<M: ManagedTensorBase, O: Send + 'static>(
        self,
        owner: O,
        flags: DlpackFlags,
    ) -> Result<Managed<M>, ConvertError> {
        let described = DLTensor {
            data: ptr::with_exposed_provenance_mut(self.address),
            device: dl_device(self.device)?,
            ndim: self.shape.len() as i32,
            dtype: data_type(self.dtype),
            shape: ptr::null_mut(),
            strides: ptr::null_mut(),
            byte_offset: 0,
        };
        let dims = self.shape.iter().chain(&self.strides);
        let whole = Box::into_raw(Box::new(Allocation {
            tensor: M::from_parts(described, ptr::null_mut(), Some(delete::<M, O>)),
            dims: dims.map(|&dim| dim as i64).collect(),
            _owner: owner,
        }));
        // SAFETY: the box is ours until `Managed` has it, and `dims` does not move in it. The flags are
        // the caller's promise.
        unsafe {
            let dims = (*whole).dims.as_mut_ptr();
            let described = (*whole).tensor.tensor_mut();
            (described.shape, described.strides) = (dims, dims.add(self.shape.len()));
            (*whole).tensor.set_flags_unchecked(flags);
            Ok(Managed::from_raw(whole.cast()).expect("it is of dlpark's own version"))
        }
    }
}
