use half::{bf16, f16};

use super::{Element::*, *};
use crate::{Isa, Pool};

const ALL: [Element; 12] = [F64, F32, F16, Bf16, I64, U64, I32, U32, I8, U8, I4, U4];

fn converted<A: Number, B: Number>(values: &[A]) -> Vec<B> {
    let mut out = vec![B::zeroed(); values.len()];
    convert_slice(values, &mut out);
    out
}

#[test]
fn every_half_survives_a_trip_and_every_tie_goes_to_even() {
    let finite: Vec<f16> = (0..0x7c00)
        .flat_map(|bits| [bits, bits | 0x8000])
        .map(f16::from_bits)
        .collect();
    for isa in Isa::available() {
        isa.scope(|| {
            let wide: Vec<f32> = converted(&finite);
            assert_eq!(
                cast_slice::<f16, u16>(&converted(&wide)),
                cast_slice::<f16, u16>(&finite)
            );
            let ties: Vec<f32> = wide
                .windows(3)
                .map(|three| (three[0] + three[2]) / 2.0)
                .collect();
            assert!(
                converted::<_, f16>(&ties)
                    .iter()
                    .all(|x| x.to_bits() & 1 == 0),
                "{isa:?}"
            );
        });
    }
}

#[test]
fn wide_types_round_once() {
    // Each is just above a tie, and would land on the tie if it were rounded to f32 first.
    let above_tie = 1.0 + 2f64.powi(-11) + 2f64.powi(-40);
    assert_eq!(converted::<_, f16>(&[above_tie])[0].to_bits(), 0x3c01);
    assert_eq!(
        converted::<_, f16>(&[2f64.powi(-25) * (1.0 + 1e-12)])[0].to_bits(),
        1
    );
    assert_eq!(
        converted::<_, bf16>(&[(1_i64 << 60) + (1 << 52) + 1])[0].to_bits() & 1,
        1
    );
    let limits: Vec<f16> = converted(&[1e300, -1e-300, 65519.999999]);
    assert_eq!(cast_slice::<f16, u16>(&limits), [0x7c00, 0x8000, 0x7bff]);
}

#[test]
fn floats_saturate_and_integers_wrap() {
    let floats = [f32::NAN, f32::INFINITY, -3e9, 2_147_483_648.0, -1.9, 200.7];
    for isa in Isa::available() {
        isa.scope(|| {
            assert_eq!(converted::<_, i32>(&floats), floats.map(|x| x as i32));
            assert_eq!(converted::<_, i8>(&floats), floats.map(|x| x as i8));
            assert_eq!(converted::<_, u8>(&floats), floats.map(|x| x as u8));
        });
    }
    assert_eq!(
        converted::<_, u64>(&floats.map(f64::from)),
        floats.map(|x| x as u64)
    );
    assert_eq!(converted::<_, u8>(&[-1_i64, 257]), [255, 1]);
    assert_eq!(converted::<_, i64>(&[u32::MAX]), [i64::from(u32::MAX)]);
    let mut nibbles = [0; 2];
    convert(
        3,
        F32,
        cast_slice(&[-20.0_f32, 9.0, -1.5]),
        I4,
        &mut nibbles,
    );
    assert_eq!(nibbles, [0x78, 0x0f]);
}

#[test]
fn every_pair_of_types_keeps_small_integers_at_any_alignment() {
    let values: Vec<u8> = (0..BLOCK + 19).map(|i| (i * 5 % 8) as u8).collect();
    let count = values.len();
    for (from, to, skew) in ALL
        .into_iter()
        .flat_map(|a| ALL.into_iter().flat_map(move |b| [(a, b, 0), (a, b, 1)]))
    {
        let (mut first, mut second, mut back) = (
            vec![0; 8 * count + 1],
            vec![0; 8 * count + 1],
            vec![9; count],
        );
        convert(count, U8, &values, from, &mut first[skew..]);
        convert(count, from, &first[skew..], to, &mut second[skew..]);
        convert(count, to, &second[skew..], U8, &mut back);
        assert_eq!(back, values, "{from:?} to {to:?}");
    }
}

#[test]
fn rows_leave_their_padding_and_report_the_largest_magnitude() {
    let rows = Rows {
        count: 2,
        len: 3,
        source_stride: 12,
        target_stride: 8,
    };
    let mut source = [1.0, -7e4, 3.0, 4.0, 5.0, 6.0_f32];
    let mut target = [f16::ONE; 7];
    let mut run = |source: &[f32]| {
        convert_rows_measured(
            &Pool::new(2),
            rows,
            F32,
            cast_slice(source),
            F16,
            cast_slice_mut(&mut target),
        )
    };
    assert_eq!(run(&source), 7e4);
    source[0] = f32::NAN;
    assert!(run(&source).is_nan());
    assert_eq!(
        target.map(f16::to_f32)[1..],
        [f32::NEG_INFINITY, 3.0, 1.0, 4.0, 5.0, 6.0]
    );
}
