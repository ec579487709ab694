//! Dimensions: fixed sizes, named and bounded ones, and arithmetic on them.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// The size that each named dimension has in one dispatch.
pub type Sizes = BTreeMap<String, usize>;

/// The length of an axis: a number, or an expression in named dimensions.
///
/// Expressions are kept as sorted polynomials, so `batch * 12 / 4` equals `3 * batch`.
/// Arithmetic saturates; a type with a saturated size is then refused as too large.
#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Dim(Form);

#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(untagged)]
enum Form {
    Fixed(i64),
    Sum(Arc<[Term]>),
}

/// A product of factors, and its coefficient.
type Term = (Vec<Factor>, i64);

#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Factor {
    Named { name: Arc<str>, max: u32 },
    Quotient(Dim, Dim),
    Least(Dim, Dim),
}

impl Dim {
    /// A dimension that takes any size from 0 to `max`, the same everywhere in one dispatch.
    pub fn named(name: &str, max: usize) -> Self {
        let max = u32::try_from(max).unwrap_or(u32::MAX);
        Factor::Named {
            name: name.into(),
            max,
        }
        .into()
    }

    /// The value, if it depends on no name. Intermediate results may be negative.
    pub fn value(&self) -> Option<i64> {
        match self.0 {
            Form::Fixed(value) => Some(value),
            Form::Sum(_) => None,
        }
    }

    /// The size, if it is fixed and not negative.
    pub fn fixed(&self) -> Option<usize> {
        self.value().and_then(|value| value.try_into().ok())
    }

    /// The name, if this is one named dimension and nothing more.
    pub fn name(&self) -> Option<&str> {
        match &self.0 {
            Form::Sum(terms) => match &terms[..] {
                [(factors, 1)] => match &factors[..] {
                    [Factor::Named { name, .. }] => Some(name),
                    _ => None,
                },
                _ => None,
            },
            Form::Fixed(_) => None,
        }
    }

    /// An upper bound; the size itself when fixed.
    pub fn bound(&self) -> usize {
        self.range().1.try_into().unwrap_or(0)
    }

    /// Bounds on the least and greatest value.
    pub fn range(&self) -> (i64, i64) {
        let terms = match &self.0 {
            Form::Fixed(value) => return (*value, *value),
            Form::Sum(terms) => terms,
        };
        terms
            .iter()
            .fold((0, 0), |(low, high): (i64, i64), (factors, coefficient)| {
                let ranges = factors.iter().map(Factor::range);
                let term = ranges.fold((*coefficient, *coefficient), multiply_ranges);
                (low.saturating_add(term.0), high.saturating_add(term.1))
            })
    }

    /// Whether `self <= other` for some sizes. What is left open is checked again at dispatch.
    pub fn may_be_at_most(&self, other: impl Into<Self>) -> bool {
        (other.into() - self).range().1 >= 0
    }

    /// The lesser of two dimensions.
    pub fn least(&self, other: impl Into<Self>) -> Self {
        let other = other.into();
        match (self - &other).range() {
            (_, ..=0) => self.clone(),
            (0.., _) => other,
            _ => Factor::Least(self.clone(), other).into(),
        }
    }

    /// The greater of two dimensions.
    pub fn greatest(&self, other: impl Into<Self>) -> Self {
        let other = other.into();
        self + &other - self.least(other)
    }

    /// Division that rounds up.
    pub fn div_ceil(&self, divisor: usize) -> Self {
        (self + divisor - 1) / divisor
    }

    /// The product of some dimensions.
    pub fn product<'a>(dims: impl IntoIterator<Item = &'a Self>) -> Self {
        dims.into_iter()
            .fold(1.into(), |product, dim| product * dim)
    }

    /// Replaces the names that `sizes` gives.
    pub fn bind(&self, sizes: &Sizes) -> Self {
        let Form::Sum(terms) = &self.0 else {
            return self.clone();
        };
        terms.iter().fold(0.into(), |sum, (factors, coefficient)| {
            let bound = factors.iter().map(|factor| factor.bind(sizes));
            sum + bound.fold(Self::from(*coefficient), |product, factor| product * factor)
        })
    }

    /// Calls `visit` with each name in the expression, and its bound.
    pub fn visit_names(&self, visit: &mut dyn FnMut(&str, usize)) {
        let Form::Sum(terms) = &self.0 else { return };
        for factor in terms.iter().flat_map(|(factors, _)| factors) {
            match factor {
                Factor::Named { name, max } => visit(name, *max as usize),
                Factor::Quotient(a, b) | Factor::Least(a, b) => {
                    a.visit_names(visit);
                    b.visit_names(visit);
                }
            }
        }
    }

    fn terms(&self) -> Vec<Term> {
        match &self.0 {
            Form::Fixed(value) => vec![(Vec::new(), *value)],
            Form::Sum(terms) => terms.to_vec(),
        }
    }

    fn from_terms(terms: impl IntoIterator<Item = Term>) -> Self {
        let mut sum = BTreeMap::<Vec<Factor>, i64>::new();
        for (mut factors, coefficient) in terms {
            factors.sort();
            let total = sum.entry(factors).or_default();
            *total = total.saturating_add(coefficient);
        }
        sum.retain(|_, coefficient| *coefficient != 0);
        match sum.last_key_value() {
            None => 0.into(),
            Some((factors, value)) if factors.is_empty() => (*value).into(),
            Some(_) => Self(Form::Sum(sum.into_iter().collect())),
        }
    }

    fn plus(&self, other: &Self) -> Self {
        match (self.value(), other.value()) {
            (Some(a), Some(b)) => a.saturating_add(b).into(),
            _ => Self::from_terms([self.terms(), other.terms()].concat()),
        }
    }

    fn minus(&self, other: &Self) -> Self {
        self.plus(&other.times(&Self::from(-1)))
    }

    fn times(&self, other: &Self) -> Self {
        if let (Some(a), Some(b)) = (self.value(), other.value()) {
            return a.saturating_mul(b).into();
        }
        let right = other.terms();
        Self::from_terms(self.terms().iter().flat_map(|(a, m)| {
            right
                .iter()
                .map(move |(b, n)| ([&a[..], b].concat(), m.saturating_mul(*n)))
        }))
    }

    /// Rounds down. Division by zero gives zero: it arises only for empty tensors.
    fn over(&self, divisor: &Self) -> Self {
        match (self.value(), divisor.value()) {
            (_, Some(0)) => return 0.into(),
            (Some(a), Some(b)) => return floor_div(a, b).into(),
            _ if self == divisor => return 1.into(),
            _ => {}
        }
        let [divisor_term] = &divisor.terms()[..] else {
            return Factor::Quotient(self.clone(), divisor.clone()).into();
        };
        // floor((whole * d + rest) / d) = whole + floor(rest / d)
        let (mut whole, mut rest) = (Vec::new(), Vec::new());
        for term in self.terms() {
            match divide_term(&term, divisor_term) {
                Some(quotient) => whole.push(quotient),
                None => rest.push(term),
            }
        }
        let rest = Self::from_terms(rest);
        Self::from_terms(whole)
            + match (rest.value(), divisor.value()) {
                (Some(0), _) => 0.into(),
                (Some(a), Some(b)) => floor_div(a, b).into(),
                _ => Self::from(Factor::Quotient(rest, divisor.clone())),
            }
    }
}

fn floor_div(a: i64, b: i64) -> i64 {
    let (a, b) = if b < 0 {
        (a.saturating_neg(), b.saturating_neg())
    } else {
        (a, b)
    };
    a.div_euclid(b)
}

fn divide_term((factors, coefficient): &Term, (divisors, divisor): &Term) -> Option<Term> {
    let mut left = factors.clone();
    for factor in divisors {
        left.remove(left.iter().position(|candidate| candidate == factor)?);
    }
    (coefficient.checked_rem(*divisor)? == 0).then(|| (left, coefficient / divisor))
}

fn multiply_ranges(a: (i64, i64), b: (i64, i64)) -> (i64, i64) {
    let corners = [(a.0, b.0), (a.0, b.1), (a.1, b.0), (a.1, b.1)];
    corners
        .map(|(x, y)| x.saturating_mul(y))
        .into_iter()
        .fold((i64::MAX, i64::MIN), |(low, high), x| {
            (low.min(x), high.max(x))
        })
}

impl Factor {
    fn range(&self) -> (i64, i64) {
        match self {
            Self::Named { max, .. } => (0, i64::from(*max)),
            Self::Quotient(a, b) => match (a.range(), b.value()) {
                ((low, high), Some(b @ 1..)) => (floor_div(low, b), floor_div(high, b)),
                ((low, high), _) => (low.min(0), high.max(0)),
            },
            Self::Least(a, b) => {
                let (a, b) = (a.range(), b.range());
                (a.0.min(b.0), a.1.min(b.1))
            }
        }
    }

    fn bind(&self, sizes: &Sizes) -> Dim {
        match self {
            Self::Named { name, .. } => sizes
                .get(&**name)
                .map_or_else(|| self.clone().into(), Dim::from),
            Self::Quotient(a, b) => a.bind(sizes) / b.bind(sizes),
            Self::Least(a, b) => a.bind(sizes).least(b.bind(sizes)),
        }
    }
}

impl From<Factor> for Dim {
    fn from(factor: Factor) -> Self {
        Self(Form::Sum([(vec![factor], 1)].into()))
    }
}

impl From<i64> for Dim {
    fn from(value: i64) -> Self {
        Self(Form::Fixed(value))
    }
}

impl From<i32> for Dim {
    fn from(value: i32) -> Self {
        i64::from(value).into()
    }
}

impl From<usize> for Dim {
    fn from(value: usize) -> Self {
        i64::try_from(value).unwrap_or(i64::MAX).into()
    }
}

impl<T: Clone + Into<Dim>> From<&T> for Dim {
    fn from(value: &T) -> Self {
        value.clone().into()
    }
}

impl PartialEq<usize> for Dim {
    fn eq(&self, size: &usize) -> bool {
        self.fixed() == Some(*size)
    }
}

macro_rules! operators {
    ($($operator:ident::$method:ident => $inner:ident),*) => {$(
        impl<T: Into<Dim>> std::ops::$operator<T> for &Dim {
            type Output = Dim;
            fn $method(self, other: T) -> Dim { self.$inner(&other.into()) }
        }
        impl<T: Into<Dim>> std::ops::$operator<T> for Dim {
            type Output = Dim;
            fn $method(self, other: T) -> Dim { self.$inner(&other.into()) }
        }
    )*};
}
operators!(Add::add => plus, Sub::sub => minus, Mul::mul => times, Div::div => over);

impl fmt::Display for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let terms = self
            .terms()
            .into_iter()
            .rev()
            .map(|(factors, coefficient)| {
                let number =
                    (coefficient != 1 || factors.is_empty()).then(|| coefficient.to_string());
                let names = factors.iter().map(|factor| match factor {
                    Factor::Named { name, .. } => name.escape_debug().to_string(),
                    Factor::Quotient(a, b) => format!("floor(({a})/({b}))"),
                    Factor::Least(a, b) => format!("min({a}, {b})"),
                });
                number
                    .into_iter()
                    .chain(names)
                    .collect::<Vec<_>>()
                    .join("*")
            });
        f.write_str(&terms.collect::<Vec<_>>().join(" + "))
    }
}

impl fmt::Debug for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equal_expressions_compare_equal() {
        let (batch, seq) = (Dim::named("batch", 8), Dim::named("seq", 512));
        assert_eq!(&batch * &seq * 384 / (&seq * 12), &batch * 32);
        assert_eq!((&seq + 1) * (&seq - 1), &seq * &seq - 1);
        assert_eq!(seq.least(512), seq);
        assert_eq!((&seq * 2 + 1) / 2, seq);
    }

    #[test]
    fn binding_and_bounds_agree_with_integer_arithmetic() {
        let n = Dim::named("n", 40);
        let dim = ((&n - 7) / 3 + 5).least(&n * 2) * n.greatest(4);
        for size in 0..=40i64 {
            let expected = ((size - 7).div_euclid(3) + 5).min(size * 2) * size.max(4);
            let sizes = Sizes::from([("n".into(), size as usize)]);
            assert_eq!(dim.bind(&sizes).value(), Some(expected));
            assert!((dim.range().0..=dim.range().1).contains(&expected));
        }
    }
}
