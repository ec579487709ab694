//! Numbers on their way into and out of tensors, and through `cast`.

use milane::{Array, Builder, DataType, Element, Result, Type, bf16, f16};

use crate::context::{assert_refused, cpu};

fn cast_to_f16<T: Element>(values: Vec<T>) -> Result<Vec<u16>> {
    let (builder, x) = (Builder::new(), Array::new(&[values.len()], values)?);
    let graph = builder.build([(
        "y",
        builder.input("x", x.ty().clone())?.cast(DataType::F16)?,
    )])?;
    let y = cpu().build(&graph)?.compute(&[("x", &x)])?;
    Ok(bytemuck::cast_slice(y[0].values::<f16>()?).to_vec())
}

#[test]
fn every_float16_and_every_tie_between_two_rounds_to_even() -> Result<()> {
    let (mut values, mut expected) = (Vec::new(), Vec::new());
    for bits in (0..f16::MAX.to_bits()).flat_map(|bits| [bits, bits | 0x8000]) {
        let [low, high] = [bits, bits + 1].map(|bits| f16::from_bits(bits).to_f32());
        let tie = (low + high) / 2.0;
        values.extend([
            low,
            f32::from_bits(tie.to_bits() - 1),
            tie,
            f32::from_bits(tie.to_bits() + 1),
        ]);
        expected.extend([bits, bits, bits + bits % 2, bits + 1]);
    }
    let tensor = cpu().tensor(Type::new(DataType::F16, [values.len()]))?;
    tensor.write(&values)?;
    assert!(bytemuck::cast_slice::<f16, u16>(&tensor.read()?) == expected);
    assert!(cast_to_f16(values)? == expected);
    Ok(())
}

#[test]
fn integers_round_to_even_and_overflow_to_infinity() -> Result<()> {
    let expected = [2048.0, 2052.0, 65504.0, f32::INFINITY, f32::NEG_INFINITY]
        .map(|value| f16::from_f32(value).to_bits());
    assert_eq!(
        cast_to_f16(vec![2049i64, 2051, 65519, 65520, i64::MIN])?,
        expected
    );
    Ok(())
}

#[test]
fn a_copy_keeps_every_bit_of_a_nan() -> Result<()> {
    fn check<T: Element>(values: [T; 4]) -> Result<()> {
        let (builder, x) = (Builder::new(), Array::new(&[2, 2], values.to_vec())?);
        let graph =
            builder.build([("y", builder.input("x", x.ty().clone())?.transpose([1, 0])?)])?;
        let y = cpu().build(&graph)?.compute(&[("x", &x)])?;
        assert_eq!(
            y[0].bytes()[..],
            *bytemuck::cast_slice::<T, u8>(&[0, 2, 1, 3].map(|at| values[at]))
        );
        Ok(())
    }
    check([0x7f80_0001, 0xffc1_2345, 0x8000_0000, 1].map(f32::from_bits))?;
    check([0x7c01, 0xfe55, 0x8000, 1].map(f16::from_bits))?;
    check([0x7f81, 0xffc5, 0x8000, 1].map(bf16::from_bits))
}

#[test]
fn integers_and_floats_convert_only_through_cast() -> Result<()> {
    let tensor = cpu().tensor(Type::i32([1]))?;
    assert_refused(tensor.write(&[1f32]), "use cast");
    assert_refused(tensor.read::<i64>(), "use cast");
    Ok(())
}
