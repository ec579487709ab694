//! Convolutions with what they absorb agree with their nodes run one at a time.

use fastrand::Rng;
use milane_graph::ops::{Conv2d, FilterLayout, ImageLayout, Sliding};
use milane_graph::{Builder, Graph, Operand, Precision, Result, Type};

use crate::support::{check_with, cpu, random, random_data, step_names};

/// A convolution with a bias and a square filter, which keeps the image's size at stride 1.
fn conv<'b>(
    rng: &mut Rng,
    x: Operand<'b>,
    input_layout: ImageLayout,
    [outputs, groups, side, stride]: [usize; 4],
) -> Result<Operand<'b>> {
    let inputs = x.ty().sizes()[input_layout.axes()[1]] / groups;
    let mut constant = |shape: &[usize]| x.builder().constant(random(rng, &Type::f32(shape)));
    let sliding = Sliding {
        padding: [side / 2; 4],
        strides: [stride; 2],
        ..Sliding::default()
    };
    let options = Conv2d {
        sliding,
        groups,
        input_layout,
        filter_layout: FilterLayout::Oihw,
    };
    x.conv2d(
        constant(&[outputs, inputs, side, side])?,
        Some(constant(&[outputs])?),
        options,
    )
}

/// A first layer on three channels, then one of MobileNet's blocks.
fn inverted_residual(
    rng: &mut Rng,
    layout: ImageLayout,
    [images, side, wide, window, stride]: [usize; 5],
) -> Result<Graph> {
    let builder = Builder::new();
    let shape = if layout == ImageLayout::Nchw {
        [images, 3, side, side + 3]
    } else {
        [images, side, side + 3, 3]
    };
    let x = conv(
        rng,
        builder.input("x", Type::f32(shape))?,
        layout,
        [6, 1, 3, 1],
    )?
    .hard_swish()?;
    let y = conv(rng, x, layout, [wide, 1, 1, 1])?.clamp(0, 6)?;
    let y = conv(rng, y, layout, [wide, wide, window, stride])?.relu()?;
    let y = conv(rng, y, layout, [6, 1, 1, 1])?;
    builder.build([("y", if stride == 1 { (x + y)? } else { y })])
}

#[test]
fn a_depthwise_convolution_takes_its_input_from_the_cache() {
    let mut rng = Rng::with_seed(1);
    for (layout, sizes) in [
        (ImageLayout::Nchw, [1, 45, 70, 3, 1]),
        (ImageLayout::Nhwc, [2, 13, 9, 5, 2]),
        (ImageLayout::Nchw, [3, 2, 150, 7, 1]),
    ] {
        let graph = inverted_residual(&mut rng, layout, sizes).unwrap();
        let data = random_data(&mut rng, &graph);
        check_with(&graph, &data, Precision::F32, 1e-5);
        check_with(&graph, &data, Precision::Bf16, 2e-2);
        let mut steps = step_names(&cpu(Precision::F32), &graph);
        steps.retain(|name| !name.starts_with("rearrange"));
        assert!(
            steps.len() == 3 && steps[2].starts_with("conv2d pointwise and depthwise"),
            "{steps:?}"
        );
    }
}

#[test]
fn winograd_and_groups_agree_with_direct_sums() {
    let (mut rng, builder, layout) = (Rng::with_seed(2), Builder::new(), ImageLayout::Nchw);
    let x = builder.input("x", Type::f32([1, 32, 38, 41])).unwrap();
    let dense = (conv(&mut rng, x, layout, [32, 1, 3, 1]) + x)
        .unwrap()
        .relu()
        .unwrap();
    let graph = builder
        .build([("y", conv(&mut rng, dense, layout, [12, 4, 3, 1]).unwrap())])
        .unwrap();
    assert!(step_names(&cpu(Precision::F32), &graph).contains(&"conv2d Winograd 3x3/1".to_owned()));
    check_with(&graph, &random_data(&mut rng, &graph), Precision::F32, 1e-5);
}
