//! MIL text on the Neural Engine.

use std::ffi::{c_char, c_void};

use milane::Device;
use milane::raw::{self, Engine, Kernel};

use crate::arguments::{buffer, list, out, text};
use crate::context::MilaneOptions;
use crate::graph::{MILANE_INPUT, MILANE_OUTPUT, MilanePortKind};
use crate::handles::{self, Handle};
use crate::io_surface;
use crate::status::{MilaneStatus, Result, guard, invalid};

/// The offset that BLOBFILE must give for a file made by milane_blob_*.
pub const MILANE_BLOB_OFFSET: usize = 64;
/// The bytes that such a file has before its values.
pub const MILANE_BLOB_HEADER: usize = 128;
const _: () = assert!(MILANE_BLOB_OFFSET == raw::BLOB_OFFSET);

/// A Neural Engine, real or simulated, that takes MIL text.
pub struct MilaneEngine(Engine);

impl Handle for MilaneEngine {
    const KIND: &str = "engine";
    const IS_OWNER: bool = true;
}

/// A loaded MIL program, with a surface for each port.
pub struct MilaneKernel(Kernel);

impl Handle for MilaneKernel {
    const KIND: &str = "kernel";
}

/// A file that MIL text names as "@model_path/weights/NAME".
#[repr(C)]
pub struct MilaneWeights {
    /// The name, with or without that prefix.
    pub name: *const c_char,
    /// The whole file.
    pub data: *const c_void,
    /// Its size.
    pub size: usize,
}

/// A MIL program. Its ports count in the order of their sorted names. Each row of a port starts at
/// a multiple of 64 bytes, and the sizes include that padding.
#[repr(C)]
pub struct MilaneProgram {
    /// The MIL text, whose function `main` is run.
    pub text: *const c_char,
    /// The weight files.
    pub weights: *const MilaneWeights,
    /// How many there are.
    pub weight_count: usize,
    /// The bytes of each input.
    pub input_sizes: *const usize,
    /// How many there are.
    pub input_count: usize,
    /// The bytes of each output.
    pub output_sizes: *const usize,
    /// How many there are.
    pub output_count: usize,
}

/// Opens the device "ane", which is the default, or "ane-sim" as some chip. `options` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn milane_engine_open(
    options: *const MilaneOptions,
    engine: *mut *mut MilaneEngine,
) -> MilaneStatus {
    // SAFETY: see the crate's note.
    guard(|| unsafe {
        let result = out("engine", engine)?;
        let hardware = MilaneOptions::at(options)?
            .map(|options| options.hardware())
            .transpose()?
            .unwrap_or_default();
        let engine = Engine::open(
            hardware.device.unwrap_or(Device::Ane),
            hardware.chip.unwrap_or_default(),
        )?;
        result.write(handles::create(MilaneEngine(engine), None)?);
        Ok(())
    })
}

/// Compiles and loads a program.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn milane_engine_compile(
    engine: *const MilaneEngine,
    program: *const MilaneProgram,
    kernel: *mut *mut MilaneKernel,
) -> MilaneStatus {
    // SAFETY: see the crate's note.
    guard(|| unsafe {
        let (result, program) = (out("kernel", kernel)?, &list("program", program, 1)?[0]);
        let files = list("weights", program.weights, program.weight_count)?.iter();
        let files = files.map(|file| {
            Ok((
                text("a weight file's name", file.name)?,
                list("a weight file's data", file.data.cast(), file.size)?,
            ))
        });
        let kernel = handles::get(engine)?.0.compile(
            text("text", program.text)?,
            &files.collect::<Result<Vec<_>>>()?,
            list("input_sizes", program.input_sizes, program.input_count)?,
            list("output_sizes", program.output_sizes, program.output_count)?,
        )?;
        result.write(handles::create(MilaneKernel(kernel), Some(engine.addr()))?);
        Ok(())
    })
}

/// How many compiles have been started. A process is reported to get about 119.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn milane_engine_compiles(
    engine: *const MilaneEngine,
    count: *mut usize,
) -> MilaneStatus {
    // SAFETY: see the crate's note.
    guard(|| unsafe {
        out("count", count)?.write(handles::get(engine)?.0.compiles());
        Ok(())
    })
}

/// Closes an engine, and frees its kernels.
#[unsafe(no_mangle)]
pub extern "C" fn milane_engine_close(engine: *mut MilaneEngine) -> MilaneStatus {
    handles::free(engine)
}

/// Replaces an input. `size` must be the one that it was compiled with.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn milane_kernel_write_input(
    kernel: *const MilaneKernel,
    index: usize,
    data: *const c_void,
    size: usize,
) -> MilaneStatus {
    guard(|| {
        // SAFETY: see the crate's note.
        let data = unsafe { list("data", data.cast(), size) }?;
        Ok(handles::get(kernel)?.0.write_input(index, data)?)
    })
}

/// Runs the program, and returns when its outputs are complete.
#[unsafe(no_mangle)]
pub extern "C" fn milane_kernel_evaluate(kernel: *const MilaneKernel) -> MilaneStatus {
    guard(|| Ok(handles::get(kernel)?.0.evaluate()?))
}

/// Copies an output. `size` must be the one that it was compiled with.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn milane_kernel_read_output(
    kernel: *const MilaneKernel,
    index: usize,
    data: *mut c_void,
    size: usize,
) -> MilaneStatus {
    guard(|| {
        // SAFETY: see the crate's note.
        let data = unsafe { buffer("data", data.cast(), size) }?;
        Ok(handles::get(kernel)?.0.read_output(index, data)?)
    })
}

/// The IOSurfaceRef of an input or an output. It lasts as long as the kernel, unless it is retained.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn milane_kernel_iosurface(
    kernel: *const MilaneKernel,
    kind: MilanePortKind,
    index: usize,
    surface: *mut *mut c_void,
) -> MilaneStatus {
    // SAFETY: see the crate's note.
    guard(|| unsafe {
        let (result, kernel) = (out("surface", surface)?, handles::get(kernel)?);
        result.write(io_surface::reference(match kind {
            MILANE_INPUT => kernel.0.input(index)?,
            MILANE_OUTPUT => kernel.0.output(index)?,
            _ => return Err(invalid("a kernel has only inputs and outputs")),
        })?);
        Ok(())
    })
}

/// Unloads a program.
#[unsafe(no_mangle)]
pub extern "C" fn milane_kernel_free(kernel: *mut MilaneKernel) -> MilaneStatus {
    handles::free(kernel)
}

/// Writes a weight file of `values` in fp16. `size` must be MILANE_BLOB_HEADER + 2 * count.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn milane_blob_f16(
    values: *const f32,
    count: usize,
    file: *mut c_void,
    size: usize,
) -> MilaneStatus {
    // SAFETY: see the crate's note.
    guard(|| unsafe {
        let (file, values) = (blob(file, size, count, 2)?, list("values", values, count)?);
        file.copy_from_slice(&raw::blob_f16(values)?);
        Ok(())
    })
}

/// Writes a weight file of int8 `values`. `size` must be MILANE_BLOB_HEADER + count.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn milane_blob_int8(
    values: *const i8,
    count: usize,
    file: *mut c_void,
    size: usize,
) -> MilaneStatus {
    // SAFETY: see the crate's note.
    guard(|| unsafe {
        let (file, values) = (blob(file, size, count, 1)?, list("values", values, count)?);
        file.copy_from_slice(&raw::blob_int8(values)?);
        Ok(())
    })
}

/// Writes a weight file of `values` quantized to int8, and gives the scale that restores them.
/// `size` must be MILANE_BLOB_HEADER + count.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn milane_blob_quantized(
    values: *const f32,
    count: usize,
    file: *mut c_void,
    size: usize,
    scale: *mut f32,
) -> MilaneStatus {
    // SAFETY: see the crate's note.
    guard(|| unsafe {
        let (file, result) = (blob(file, size, count, 1)?, out("scale", scale)?);
        let (bytes, scale) = raw::quantize_int8(list("values", values, count)?)?;
        file.copy_from_slice(&bytes);
        result.write(scale);
        Ok(())
    })
}

/// The buffer for a file of `count` values of `width` bytes.
unsafe fn blob<'a>(
    file: *mut c_void,
    size: usize,
    count: usize,
    width: usize,
) -> Result<&'a mut [u8]> {
    let wanted = count
        .saturating_mul(width)
        .saturating_add(MILANE_BLOB_HEADER);
    if size != wanted {
        return Err(invalid(format!(
            "a file of {count} values takes {wanted} bytes, not {size}"
        )));
    }
    // SAFETY: the caller vouches for the pointer.
    unsafe { buffer("file", file.cast(), size) }
}
