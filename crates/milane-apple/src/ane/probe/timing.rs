//! Measures the three terms of the cost of a dispatch.

use std::time::Instant;

use super::{
    Failure,
    trial::{Array, Trial, load},
};
use crate::ane::{Timings, driver::Driver};

/// Times an engine that takes separate inputs.
pub fn measure(driver: &dyn Driver) -> Result<Timings, Failure> {
    // Sizes that are not whole mebibytes for each core, at which weights stream slowly.
    let (square, wide) = ([1920, 1024, 1024], [4000, 4096, 64]);
    let dispatch_seconds = product_seconds(driver, [32, 64, 64])?;
    let working =
        |sizes| Ok::<_, Failure>((product_seconds(driver, sizes)? - dispatch_seconds).max(1e-6));
    Ok(Timings {
        dispatch_seconds,
        flops_per_second: (2 * square.iter().product::<usize>()) as f64 / working(square)?,
        bytes_per_second: (2 * wide[0] * wide[1]) as f64 / working(wide)?,
    })
}

/// The median time of `[m, k]` times `[k, n]`, whose answer is checked first.
fn product_seconds(driver: &dyn Driver, [m, k, n]: [usize; 3]) -> Result<f64, Failure> {
    const RUNS: usize = 21;
    let filled = |rows, columns, value| Array::from_fn([1, rows, columns], |_| value);
    let inputs = vec![filled(m, k, 0.25), filled(k, n, 0.25)];
    let trial = Trial::several(inputs, vec![filled(m, n, k as f32 / 16.0)]);
    let function = trial.function("main", 0, |b, x| {
        Ok(vec![b.matmul(x[0], x[1], false, false)?])
    })?;
    let program = load(driver, vec![function])?;
    trial.check(&*program, "main", 0)?;
    let (request, _) = trial.request(&*program, "main", 0)?;
    let mut times = Vec::new();
    for _ in 0..RUNS {
        let start = Instant::now();
        request.evaluate()?;
        times.push(start.elapsed());
    }
    times.sort();
    Ok(times[RUNS / 2].as_secs_f64())
}
