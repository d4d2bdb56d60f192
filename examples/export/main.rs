// Multiplies two matrices with an exported kernel, and needs no crates.
//
//   python -m tile export examples/matmul.py:matmul build --name gemm \
//       'float16[:,:]' 'float16[:,:]' 'float16[:,:]'
//   cc -O2 -fPIC -c build/gemm.c -o build/gemm.o && ar rcs build/libgemm.a build/gemm.o
//   rustc --edition 2021 -O -L build examples/export/main.rs -o build/gemm && build/gemm
//
// `multiply` takes a raw stream and raw device pointers, so it serves any binding of the driver.
// With cudarc they are `stream.cu_stream().cast()` and what `slice.device_ptr(&stream)` gives.

use std::ffi::c_void;
use std::ptr::{null, null_mut};

type Stream = *mut c_void;
type DevicePointer = u64;

#[link(name = "gemm", kind = "static")]
extern "C" {
    #[rustfmt::skip]
    fn gemm(
        stream: Stream, grid_x: i64, grid_y: i64, grid_z: i64,
        a: *const c_void, a_shape: *const [i64; 2], a_strides: *const [i64; 2],
        b: *const c_void, b_shape: *const [i64; 2], b_strides: *const [i64; 2],
        c: *mut c_void, c_shape: *const [i64; 2], c_strides: *const [i64; 2],
    ) -> i32;
}

#[link(name = "cuda")]
extern "C" {
    fn cuInit(flags: u32) -> i32;
    fn cuDevicePrimaryCtxRetain(context: *mut *mut c_void, device: i32) -> i32;
    fn cuCtxSetCurrent(context: *mut c_void) -> i32;
    fn cuStreamCreate(stream: *mut Stream, flags: u32) -> i32;
    fn cuMemAlloc_v2(address: *mut DevicePointer, size: usize) -> i32;
    fn cuMemcpyHtoD_v2(target: DevicePointer, source: *const u16, size: usize) -> i32;
    fn cuMemcpyDtoH_v2(target: *mut u16, source: DevicePointer, size: usize) -> i32;
}

// gemm_TM and gemm_TN in gemm.h.
const TILE: [i64; 2] = [128, 256];

fn check(status: i32) -> Result<(), i32> {
    if status == 0 { Ok(()) } else { Err(status) }
}

/// Queues `c = a @ b` for row-major float16 matrices.
///
/// # Safety
/// The stream's context must be current, and the matrices must live until the stream has run it.
unsafe fn multiply(
    stream: Stream,
    [a, b, c]: [DevicePointer; 3],
    [m, n, k]: [i64; 3],
) -> Result<(), i32> {
    let (rows, columns) = ((m + TILE[0] - 1) / TILE[0], (n + TILE[1] - 1) / TILE[1]);
    let (a, b, c) = (a as *const c_void, b as *const c_void, c as *mut c_void);
    check(gemm(stream, rows, columns, 1, a, &[m, k], null(), b, &[k, n], null(), c, &[m, n], null()))
}

unsafe fn upload(values: &[u16]) -> Result<DevicePointer, i32> {
    let mut address = 0;
    check(cuMemAlloc_v2(&mut address, 2 * values.len()))?;
    check(cuMemcpyHtoD_v2(address, values.as_ptr(), 2 * values.len()))?;
    Ok(address)
}

fn main() -> Result<(), i32> {
    const ONE: u16 = 0x3C00;
    const SIXTY_FOUR: u16 = 0x5400;
    let (m, n, k) = (100, 200, 64);
    let (mut context, mut stream, mut c) = (null_mut(), null_mut(), vec![0; m * n]);
    unsafe {
        check(cuInit(0))?;
        check(cuDevicePrimaryCtxRetain(&mut context, 0))?;
        check(cuCtxSetCurrent(context))?;
        check(cuStreamCreate(&mut stream, 0))?; // the copies wait for a stream with no flags
        let matrices = [upload(&vec![ONE; m * k])?, upload(&vec![ONE; k * n])?, upload(&c)?];
        multiply(stream, matrices, [m as i64, n as i64, k as i64])?;
        check(cuMemcpyDtoH_v2(c.as_mut_ptr(), matrices[2], 2 * c.len()))?;
    }
    assert!(c.iter().all(|&each| each == SIXTY_FOUR));
    println!("right");
    Ok(())
}
