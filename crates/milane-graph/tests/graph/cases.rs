//! Small inputs on which other WebNN implementations have gone wrong.

use milane_graph::ops::{Conv2d, ConvTranspose2d, Triangular};
use milane_graph::{Array, Builder, DataType, Element, Error, Operand, Result, Type};

use crate::support::{CPU, Operands, compile, graph, numbers};

/// The result on one input, which must be the same with rewrites.
fn compute<T: Element>(
    shape: &[usize],
    values: &[T],
    op: impl for<'b> Fn(Operand<'b>) -> Result<Operand<'b>>,
) -> Array {
    let input = [Array::new(shape, values.to_vec()).unwrap()];
    let graph = graph(|b| op(b.input("x", input[0].ty().clone())?));
    let result = compile(&graph)(&input).remove(0);
    assert_eq!(compile(&graph.optimize(&*CPU).unwrap())(&input)[0], result);
    result
}

fn array<T: Element>(shape: &[usize], values: &[T]) -> Array {
    Array::new(shape, values.to_vec()).unwrap()
}

#[test]
fn gather_counts_from_the_end_and_clamps() {
    let gather = |shape: &[usize], indices: &[i32]| {
        compute(&[3], &[10f32, 20.0, 30.0], |x| {
            x.relu()?.gather(x.builder().values(shape, indices), 0)
        })
    };
    assert_eq!(gather(&[2], &[-1, 7]), array(&[2], &[30f32, 30.0]));
    assert_eq!(gather(&[], &[1]), array(&[], &[20f32]));
    assert_eq!(
        [gather(&[], &[i32::MIN]), gather(&[], &[i32::MAX])],
        [10f32, 30.0].map(|x| array(&[], &[x]))
    );
}

#[test]
fn every_index_is_clamped_whatever_its_type() {
    fn check<T: Element>(low: T, high: T) {
        let with = |op: for<'b> fn(Operand<'b>, Operand<'b>) -> Result<Operand<'b>>| {
            numbers(&compute(&[2], &[low, high], |indices| {
                op(indices.builder().values(&[3], &[1f32, 2.0, 3.0]), indices)
            }))
        };
        assert_eq!(with(|x, indices| x.gather(indices, 0)), [1.0, 3.0]);
        assert_eq!(with(|x, indices| x.gather_elements(indices, 0)), [1.0, 3.0]);
        assert_eq!(
            with(|x, indices| x.gather_nd(indices.reshape([2, 1])?)),
            [1.0, 3.0]
        );
        assert_eq!(
            with(|x, indices| x.scatter_elements(
                indices,
                x.builder().values(&[2], &[8f32, 9.0]),
                0
            )),
            [8.0, 2.0, 9.0]
        );
        assert_eq!(
            with(|x, indices| x.scatter_nd(
                indices.reshape([2, 1])?,
                x.builder().values(&[2], &[8f32, 9.0])
            )),
            [8.0, 2.0, 9.0]
        );
    }
    check(i32::MIN, i32::MAX);
    check(-4, 3);
    check(0, u32::MAX);
    check(i64::MIN, i64::MAX);
    check(-(1i64 << 32) + 1, (1 << 32) + 1);
}

#[test]
fn scalars_and_empty_lists_of_axes() {
    let values = [1f32, 2.0, 3.0, 4.0, 5.0, 6.0];
    assert_eq!(
        compute(&[2, 3], &values, |x| x.reduce_sum(x.axes(), false)),
        array(&[], &[21f32])
    );
    assert_eq!(
        compute(&[2, 3], &values, |x| x.reduce_sum([], false)),
        array(&[2, 3], &values)
    );
    assert_eq!(compute(&[], &[2f32], |x| -x), array(&[], &[-2f32]));
}

#[test]
fn values_pass_exactly() {
    let above = Triangular {
        upper: true,
        diagonal: 1,
    };
    let matrix = [f32::NAN, 2.0, f32::INFINITY, 4.0];
    assert_eq!(
        compute(&[2, 2], &matrix, |x| x.triangular(above)),
        array(&[2, 2], &[0f32, 2.0, 0.0, 0.0])
    );
    assert_eq!(
        compute(&[1], &[-16_777_217], |x| x.abs()),
        array(&[1], &[16_777_217])
    );
    assert_eq!(
        compute(&[1], &[1i64 << 53], |x| x + 1.0),
        array(&[1], &[(1i64 << 53) + 1])
    );
}

#[test]
fn rank_8_is_the_limit() {
    let values: Vec<i32> = (0..256).collect();
    let reversed_bits: Vec<i32> = (0..=255u8)
        .map(|index| index.reverse_bits().into())
        .collect();
    assert_eq!(
        compute(&[2; 8], &values, |x| x.transpose(x.axes().rev())),
        array(&[2; 8], &reversed_bits)
    );
    assert!(Builder::new().input("x", Type::f32([1; 9])).is_err());
}

fn message<T: std::fmt::Debug>(result: Result<T>) -> String {
    match result {
        Err(Error::Type(message)) => message,
        other => panic!("{other:?} is no type error"),
    }
}

#[test]
fn a_refusal_names_the_op_the_label_and_the_shapes() {
    let (builder, other) = (Builder::new(), Builder::new());
    let (x, filter) = (builder.floats(&[1, 3, 8, 8]), builder.floats(&[4, 2, 3, 3]));
    assert_eq!(
        message(builder.labeled("stem", || x.conv2d(filter, None, Conv2d::default()))),
        "conv2d [stem]: 1 groups of 2 channels do not make 3 (given float32[1, 3, 8, 8], float32[4, 2, 3, 3])"
    );
    assert!(
        message(x + builder.scalar(DataType::I32, 1))
            .starts_with("add: the data types float32 and int32 differ")
    );
    assert!(
        message(x + other.floats(&[1])).starts_with("add: an operand comes from another builder")
    );
    assert!(message(builder.labeled("\u{1b}[2J\u{202e}", || x.softmax(4))).is_ascii());
}

#[test]
fn channels_that_form_no_groups_are_refused_by_build() {
    let builder = Builder::new();
    let options = ConvTranspose2d {
        groups: 3,
        ..ConvTranspose2d::default()
    };
    let y = builder
        .floats(&[1, 1, 5, 5])
        .conv_transpose2d(builder.floats(&[1, 1, 3, 3]), None, options)
        .unwrap();
    assert_eq!(
        message(builder.build([("y", y)])),
        "build: convTranspose2d: 1 channels do not form 3 groups"
    );
}

#[test]
fn outputs_may_repeat_an_operand_or_an_input_name() {
    let builder = Builder::new();
    let x = builder.input("x", Type::f32([1])).unwrap();
    let y = x.relu().unwrap();
    let graph = builder
        .build([("x", y), ("again", y), ("same", x)])
        .unwrap()
        .optimize(&*CPU)
        .unwrap();
    assert_eq!(
        compile(&graph)(&[array(&[1], &[-1f32])]),
        [0f32, 0.0, -1.0].map(|value| array(&[1], &[value]))
    );
}

#[test]
fn misaligned_data_is_copied_whatever_its_size() {
    for count in [3, 600_000] {
        let values: Vec<u32> = (0..count).collect();
        let bytes = bytes::Bytes::from([&[0], bytemuck::cast_slice::<u32, u8>(&values)].concat());
        let array = Array::from_bytes(Type::new(DataType::U32, [values.len()]), bytes.slice(1..));
        assert!(array.unwrap().values::<u32>().unwrap() == values);
    }
}
