//! Times the smallest useful dispatch: add, then relu, on 16 floats, with tensors made beforehand.
//!
//! `cargo run --release -p milane --example dispatch`

use std::time::Instant;

use milane::{Builder, Context, Device, Result, Type};

const ROUNDS: usize = 1000;
const DISPATCHES: u32 = 1000;

fn main() -> Result<()> {
    let (builder, ty) = (Builder::new(), Type::f32([16]));
    let sum = (builder.input("a", ty.clone())? + builder.input("b", ty.clone())?)?;
    let context = Context::new(Device::Cpu)?;
    let executable = context.build(&builder.build([("y", sum.relu()?)])?)?;
    let tensor = || context.tensor(ty.clone());
    let (a, b, y) = (tensor()?, tensor()?, tensor()?);

    let mut times = Vec::with_capacity(ROUNDS);
    for _ in 0..ROUNDS {
        let began = Instant::now();
        for _ in 0..DISPATCHES {
            executable.dispatch(&[&a, &b], &[&y], &[])?;
        }
        times.push(began.elapsed() / DISPATCHES);
    }
    times.sort_unstable();
    println!("{:?} a dispatch", times[ROUNDS / 2]);
    Ok(())
}
