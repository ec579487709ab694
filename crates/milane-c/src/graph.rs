//! Graphs, from ONNX or milane files.

use std::ffi::{CString, c_char};
use std::path::Path;
use std::sync::Arc;

use milane::{Executable, Port, Sizes, Tensor};
use milane_tools::GraphFile;

use crate::arguments::{list, out, text};
use crate::context::MilaneContext;
use crate::handles::{self, Handle};
use crate::status::{MilaneStatus, Result, c_string, guard, invalid};
use crate::tensor::{MilaneTensor, MilaneType, handle_for};

/// Which of a graph's three lists of ports is meant.
pub type MilanePortKind = i32;
/// The tensors that a graph reads.
pub const MILANE_INPUT: MilanePortKind = 0;
/// The tensors that it writes.
pub const MILANE_OUTPUT: MilanePortKind = 1;
/// The tensors that it updates in place.
pub const MILANE_STATE: MilanePortKind = 2;

/// A size for a named dimension.
#[repr(C)]
pub struct MilaneDimension {
    /// The name, such as "batch_size".
    pub name: *const c_char,
    /// The size.
    pub size: usize,
}

/// A place where a tensor is bound.
#[repr(C)]
pub struct MilanePort {
    /// Its name, which lasts as long as the graph.
    pub name: *const c_char,
    /// The tensors that it takes.
    pub r#type: MilaneType,
}

/// A graph, compiled for a context.
pub struct MilaneGraph {
    executable: Executable,
    context: usize,
    /// The inputs, outputs and states, each with its name.
    ports: [Vec<(Port, CString)>; 3],
}

impl Handle for MilaneGraph {
    const KIND: &str = "graph";
}

impl MilaneGraph {
    fn ports(&self, kind: MilanePortKind) -> Result<&[(Port, CString)]> {
        match kind {
            MILANE_INPUT | MILANE_OUTPUT | MILANE_STATE => Ok(&self.ports[kind as usize]),
            _ => Err(invalid(format!("{kind} is not a MilanePortKind"))),
        }
    }

    fn port(&self, kind: MilanePortKind, index: usize) -> Result<&(Port, CString)> {
        let ports = self.ports(kind)?;
        ports.get(index).ok_or_else(|| {
            invalid(format!(
                "there is no port {index}: the graph has {} of that kind",
                ports.len()
            ))
        })
    }
}

/// Reads and compiles an ONNX model or a milane graph. A named dimension that `dimensions` leaves
/// out takes its size from the inputs of each dispatch.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn milane_graph_load(
    context: *const MilaneContext,
    path: *const c_char,
    dimensions: *const MilaneDimension,
    dimension_count: usize,
    graph: *mut *mut MilaneGraph,
) -> MilaneStatus {
    // SAFETY: see the crate's note.
    guard(|| unsafe {
        let (result, owner) = (out("graph", graph)?, handles::get(context)?);
        let dimensions = list("dimensions", dimensions, dimension_count)?.iter();
        let sizes = dimensions
            .map(|it| Ok((text("a dimension's name", it.name)?.to_owned(), it.size)))
            .collect::<Result<Sizes>>()?;
        let graph =
            GraphFile::open(Path::new(text("path", path)?))?.graph(&sizes, &owner.context)?;
        let executable = owner.context.build(&graph)?;
        let graph = executable.graph();
        let named = |ports: &[Port]| {
            ports
                .iter()
                .map(|port| (port.clone(), c_string(&port.name)))
                .collect()
        };
        let (ports, context) = (
            [graph.inputs(), graph.outputs(), graph.states()].map(named),
            context.addr(),
        );
        result.write(handles::create(
            MilaneGraph {
                executable,
                context,
                ports,
            },
            Some(context),
        )?);
        Ok(())
    })
}

/// How many ports of one kind the graph has.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn milane_graph_port_count(
    graph: *const MilaneGraph,
    kind: MilanePortKind,
    count: *mut usize,
) -> MilaneStatus {
    // SAFETY: see the crate's note.
    guard(|| unsafe {
        out("count", count)?.write(handles::get(graph)?.ports(kind)?.len());
        Ok(())
    })
}

/// Describes one port.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn milane_graph_port(
    graph: *const MilaneGraph,
    kind: MilanePortKind,
    index: usize,
    port: *mut MilanePort,
) -> MilaneStatus {
    // SAFETY: see the crate's note.
    guard(|| unsafe {
        let (result, graph) = (out("port", port)?, handles::get(graph)?);
        let (port, name) = graph.port(kind, index)?;
        result.write(MilanePort {
            name: name.as_ptr(),
            r#type: graph.executable.graph().ty(port.value).into(),
        });
        Ok(())
    })
}

/// Makes a zeroed tensor for one port, in the layout that the device wants there. `type` may be
/// null for a port of fixed shape; otherwise it gives the shape, which is also the capacity.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn milane_graph_tensor(
    graph: *const MilaneGraph,
    kind: MilanePortKind,
    index: usize,
    r#type: *const MilaneType,
    tensor: *mut *mut MilaneTensor,
) -> MilaneStatus {
    // SAFETY: see the crate's note.
    guard(|| unsafe {
        let (result, graph) = (out("tensor", tensor)?, handles::get(graph)?);
        let (port, context) = (
            &graph.port(kind, index)?.0,
            std::ptr::without_provenance::<MilaneContext>(graph.context),
        );
        let ty = match graph.executable.graph().ty(port.value) {
            _ if !r#type.is_null() => MilaneType::read(r#type)?,
            declared if declared.is_static() => declared.clone(),
            declared => {
                return Err(invalid(format!(
                    "{:?} is {declared}, so its tensor needs a `type`",
                    port.name
                )));
            }
        };
        result.write(handle_for(
            handles::get(context)?.context.tensor_as(ty, port.role)?,
            context,
        )?);
        Ok(())
    })
}

/// Runs the graph with a tensor for each port, in order, and returns when it is done. An output
/// with a named dimension is resized within its capacity.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn milane_graph_dispatch(
    graph: *const MilaneGraph,
    inputs: *const *mut MilaneTensor,
    input_count: usize,
    outputs: *const *mut MilaneTensor,
    output_count: usize,
    states: *const *mut MilaneTensor,
    state_count: usize,
) -> MilaneStatus {
    guard(|| {
        let graph = handles::get(graph)?;
        let find = |name, tensors: *const *mut MilaneTensor, count| {
            // SAFETY: see the crate's note.
            let tensors = unsafe { list(name, tensors, count) }?;
            tensors
                .iter()
                .map(|&tensor| handles::get(tensor))
                .collect::<Result<Vec<_>>>()
        };
        let lists = [
            find("inputs", inputs, input_count)?,
            find("outputs", outputs, output_count)?,
            find("states", states, state_count)?,
        ];
        let [inputs, outputs, states] = lists.each_ref().map(|list| tensors(list));
        Ok(graph.executable.dispatch(&inputs, &outputs, &states)?)
    })
}

fn tensors(list: &[Arc<MilaneTensor>]) -> Vec<&Tensor> {
    list.iter().map(|tensor| &tensor.0).collect()
}

/// Frees a graph. Its tensors stay.
#[unsafe(no_mangle)]
pub extern "C" fn milane_graph_free(graph: *mut MilaneGraph) -> MilaneStatus {
    handles::free(graph)
}
