//! How much memory this crate holds, and giving back what is idle.

use rpc_core::Device;

use crate::gpu::Gpu;
use crate::{Result, route};

/// What this process holds for one GPU, in bytes. Memory that was lent to it is not counted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryStats {
    /// GPU memory of tensors, in arenas too. A dropped tensor counts until its streams have done with it.
    pub in_use: usize,
    /// GPU memory that is kept for later tensors, outside arenas.
    pub cached: usize,
    /// GPU memory that is or was open to peers, whether or not tensors are in it.
    pub arenas: usize,
    /// GPU memory that is to be freed once a peer has closed it or died.
    pub quarantined: usize,
    /// The room in peers' arenas that tensors from this GPU hold, or have not yet given back.
    pub in_peers: usize,
    /// Pinned host memory that copies are using.
    pub pinned: usize,
    /// Pinned host memory that is kept for later copies.
    pub pinned_cached: usize,
}

/// What this process holds for `device`. It makes no context there.
pub fn memory_stats(device: Device) -> Result<MemoryStats> {
    let Some(gpu) = Gpu::in_use(device)? else {
        return Ok(MemoryStats::default());
    };
    let ((private, cached), (pinned, pinned_cached)) = (gpu.memory.usage(), gpu.pinned.usage());
    Ok(MemoryStats {
        in_use: private + gpu.adopted.read(),
        cached,
        arenas: gpu.arenas.read(),
        quarantined: gpu.quarantined.read(),
        in_peers: route::taken_in_peers(device),
        pinned,
        pinned_cached,
    })
}

/// Gives the cached memory of `device` back to the driver now, which may wait for all work on it. Peers
/// are asked for the unused parts of their arenas too, and those follow a little later.
///
/// Without this call, memory goes back after 10 to 20 seconds without use, or when the device is full.
pub fn empty_cache(device: Device) -> Result<()> {
    if let Some(gpu) = Gpu::in_use(device)? {
        route::shrink(device);
        gpu.memory.empty_cache();
        gpu.pinned.empty_cache();
    }
    Ok(())
}
