//! Compiles the stages, and finds a tensor for every value that crosses between them.

mod piece;

use std::collections::HashMap;
use std::sync::Arc;

use milane_graph::{Accelerator, Backend, Buffer, Limits, NodeId};

use super::memo::Memo;
use super::place::{Choice, Placement, Side, Worker, home, without_device_sums};
use super::schedule::{Failure, Schedule, Slot, Step};
use super::stages::Stage;
use super::transfer::RowShape;
use super::trial::Trial;
use super::work::{HOST, flops};
use crate::{
    Context, Counters, Estimate, Explanation, Graph, Op, Piece, Placed, Port, Result, Role, Type,
    Update, Value,
};

/// Plans `graph` for `choice`. If `compares`, each of the device's programs has a first run on trial.
pub(super) fn link(
    context: &Context,
    graph: &Graph,
    choice: &Choice,
    compares: bool,
) -> Result<Schedule, Failure> {
    let prepared = choice
        .device()
        .map(|device| device.prepare(graph))
        .transpose()
        .map_err(Failure::Device)?;
    let prepared = prepared.map(|graph| context.optimize(graph)).transpose()?;
    let graph = without_device_sums(&context.0, prepared.as_ref().unwrap_or(graph))?;
    let placement = Placement::new(&context.0, &graph, choice);
    let stages = placement.stages(
        choice
            .device()
            .map_or(Limits::default(), |device| device.limits()),
    );
    let device = choice
        .device()
        .or(context.0.accelerator.as_ref())
        .expect("only a context with a device partitions");
    let mut linker = Linker::new(context, device, &placement, compares);
    let (now, later) = stages.split_at(stages.partition_point(|stage| !stage.is_deferred));
    now.iter().try_for_each(|stage| linker.stage(stage))?;
    linker.deliver_outputs();
    linker.detach(later);
    let immediate = linker.steps.len();
    later.iter().try_for_each(|stage| linker.stage(stage))?;
    Ok(linker.finish(&stages, immediate))
}

/// A tensor that holds a value.
#[derive(Clone, Copy)]
struct Location {
    slot: Slot,
    role: Role,
}

struct Linker<'a> {
    context: &'a Context,
    device: &'a Arc<dyn Accelerator>,
    placement: &'a Placement<'a>,
    graph: &'a Graph,
    compares: bool,
    /// For each value, on the host and on the device.
    locations: Vec<[Option<Location>; 2]>,
    /// For the values that are a user's outputs, the tensor and its side.
    targets: HashMap<Value, (Location, Side)>,
    /// Of the values at the user's ports.
    names: HashMap<Value, &'a str>,
    steps: Vec<Step>,
    scratch: Vec<(Side, Type)>,
    constants: Vec<Buffer>,
    /// Of one dispatch. `unseen` is the part that the device cannot count.
    counts: Counters,
    unseen: Counters,
    estimate: Estimate,
}

impl<'a> Linker<'a> {
    fn new(
        context: &'a Context,
        device: &'a Arc<dyn Accelerator>,
        placement: &'a Placement<'a>,
        compares: bool,
    ) -> Self {
        let graph = placement.graph;
        let mut locations = vec![[None; 2]; graph.value_count()];
        let inputs = graph
            .inputs()
            .iter()
            .enumerate()
            .map(|(at, port)| (Slot::Input(at), port));
        let states = graph
            .states()
            .iter()
            .enumerate()
            .map(|(at, port)| (Slot::State(at), port));
        for (slot, port) in inputs.chain(states) {
            locations[port.value.index()][home(&context.0, graph, port) as usize] =
                Some(Location {
                    slot,
                    role: port.role,
                });
        }
        let outputs = graph.outputs().iter().enumerate();
        let targets = outputs
            .map(|(at, port)| {
                (
                    port.value,
                    (
                        Location {
                            slot: Slot::Output(at),
                            role: port.role,
                        },
                        home(&context.0, graph, port),
                    ),
                )
            })
            .collect();
        let ports = [graph.inputs(), graph.states(), graph.outputs()]
            .into_iter()
            .flatten();
        Self {
            names: ports.map(|port| (port.value, &*port.name)).collect(),
            context,
            device,
            placement,
            graph,
            compares,
            locations,
            targets,
            steps: Vec::new(),
            scratch: Vec::new(),
            constants: Vec::new(),
            counts: Counters::default(),
            unseen: Counters::default(),
            estimate: Estimate::default(),
        }
    }

    fn stage(&mut self, stage: &Stage) -> Result<(), Failure> {
        if stage.worker == Worker::Transfer {
            return Ok(stage.nodes.iter().try_for_each(|&id| self.transfer(id))?);
        }
        let side = if stage.worker == Worker::Device {
            Side::Device
        } else {
            Side::Host
        };
        let (piece, ports) = self.piece(&stage.nodes, side)?;
        let work = stage
            .nodes
            .iter()
            .map(|&id| flops(self.graph, &self.graph.nodes()[id]))
            .sum();
        if side == Side::Host {
            self.unseen.host_flops += work;
            *if stage.is_deferred {
                &mut self.estimate.overlapped_seconds
            } else {
                &mut self.estimate.host_seconds
            } += HOST.seconds(work, 0);
            self.steps.push(Step::Cpu {
                program: self.context.cpu().compile(&piece)?,
                ports,
            });
            return Ok(());
        }
        let program = self.device.compile(&piece).map_err(Failure::Device)?;
        let counts = program.counts().unwrap_or(Counters {
            dispatches: 1,
            device_flops: work,
            ..Counters::default()
        });
        self.counts = self.counts + counts;
        self.estimate.device_seconds += self.device.costs().map_or(0.0, |costs| {
            costs.seconds(counts.device_flops, counts.device_bytes)
        });
        let trial = self
            .compares
            .then(|| Trial::new(piece, self.context.options().threads));
        self.steps.push(Step::Device {
            program,
            ports,
            trial,
        });
        Ok(())
    }

    fn transfer(&mut self, id: NodeId) -> Result<()> {
        let (graph, node) = (self.graph, &self.graph.nodes()[id]);
        let (first, side) = self.find(node.input(0))?;
        let rows = |moved: Value, ids: Value| {
            let (moved, ids) = (graph.ty(moved).count(), graph.ty(ids).count());
            let len = moved / ids.max(1);
            RowShape {
                ids,
                len,
                rows: graph.ty(node.input(0)).count() / len.max(1),
            }
        };
        let moved = if let Op::Update(_) = node.op {
            node.input(1)
        } else {
            node.output()
        };
        let step = match node.op {
            Op::Update(Update::Set) => {
                let (from, from_side) = self.find(moved)?;
                self.copy(moved, (from.slot, from_side), (first.slot, side));
                None
            }
            Op::Update(_) => {
                let ((from, from_side), ids) = (self.find(moved)?, node.input(2));
                if from_side == Side::Device {
                    self.counts.host_bytes += self.device.bytes(graph.ty(moved)) as u64;
                }
                Some(Step::StoreRows {
                    from: from.slot,
                    ids: self.locate(ids, Side::Host)?.slot,
                    table: first.slot,
                    shape: rows(moved, ids),
                })
            }
            _ => {
                let ids = self.locate(node.input(1), Side::Host)?.slot;
                Some(Step::FetchRows {
                    table: first.slot,
                    ids,
                    to: self.make_room(moved, Side::Host).slot,
                    shape: rows(moved, node.input(1)),
                })
            }
        };
        if let Some(step) = step {
            self.unseen.host_bytes += self.device.bytes(graph.ty(moved)) as u64;
            self.steps.push(step);
        }
        if let Op::Update(_) = node.op {
            self.locations[node.output().index()][side as usize] = Some(first);
        }
        Ok(())
    }

    /// Copies each output that was computed on the other side.
    fn deliver_outputs(&mut self) {
        for port in self.graph.outputs() {
            let (target, side) = self.targets[&port.value];
            let made_on = self.placement.side(port.value).unwrap_or(side);
            if let Some(made) =
                self.locations[port.value.index()][made_on as usize].filter(|_| made_on != side)
            {
                self.copy(port.value, (made.slot, made_on), (target.slot, side));
            }
        }
    }

    /// Copies what `stages` read of the user's inputs and outputs, which they will not hold.
    fn detach(&mut self, stages: &[Stage]) {
        let graph = self.graph;
        let is_users =
            |location: &Location| matches!(location.slot, Slot::Input(_) | Slot::Output(_));
        for value in stages
            .iter()
            .flat_map(|stage| &stage.nodes)
            .flat_map(|&id| graph.nodes()[id].inputs())
        {
            let [host, device] = self.locations[value.index()];
            let users = [(host, Side::Host), (device, Side::Device)]
                .into_iter()
                .find_map(|(location, side)| Some((location.filter(is_users)?.slot, side)));
            let Some(from) = users else { continue };
            let own = host
                .filter(|location| !is_users(location))
                .unwrap_or_else(|| {
                    let own = self.new_scratch(value, Side::Host);
                    self.copy(value, from, (own.slot, Side::Host));
                    own
                });
            self.locations[value.index()] = [Some(own), None];
        }
    }

    /// A tensor that holds `value` now, on the host if there is one.
    fn find(&mut self, value: Value) -> Result<(Location, Side)> {
        if let Some(data) = self.graph.constant(value) {
            self.constants.push(
                self.context
                    .cpu()
                    .constant(data, data.dtype(), Role::Plain)?,
            );
            return Ok((
                Location {
                    slot: Slot::Constant(self.constants.len() - 1),
                    role: Role::Plain,
                },
                Side::Host,
            ));
        }
        let made_on = self.placement.side(value).unwrap_or(Side::Host);
        let found = [made_on, Side::Host]
            .into_iter()
            .find_map(|side| Some((self.locations[value.index()][side as usize]?, side)));
        Ok(found.expect("a stage reads only what earlier ones have made"))
    }

    /// A tensor on `side` that holds `value`, which is copied there if need be.
    fn locate(&mut self, value: Value, side: Side) -> Result<Location> {
        if let Some(known) = self.locations[value.index()][side as usize] {
            return Ok(known);
        }
        let (from, from_side) = self.find(value)?;
        if from_side == side {
            return Ok(from);
        }
        let to = self.new_scratch(value, side);
        self.copy(value, (from.slot, from_side), (to.slot, side));
        self.locations[value.index()][side as usize] = Some(to);
        Ok(to)
    }

    /// The tensor that receives `value` when it is computed on `side`.
    fn make_room(&mut self, value: Value, side: Side) -> Location {
        let location = match self.targets.get(&value) {
            Some(&(target, target_side)) if target_side == side => target,
            _ => self.new_scratch(value, side),
        };
        *self.locations[value.index()][side as usize].insert(location)
    }

    fn new_scratch(&mut self, value: Value, side: Side) -> Location {
        self.scratch.push((side, self.graph.ty(value).clone()));
        Location {
            slot: Slot::Scratch(self.scratch.len() - 1),
            role: Role::Plain,
        }
    }

    fn copy(&mut self, value: Value, (from, from_side): (Slot, Side), (to, to_side): (Slot, Side)) {
        let ty = self.graph.ty(value).clone();
        let passes = [from_side, to_side]
            .iter()
            .filter(|&&side| side == Side::Device)
            .count();
        self.counts.host_bytes += (passes * self.device.bytes(&ty)) as u64;
        self.steps.push(Step::Copy {
            from,
            to,
            sides: [from_side, to_side],
            ty,
        });
    }

    fn finish(self, stages: &[Stage], immediate: usize) -> Schedule {
        let (counts, mut pieces) = (self.counts + self.unseen, Vec::<Piece>::new());
        for stage in stages {
            let ops = stage.nodes.iter().map(|&id| {
                Placed::new(&self.graph.nodes()[id], self.placement.reasons[id].clone())
            });
            let on_device = stage.worker == Worker::Device;
            match pieces.last_mut() {
                Some(last)
                    if !last.on_device && !on_device && last.overlapped == stage.is_deferred =>
                {
                    last.ops.extend(ops)
                }
                _ => pieces.push(Piece {
                    on_device,
                    overlapped: stage.is_deferred,
                    ops: ops.collect(),
                }),
            }
        }
        let Estimate {
            device_seconds,
            host_seconds,
            overlapped_seconds,
            ..
        } = self.estimate;
        let estimate = Estimate {
            seconds: (device_seconds + host_seconds).max(overlapped_seconds),
            transfer_seconds: HOST.seconds(0, counts.host_bytes),
            ..self.estimate
        };
        let explanation = Explanation {
            device: self.context.description().into(),
            pieces,
            fallbacks: Vec::new(),
            counts: Some(counts),
            estimate: self.device.costs().map(|_| estimate),
        };
        let is_ids = |port: &Port| {
            let ty = self.graph.ty(port.value);
            !ty.dtype.is_float()
                && port.role == Role::Plain
                && home(&self.context.0, self.graph, port) == Side::Host
        };
        Schedule {
            memo: Memo::new(
                &self.steps[..immediate],
                &self.graph.inputs().iter().map(is_ids).collect::<Vec<_>>(),
            ),
            steps: self.steps,
            immediate,
            scratch: self.scratch,
            constants: self.constants,
            idle: Default::default(),
            cpu: self.context.cpu().clone(),
            device: self.device.clone(),
            unseen: self.unseen,
            tally: self.context.0.tally.clone(),
            explanation,
        }
    }
}
