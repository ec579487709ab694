"""Products, normalizations, and recurrent and transformer layers."""

from __future__ import annotations

from collections.abc import Sequence

from milane._base import Base, Ints
from milane._operand import Operand


class Layers(Base):
    """`rms_norm`, `rope`, `swiglu`, `attention` and `cross_entropy` are not part of WebNN."""

    def matmul(self, a: Operand, b: Operand, *, label: str = "") -> Operand:
        """Multiplies the matrices in the last two axes; the other axes broadcast."""
        return self._op("matmul", a, b, label=label)

    def gemm(
        self,
        a: Operand,
        b: Operand,
        c: Operand | None = None,
        alpha: float = 1.0,
        beta: float = 1.0,
        a_transpose: bool = False,
        b_transpose: bool = False,
        *,
        label: str = "",
    ) -> Operand:
        """`alpha * a @ b + beta * c`, for matrices."""
        return self._call(
            "gemm",
            [a, b],
            {"c": c},
            alpha=alpha,
            beta=beta,
            aTranspose=a_transpose,
            bTranspose=b_transpose,
            label=label,
        )[0]

    def batch_normalization(
        self,
        input: Operand,
        mean: Operand,
        variance: Operand,
        scale: Operand | None = None,
        bias: Operand | None = None,
        epsilon: float = 1e-5,
        axis: int = 1,
        *,
        label: str = "",
    ) -> Operand:
        """Normalizes by a given mean and variance, which run along `axis`."""
        operands, affine = [input, mean, variance], {"scale": scale, "bias": bias}
        return self._call(
            "batchNormalization", operands, affine, epsilon=epsilon, axis=axis, label=label
        )[0]

    def instance_normalization(
        self,
        input: Operand,
        scale: Operand | None = None,
        bias: Operand | None = None,
        epsilon: float = 1e-5,
        layout: str = "nchw",
        *,
        label: str = "",
    ) -> Operand:
        """Normalizes each channel of each image."""
        affine = {"scale": scale, "bias": bias}
        return self._call(
            "instanceNormalization", [input], affine, epsilon=epsilon, layout=layout, label=label
        )[0]

    def layer_normalization(
        self,
        input: Operand,
        scale: Operand | None = None,
        bias: Operand | None = None,
        epsilon: float = 1e-5,
        axes: Ints | None = None,
        *,
        label: str = "",
    ) -> Operand:
        """Normalizes over `axes`; by default over all but the first."""
        affine = {"scale": scale, "bias": bias}
        return self._call(
            "layerNormalization", [input], affine, epsilon=epsilon, axes=axes, label=label
        )[0]

    def lstm(
        self,
        input: Operand,
        weight: Operand,
        recurrent_weight: Operand,
        steps: int,
        hidden_size: int,
        *,
        bias: Operand | None = None,
        recurrent_bias: Operand | None = None,
        peephole_weight: Operand | None = None,
        initial_hidden_state: Operand | None = None,
        initial_cell_state: Operand | None = None,
        return_sequence: bool = False,
        direction: str = "forward",
        layout: str = "iofg",
        activations: Sequence[str] | None = None,
        label: str = "",
    ) -> list[Operand]:
        """An LSTM over `[steps, batch, input]`: both states, and perhaps the sequence."""
        optional = {
            "bias": bias,
            "recurrentBias": recurrent_bias,
            "peepholeWeight": peephole_weight,
            "initialHiddenState": initial_hidden_state,
            "initialCellState": initial_cell_state,
        }
        return self._call(
            "lstm",
            [input, weight, recurrent_weight],
            optional,
            steps=steps,
            hiddenSize=hidden_size,
            returnSequence=return_sequence,
            direction=direction,
            layout=layout,
            activations=activations,
            label=label,
        )

    def lstm_cell(
        self,
        input: Operand,
        weight: Operand,
        recurrent_weight: Operand,
        hidden_state: Operand,
        cell_state: Operand,
        hidden_size: int,
        *,
        bias: Operand | None = None,
        recurrent_bias: Operand | None = None,
        peephole_weight: Operand | None = None,
        layout: str = "iofg",
        activations: Sequence[str] | None = None,
        label: str = "",
    ) -> list[Operand]:
        """One LSTM step on `[batch, input]`: the hidden state and the cell state."""
        optional = {
            "hiddenState": hidden_state,
            "cellState": cell_state,
            "bias": bias,
            "recurrentBias": recurrent_bias,
            "peepholeWeight": peephole_weight,
        }
        return self._call(
            "lstmCell",
            [input, weight, recurrent_weight],
            optional,
            hiddenSize=hidden_size,
            layout=layout,
            activations=activations,
            label=label,
        )

    def gru(
        self,
        input: Operand,
        weight: Operand,
        recurrent_weight: Operand,
        steps: int,
        hidden_size: int,
        *,
        bias: Operand | None = None,
        recurrent_bias: Operand | None = None,
        initial_hidden_state: Operand | None = None,
        reset_after: bool = True,
        return_sequence: bool = False,
        direction: str = "forward",
        layout: str = "zrn",
        activations: Sequence[str] | None = None,
        label: str = "",
    ) -> list[Operand]:
        """A GRU over `[steps, batch, input]`: the hidden state, and perhaps the sequence."""
        optional = {
            "bias": bias,
            "recurrentBias": recurrent_bias,
            "initialHiddenState": initial_hidden_state,
        }
        return self._call(
            "gru",
            [input, weight, recurrent_weight],
            optional,
            steps=steps,
            hiddenSize=hidden_size,
            resetAfter=reset_after,
            returnSequence=return_sequence,
            direction=direction,
            layout=layout,
            activations=activations,
            label=label,
        )

    def gru_cell(
        self,
        input: Operand,
        weight: Operand,
        recurrent_weight: Operand,
        hidden_state: Operand,
        hidden_size: int,
        *,
        bias: Operand | None = None,
        recurrent_bias: Operand | None = None,
        reset_after: bool = True,
        layout: str = "zrn",
        activations: Sequence[str] | None = None,
        label: str = "",
    ) -> Operand:
        """One GRU step on `[batch, input]`: the hidden state."""
        optional = {"hiddenState": hidden_state, "bias": bias, "recurrentBias": recurrent_bias}
        return self._call(
            "gruCell",
            [input, weight, recurrent_weight],
            optional,
            hiddenSize=hidden_size,
            resetAfter=reset_after,
            layout=layout,
            activations=activations,
            label=label,
        )[0]

    def rms_norm(
        self, input: Operand, gain: Operand, epsilon: float = 1e-5, *, label: str = ""
    ) -> Operand:
        """Divides by the root mean square of the last axis, and multiplies by `gain`."""
        return self._op("rmsNorm", input, gain, epsilon=epsilon, label=label)

    def rope(self, input: Operand, cos: Operand, sin: Operand, *, label: str = "") -> Operand:
        """Rotates the halves of `[batch, tokens, heads, d]` by tables `[batch, tokens, d / 2]`."""
        return self._op("rope", input, cos, sin, label=label)

    def swiglu(self, gate: Operand, up: Operand, *, label: str = "") -> Operand:
        """`silu(gate) * up`."""
        return self._op("swiglu", gate, up, label=label)

    def attention(
        self,
        query: Operand,
        key: Operand,
        value: Operand,
        *,
        scale: float | None = None,
        causal: bool = False,
        positions: Operand | None = None,
        segments: Operand | None = None,
        bias: Operand | None = None,
        label: str = "",
    ) -> Operand:
        """Attention on `[batch, tokens, heads, d]`; keys and values may have fewer heads.

        `scale` is `1 / sqrt(d)` by default. `positions` gives each query's last visible key, and
        with `segments` a query sees only keys of its own id; both are int32 `[batch, tokens]`.
        """
        masks = {"positions": positions, "segments": segments, "bias": bias}
        return self._call(
            "attention", [query, key, value], masks, scale=scale, causal=causal, label=label
        )[0]

    def cross_entropy(
        self,
        hidden: Operand,
        classifier: Operand,
        targets: Operand,
        weights: Operand,
        *,
        label: str = "",
    ) -> Operand:
        """The sum over rows of `weight * -log softmax(hidden @ classifier.T)[target]`."""
        return self._op("crossEntropy", hidden, classifier, targets, weights, label=label)
