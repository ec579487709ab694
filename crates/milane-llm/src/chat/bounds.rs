//! Keeps a template's values finite.
//!
//! The engine's fuel pays for what a value takes in memory. But a value that holds itself, or one
//! part many times, is small there and endless when it is printed or compared. So each container
//! is measured as it is built, and namespaces, which alone can change afterwards, are opaque.

use std::fmt;
use std::sync::{Arc, LazyLock, Weak};

use minijinja::value::{Object, ObjectRepr, Rest, ValueKind, ValueOrKwargs};
use minijinja::{Environment, Error, ErrorKind, State, Value, filters, functions};
use minijinja_contrib::pycompat;

use crate::units::Bytes;

const MAX_BYTES: usize = 64 << 20;
const MAX_DEPTH: usize = 128;
/// What an item counts for, beside its text.
const ITEM_BYTES: usize = 64;
/// Measuring this much costs as much fuel as an instruction.
const BYTES_PER_FUEL: usize = 1024;

/// The method and the filter that measure a value. A template cannot guess either of these names.
pub(super) static CHECK: LazyLock<String> = LazyLock::new(secret_name);
/// The attribute of a [`Namespace`] that the engine can assign to.
pub(super) static FIELDS: LazyLock<String> = LazyLock::new(secret_name);

fn secret_name() -> String {
    format!("_{:x}", fastrand::u64(..))
}

/// Adds what a template [with guards](super::guards) calls, and Python's methods.
pub(super) fn install(engine: &mut Environment) {
    engine.add_filter(CHECK.as_str(), check);
    engine.add_filter(
        "format",
        |state: &mut State, pattern: &Value, arguments: Rest<ValueOrKwargs>| {
            let given: Vec<Value> = arguments.iter().map(|it| Value::clone(it)).collect();
            check_format(pattern.as_str().unwrap_or_default(), ['%', ' '], &given)?;
            filters::format(state, pattern, arguments)
        },
    );
    engine.add_function("namespace", namespace);
    engine.set_unknown_method_callback(|state, value, method, arguments| {
        if method == *CHECK {
            return check(state, value);
        }
        if let ("format", Some(pattern)) = (method, value.as_str()) {
            check_format(pattern, ['{', '}'], arguments)?;
        }
        pycompat::unknown_method_callback(state, value, method, arguments)
    });
}

fn check(state: &State, value: &Value) -> Result<Value, Error> {
    if value.as_object().is_some() {
        state.consume_fuel((size(value, 0)? / BYTES_PER_FUEL) as u64)?;
    }
    Ok(value.clone())
}

/// Formatting pads to any width and repeats any argument, and only then pays.
fn check_format(pattern: &str, [open, close]: [char; 2], arguments: &[Value]) -> Result<(), Error> {
    let given = size(&Value::from(arguments.to_vec()), 0)?;
    let fields = pattern.split(open).skip(1);
    let specs = fields.filter_map(|it| it.split(close).next());
    let sizes = specs.map(|spec| {
        let numbers = spec.split(|it: char| !it.is_ascii_digit());
        let widths = numbers.filter_map(|it| it.parse().ok());
        widths.fold(given, usize::saturating_add)
    });
    if sizes.fold(0, usize::saturating_add) > MAX_BYTES {
        return Err(too_large());
    }
    Ok(())
}

/// About the bytes of a value written out with `padding` around each item, if that is in bounds.
pub(super) fn size(value: &Value, padding: usize) -> Result<usize, Error> {
    let mut room = MAX_BYTES;
    take_room(value, MAX_DEPTH, ITEM_BYTES + padding, &mut room).ok_or_else(too_large)?;
    Ok(MAX_BYTES - room)
}

fn take_room(value: &Value, depth: usize, per_item: usize, room: &mut usize) -> Option<()> {
    *room = room.checked_sub(per_item + value.as_str().map_or(0, str::len))?;
    let items = value.as_object().and_then(|it| it.try_iter());
    for item in items.into_iter().flatten() {
        let field = (value.kind() == ValueKind::Map).then(|| value.get_item(&item).ok());
        for part in [item].into_iter().chain(field.flatten()) {
            take_room(&part, depth.checked_sub(1)?, per_item, room)?;
        }
    }
    Some(())
}

fn too_large() -> Error {
    let bytes = Bytes(MAX_BYTES as u64);
    let cause = format!("a value is over the limit of {bytes} or {MAX_DEPTH} levels");
    Error::new(ErrorKind::InvalidOperation, cause)
}

/// As in Python, its fields can be read and set, but not listed. The rendering owns them, so one
/// that holds itself is still freed.
struct Namespace {
    fields: Weak<Value>,
    /// The engine compares such objects by what they print.
    number: usize,
}

fn namespace(state: &mut State, defaults: Option<ValueOrKwargs>) -> Result<Value, Error> {
    let fields = Arc::new(functions::namespace(defaults)?);
    let owned: &mut Vec<Arc<Value>> = state.get_or_insert_extension_with(Vec::new);
    let handle = Namespace {
        fields: Arc::downgrade(&fields),
        number: owned.len(),
    };
    owned.push(fields);
    Ok(Value::from_object(handle))
}

impl Object for Namespace {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }

    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        let fields = self.fields.upgrade()?;
        if key.as_str()? == *FIELDS {
            return Some(Value::clone(&fields));
        }
        fields.as_object()?.get_value(key)
    }
}

impl fmt::Debug for Namespace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "<Namespace {}>", self.number)
    }
}
