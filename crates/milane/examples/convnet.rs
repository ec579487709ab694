//! Trains a small convolutional net to tell four shapes apart, with WebNN's operators alone.
//!
//! ```sh
//! cargo run --release --example convnet
//! ```
//!
//! One graph is a whole training step: it computes the loss and its gradients, and updates the
//! weights and their momenta in place. A second graph reads the same tensors to classify.

use fastrand::Rng;
use milane::ops::{Conv2d, PoolOptions, Sliding};
use milane::{
    Array, Builder, Context, DataType, Graph, Operand, Options, Result, Role, Tensor, Type, Update,
};

const SIDE: usize = 12;
const CLASSES: usize = 4;
const BATCH: usize = 32;
const STEPS: usize = 300;
const RATE: f64 = 0.03;
const MOMENTUM: f64 = 0.9;

const WEIGHTS: [(&str, &[usize]); 5] = [
    ("filter1", &[8, 1, 3, 3]),
    ("bias1", &[8]),
    ("filter2", &[16, 8, 3, 3]),
    ("bias2", &[16]),
    ("classifier", &[CLASSES, 16]),
];

/// The score of each class, `[batch, CLASSES]`, for images `[batch, 1, SIDE, SIDE]`.
fn scores<'b>(images: Operand<'b>, weights: &[Operand<'b>]) -> Result<Operand<'b>> {
    let same = Conv2d {
        sliding: Sliding {
            padding: [1; 4],
            ..Sliding::default()
        },
        ..Conv2d::default()
    };
    let halve = PoolOptions {
        window: Some([2, 2]),
        sliding: Sliding {
            strides: [2, 2],
            ..Sliding::default()
        },
        ..PoolOptions::default()
    };
    let x = images
        .conv2d(weights[0], Some(weights[1]), same)?
        .relu()?
        .max_pool2d(halve)?;
    let x = x.conv2d(weights[2], Some(weights[3]), same)?.relu()?;
    x.reduce_max([2, 3], false)?.matmul_transposed(weights[4])
}

/// Inputs: images, labels. Output: the loss. States: each weight, then each momentum.
fn training_step() -> Result<Graph> {
    let builder = Builder::new();
    let images = builder.input("images", Type::f32([BATCH, 1, SIDE, SIDE]))?;
    let labels = builder.input("labels", Type::i32([BATCH, 1]))?;
    let states = |suffix: &str| -> Result<Vec<_>> {
        let state = |(name, shape): &(&str, &[usize])| {
            builder.state(&format!("{name}{suffix}"), Type::f32(*shape), Role::Plain)
        };
        WEIGHTS.iter().map(state).collect()
    };
    let (weights, momenta) = (states("")?, states(".momentum")?);

    let scores = scores(images, &weights)?;
    let losses = (scores.reduce_log_sum_exp([1], true)? - scores.gather_elements(labels, 1))?;
    let loss = losses.reduce_mean([0, 1], false)?;
    let gradients = builder.gradients(loss, &weights)?;
    for ((weight, momentum), gradient) in weights.into_iter().zip(momenta).zip(gradients) {
        let momentum = momentum.update(Update::Set, (momentum * MOMENTUM + gradient)?)?;
        weight.update(Update::Add, (momentum * -RATE)?)?;
    }
    builder.build([("loss", loss)])
}

/// Inputs: images, then each weight. Output: the class of each image.
fn classification(count: usize) -> Result<Graph> {
    let builder = Builder::new();
    let images = builder.input("images", Type::f32([count, 1, SIDE, SIDE]))?;
    let weights = WEIGHTS
        .iter()
        .map(|(name, shape)| builder.input(name, Type::f32(*shape)));
    let scores = scores(images, &weights.collect::<Result<Vec<_>>>()?)?;
    builder.build([("classes", scores.arg_max(1, false, DataType::I32)?)])
}

/// Noisy images of a plus, a cross, a square or a diamond in a random place, and their classes.
fn draw(rng: &mut Rng, count: usize) -> Result<[Array; 2]> {
    let classes: Vec<i32> = (0..count).map(|_| rng.i32(0..CLASSES as i32)).collect();
    let mut pixels = Vec::new();
    for class in &classes {
        let [row, column] = [(); 2].map(|()| rng.usize(2..SIDE - 2));
        for pixel in 0..SIDE * SIDE {
            let (y, x) = (row.abs_diff(pixel / SIDE), column.abs_diff(pixel % SIDE));
            let is_ink =
                x.max(y) <= 2 && [x * y == 0, x == y, x.max(y) == 2, x + y == 2][*class as usize];
            pixels.push(f32::from(is_ink) + (rng.f32() - 0.5) * 0.6);
        }
    }
    Ok([
        Array::new(&[count, 1, SIDE, SIDE], pixels)?,
        Array::new(&[count, 1], classes)?,
    ])
}

/// Trains, and gives the share of new images that are then classified rightly.
fn train(context: &Context) -> Result<f64> {
    let (mut rng, step) = (Rng::with_seed(0), context.build(&training_step()?)?);
    let tensors = |ports: &[milane::Port]| {
        ports
            .iter()
            .map(|port| step.tensor_for(port))
            .collect::<Result<Vec<_>>>()
    };
    let graph = step.graph();
    let (inputs, loss, states) = (
        tensors(graph.inputs())?,
        tensors(graph.outputs())?,
        tensors(graph.states())?,
    );
    let states: Vec<&Tensor> = states.iter().collect();
    for (tensor, (_, shape)) in states
        .iter()
        .zip(WEIGHTS)
        .filter(|(_, (_, shape))| shape.len() > 1)
    {
        let bound = (6.0 / shape[1..].iter().product::<usize>() as f32).sqrt();
        let values = (0..tensor.capacity()).map(|_| (rng.f32() * 2.0 - 1.0) * bound);
        tensor.write(&values.collect::<Vec<_>>())?;
    }

    for number in 0..=STEPS {
        for (tensor, data) in inputs.iter().zip(draw(&mut rng, BATCH)?) {
            tensor.write_array(&data)?;
        }
        step.dispatch(&[&inputs[0], &inputs[1]], &[&loss[0]], &states)?;
        if number % 50 == 0 {
            println!("step {number:3}  loss {:.4}", loss[0].read::<f32>()?[0]);
        }
    }

    let count = 500;
    let [images, labels] = draw(&mut rng, count)?;
    let (images, classes) = (
        context.constant_tensor(&images)?,
        context.tensor(Type::i32([count]))?,
    );
    let inputs = [&[&images], &states[..WEIGHTS.len()]].concat();
    context
        .build(&classification(count)?)?
        .dispatch(&inputs, &[&classes], &[])?;
    let pairs = classes
        .read::<i32>()?
        .into_iter()
        .zip(labels.values::<i32>()?);
    Ok(pairs.filter(|(class, label)| class == *label).count() as f64 / count as f64)
}

fn main() -> Result<()> {
    let accuracy = train(&Context::new(Options::default())?)?;
    println!("accuracy on new images: {:.1}%", accuracy * 100.0);
    Ok(())
}

#[test]
fn it_learns() -> Result<()> {
    assert!(train(&Context::new(milane::Device::Cpu)?)? > 0.95);
    Ok(())
}
