// Lists the inputs of a model that Core ML runs. Usage: graph MODEL.onnx
import Milane

func check(_ status: MilaneStatus) {
    precondition(status == MILANE_OK, String(cString: milane_last_error()))
}

var context: OpaquePointer?
var graph: OpaquePointer?
"coreml".withCString { device in
    var options = MilaneOptions()
    options.device = device
    check(milane_context_open(&options, &context))
}
check(milane_graph_load(context, CommandLine.arguments[1], nil, 0, &graph))

var count = 0
check(milane_graph_port_count(graph, MILANE_INPUT, &count))
for index in 0..<count {
    var port = MilanePort()
    check(milane_graph_port(graph, MILANE_INPUT, index, &port))
    print(String(cString: port.name), "has rank", port.type.rank)
}
check(milane_context_close(context))
