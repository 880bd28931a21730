//! Starts two worker processes. One sends a GPU tensor to the other, whose handler launches a kernel of
//! its own on the call's stream and returns at once. The first checks the result, and prints its path.
#![allow(unsafe_code, reason = "it launches a kernel")]

use std::ffi::{CStr, c_void};
use std::net::TcpListener;
use std::process::Command;
use std::ptr;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rpc_core::{Agent, CallContext, DType, Device, Tensor, function};
use rpc_cuda::cudarc::driver::{result, sys::CUfunction};
use rpc_cuda::{CudaTensor, Stream, cuda};

const WORKERS: [&str; 2] = ["trainer", "server"];
/// Set for the processes that this example starts.
const WORKER: &str = "KERNEL_WORKER";
const THREADS: u32 = 256;

/// `y[i] = x[i] * by`, for each `i` below `count`.
const PTX: &CStr = c"
.version 6.0
.target sm_50
.address_size 64
.visible .entry scale(.param .u64 x, .param .u64 y, .param .f32 by, .param .u32 count)
{
    .reg .pred %beyond;
    .reg .b32 %block, %threads, %i, %count;
    .reg .f32 %value, %by;
    .reg .b64 %x, %y;
    mov.u32 %block, %ctaid.x;
    mov.u32 %threads, %ntid.x;
    mov.u32 %i, %tid.x;
    mad.lo.u32 %i, %block, %threads, %i;
    ld.param.u32 %count, [count];
    setp.ge.u32 %beyond, %i, %count;
    @%beyond ret;
    ld.param.u64 %x, [x];
    ld.param.u64 %y, [y];
    ld.param.f32 %by, [by];
    mad.wide.u32 %x, %i, 4, %x;
    mad.wide.u32 %y, %i, 4, %y;
    ld.f32 %value, [%x];
    mul.f32 %value, %value, %by;
    st.f32 [%y], %value;
    ret;
}";

struct Kernel(CUfunction);

// SAFETY: the driver takes a function's handle from any thread.
unsafe impl Send for Kernel {}
// SAFETY: likewise.
unsafe impl Sync for Kernel {}

impl Kernel {
    fn load(device: Device) -> Result<Self> {
        // SAFETY: the text ends in a NUL, and the module is never unloaded.
        let function = Stream::current(device)?.with_context(|| unsafe {
            let module = result::module::load_data(PTX.as_ptr().cast())?;
            result::module::get_function(module, c"scale".to_owned())
        })?;
        Ok(Self(function?))
    }
}

/// Nothing here waits for the GPU. The kernel follows `x`, and the reply follows the kernel.
#[function]
async fn scale(cx: CallContext, x: Tensor, mut by: f32) -> Result<Tensor> {
    ensure!(x.dtype() == DType::F32, "the kernel takes f32");
    let (Kernel(kernel), x) = (cx.state()?, x.contiguous()?);
    let stream = Stream::current(x.device())?;
    let mut y = Tensor::cuda_zeros(DType::F32, x.shape(), x.device())?;

    let (input, output) = (x.read_on(&stream)?, y.write_on(&stream)?);
    let (mut from, mut to, mut count) = (input.ptr(), output.ptr(), u32::try_from(x.numel())?);
    let (grid, block) = ((count.div_ceil(THREADS).max(1), 1, 1), (THREADS, 1, 1));
    let mut arguments = [
        erase(&mut from),
        erase(&mut to),
        erase(&mut by),
        erase(&mut count),
    ];
    // SAFETY: the arguments are the kernel's, and the guards keep both tensors until it has run.
    stream.with_context(|| unsafe {
        result::launch_kernel(*kernel, grid, block, 0, stream.raw(), &mut arguments)
    })??;
    drop(output);
    Ok(y)
}

fn erase<T>(argument: &mut T) -> *mut c_void {
    ptr::from_mut(argument).cast()
}

pub(crate) fn main() -> Result<()> {
    let last_gpu = cuda(rpc_cuda::device_count()? - 1);
    match std::env::var(WORKER) {
        Ok(name) => work(&name, last_gpu),
        Err(_) => launch(),
    }
}

/// Does what torchrun would: starts the workers, and tells them where rank 0 hosts the store.
fn launch() -> Result<()> {
    let port = TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();
    let mut children = Vec::new();
    for (rank, name) in WORKERS.iter().enumerate() {
        let child = Command::new(std::env::current_exe()?)
            .env(WORKER, name)
            .env("RANK", rank.to_string())
            .env("WORLD_SIZE", WORKERS.len().to_string())
            .env("MASTER_ADDR", "127.0.0.1")
            .env("MASTER_PORT", port.to_string())
            .spawn()?;
        children.push(child);
    }
    let mut all_succeeded = true;
    for mut child in children {
        all_succeeded &= child.wait()?.success();
    }
    ensure!(all_succeeded, "a worker failed");
    Ok(())
}

#[tokio::main]
async fn work(name: &str, servers_gpu: Device) -> Result<()> {
    let builder = Agent::builder(name).join_timeout(Duration::from_secs(60));
    let builder = match name {
        "trainer" => builder.device_map("server", [(cuda(0), servers_gpu)]),
        _ => builder.state(Kernel::load(servers_gpu)?),
    };
    let agent = builder.join().await?;
    if name == "trainer" {
        train(&agent).await?;
    }
    agent.shutdown().await?; // serves until every worker is done
    Ok(())
}

async fn train(agent: &Agent) -> Result<()> {
    let values: Vec<f32> = (0..10_000).map(|value| value as f32).collect();
    let x = Tensor::from_slice(&values, &[100, 100])?.to_device(cuda(0))?;
    let y = agent.call("server", scale(x, 2.0)).await?;
    let (found, expected) = (y.to_device(Device::CPU)?, values.iter().map(|it| it * 2.0));
    ensure!(expected.eq(found.to_vec::<f32>()?), "a wrong result");
    println!("the server's kernel gave {y:?}, which is right");

    for way in agent.link("server").context("no link")?.devices {
        let reason = way
            .reason
            .map(|why| format!(" ({why})"))
            .unwrap_or_default();
        println!("{} to {}: {}{reason}", way.source, way.target, way.path);
    }
    Ok(())
}
