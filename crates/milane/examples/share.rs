//! Core ML writes a tensor, and the Neural Engine reads the same memory.
//!
//! `cargo run -p milane --example share` uses the simulators; add `-- hardware` on a Mac.

use milane::{Builder, Context, Device, Graph, Options, Precision, Result, Role, Type};

const SIZE: usize = 768;

/// `y = x · xᵀ`, between tensors that stay on the device.
fn square() -> Result<Graph> {
    let builder = Builder::new();
    let x = builder.input_as("x", Type::f32([SIZE, SIZE]), Role::Activation)?;
    builder.build_as([("y", x.matmul_transposed(x)?, Role::Activation)])
}

fn main() -> Result<()> {
    let devices = match std::env::args().nth(1).as_deref() {
        Some("hardware") => [Device::Coreml, Device::Ane],
        _ => [Device::CoremlSim, Device::AneSim],
    };
    let open = |device| {
        Context::new(Options {
            device,
            precision: Precision::F16,
            ..Options::default()
        })
    };
    let (gpu, ane) = (open(devices[0])?, open(devices[1])?);
    let tensor = |context: &Context| context.tensor_as(Type::f32([SIZE, SIZE]), Role::Activation);
    let (x, between, y) = (tensor(&gpu)?, tensor(&gpu)?, tensor(&ane)?);

    x.write(&vec![1f32 / 32.0; SIZE * SIZE])?;
    gpu.build(&square()?)?.dispatch(&[&x], &[&between], &[])?;
    ane.build(&square()?)?
        .dispatch(&[&ane.share(&between)?], &[&y], &[])?;

    let copied = gpu
        .coreml()
        .map_or(0, |backend| backend.statistics().bytes_copied);
    println!("{}, then {}", gpu.description(), ane.description());
    println!(
        "y[0] = {}, with {copied} bytes copied between them",
        y.read::<f32>()?[0]
    );
    Ok(())
}
