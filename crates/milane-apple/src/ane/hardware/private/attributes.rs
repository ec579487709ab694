//! Reads a loaded model's `modelAttributes`. Any value may be missing, or of another class.

use objc2::{Message, rc::Retained, runtime::AnyObject};
use objc2_foundation::{NSArray, NSDictionary, NSNumber, NSString};

use crate::ane::driver::{Interface, Procedure, Strides, Symbol};

pub(super) fn interface(attributes: &AnyObject) -> Interface {
    let attributes = Value(Some(attributes.retain()));
    let description = attributes.get("ANEFModelDescription");
    let networks = attributes.get("NetworkStatusList").items();
    let symbols = |names: &str, ports: &str| {
        let ports: Vec<_> = networks
            .iter()
            .flat_map(|network| network.get(ports).items())
            .collect();
        let names: Option<Vec<_>> = description
            .get(names)
            .items()
            .iter()
            .map(port_name)
            .collect();
        let symbol = |name: String| Symbol {
            strides: strides(&ports, &name),
            name,
        };
        names.unwrap_or_default().into_iter().map(symbol).collect()
    };
    Interface {
        inputs: symbols("kANEFModelInputSymbolsArrayKey", "LiveInputList"),
        outputs: symbols("kANEFModelOutputSymbolsArrayKey", "LiveOutputList"),
        procedures: procedures(&description).unwrap_or_default(),
    }
}

fn port_name(value: &Value) -> Option<String> {
    Some(value.text()?.trim_end_matches("@output").to_owned())
}

/// The strides of the one port called `name`. Ports of two functions with one name are ambiguous.
fn strides(ports: &[Value], name: &str) -> Option<Strides> {
    let mut named = ports
        .iter()
        .filter(|port| port_name(&port.get("Name")).as_deref() == Some(name));
    let port = named.next().filter(|_| named.next().is_none())?;
    Some(Strides {
        batch: port.get("BatchStride").number()?,
        plane: port.get("PlaneStride").number()?,
        row: port.get("RowStride").number()?,
    })
}

fn procedures(description: &Value) -> Option<Vec<Procedure>> {
    let entries = description.get("ANEFModelProcedures").items();
    let indices = description.get("kANEFModelProcedureNameToIDMapKey");
    let procedure = |name: &Value| {
        let name = name.text()?;
        let index = indices.get(&name).number()?;
        let entry = entries
            .iter()
            .find(|e| e.get("ANEFModelProcedureID").number() == Some(index))?;
        let symbols = |key| {
            entry
                .get(key)
                .items()
                .iter()
                .map(Value::number)
                .collect::<Option<_>>()
        };
        let inputs = symbols("ANEFModelInputSymbolIndexArray")?;
        Some(Procedure {
            name,
            index,
            inputs,
            outputs: symbols("ANEFModelOutputSymbolIndexArray")?,
        })
    };
    let mut procedures = indices
        .keys()
        .iter()
        .map(procedure)
        .collect::<Option<Vec<_>>>()?;
    procedures.sort_by_key(|procedure| procedure.index);
    Some(procedures)
}

/// A node of a property list, or nothing.
struct Value(Option<Retained<AnyObject>>);

impl Value {
    fn dictionary(&self) -> Option<&NSDictionary> {
        self.0.as_ref()?.downcast_ref()
    }

    fn get(&self, key: &str) -> Value {
        Value(
            self.dictionary()
                .and_then(|entries| entries.objectForKey(&NSString::from_str(key))),
        )
    }

    fn keys(&self) -> Vec<Value> {
        Value(self.dictionary().map(|entries| entries.allKeys().into())).items()
    }

    fn items(&self) -> Vec<Value> {
        let Some(array) = self
            .0
            .as_ref()
            .and_then(|object| object.downcast_ref::<NSArray>())
        else {
            return Vec::new();
        };
        (0..array.count())
            .map(|index| Value(Some(array.objectAtIndex(index))))
            .collect()
    }

    fn text(&self) -> Option<String> {
        Some(self.0.as_ref()?.downcast_ref::<NSString>()?.to_string())
    }

    fn number(&self) -> Option<usize> {
        self.0
            .as_ref()?
            .downcast_ref::<NSNumber>()?
            .as_isize()
            .try_into()
            .ok()
    }
}
