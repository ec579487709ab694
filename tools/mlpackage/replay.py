"""Rebuilds a function op by op, so that coremltools checks it and, on constants, computes it."""

import re
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest.mock import patch

import coremltools as ct
import numpy as np
from coremltools.converters.mil.mil import Builder, Function, Placeholder, TupleInputType, types
from coremltools.converters.mil.mil.ops.registry import SSAOpRegistry
from coremltools.converters.mil.mil.program import StateTensorPlaceholder
from numpy.typing import NDArray

from .files import OPSETS, block_of, declared, is_state, plain, read_value, require

Arrays = dict[str, NDArray[Any]]

NAME = re.compile(
    r"(?!(any|bool|program|func|tensor|list|dict|tuple|true|false|string|state"
    r"|bf16|fp(16|32|64)|u?int(8|16|32|64))$)[A-Za-z_][A-Za-z0-9_@]*"
)
MAX_RANK = 5
# NumPy would round each step of these to fp16, where a device rounds once.
SEVERAL_STEPS = re.compile(r"matmul|softmax|sigmoid|layer_norm|reduce_(sum|mean|l[12]).*")


def operand(op: Any, key: str) -> str:
    return str(op.inputs[key].arguments[0].name)


def placeholder(item: Any) -> Any:
    dtype, dims = declared(item)
    require(dims and 0 not in dims, f"input '{item.name}' is a scalar or has a zero extent: {dims}")
    holder = StateTensorPlaceholder if is_state(item) else Placeholder
    extents = [extent or ct.converters.mil.get_new_symbol() for extent in dims]
    return holder(extents, types.string_to_builtin(dtype))


def has_faulty_evaluator(op: Any, args: dict[str, Any]) -> bool:
    """In coremltools 9.0 the first crashes, and the second ignores `mode`."""
    if op.type == "cumsum":
        return "exclusive" in args and bool(args["exclusive"].val)
    return op.type == "scatter_along_axis" and "mode" in args and args["mode"].val != "update"


def is_half(var: Any) -> bool:
    return plain(var.sym_type)[0] == "fp16"


def rounded_once(op: Any, args: dict[str, Any]) -> Any:
    """An fp16 op on constants, computed by Apple's evaluator in fp32."""
    wide = {key: np.float32(var.val) if is_half(var) else var for key, var in args.items()}
    return Builder.const(val=np.float16(getattr(Builder, op.type)(**wide).val))


@dataclass
class Replay:
    """One function. With a `feed` it runs on those constants; a state that it lacks is zeros."""

    root: Path
    allow_defaults: bool
    feed: Arrays | None = None
    scope: dict[str, Any] = field(default_factory=dict)
    # The last value written to each state.
    states: dict[str, Any] = field(default_factory=dict)
    # The ops that could not be computed, though their operands were.
    stuck: list[str] = field(default_factory=list)

    def run(self, function: Any) -> dict[str, Any]:
        """Gives coremltools' variable for each name."""
        holders = {item.name: placeholder(item) for item in function.inputs}
        opset = ct.target(OPSETS[function.opset])
        with Function(holders, opset_version=opset), np.errstate(all="ignore"):
            for item in function.inputs:
                is_fed = self.feed is None or item.name in self.feed or is_state(item)
                require(is_fed, f"no value is given for '{item.name}'")
                require(len(declared(item)[1]) <= MAX_RANK, f"'{item.name}' has a rank above 5")
                self.define(item, holders[item.name].outputs[0])
            for index, op in enumerate(block_of(function).operations):
                label = f"op {index} {op.type} -> {', '.join(item.name for item in op.outputs)}"
                try:
                    self.step(op)
                except Exception as error:
                    raise ValueError(f"{label}: {error}") from error
        return self.scope | self.states

    def step(self, op: Any) -> None:
        require(not op.blocks, "control flow is outside this checker's scope")
        for binding in (b for argument in op.inputs.values() for b in argument.arguments):
            is_known = binding.HasField("value") or binding.name in self.scope
            require(is_known, f"'{binding.name}' is not defined yet")
        if op.type == "write_state":  # only the file format has this op
            is_complete = set(op.inputs) == {"input", "data"} and not op.outputs
            require(is_complete, "takes 'input' and 'data', and has no output")
            state, data = operand(op, "input"), self.scope[operand(op, "data")]
            Builder.coreml_update_state(state=self.scope[state], value=data)
            self.states[state] = data
            return
        for item, var in zip(op.outputs, self.build(op), strict=True):
            source = var.op
            self.define(item, var if self.feed is None else self.evaluated(op, var))
            is_ready = all(each.val is not None for each in source.get_flattened_inputs())
            if is_ready and self.scope[item.name].val is None:
                self.stuck.append(op.type)

    def evaluated(self, op: Any, var: Any) -> Any:
        if op.type == "read_state":
            return self.states[operand(op, "input")]
        if var.val is None and hasattr(var.op, "materialized_val_inference"):
            value = var.op.materialized_val_inference()
            return var if value is None else Builder.const(val=value)
        return var

    def build(self, op: Any) -> list[Any]:
        """Adds one op; coremltools checks its arguments and infers its results."""
        require(op.type in SSAOpRegistry.core_ops, "no such MIL op")
        definition = SSAOpRegistry._get_core_op_cls(op.type)
        args = self.arguments(op, definition)
        if self.feed is not None and SEVERAL_STEPS.fullmatch(op.type):
            is_ready = all(var.val is not None for var in args.values())
            if is_ready and is_half(args["x"]):
                return [rounded_once(op, args)]
        is_faulty = has_faulty_evaluator(op, args)
        with (
            patch.object(definition, "value_inference", lambda _: None)
            if is_faulty
            else nullcontext()
        ):
            result = getattr(Builder, op.type)(**args)
        outputs = list(result) if isinstance(result, list | tuple) else [result]
        omitted = sorted(set(outputs[0].op.inputs) - set(args))
        complaint = f"omits {omitted}: Python fills in defaults, Core ML may not"
        require(self.allow_defaults or not omitted, complaint)
        if op.type in ("conv", "conv_transpose") and "bias" in args:
            is_constant = args["bias"].is_descendant_of_const
            require(is_constant, "Core ML miscompiles a bias that is not constant")
        if "validate_indices" in definition.input_spec.input_types:
            indices = args["indices"].val
            is_defined = indices is None or np.all(indices >= 0)
            require(is_defined, "negative indices are undefined from CoreML7 on")
        count = len(op.outputs)
        require(len(outputs) == count, f"declares {count} outputs, has {len(outputs)}")
        return outputs

    def arguments(self, op: Any, definition: Any) -> dict[str, Any]:
        is_weight = op.type.startswith("constexpr_")
        as_attributes = op.type == "const" or (is_weight and ".iOS16." in definition.__module__)
        attributes = ((key, value) for key, value in op.attributes.items() if key != "name")
        args = {key: read_value(value, self.root) for key, value in attributes}
        place = "attributes" if as_attributes else "inputs"
        require(not (op.inputs if as_attributes else args), f"parameters belong in {place}")
        kinds = definition.input_spec.input_types
        for key, argument in op.inputs.items():
            require(key in kinds, f"unknown parameter '{key}'; it takes {list(kinds)}")
            is_tuple = isinstance(kinds[key], TupleInputType)
            bound = [
                self.scope[b.name] if b.name else Builder.const(val=read_value(b.value, self.root))
                for b in argument.arguments
            ]
            require(is_tuple or len(bound) == 1, f"'{key}' takes exactly one value")
            fits = is_weight or all(var.rank <= MAX_RANK for var in bound)
            require(fits, f"'{key}' has a rank above 5")
            args[key] = bound if is_tuple else bound[0]
        return args

    def define(self, item: Any, var: Any) -> None:
        is_new = NAME.fullmatch(item.name) and item.name not in self.scope
        require(is_new, f"'{item.name}' is invalid, reserved or defined twice")
        if self.feed is not None and is_state(item):
            zeros = np.zeros([extent or 1 for extent in declared(item)[1]], np.float16)
            start = Builder.const(val=self.feed.get(item.name, zeros))
            self.states[item.name] = self.checked(item, start)
        elif self.feed is not None and item.name in self.feed:
            require(var.val is None, f"a value is given for '{item.name}', which can be computed")
            var = Builder.const(val=self.feed[item.name][()])
        self.scope[item.name] = self.checked(item, var)

    def checked(self, item: Any, var: Any) -> Any:
        """`var`, if it has the type that `item` declares."""
        (dtype, dims), (actual, shape) = declared(item), plain(var.sym_type)
        agree = len(dims) == len(shape) and all(
            size in (dim, None) or (dim is None and self.feed is not None)
            for dim, size in zip(dims, shape, strict=True)
        )
        complaint = f"'{item.name}' is declared {dtype}{dims} but is {actual}{shape}"
        require(dtype == actual and agree, complaint)
        if var.op is None or var.op.op_type != "const":
            require(
                len(dims) <= MAX_RANK, f"'{item.name}' has rank {len(dims)}; Core ML stops at 5"
            )
            require(0 not in dims, f"'{item.name}' has a zero extent: {dims}")
        return var
