//! Views of at most five axes, which is all that Core ML takes, for tensors of any rank.

/// The most axes that a value may have.
pub(super) const MAX_RANK: usize = 5;

/// `shape` itself if Core ML takes it. A scalar becomes `[1]`, and surplus leading axes are joined.
pub(super) fn legal(shape: &[usize]) -> Vec<usize> {
    let (joined, rest) = shape.split_at((shape.len() + 1).saturating_sub(MAX_RANK));
    match joined {
        [] if !rest.is_empty() => rest.into(),
        _ => [&[joined.iter().product()], rest].concat(),
    }
}

/// The number of elements before `axis`, along it and after it.
pub(super) fn around(shape: &[usize], axis: usize) -> [usize; 3] {
    let count = |axes: &[usize]| axes.iter().product();
    [
        count(&shape[..axis]),
        shape[axis],
        count(&shape[axis + 1..]),
    ]
}

/// A view for an op along `axis` alone, and where that axis then is.
pub(super) fn along(shape: &[usize], axis: usize) -> (Vec<usize>, usize) {
    if shape.len() <= MAX_RANK {
        (shape.into(), axis)
    } else {
        (around(shape, axis).into(), 1)
    }
}

/// `shape` with leading axes of 1, up to `rank`.
pub(super) fn raised(shape: &[usize], rank: usize) -> Vec<usize> {
    [&vec![1; rank - shape.len()], shape].concat()
}

/// Drops axes of 1, and joins neighbours with equal tags, which an op treats alike.
pub(super) fn fold<T: PartialEq>(axes: impl Iterator<Item = (usize, T)>) -> Vec<(usize, T)> {
    let mut folded: Vec<(usize, T)> = Vec::new();
    for (length, tag) in axes.filter(|&(length, _)| length > 1) {
        match folded.last_mut() {
            Some((joined, last)) if *last == tag => *joined *= length,
            _ => folded.push((length, tag)),
        }
    }
    folded
}

/// Views of `shapes` that broadcast as they do to `result`, in at most `limit` axes.
pub(super) fn broadcast_views(
    shapes: &[Vec<usize>],
    result: &[usize],
    limit: usize,
) -> Option<Vec<Vec<usize>>> {
    if result.len() <= limit {
        return Some(shapes.into());
    }
    let shapes: Vec<_> = shapes.iter().map(|s| raised(s, result.len())).collect();
    let spans = |axis: usize| shapes.iter().map(|s| s[axis] > 1).collect::<Vec<_>>();
    let axes = fold((0..result.len()).map(|axis| (result[axis], spans(axis))));
    let view = |operand: usize| {
        let length =
            |(length, spans): &(usize, Vec<bool>)| if spans[operand] { *length } else { 1 };
        axes.iter().map(length).collect()
    };
    (axes.len() <= limit).then(|| (0..shapes.len()).map(view).collect())
}
