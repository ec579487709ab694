"""A model's description, which must agree with its functions."""

from typing import Any

from .files import OPSETS, block_of, declared, is_state, require

# Each code's element type, and the first specification version that has it.
FEATURES = {65568: ("fp32", 6), 131104: ("int32", 6), 65552: ("fp16", 7), 131080: ("int8", 10)}
MAX_SHAPES = 128


def descriptions(model: Any) -> tuple[dict[str, Any], str]:
    """The description of each function, and the default function's name."""
    whole, version = model.description, model.specificationVersion
    each = {function.name: function for function in whole.functions} or {"main": whole}
    require(set(each) == set(model.mlProgram.functions), f"the functions must be {list(each)}")
    default = whole.defaultFunctionName if whole.functions else "main"
    require(default in each, f"default function '{default}' does not exist")
    if whole.functions:
        require(version >= 9, "function descriptions need specification 9")
        at_top = any((whole.input, whole.output, whole.state))
        require(not at_top, "features are listed both per function and at the top level")
    for function in model.mlProgram.functions.values():
        opset = function.opset
        require(OPSETS.get(opset, 99) <= version, f"no opset '{opset}' in specification {version}")
        require(opset in function.block_specializations, f"no block for opset {opset}")
    return each, default


def admits(array: Any, shape: list[int]) -> bool:
    """Whether a feature's range or list of shapes, if it has one, allows `shape`."""
    listed = [list(entry.shape) for entry in array.enumeratedShapes.shapes]
    ranges = zip(shape, array.shapeRange.sizeRanges, strict=False)
    inside = all(bounds.lowerBound <= size <= bounds.upperBound for size, bounds in ranges)
    return inside and (not listed or shape in listed)


def check_signature(description: Any, function: Any, version: int) -> None:
    block = block_of(function)
    results = {item.name: item for op in block.operations for item in op.outputs}
    arguments = (argument for op in block.operations for argument in op.inputs.values())
    used = {binding.name for argument in arguments for binding in argument.arguments}
    are_results = block.outputs and set(block.outputs) <= set(results)
    require(are_results, f"outputs {block.outputs} must be results of ops")
    require(description.input or version >= 9, "a function without inputs needs specification 9")
    counts = {len(f.type.multiArrayType.enumeratedShapes.shapes) for f in description.input} - {0}
    agree = len(counts) <= 1 and max(counts, default=0) <= MAX_SHAPES
    require(agree, f"inputs enumerate {sorted(counts)} shapes: use one count, at most {MAX_SHAPES}")
    for item in function.inputs:
        require(item.name in used, f"input '{item.name}' is unused, which Core ML refuses to load")
    for features, items, are_outputs in (
        ([*description.input, *description.state], {i.name: i for i in function.inputs}, False),
        (list(description.output), {name: results[name] for name in block.outputs}, True),
    ):
        names = sorted(feature.name for feature in features)
        require(names == sorted(items), f"description lists {names}, function has {sorted(items)}")
        for feature in features:
            check_feature(feature, items[feature.name], version, are_outputs)


def check_feature(feature: Any, item: Any, version: int, is_output: bool) -> None:
    name, (dtype, dims) = feature.name, declared(item)
    require(is_state(feature) == is_state(item), f"'{name}' is a state on one side only")
    array = feature.type.multiArrayType
    if is_state(feature):
        array = feature.type.stateType.arrayType
        is_allowed = dtype == "fp16" and None not in dims and version >= 9
        require(is_allowed, f"state '{name}' needs fp16, a fixed shape and specification 9")
    described, since = FEATURES.get(array.dataType, ("unsupported", 0))
    require(described == dtype, f"'{name}' is described as {described} but is {dtype}")
    require(version >= since, f"'{name}': {dtype} features need specification version {since}")

    ranges = array.shapeRange.sizeRanges
    shapes = [list(array.shape), *(list(entry.shape) for entry in array.enumeratedShapes.shapes)]
    if ranges:
        shapes += [[r.lowerBound for r in ranges], [r.upperBound for r in ranges]]
    merged = [sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*shapes, strict=False)]
    agrees = all(len(shape) == len(merged) for shape in shapes) and merged == (dims or [1])
    may_omit = is_output and (None in dims or not dims) and not array.shape
    require(agrees or may_omit, f"'{name}' is described as {shapes} but the function has {dims}")
    require(all(r.upperBound > 0 for r in ranges), f"'{name}': a range needs an upper bound")
    require(admits(array, shapes[0]), f"'{name}': default shape is not an allowed shape")
