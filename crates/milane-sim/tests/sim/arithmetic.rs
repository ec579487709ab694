//! Programs that run, and go wrong in the published ways.

use milane_apple::Chip::{self, M1, M2, M3, M4, M5};
use milane_mil::{DType, Op, Tensor, Type, Window};
use milane_sim::{Ane, Rule};

use crate::support::*;

const INFINITY: f32 = f32::INFINITY;

fn dot(ane: &Ane, a: &[f32], b: &[f32]) -> f32 {
    let shape = [1, 1, 1, a.len()];
    let text = text(&[&shape, &shape], |b, x| b.matmul(x[0], x[1], false, true));
    run(
        ane,
        &text,
        &[surface(a, a.len()), surface(b, a.len())],
        [1, 1],
    )
    .unwrap()[0]
}

#[test]
fn every_op_rounds_to_fp16() {
    let sum = apply(&engine(M4, &[]), &[2048.0, 60000.0], |b, x| {
        let more = b.add(x, 1.0)?;
        let twice = b.mul(more, 2.0)?;
        b.mul(twice, 0.5)
    });
    assert_eq!(sum, [2048.0, INFINITY]);
}

#[test]
fn subnormal_products_are_dropped_before_the_m5() {
    let (small, least) = ([1.0 / 256.0; 64], [1.0 / 128.0; 64]);
    for chip in Chip::ALL {
        let ane = engine(chip, &[]);
        assert_eq!(
            dot(&ane, &small, &least),
            if chip == M5 { 1.0 / 512.0 } else { 0.0 },
            "{chip}"
        );
        assert_eq!(dot(&ane, &least, &least), 1.0 / 256.0, "{chip}");
    }
    assert_eq!(dot(&engine(M5, &[Rule::DropProducts]), &small, &least), 0.0);
}

#[test]
fn a_partial_sum_overflows_at_32768_to_zero_on_the_m3() {
    let (rising, level) = (
        [16384.0, 16384.0, -16384.0, 0.0],
        [16384.0, -16384.0, 16384.0, 0.0],
    );
    for chip in Chip::ALL {
        let ane = engine(chip, &[]);
        assert_eq!(dot(&ane, &level, &[1.0; 4]), 16384.0, "{chip}");
        assert_eq!(
            dot(&ane, &rising, &[1.0; 4]),
            if chip == M3 { 0.0 } else { INFINITY },
            "{chip}"
        );
        assert_eq!(ane.statistics().overflows, 1);
    }
    assert_eq!(
        dot(&engine(M4, &[Rule::OverflowToZero]), &rising, &[1.0; 4]),
        0.0
    );
}

#[test]
fn sums_are_wide_unless_disputed() {
    assert_eq!(dot(&engine(M4, &[]), &[1.0; 4096], &[1.0; 4096]), 4096.0);
    assert_eq!(
        dot(&engine(M4, &[Rule::HalfSums]), &[1.0; 4096], &[1.0; 4096]),
        2048.0
    );
}

#[test]
fn element_wise_ops_keep_subnormals_unless_disputed() {
    let shrink = |rules| apply(&engine(M4, rules), &[1.0 / 1024.0], |b, x| b.mul(x, x));
    assert_eq!(shrink(&[]), [1.0 / 1048576.0]);
    assert_eq!(shrink(&[Rule::FlushSubnormals]), [0.0]);
}

#[test]
fn no_nan_comes_out() {
    let ane = engine(M1, &[]);
    assert_eq!(apply(&ane, &[f32::NAN], |b, x| b.add(x, 1.0)), [INFINITY]);
    assert_eq!(apply(&ane, &[INFINITY], |b, x| b.sub(x, x)), [0.0]);
    assert_eq!(apply(&ane, &[INFINITY], |b, x| b.mul(x, 0.0)), [0.0]);
    assert_eq!(dot(&ane, &[INFINITY, 2.0], &[0.0, 3.0]), 6.0);
}

#[test]
fn a_slice_with_a_width_offset_overflows_through_the_m3() {
    let slice = |chip, start| {
        let text = text(&[&[1, 1, 1, 4]], |b, x| b.slice_axis(x[0], 3, start, 2));
        run(
            &engine(chip, &[]),
            &text,
            &[surface(&[5000.0, 100.0, 4094.0, 4096.0], 4)],
            [1, 2],
        )
        .unwrap()
    };
    for chip in [M1, M2, M3] {
        assert_eq!(slice(chip, 0), [5000.0, 100.0]);
        assert_eq!(slice(chip, 2), [4094.0, INFINITY]);
    }
    assert_eq!(slice(M4, 2), [4094.0, 4096.0]);
    assert_eq!((slice(M3, 1)[0], slice(M1, 1)[0]), (98.0, 100.0));
}

#[test]
fn sigmoid_is_coarse_and_tanh_is_not() {
    let (ane, x) = (
        engine(M4, &[]),
        (0..512).map(|i| i as f32 / 32.0 - 8.0).collect::<Vec<_>>(),
    );
    let worst = |got: Vec<f32>, exact: fn(f32) -> f32| {
        got.iter()
            .zip(&x)
            .map(|(y, &x)| (y - exact(x)).abs())
            .fold(0.0, f32::max)
    };
    let sigmoid = worst(apply(&ane, &x, |b, x| b.sigmoid(x)), |x| {
        1.0 / (1.0 + (-x).exp())
    });
    assert!((0.0025..0.0035).contains(&sigmoid), "{sigmoid}");
    assert!(worst(apply(&ane, &x, |b, x| b.tanh(x)), f32::tanh) < 0.0005);
}

#[test]
fn fused_attention_ignores_its_mask() {
    let text = text(&[&[1, 1, 2, 1]], |b, x| {
        let mask = b.constant(Tensor::f16_from_f32([2, 2], &[0.0, -16384.0, 0.0, 0.0])?);
        let zeros = b.mul(x[0], 0.0)?;
        b.push(Op::Attention {
            query: zeros,
            key: zeros,
            value: x[0],
            attn_mask: Some(mask),
        })
    });
    assert_eq!(
        run(&engine(M4, &[]), &text, &[surface(&[2.0, 4.0], 1)], [2, 1]).unwrap(),
        [3.0, 3.0]
    );
}

#[test]
fn int8_weights_and_activations_are_quantized() {
    let text = text(&[&[1, 2, 1, 2]], |b, x| {
        let data = Tensor::from_values(Type::new(DType::I8, [2, 2, 1, 1]), [1.0, 2.0, -3.0, 4.0])?;
        let weight = b.affine_dequantize(data, Tensor::f16_from_f32([2], &[1.0, 0.5])?, 0)?;
        let y = b.conv(x[0], weight, None, Window::default())?;
        let y = b.quantize(y, 0.5)?;
        b.dequantize(y, 0.5)
    });
    let y = run(
        &engine(M4, &[]),
        &text,
        &[surface(&[1.1, 100.0, 2.0, 0.0], 2)],
        [2, 2],
    )
    .unwrap();
    assert_eq!(y, [5.0, 63.5, 2.5, -64.0]);
}

#[test]
fn dispatches_bytes_and_flops_are_counted() {
    let ane = engine(M4, &[]);
    let text = text(&[&[1, 1, 8, 20]], |b, x| {
        let weight = b.constant(Tensor::f16_from_f32([1, 1, 4, 8], &[1.0; 32])?);
        b.matmul(weight, x[0], false, false)
    });
    for _ in 0..2 {
        assert_eq!(
            run(&ane, &text, &[surface(&[1.0; 160], 20)], [4, 20]).unwrap(),
            [8.0; 80]
        );
    }
    let counts = ane.statistics();
    assert_eq!(
        (counts.compiles, counts.loaded, counts.dispatches),
        (1, 0, 2)
    );
    assert_eq!(
        (
            counts.input_bytes,
            counts.output_bytes,
            counts.constant_bytes
        ),
        (2 * 8 * 64, 2 * 4 * 64, 2 * 64)
    );
    assert_eq!(counts.flops, 2 * (2 * 4 * 8 * 20));
}
