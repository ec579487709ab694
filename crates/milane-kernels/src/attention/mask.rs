//! Which keys a query sees: mostly one range, outside which nothing is computed.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::Shape;
use crate::simd::{MAX_LANES, Vector};

/// Which keys each query sees.
#[derive(Clone, Copy, Debug, Default)]
pub struct Mask<'a> {
    /// Whether a query sees only the keys up to its position.
    pub causal: bool,
    /// `[batch, tokens]`: each query's position. Without it the queries are the last keys.
    pub positions: Option<&'a [i32]>,
    /// `[batch, tokens]`, with as many keys as tokens: a query sees only keys of its own id.
    pub segments: Option<&'a [i32]>,
    /// Added to the scores.
    pub bias: Option<Bias<'a>>,
}

/// A tensor `[batch, heads, tokens, keys]` whose last axis is contiguous.
#[derive(Clone, Copy, Debug)]
pub struct Bias<'a> {
    /// The elements, from the first on.
    pub values: &'a [f32],
    /// The strides of the first three axes; 0 repeats.
    pub strides: [usize; 3],
}

/// The range of keys outside which a query sees none.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Sight {
    start: usize,
    end: usize,
    /// Not 0 if keys of other segments lie within it.
    has_gaps: usize,
}

impl Sight {
    /// The key that it sees, if there is just one.
    #[inline(always)]
    pub fn only_key(&self) -> Option<usize> {
        (self.start + 1 == self.end).then_some(self.start)
    }
}

/// The part of `keys` in which any of these queries sees something, counted from `keys.start`.
#[inline(always)]
pub(super) fn span(sights: &[Sight], keys: &Range<usize>) -> Option<Range<usize>> {
    let (mut start, mut end) = (usize::MAX, 0);
    for sight in sights {
        if sight.start.max(keys.start) < sight.end.min(keys.end) {
            (start, end) = (start.min(sight.start), end.max(sight.end));
        }
    }
    (start < end).then(|| start.max(keys.start) - keys.start..end.min(keys.end) - keys.start)
}

/// One query of one head.
#[derive(Clone, Copy)]
pub(super) struct Query {
    pub batch: usize,
    pub head: usize,
    pub token: usize,
}

const LANE_NUMBERS: [f32; MAX_LANES] = [
    0., 1., 2., 3., 4., 5., 6., 7., 8., 9., 10., 11., 12., 13., 14., 15.,
];

impl Mask<'_> {
    /// Fills `sights[batch, tokens]`.
    pub(super) fn survey(&self, shape: &Shape, sights: &mut [Sight]) {
        let Shape { tokens, keys, .. } = *shape;
        sights.fill(Sight {
            start: 0,
            end: keys,
            has_gaps: 0,
        });
        let lines = self.segments.into_iter().flat_map(|ids| ids.chunks(tokens));
        for (ids, sights) in lines.zip(sights.chunks_mut(tokens)) {
            let mut at = 0;
            for run in ids.chunk_by(|a, b| a == b) {
                let (id, after) = (&run[0], at + run.len());
                let has_gaps = ids[..at].contains(id) || ids[after..].contains(id);
                let (start, end) = if has_gaps { (0, keys) } else { (at, after) };
                sights[at..after].fill(Sight {
                    start,
                    end,
                    has_gaps: has_gaps.into(),
                });
                at = after;
            }
        }
        if self.causal {
            for (index, sight) in sights.iter_mut().enumerate() {
                sight.end = sight.end.min(match self.positions {
                    Some(positions) => usize::try_from(positions[index]).map_or(0, |last| last + 1),
                    None => (index % tokens + 1 + keys).saturating_sub(tokens),
                });
            }
        }
    }

    /// Adds the bias to a query's scores for the keys from `first` on, and makes those that it
    /// does not see -∞, whatever they held. There are whole vectors of them.
    #[inline(always)]
    pub(super) fn apply<V: Vector>(
        &self,
        shape: &Shape,
        query: Query,
        sight: &Sight,
        first: usize,
        scores: &mut [f32],
    ) {
        let (len, hidden) = (scores.len(), V::splat(f32::NEG_INFINITY));
        let start = sight.start.saturating_sub(first).min(len);
        let end = sight.end.saturating_sub(first).min(len);
        if let Some(Bias { values, strides }) = self.bias {
            let row = query.batch * strides[0] + query.head * strides[1] + query.token * strides[2];
            let bias = &values[row..][..shape.keys][first..];
            for (scores, bias) in scores.chunks_exact_mut(V::LANES).zip(bias.chunks(V::LANES)) {
                (V::load(scores) + V::load_or(bias, 0.0)).store(scores);
            }
        }
        if let Some(ids) = self.segments.filter(|_| sight.has_gaps != 0) {
            let ids = &ids[query.batch * shape.tokens..][..shape.tokens];
            for (score, id) in scores.iter_mut().zip(&ids[first..]) {
                *score = if *id == ids[query.token] {
                    *score
                } else {
                    f32::NEG_INFINITY
                };
            }
        }
        let lanes = V::load(&LANE_NUMBERS);
        let mut at = 0;
        while at < start {
            let is_before = lanes.lt(V::splat((start - at) as i32 as f32));
            V::select(is_before, hidden, V::load(&scores[at..])).store(&mut scores[at..]);
            at += V::LANES;
        }
        let mut at = end - end % V::LANES;
        while at < len {
            let is_seen = lanes.lt(V::splat((end as i32 - at as i32) as f32));
            V::select(is_seen, V::load(&scores[at..]), hidden).store(&mut scores[at..]);
            at += V::LANES;
        }
    }
}
