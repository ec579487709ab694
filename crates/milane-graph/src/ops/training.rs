//! The loss and the optimizer.

use serde::{Deserialize, Serialize};

use super::rules::*;
use super::{Args, Backward, Definition, Gradients, Spelling, flows, spelled};
use crate::error::require;
use crate::{Operand, Result, Type};

/// A classifier and its loss: the sum over rows of `weight * -log softmax(hidden·Wᵀ)[target]`.
///
/// Operands: `hidden[rows, d]`, `W[classes, d]`, `int32` `targets[rows]` (indices, as in
/// `gather`), `weights[rows]`. The product is inside, so a backend never holds all the logits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CrossEntropy;

/// The logits, and each row's unweighted loss.
fn logits_and_losses<'b>(args: Args<'_, 'b>) -> Result<[Operand<'b>; 2]> {
    let [hidden, classifier, targets] = args.first();
    let logits = hidden.matmul_transposed(classifier)?;
    let chosen = logits
        .gather_elements(targets.along(0, 2)?, 1)?
        .reshape(targets.dims());
    Ok([logits, (logits.reduce_log_sum_exp([1], false)? - chosen)?])
}

impl Definition for CrossEntropy {
    fn name(&self) -> &'static str {
        "crossEntropy"
    }

    fn infer(&self, given: Signature<'_>) -> Result<Vec<Type>> {
        let [hidden, classifier, targets, weights] = given.exactly()?;
        check_dtype("the input", hidden, FLOATS)?;
        let ([rows, width], [classes, _]) = (
            dims_of("the input", hidden)?,
            dims_of("the classifier", classifier)?,
        );
        require!(*classes != 0, "the classifier has no classes");
        check_type(
            "the classifier",
            classifier,
            &hidden.with_shape([classes, width]),
        )?;
        check_type("targets", targets, &Type::i32([rows]))?;
        check_type("weights", weights, &hidden.with_shape([rows]))?;
        Ok(vec![Type::scalar(hidden.dtype)])
    }

    fn decompose<'b>(&self, args: Args<'_, 'b>) -> Spelling<'b> {
        let ([_, _, _, weights], [_, losses]) = (args.first(), logits_and_losses(args)?);
        spelled((losses * weights)?.reduce_sum([0], false))
    }

    fn gradient<'b>(&self, at: Backward<'_, 'b>) -> Gradients<'b> {
        let [hidden, classifier, targets, weights] = at.args.first();
        if at.wanted[3] {
            return Ok(None);
        }
        let slots = [hidden, classifier, targets, (weights * at.dy)?].map(Some);
        flows(hidden.builder().op(CrossEntropyGrad, &slots)?.split_off(1))
    }
}

/// [`CrossEntropy`] with its gradients, from one computation of the logits.
/// Results: loss, dhidden, dW.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CrossEntropyGrad;

impl Definition for CrossEntropyGrad {
    fn name(&self) -> &'static str {
        "crossEntropyGrad"
    }

    fn infer(&self, given: Signature<'_>) -> Result<Vec<Type>> {
        let [hidden, classifier, _, _] = given.exactly()?;
        Ok([
            CrossEntropy.infer(given)?,
            vec![hidden.clone(), classifier.clone()],
        ]
        .concat())
    }

    fn decompose<'b>(&self, args: Args<'_, 'b>) -> Spelling<'b> {
        let ([hidden, classifier, targets, weights], [logits, losses]) =
            (args.first(), logits_and_losses(args)?);
        let (targets, column) = (targets.along(0, 2)?, weights.along(0, 2)?);
        let subtract = super::ScatterElements { axis: 1, add: true };
        let dlogits = (logits.softmax(1) * column)?.apply(subtract, [targets, (-column)?])?;
        Ok(Some(vec![
            (losses * weights)?.reduce_sum([0], false)?,
            dlogits.matmul(classifier)?,
            dlogits.transposed_matmul(hidden)?,
        ]))
    }
}

/// One step of AdamW. Operands, all `float32`: weight, gradient, first moment, second moment, and
/// `[learning rate, weight decay, factor on the gradient, 1 - beta1^step, 1 - beta2^step]`.
/// Results: the new weight and moments.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct AdamW {
    pub beta1: f64,
    pub beta2: f64,
    pub epsilon: f64,
}

impl Definition for AdamW {
    fn name(&self) -> &'static str {
        "adamW"
    }

    fn infer(&self, given: Signature<'_>) -> Result<Vec<Type>> {
        let [weight, gradient, first, second, step] = given.exactly()?;
        check_dtype("the weight", weight, &[F32])?;
        check_finite(
            "the betas and epsilon",
            &[self.beta1, self.beta2, self.epsilon],
        )?;
        check_type("the gradient", gradient, weight)?;
        check_type("the first moment", first, weight)?;
        check_type("the second moment", second, weight)?;
        check_type("the step's settings", step, &Type::f32([5]))?;
        Ok(vec![weight.clone(); 3])
    }

    fn decompose<'b>(&self, args: Args<'_, 'b>) -> Spelling<'b> {
        let [weight, gradient, first, second, step] = args.first();
        let setting = |index: usize| step.narrow(0, index, 1)?.reshape([0; 0]);
        let (rate, gradient) = (setting(0)?, (gradient * setting(2))?);
        let first = (first * self.beta1 + (gradient * (1.0 - self.beta1))?)?;
        let second = (second * self.beta2 + ((gradient * gradient)? * (1.0 - self.beta2))?)?;
        let direction = (first / setting(3) / ((second / setting(4))?.sqrt()? + self.epsilon)?)?;
        Ok(Some(vec![
            (weight * (1.0 - (rate * setting(1))?) - (direction * rate)?)?,
            first,
            second,
        ]))
    }
}

impl Operand<'_> {
    /// The weighted loss of a classifier on these rows; see [`CrossEntropy`].
    pub fn cross_entropy(self, classifier: Self, targets: Self, weights: Self) -> Result<Self> {
        self.apply(CrossEntropy, [classifier, targets, weights])
    }

    /// This weight and its two moments after one step; see [`AdamW`].
    pub fn adamw(
        self,
        gradient: Self,
        moments: [Self; 2],
        step: Self,
        options: AdamW,
    ) -> Result<[Self; 3]> {
        let results = self.builder().op(
            options,
            &[self, gradient, moments[0], moments[1], step].map(Some),
        )?;
        Ok([results[0], results[1], results[2]])
    }
}
